package doctor

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// Needs is what a proxy with some configuration and objects asks of its node.
type Needs struct {
	Conntrack options.Conntrack
	Settings  *ruleset.Settings
	// Families holds those that pods or Services are known to use.
	Families model.PerFamily[bool]
	Ports    []Port
	// OthersIPVS holds the IPVS services that are not kube-proxy's.
	OthersIPVS []netip.Prefix

	NodeName string
	// HasObjects is set if there were objects to read. Otherwise the fields below are empty.
	HasObjects bool
	// Node is nil if there is none of that name, or if NodeErr says why it could not be fetched.
	Node    *model.Node
	NodeErr string
	// NeedsNode is set if a missing Node is a fault. It always is in a cluster. With manifests, it is only if some
	// endpoint names a node.
	NeedsNode bool
	// LocalPods holds the addresses of the endpoints on this node, and ClusterIPs those of all Services.
	LocalPods, ClusterIPs []netip.Addr
}

// Port is a TCP port that nothing else should listen on.
type Port struct {
	Use    Use
	Number uint16
	// Addr is set for the proxy's health and metrics servers. Service is set for a NodePort or healthCheckNodePort,
	// which is needed on all NodePort addresses.
	Addr    netip.Addr
	Service model.Name
}

// Use is the field that asks for a port.
type Use string

// The uses.
const (
	HealthServer  Use = "healthzBindAddress"
	MetricsServer Use = "metricsBindAddress"
	ServiceHealth Use = "spec.healthCheckNodePort"
	NodePort      Use = "spec.ports[].nodePort"
)

// Objects gives access to the Services and Nodes that a daemon has, or that the command has loaded itself.
type Objects struct {
	View *proxier.View
	// Node fetches a Node, or returns nil if there is none.
	Node func(ctx context.Context, name string) (*model.Node, error)
}

// NeedsOf works out the needs of a configuration. objects may be nil.
func NeedsOf(ctx context.Context, o *options.Options, objects *Objects) Needs {
	n := Needs{Conntrack: o.Conntrack, OthersIPVS: o.IPVSExcludeCIDRs, NodeName: o.Proxy.NodeName}
	for use, addr := range map[Use]netip.AddrPort{HealthServer: o.HealthzAddress, MetricsServer: o.MetricsAddress} {
		if addr.IsValid() {
			n.Ports = append(n.Ports, Port{Use: use, Number: addr.Port(), Addr: addr.Addr()})
		}
	}
	if objects == nil {
		n.Settings = proxier.GatherFacts(o.Proxy, proxier.AnyHost, nil, nil).Settings
	} else {
		n.Settings, n.HasObjects, n.NeedsNode = objects.View.Host().Settings, true, len(o.FromFiles) == 0
		n.addServices(objects.View)
		n.addNode(ctx, objects)
	}
	for _, family := range model.Families {
		n.Families[family] = n.Families[family] || n.Settings.PodCIDR[family].IsValid()
	}
	slices.SortFunc(n.Ports, func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.Number, b.Number), cmp.Compare(a.Use, b.Use), a.Service.Compare(b.Service))
	})
	n.Ports = slices.Compact(n.Ports)
	return n
}

func (n *Needs) addNode(ctx context.Context, objects *Objects) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	node, err := objects.Node(ctx, n.NodeName)
	if err != nil {
		n.NodeErr = err.Error()
	}
	n.Node = node
}

func (n *Needs) addServices(view *proxier.View) {
	for _, p := range view.Services() {
		svc := p.Plan.Service
		n.ClusterIPs = append(n.ClusterIPs, svc.ClusterIPs...)
		for _, ip := range svc.ClusterIPs {
			n.Families[model.FamilyOf(ip)] = true // with rules or without
		}
		for i := range p.Frontends {
			r := &p.Frontends[i]
			if r.IsNodePort() && r.Protocol == model.TCP {
				n.Ports = append(n.Ports, Port{Use: NodePort, Number: r.Frontend.Port, Service: svc.Name})
			}
		}
		if svc.HealthCheckNodePort != 0 && len(p.Frontends) > 0 {
			n.Ports = append(n.Ports, Port{Use: ServiceHealth, Number: svc.HealthCheckNodePort, Service: svc.Name})
		}
		for _, slice := range view.Inspect(svc.Name).Slices {
			for _, e := range slice.Endpoints {
				n.NeedsNode = n.NeedsNode || e.Node != ""
				if e.Node == n.NodeName {
					n.LocalPods = append(n.LocalPods, e.Addr)
				}
			}
		}
	}
	slices.SortFunc(n.LocalPods, netip.Addr.Compare)
	n.LocalPods = slices.Compact(n.LocalPods)
}

// port returns the first port that has a use, or zero.
func (n Needs) port(use Use) uint16 {
	if i := slices.IndexFunc(n.Ports, func(p Port) bool { return p.Use == use }); i >= 0 {
		return n.Ports[i].Number
	}
	return 0
}

// healthPort returns a port that load balancers must reach, or zero.
func (n Needs) healthPort() uint16 { return cmp.Or(n.port(ServiceHealth), n.port(HealthServer)) }

// podCIDR returns the Node's, if it has one in that family.
func (n Needs) podCIDR(family model.Family) netip.Prefix {
	if n.Node != nil {
		for _, cidr := range n.Node.PodCIDRs {
			if model.FamilyOf(cidr.Addr()) == family {
				return cidr
			}
		}
	}
	return netip.Prefix{}
}

// somePod returns an address from this node's pod range, to test firewall rules with. It is zero if no range is known.
func (n Needs) somePod(family model.Family) netip.Addr {
	return cmp.Or(n.podCIDR(family), n.Settings.PodCIDR[family]).Addr().Next()
}

// clashes reports whether a socket that listens on addr, with the same port number as p, conflicts with p.
func (n Needs) clashes(p Port, addr netip.Addr) bool {
	switch {
	case p.Addr.IsUnspecified(), addr == netip.IPv6Unspecified(): // these may cover both families
		return true
	case p.Addr.IsValid():
		return addr == p.Addr || addr.IsUnspecified() && p.Addr.Is4()
	case p.Use == NodePort:
		family := model.FamilyOf(addr)
		relayed := n.Settings.Relay[family] && addr == model.Localhost[family]
		return addr.IsUnspecified() || n.Settings.AnswersNodePorts(addr) || relayed
	}
	return addr.IsUnspecified() || len(n.Settings.NodePortListenAddresses([]netip.Addr{addr})[model.FamilyOf(addr)]) > 0
}
