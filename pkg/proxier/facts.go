package proxier

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// HostFeatures holds the facts about the host that the rules depend on.
type HostFeatures struct {
	Families     model.PerFamily[bool]
	TCPBeLiberal bool
	// NoRawSockets is set if the daemon cannot open the raw sockets with which it retries a refused connection.
	NoRawSockets bool

	// The loop fills in the missing kernel modules and the host's addresses.
	lacks     []ruleset.Lack
	addresses []netip.Addr
}

// Facts is everything besides the Services that shapes the rules.
type Facts struct {
	Node     plan.Node
	Settings *ruleset.Settings
}

// GatherFacts combines the configuration with the Node, which may be nil.
func GatherFacts(o options.Proxy, host HostFeatures, node *model.Node, serviceCIDRs []netip.Prefix) Facts {
	if node == nil {
		node = new(model.Node)
	}
	n := plan.Node{
		Name: o.NodeName, Zone: node.Zone,
		ExternalIPs: o.ExternalIPs, DefaultBalance: o.DefaultBalance, CountAll: o.ServiceMetrics,
	}
	// The bind address comes last, so that it replaces the Node's IP of its family.
	for _, ip := range append(slices.Clip(node.IPs), o.BindAddress) {
		if ip.IsValid() {
			n.IPs[model.FamilyOf(ip)] = ip
		}
	}

	s := &ruleset.Settings{
		Families: host.Families, MasqueradeAll: o.MasqueradeAll, MasqueradeBit: o.MasqueradeBit,
		NodePorts: slices.Clone(o.NodePorts.CIDRs), ServiceCIDRs: serviceCIDRs,
		Behavior: o.Behavior, RouteLocalnet: o.NodePorts.RouteLocalnet,
		Sample: o.AvoidDeadNodes, Retry: o.RetryRefused && !host.NoRawSockets,
	}
	s.DoWithout(host.lacks)
	n.Families, n.NoHash = s.Families, s.NoHash
	for _, addr := range host.addresses {
		if s.NoFIB[model.FamilyOf(addr)] {
			s.LocalAddresses = append(s.LocalAddresses, addr)
		}
	}
	s.DropInvalid = s.DropInvalid && !host.TCPBeLiberal
	for _, family := range model.Families {
		s.Relay[family] = o.NodePorts.Relay[family] && s.Families[family]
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
	for _, cidr := range node.PodCIDRs {
		s.NodeCIDR[model.FamilyOf(cidr.Addr())] = cidr
	}
	for _, cidr := range podCIDRs {
		s.PodCIDR[model.FamilyOf(cidr.Addr())] = cidr
	}
	return Facts{Node: n, Settings: s}
}
