package proxier

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// Host is what the rules depend on that neither the cluster nor the
// configuration says.
type Host struct {
	Families     model.PerFamily[bool]
	TCPBeLiberal bool
}

// Facts is everything besides the Services that shapes the rules.
type Facts struct {
	Mode     options.Mode
	Node     plan.Node
	Settings *ruleset.Settings
}

// LoopbackOrigin says whose pool serves localhost NodePorts. kube-proxy's
// iptables mode counts such a client as the node, and its relay as an outsider.
func (f Facts) LoopbackOrigin() plan.Origin {
	if f.Mode == options.ModeIPTables {
		return plan.FromNode
	}
	return plan.FromOutside
}

// gatherFacts combines the configuration with the Node, which may be nil.
func gatherFacts(o options.Proxy, host Host, node *model.Node, serviceCIDRs []netip.Prefix) Facts {
	if node == nil {
		node = new(model.Node)
	}
	n := plan.Node{
		Name: o.NodeName, Zone: node.Zone, Families: host.Families,
		ExternalIPs: o.ExternalIPs, DefaultBalance: o.DefaultBalance, CountAll: o.ServiceMetrics,
	}
	for _, ip := range append(slices.Clip(node.IPs), o.BindAddress) {
		if ip.IsValid() {
			n.IPs[model.FamilyOf(ip)] = ip
		}
	}

	s := &ruleset.Settings{
		Families: host.Families, MasqueradeAll: o.MasqueradeAll, MasqueradeBit: o.MasqueradeBit,
		NodePorts: slices.Clone(o.NodePorts.CIDRs), ServiceCIDRs: serviceCIDRs,
		DropInvalid: o.Mode == options.ModeIPTables && !host.TCPBeLiberal,
	}
	for _, family := range model.Families {
		s.Localhost[family] = o.NodePorts.Localhost[family] && host.Families[family]
		if ip := n.IPs[family]; o.NodePorts.Primary && ip.IsValid() {
			s.NodePorts = append(s.NodePorts, netip.PrefixFrom(ip, ip.BitLen()))
		}
	}
	var podCIDRs []netip.Prefix
	switch o.DetectLocal {
	case options.DetectClusterCIDR:
		podCIDRs = o.ClusterCIDRs
	case options.DetectNodeCIDR:
		podCIDRs = node.PodCIDRs
	default:
		s.PodInterface, s.PodInterfaceIsPrefix = o.PodInterface, o.DetectLocal == options.DetectInterfaceNamePrefix
	}
	for _, cidr := range podCIDRs {
		s.PodCIDR[model.FamilyOf(cidr.Addr())] = cidr
	}
	return Facts{Mode: o.Mode, Node: n, Settings: s}
}

// healthAddresses returns where healthCheckNodePorts listen.
func healthAddresses(s *ruleset.Settings, host []netip.Addr) (addresses model.PerFamily[[]netip.Addr]) {
	for _, p := range s.NodePorts {
		family := model.FamilyOf(p.Addr())
		switch {
		case !s.Families[family]:
		case p.Bits() == 0:
			addresses[family] = append(addresses[family], family.Unspecified())
		default:
			addresses[family] = append(addresses[family], slices.DeleteFunc(slices.Clone(host), func(a netip.Addr) bool { return !p.Contains(a) })...)
		}
	}
	for family := range addresses {
		slices.SortFunc(addresses[family], netip.Addr.Compare)
		addresses[family] = slices.Compact(addresses[family])
	}
	return addresses
}

// withoutNodePorts lists the running families in which no address has NodePorts.
func withoutNodePorts(s *ruleset.Settings) []model.Family {
	return slices.DeleteFunc(running(s.Families), func(family model.Family) bool {
		return slices.ContainsFunc(s.NodePorts, func(p netip.Prefix) bool { return model.FamilyOf(p.Addr()) == family })
	})
}

func running(families model.PerFamily[bool]) []model.Family {
	return slices.DeleteFunc(slices.Clone(model.Families[:]), func(f model.Family) bool { return !families[f] })
}
