package deadnodes

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// maxRegulars bounds each of the two generations of [regulars].
const maxRegulars = 1 << 13

// visit is a client's way to an endpoint, in as much detail as a NetworkPolicy can tell.
type visit struct {
	client   netip.Addr
	endpoint netip.AddrPort
	protocol model.Protocol
}

// regulars remembers the latest visits that were answered. Any other client may be
// one that a policy denies, so that its wait proves nothing.
type regulars struct{ recent, older map[visit]bool }

func (r *regulars) add(v visit) {
	if r.recent == nil || len(r.recent) >= maxRegulars {
		r.recent, r.older = map[visit]bool{}, r.recent
	}
	r.recent[v] = true
}

// take reports whether a visit used to be answered. It says so only once, since
// the cause of its silence may be a new policy.
func (r *regulars) take(v visit) bool {
	was := r.recent[v] || r.older[v]
	delete(r.recent, v)
	delete(r.older, v)
	return was
}

// noteMissed records a client whose silence counts. No NetworkPolicy applies at
// a node's own address, so there any client's does.
func (p *peer) noteMissed(s suspicion) {
	if !s.regular && !slices.Contains(p.addresses, s.addr) {
		return
	}
	if p.missed == nil {
		p.missed = map[string]attempt{}
	}
	p.missed[s.service.Namespace] = s.attempt
}

// answeringPods returns the pods that are known to answer probes, and still in service.
func (p *peer) answeringPods() []endpoint {
	return slices.DeleteFunc(slices.Clone(p.answering), func(pod endpoint) bool { return !hasAddr(p.endpoints, pod.addr) })
}

// podsFellSilent reports, of a node from which nothing was heard, whether that is
// news for its pods too. If not, a new firewall on the node would explain it all.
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
	// A tenant can silence its own pods and, with a hostPort, the node's port too.
	// That must not cost another tenant the node.
	stranger := func(e endpoint) bool { return !namespaces[e.service.Namespace] }
	return len(namespaces) > 1 || len(namespaces) == 1 && !slices.ContainsFunc(p.endpoints, stranger)
}
