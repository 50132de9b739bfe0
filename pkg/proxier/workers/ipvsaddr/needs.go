package ipvsaddr

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// network is how the host is connected, leaving out what we have added.
type network struct {
	// routes holds the destinations of the main routing table. The value is false for a route that leads nowhere,
	// such as a blackhole.
	routes map[netip.Prefix]bool
	// lengths holds the prefix lengths that occur in routes, longest first.
	lengths model.PerFamily[[]int]
	// own holds the host's addresses.
	own []hostAddress
	// taken holds the addresses that are known to be a machine's: the host's, its gateways' and its neighbours'.
	taken map[netip.Addr]bool
	// ours holds our routes, each with its source.
	ours map[netip.Addr]netip.Addr
}

type hostAddress struct {
	netip.Prefix
	link int
}

// needs sorts the Service addresses. routed have no route, and need one of ours. bound must go on kube-ipvs0, so
// that the node answers ARP for them. taken belong to a real machine, and must not.
func (n *network) needs(
	services []*ruleset.ServiceRules, answerARP bool,
) (routed map[netip.Addr]bool, bound []netip.Addr, taken map[netip.Addr]bool) {
	routed, taken = map[netip.Addr]bool{}, map[netip.Addr]bool{}
	toBind := map[netip.Addr]bool{}
	for _, service := range services {
		for i := range service.Frontends {
			switch f := &service.Frontends[i]; {
			case f.IsNodePort():
			case !n.isOwn(f.Addr) && !n.reaches(f.Addr):
				routed[f.Addr] = true
			// Binding another machine's address, as IPVS does, would cut this node off from that machine.
			case n.taken[f.Addr]:
				taken[f.Addr] = true
			// Linux answers IPv6 neighbour discovery only on the link that has the address. So IPv6 addresses on
			// kube-ipvs0 get no answer under kube-proxy either.
			case answerARP && f.Kind != plan.ClusterIP && f.Addr.Is4() && n.onLink(f.Addr):
				toBind[f.Addr] = true
			}
		}
	}
	return routed, slices.SortedFunc(maps.Keys(toBind), netip.Addr.Compare), taken
}

// reaches reports whether the longest route that matches addr leads anywhere.
func (n *network) reaches(addr netip.Addr) bool {
	for _, bits := range n.lengths[model.FamilyOf(addr)] {
		if forwards, found := n.routes[netip.PrefixFrom(addr, bits).Masked()]; found {
			return forwards
		}
	}
	return false
}

func (n *network) isOwn(addr netip.Addr) bool {
	return slices.ContainsFunc(n.own, func(a hostAddress) bool { return a.Addr() == addr })
}

func (n *network) onLink(addr netip.Addr) bool {
	return slices.ContainsFunc(n.own, func(a hostAddress) bool { return a.Contains(addr) })
}

// source returns the source address for our routes. It prefers the Node's IP, because pods on other nodes can
// reply to that. Otherwise it takes any address of the family.
func (n *network) source(family model.Family, nodeIP netip.Addr) (hostAddress, bool) {
	i := slices.IndexFunc(n.own, func(a hostAddress) bool { return a.Addr() == nodeIP })
	if i < 0 {
		i = slices.IndexFunc(n.own, func(a hostAddress) bool { return model.FamilyOf(a.Addr()) == family })
	}
	if i < 0 {
		return hostAddress{}, false
	}
	return n.own[i], true
}
