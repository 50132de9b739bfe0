package deadnodes

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// maxRegulars bounds each of the two generations of [regulars].
const maxRegulars = 1 << 13

// visit is a client and an endpoint, with all that a NetworkPolicy can match on: addresses, protocol and destination port.
type visit struct {
	client   netip.Addr
	endpoint netip.AddrPort
	protocol model.Protocol
}

// regulars remembers the latest visits that were answered. A client that was never answered may be one that
// a NetworkPolicy denies, so its wait proves nothing. When recent is full it replaces older, which bounds the memory.
type regulars struct{ recent, older map[visit]bool }

func (r *regulars) add(v visit) {
	if r.recent == nil || len(r.recent) >= maxRegulars {
		r.recent, r.older = map[visit]bool{}, r.recent
	}
	r.recent[v] = true
}

// take reports whether a visit used to be answered, and forgets it. A new NetworkPolicy may be why it has no
// answer now, and then it must not count against the node in later checks.
func (r *regulars) take(v visit) bool {
	was := r.recent[v] || r.older[v]
	delete(r.recent, v)
	delete(r.older, v)
	return was
}

// noteMissed records an unanswered connection, if it is evidence that its endpoint has fallen silent. That is so if
// the client is one of the [regulars]. It is also so for any client of an endpoint at the node's own address,
// since NetworkPolicies do not cover host-network pods.
func (p *peer) noteMissed(s suspicion) {
	if !s.regular && !slices.Contains(p.addresses, s.addr) {
		return
	}
	if p.missed == nil {
		p.missed = map[string]attempt{}
	}
	p.missed[s.service.Namespace] = s.attempt
}

// answeringPods returns the pods that answered the last call, and are still endpoints.
func (p *peer) answeringPods() []endpoint {
	return slices.DeleteFunc(slices.Clone(p.answering), func(pod endpoint) bool { return !hasAddr(p.endpoints, pod.addr) })
}

// podsFellSilent reports whether a silent node has pods that used to answer our probes or a client. If it has none,
// the pods may always have been behind a NetworkPolicy, and a new firewall on the node would explain the rest.
// missed has the namespaces in which a client is still waiting.
func (p *peer) podsFellSilent(missed []string) bool {
	namespaces := map[string]bool{}
	for _, pod := range p.answeringPods() {
		namespaces[pod.service.Namespace] = true
	}
	for _, namespace := range missed {
		namespaces[namespace] = true
	}
	if p.known.Port() == ping {
		return len(namespaces) > 0
	}
	// The node is known only at a TCP port. A tenant can take that port with a hostPort and stay silent there, and
	// can silence its own pods too. So one namespace is enough only if no other has endpoints on the node.
	stranger := func(e endpoint) bool { return !namespaces[e.service.Namespace] }
	return len(namespaces) > 1 || len(namespaces) == 1 && !slices.ContainsFunc(p.endpoints, stranger)
}
