package model

import (
	"slices"

	v1 "k8s.io/api/core/v1"
)

// autoscalerTaint marks a Node that the cluster autoscaler is about to delete.
const autoscalerTaint = "ToBeDeletedByClusterAutoscaler"

// NewNode converts a Node.
func NewNode(in *v1.Node) *Node {
	n := &Node{
		Name: in.Name,
		UID:  string(in.UID),
		Zone: in.Labels[v1.LabelTopologyZone],
		Leaving: in.DeletionTimestamp != nil ||
			slices.ContainsFunc(in.Spec.Taints, func(t v1.Taint) bool { return t.Key == autoscalerTaint }),
	}
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range in.Status.Addresses {
			if a, ok := ParseAddr(address.Address); ok && address.Type == kind && !hasFamily(n.IPs, FamilyOf(a)) {
				n.IPs = append(n.IPs, a)
			}
		}
	}

	cidrs := in.Spec.PodCIDRs
	if len(cidrs) == 0 {
		cidrs = []string{in.Spec.PodCIDR}
	}
	var seen PerFamily[bool]
	for _, p := range ParsePrefixes(cidrs) {
		if family := FamilyOf(p.Addr()); !seen[family] {
			seen[family] = true
			n.PodCIDRs = append(n.PodCIDRs, p)
		}
	}
	return n
}
