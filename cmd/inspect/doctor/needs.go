package doctor

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// Needs is what a proxy with some configuration and objects asks of its node.
type Needs struct {
	Mode      options.Mode
	Conntrack options.Conntrack
	Settings  *ruleset.Settings
	// Families holds those that pods or Services are known to use.
	Families model.PerFamily[bool]
	Ports    []Port
	// OthersIPVS holds the IPVS services that are not kube-proxy's.
	OthersIPVS []netip.Prefix
}

// Port is a TCP port that nothing else should listen on.
type Port struct {
	Use    Use
	Number uint16
	// Addr is set for the proxy's own servers, and Service for the other ports,
	// which are on the NodePort addresses.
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

// NeedsOf works out the needs of a daemon or a preview.
func NeedsOf(o *options.Options, view *proxier.View) Needs {
	n := Needs{Mode: o.Proxy.Mode, Conntrack: o.Conntrack, Settings: view.Facts().Settings, OthersIPVS: o.IPVSExcludeCIDRs}
	for _, family := range model.Families {
		n.Families[family] = n.Settings.PodCIDR[family].IsValid()
	}
	for use, addr := range map[Use]netip.AddrPort{HealthServer: o.HealthzAddress, MetricsServer: o.MetricsAddress} {
		if addr.IsValid() {
			n.Ports = append(n.Ports, Port{Use: use, Number: addr.Port(), Addr: addr.Addr()})
		}
	}
	for _, p := range view.Programs() {
		svc := p.Plan.Service
		for i := range p.Routes {
			r := &p.Routes[i]
			if n.Families[r.Family()] = true; r.IsNodePort() && r.Protocol == model.TCP {
				n.Ports = append(n.Ports, Port{Use: NodePort, Number: r.Frontend.Port, Service: svc.Name})
			}
		}
		if svc.HealthCheckNodePort != 0 && len(p.Routes) > 0 {
			n.Ports = append(n.Ports, Port{Use: ServiceHealth, Number: svc.HealthCheckNodePort, Service: svc.Name})
		}
	}
	slices.SortFunc(n.Ports, func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.Number, b.Number), cmp.Compare(a.Use, b.Use), a.Service.Compare(b.Service))
	})
	n.Ports = slices.Compact(n.Ports)
	return n
}

// clashes reports whether a socket that listens on addr, with p's number, is in p's way.
func (n Needs) clashes(p Port, addr netip.Addr) bool {
	switch {
	case p.Addr.IsUnspecified(), addr == netip.IPv6Unspecified(): // these may cover both families
		return true
	case p.Addr.IsValid():
		return addr == p.Addr || addr.IsUnspecified() && p.Addr.Is4()
	case addr.IsLoopback() && p.Use == NodePort:
		return n.Settings.Relay[model.FamilyOf(addr)]
	}
	return addr.IsUnspecified() || slices.ContainsFunc(n.Settings.NodePorts, func(r netip.Prefix) bool { return r.Contains(addr) })
}
