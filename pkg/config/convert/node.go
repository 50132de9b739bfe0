package convert

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// autoscalerTaint marks a Node that the cluster autoscaler is about to delete.
const autoscalerTaint = "ToBeDeletedByClusterAutoscaler"

// Node converts a Node.
func Node(in *v1.Node) *model.Node {
	n := &model.Node{
		Name: in.Name,
		UID:  string(in.UID),
		Zone: in.Labels[v1.LabelTopologyZone],
		Leaving: in.DeletionTimestamp != nil ||
			slices.ContainsFunc(in.Spec.Taints, func(t v1.Taint) bool { return t.Key == autoscalerTaint }),
	}
	for _, kind := range []v1.NodeAddressType{v1.NodeInternalIP, v1.NodeExternalIP} {
		for _, address := range in.Status.Addresses {
			a, ok := model.ParseAddr(address.Address)
			if !ok || address.Type != kind {
				continue
			}
			n.Addresses = append(n.Addresses, a)
			if !hasFamily(n.IPs, model.FamilyOf(a)) {
				n.IPs = append(n.IPs, a)
			}
		}
	}

	cidrs := in.Spec.PodCIDRs
	if len(cidrs) == 0 {
		cidrs = []string{in.Spec.PodCIDR}
	}
	var seen model.PerFamily[bool]
	for _, p := range model.ParsePrefixes(cidrs) {
		if family := model.FamilyOf(p.Addr()); !seen[family] {
			seen[family] = true
			n.PodCIDRs = append(n.PodCIDRs, p)
		}
	}
	return n
}
