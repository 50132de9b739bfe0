package doctor

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// The checks in this file compare the configuration and the cluster's objects with the host.

func (e examination) hasAddress(addr netip.Addr) bool { return slices.Contains(e.Addresses, addr) }

func (e examination) node(f *findings) {
	const fix = "set --hostname-override to the name that kubectl get nodes shows for this machine"
	n := e.needs
	switch {
	case !n.HasObjects:
		f.add(Note, "give --kubeconfig or --from-files", "not checked: there are no objects to find Node %q in", n.NodeName)
	case n.NodeErr != "":
		f.add(Unknown, "see nftproxy status", "cannot tell whether there is a Node %q: %s", n.NodeName, n.NodeErr)
	case n.Node == nil && !n.NeedsNode:
		f.add(OK, "", "not needed: the manifests have no Node %q, and no endpoint names a node", n.NodeName)
	case n.Node == nil && len(n.LocalPods) > 0:
		f.add(Note, "add one, if the zone or the node's addresses matter",
			"there is no Node %q, though endpoints name it", n.NodeName)
	case n.Node == nil:
		f.add(Fail, fix,
			"there is no Node %q, so no endpoint counts as local, and Local traffic policies drop every connection", n.NodeName)
	case len(n.Node.IPs) > 0 && e.LinksErr == nil && !slices.ContainsFunc(n.Node.IPs, e.hasAddress):
		f.add(Warn, fix, "Node %q has the address %s, which this host has not; it may be another machine's",
			n.NodeName, n.Node.IPs[0])
	default:
		f.add(OK, "", "the Node exists, and is this host")
	}
}

// clusterCIDR checks that the configured range covers this node's pods. Some network plugins ignore the Node's
// spec.podCIDRs, so the addresses of real pods decide. If no pod is known, a mismatch with spec.podCIDRs is only a
// warning.
func (e examination) clusterCIDR(f *findings) {
	const (
		fix    = "set clusterCIDR to the range of all pods"
		effect = "so pods count as outside clients: they are masqueraded, and bound by Local traffic policies"
	)
	checked := false
	for _, family := range model.Families {
		cidr := e.needs.Settings.PodCIDR[family]
		if !cidr.IsValid() {
			continue
		}
		pods := slices.DeleteFunc(slices.Clone(e.needs.LocalPods), func(a netip.Addr) bool {
			return model.FamilyOf(a) != family || e.hasAddress(a)
		})
		own := e.needs.podCIDR(family)
		leftOut := own.IsValid() && (!cidr.Contains(own.Addr()) || cidr.Bits() > own.Bits())
		strays := slices.DeleteFunc(slices.Clone(pods), cidr.Contains)
		checked = checked || own.IsValid() || len(pods) > 0
		switch {
		case leftOut && slices.ContainsFunc(strays, own.Contains):
			f.add(Fail, fix, "%s leaves out this Node's pod CIDR %s, %s", cidr, own, effect)
		case leftOut && len(pods) == 0:
			f.add(Warn, fix+", unless the network plugin ignores spec.podCIDRs",
				"%s leaves out this Node's pod CIDR %s, %s", cidr, own, effect)
		case len(pods) > 0 && len(strays) == len(pods):
			f.add(Fail, fix, "%s leaves out this node's pods, such as %s, %s", cidr, pods[0], effect)
		}
	}
	switch cidrs := e.needs.Settings.PodCIDR; {
	case checked:
		f.otherwise("covers this node's pods")
	case cidrs[model.IPv4].IsValid() || cidrs[model.IPv6].IsValid():
		f.add(Note, "run doctor again when a Service has a pod on this node",
			"not checked: no pod CIDR or endpoint of this node is known")
	default:
		f.otherwise("not used")
	}
}

// routes checks that no ServiceCIDR overlaps a real network, and that the host has a route to the ClusterIPs.
func (e examination) routes(f *findings) {
	level, effect := Warn, "a Service that gets such an address hides the real host"
	if e.needs.Settings.StrictFilter {
		level, effect = Fail, "in nftables mode, connections to the hosts there are dropped"
	}
	for _, cidr := range e.needs.Settings.ServiceCIDRs {
		for _, n := range e.Networks {
			// A route leads to real hosts if it covers only a part of the ServiceCIDR, or is a wider network on a link.
			// Network plugins add routes to a whole ServiceCIDR or to single ClusterIPs on purpose, so those are no
			// fault.
			inside, onLink := n.Prefix.Bits() > cidr.Bits(), !n.Gateway.IsValid() && n.Prefix != cidr
			isClusterIP := n.Prefix.IsSingleIP() && slices.Contains(e.needs.ClusterIPs, n.Prefix.Addr())
			if n.Prefix.Overlaps(cidr) && (inside || onLink) && !isClusterIP && n.Interface != "lo" {
				f.add(level, "move the ServiceCIDR or that network, so that they do not overlap",
					"ServiceCIDR %s overlaps the route to %s on %s; %s", cidr, n.Prefix, n.Interface, effect)
			}
		}
	}
	for _, addr := range e.Unrouted {
		if e.needs.Settings.IPVS && !e.serving() {
			f.add(Note, "none: in ipvs mode nftproxy adds routes", "this host has no route to %s", addr)
		} else if e.Families[model.FamilyOf(addr)] {
			f.add(Fail, "add a default route, or a route to the ServiceCIDR by any interface",
				"this host has no route to %s, so its own connections to Services fail before any rule sees them", addr)
		}
	}
	f.unknown(e.NetworksErr)
	if len(e.needs.Settings.ServiceCIDRs) == 0 && len(f.list) == 0 {
		f.add(Note, "compare the cluster's Service range with ip route", "not checked: no ServiceCIDR is known")
	}
	f.otherwise("no ServiceCIDR overlaps a real network")
}
