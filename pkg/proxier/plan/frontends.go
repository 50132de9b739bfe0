package plan

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Kind says which field of a Service a frontend comes from. If two Services ask for one frontend, the lower kind
// wins.
type Kind uint8

// The kinds of frontend.
const (
	ClusterIP Kind = iota
	LoadBalancer
	ExternalIP
	NodePort
)

func (k Kind) String() string {
	return [...]string{"ClusterIP", "LoadBalancer", "ExternalIP", "NodePort"}[k]
}

// Frontend is one destination of a Service port.
type Frontend struct {
	model.Frontend
	Kind Kind
	// Local is set when the traffic policy that applies to Kind is Local.
	Local bool
}

// Key returns the address, protocol and port by which the rules find f.
func (f Frontend) Key() model.Frontend { return f.Frontend }

// Origin is where a connection comes from, as the rules can tell.
type Origin uint8

// The origins. The rules can recognise a pod only if --detect-local-mode gives them a way to.
const (
	FromPod Origin = iota
	FromNode
	FromOutside
)

func (o Origin) String() string { return [...]string{"pod", "node", "outside"}[o] }

// Pool returns the pool that serves connections to f from origin. externalTrafficPolicy: Local exists to preserve the
// address of a client outside the cluster, so pods and the node itself still get the Cluster pool.
func (f Frontend) Pool(origin Origin) Pool {
	if f.Local && (f.Kind == ClusterIP || origin == FromOutside) {
		return LocalPool
	}
	return ClusterPool
}

func (port *Port) isExternal() bool {
	return slices.ContainsFunc(port.Frontends, func(f Frontend) bool { return f.Kind != ClusterIP })
}

// Sources lists the clients that may connect. An empty list admits nobody.
type Sources struct {
	// Allowed is sorted, and no two entries overlap.
	Allowed []netip.Prefix
}

// Admits reports whether client may connect. A nil Sources admits everybody.
func (s *Sources) Admits(client netip.Addr) bool {
	return s == nil || slices.ContainsFunc(s.Allowed, func(p netip.Prefix) bool { return p.Contains(client) })
}

type address struct {
	addr netip.Addr
	kind Kind
}

// addresses lists the Service's addresses in clusterIP's family. One that is in several fields is listed once, with
// the lowest kind.
func (b *builder) addresses(clusterIP netip.Addr) []address {
	var list []address
	add := func(kind Kind, field string, addrs ...netip.Addr) {
		for _, a := range addrs {
			if a.Is4() != clusterIP.Is4() || slices.ContainsFunc(list, func(b address) bool { return b.addr == a }) {
				continue
			}
			if what := unusable(a, kind); what != "" {
				b.add(model.Problem{Reason: ReasonUnusableAddress, Addr: a,
					Message: fmt.Sprintf("%s: %s is %s, and gets no rules", field, a, what)})
				continue
			}
			if len(list) == b.maxAddresses() {
				b.problem(ReasonOverLimit, "it has too many addresses for its ports, so only the first %d are served", len(list))
				return
			}
			list = append(list, address{a, kind})
		}
	}
	add(ClusterIP, "spec.clusterIPs", clusterIP)
	add(LoadBalancer, "status.loadBalancer.ingress", b.Service.LoadBalancerIPs...)
	if b.Node.ExternalIPs {
		add(ExternalIP, "spec.externalIPs", b.Service.ExternalIPs...)
	}
	return list
}

// unusable says what is wrong with an address, or returns "". Whoever can write a Service can set its externalIPs,
// and must not be able to capture the node's own traffic, such as that to a link-local metadata server. Load balancer
// addresses are checked less: they come from a controller, and desktop clusters do use loopback there.
func unusable(a netip.Addr, kind Kind) string {
	switch {
	case a.IsUnspecified():
		return "the unspecified address"
	case kind != ExternalIP:
		return ""
	case a.IsLoopback():
		return "a loopback address"
	case a.IsMulticast():
		return "a multicast address"
	case a.IsLinkLocalUnicast():
		return "a link-local address"
	}
	return ""
}

func (port *Port) addFrontends(addresses []address, svc *model.Service) {
	add := func(a address, number uint16) {
		local := svc.ExternalLocal
		if a.kind == ClusterIP {
			local = svc.InternalLocal
		}
		port.Frontends = append(port.Frontends,
			Frontend{model.Frontend{Addr: a.addr, Port: number, Protocol: port.Protocol}, a.kind, local})
	}
	for _, a := range addresses {
		add(a, port.Port)
	}
	if port.NodePort != 0 {
		add(address{port.Family.Unspecified(), NodePort}, port.NodePort)
	}
}

// sources turns loadBalancerSourceRanges into one family's list. It returns nil if everybody is admitted.
//
// A family for which the Service lists no range admits nobody, unless the other family has a /0. The owner then
// evidently wants no restriction.
func (b *builder) sources(family model.Family, addresses []address) *Sources {
	svc := b.Service
	var own []netip.Prefix
	for _, a := range addresses {
		if a.kind == LoadBalancer {
			own = append(own, netip.PrefixFrom(a.addr, a.addr.BitLen()))
		}
	}
	if !svc.Restricted || len(own) == 0 {
		return nil
	}

	s, anyOpen := new(Sources), false
	for _, r := range svc.SourceRanges {
		anyOpen = anyOpen || r.Bits() == 0
		if model.FamilyOf(r.Addr()) == family {
			s.Allowed = append(s.Allowed, r)
		}
	}
	switch {
	case len(s.Allowed) == 0 && anyOpen:
		return nil
	case len(s.Allowed) == 0:
		b.problem(ReasonFamilyClosed,
			"spec.loadBalancerSourceRanges has no %s range, so load balancer address %s admits nobody", family, own[0].Addr())
	case s.Admits(b.Node.IPs[family]):
		// The ranges admit the node. But if the load balancer's address is on one of the node's interfaces, the
		// node's own connections to it have that address as their source. So it is admitted too, as under kube-proxy.
		s.Allowed = append(s.Allowed, own...)
	}
	s.Allowed = disjoint(s.Allowed)
	if len(s.Allowed) > 0 && s.Allowed[0].Bits() == 0 {
		return nil
	}
	if limit := b.maxRanges(len(own)); len(s.Allowed) > limit {
		b.problem(ReasonOverLimit,
			"it has too many source ranges for its addresses and ports, so only the first %d are admitted", limit)
		s.Allowed = s.Allowed[:limit]
	}
	return s
}

// disjoint sorts prefixes, and drops those inside another.
func disjoint(prefixes []netip.Prefix) []netip.Prefix {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	var kept []netip.Prefix
	for _, p := range prefixes {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(p) {
			kept = append(kept, p)
		}
	}
	return kept
}
