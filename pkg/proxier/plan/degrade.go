package plan

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// The methods here give degraded plans, for a Service that cannot have its own.

// Closed returns p with load balancer addresses that admit nobody.
func (p *Plan) Closed() *Plan {
	closed := *p
	closed.Ports = slices.Clone(p.Ports)
	for i := range closed.Ports {
		closed.Ports[i].Sources = new(Sources)
	}
	return &closed
}

// IsPlain reports whether p does without affinity, hashing and counters.
func (p *Plan) IsPlain() bool { return p.Service.Affinity == 0 && !p.Hashed && !p.Counted }

// Plain returns p without affinity, hashing and counters.
func (p *Plan) Plain() *Plan {
	plain, svc := *p, *p.Service
	svc.Affinity = 0
	plain.Service, plain.Hashed, plain.Counted = &svc, false, false
	return &plain
}

// WithoutHashing returns p for a kernel that cannot hash, which source hashing
// and affinity both need.
func (p *Plan) WithoutHashing(why model.Problem) *Plan {
	plain := p.Plain()
	plain.Counted, plain.Problems = p.Counted, append(slices.Clip(p.Problems), why)
	return plain
}

// Within returns p less the addresses and ports that now, a later version of its
// Service, does not have. They may belong to another Service already.
func (p *Plan) Within(now *model.Service) *Plan {
	addresses, ports := map[address]bool{}, map[model.ServicePort]bool{}
	byKind := map[Kind][]netip.Addr{ClusterIP: now.ClusterIPs, LoadBalancer: now.LoadBalancerIPs, ExternalIP: now.ExternalIPs}
	for kind, list := range byKind {
		for _, a := range list {
			addresses[address{a, kind}] = true
		}
	}
	for _, port := range now.Ports {
		ports[model.ServicePort{Protocol: port.Protocol, Port: port.Port}] = true
		ports[model.ServicePort{Protocol: port.Protocol, NodePort: port.NodePort}] = true
	}
	gone := func(f Frontend) bool {
		if f.Kind == NodePort {
			return !ports[model.ServicePort{Protocol: f.Protocol, NodePort: f.Port}]
		}
		// An externalIP that became a load balancer address would escape its source ranges.
		promoted := f.Kind == ExternalIP && addresses[address{f.Addr, LoadBalancer}]
		return promoted || !addresses[address{f.Addr, f.Kind}] || !ports[model.ServicePort{Protocol: f.Protocol, Port: f.Port}]
	}

	kept, svc := *p, *p.Service
	svc.ClusterIPs = now.ClusterIPs
	if svc.HealthCheckNodePort != now.HealthCheckNodePort {
		svc.HealthCheckNodePort = 0
	}
	kept.Service, kept.Ports = &svc, nil
	for _, port := range p.Ports {
		// A port goes with its ClusterIP, which comes first.
		if !gone(port.Frontends[0]) {
			port.Frontends = slices.DeleteFunc(slices.Clone(port.Frontends), gone)
			kept.Ports = append(kept.Ports, port)
		}
	}
	return &kept
}

// WithoutRules returns p with no rules at all.
func (p *Plan) WithoutRules() *Plan { return &Plan{Service: p.Service, Problems: p.Problems} }
