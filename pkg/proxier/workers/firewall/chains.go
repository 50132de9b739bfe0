package firewall

import (
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// The chains' names and the jumps' comments are exactly kube-proxy's. So its rules
// turn into ours with no gap, and after a rollback it takes the chains for its own.
const (
	// ForwardChain, in table filter, accepts Service traffic.
	ForwardChain = "KUBE-FORWARD"
	// HealthChain, in table filter, accepts health checks.
	HealthChain = "KUBE-NODEPORTS"
	// MarkChain, in table nat, lets others such as the portmap plugin ask for masquerading.
	MarkChain = "KUBE-MARK-MASQ"
	// GuardChain, in table filter, keeps neighbours from loopback. kubelet writes it too.
	GuardChain = "KUBE-FIREWALL"

	// hintChain is how kubelet tells which back end the host uses:
	// https://github.com/kubernetes-sigs/iptables-wrappers
	hintChain = "KUBE-IPTABLES-HINT"
)

// policy is what one family's chains hold.
type policy struct {
	dropInvalid bool
	// mark asks for masquerading. nextMark, if set, is about to replace it.
	mark, nextMark uint32
	healthPorts    []uint16
	// unmarked are the frontends whose traffic is accepted though it has no mark.
	unmarked []model.Frontend
}

func accept(comment string, match iptables.Match) iptables.Rule {
	return iptables.Rule{Match: match, Comment: comment, Target: iptables.Accept}
}

func (p policy) forwardChain() iptables.OwnedChain {
	const comment = "kubernetes forwarding rules"
	// This comes first, unlike in kube-proxy's chain, because nearly every packet matches it.
	established := iptables.Match{States: iptables.Related | iptables.Established}
	rules := []iptables.Rule{accept("kubernetes forwarding conntrack rule", established)}
	if p.dropInvalid {
		// An invalid reply is not translated back, so it would draw a reset:
		// https://github.com/kubernetes/kubernetes/issues/74839
		rules = append(rules, iptables.Rule{Match: iptables.Match{States: iptables.Invalid}, Target: iptables.Drop})
	}
	rules = append(rules, accept(comment, iptables.Match{Mark: p.mark}))
	if p.nextMark != 0 && p.nextMark != p.mark {
		rules = append(rules, accept(comment, iptables.Match{Mark: p.nextMark}))
	}
	for _, frontend := range p.unmarked {
		rules = append(rules, accept("", iptables.Match{States: iptables.DNAT, Original: frontend}))
	}
	return iptables.OwnedChain{Name: ForwardChain, Rules: rules, Hooks: []string{iptables.Forward}, JumpComment: comment}
}

func (p policy) healthChain() iptables.OwnedChain {
	chain := iptables.OwnedChain{
		Name: HealthChain, Hooks: []string{iptables.Input}, JumpComment: "kubernetes health check service ports",
	}
	for _, port := range p.healthPorts {
		chain.Rules = append(chain.Rules, accept("health check node port", iptables.Match{TCPPort: port}))
	}
	return chain
}

func (p policy) markChain() iptables.OwnedChain {
	return iptables.OwnedChain{Name: MarkChain, Rules: []iptables.Rule{{Target: iptables.SetMark, Bits: p.mark}}}
}

// removeMarkChain leaves the chain intact for as long as another rule jumps to it.
func removeMarkChain(t iptables.Table) []iptables.Change {
	if t.Chains[MarkChain].References > 0 {
		return nil
	}
	return policy{}.markChain().Remove(t)
}

var loopback = model.Loopback[model.IPv4]

// guard closes the hole that route_localnet opens. It must stay the very rule that
// kubelet writes: https://github.com/kubernetes/kubernetes/issues/90259
var guard = iptables.OwnedChain{
	Name:  GuardChain,
	Hooks: []string{iptables.Input, iptables.Output},
	Rules: []iptables.Rule{{
		Comment: "block incoming localnet connections",
		Match: iptables.Match{
			Source: loopback, NotSource: true, Destination: loopback,
			States: iptables.Related | iptables.Established | iptables.DNAT, NotStates: true,
		},
		Target: iptables.Drop,
	}},
}

// relevantChains lists all that the decisions here look at, by table.
var relevantChains = map[string][]string{
	iptables.Filter: {iptables.Input, iptables.Forward, iptables.Output, ForwardChain, HealthChain, GuardChain},
	iptables.NAT:    {MarkChain},
	iptables.Mangle: {hintChain},
}

// tables holds the relevant chains of every table.
type tables map[iptables.ID]iptables.Table

func (s tables) table(backend iptables.Backend, family model.Family, name string) iptables.Table {
	return s[iptables.ID{Backend: backend, Family: family, Name: name}]
}

// holder returns the first back end that has a chain in either family.
func (s tables) holder(table, chain string) (iptables.Backend, bool) {
	for _, backend := range iptables.Backends {
		for _, family := range model.Families {
			if s.table(backend, family, table).Has(chain) {
				return backend, true
			}
		}
	}
	return iptables.NFT, false
}

// home returns the back end that kube-proxy would use: kubelet's. Until kubelet
// has said, it is the one that has the chains already, or else iptables-nft.
func (s tables) home() (backend iptables.Backend, hinted bool) {
	backend, hinted = s.holder(iptables.Mangle, hintChain)
	if !hinted {
		backend, _ = s.holder(iptables.Filter, ForwardChain)
	}
	return backend, hinted
}

// firewalled reports whether anyone but Kubernetes filters in a built-in chain.
func firewalled(filter iptables.Table, hook string) bool {
	chain := filter.Chains[hook]
	foreign := func(r iptables.Rule) bool { return !strings.HasPrefix(r.Chain, "KUBE-") }
	return chain.DropPolicy || slices.ContainsFunc(chain.Rules, foreign)
}

// edit is a plan for one table.
type edit struct {
	table iptables.ID
	plan  iptables.Plan
}

// keep decides where a family's chains go. They are always at home. A packet must
// pass both back ends, so they are also in the other one while it has a firewall.
func (s tables) keep(family model.Family, p policy) (edits []edit) {
	home, hinted := s.home()
	// An exception that is put before KUBE-FORWARD holds only in its own back end,
	// so invalid packets are dropped in just one: where the exceptions can be.
	dropper := home
	for _, backend := range iptables.Backends {
		if !firewalled(s.table(dropper, family, iptables.Filter), iptables.Forward) &&
			firewalled(s.table(backend, family, iptables.Filter), iptables.Forward) {
			dropper = backend
		}
	}

	for _, backend := range iptables.Backends {
		filter := iptables.ID{Backend: backend, Family: family, Name: iptables.Filter}
		here := p
		here.dropInvalid = p.dropInvalid && backend == dropper
		if backend == home || firewalled(s[filter], iptables.Forward) || firewalled(s[filter], iptables.Input) {
			edits = append(edits, edit{filter, here.forwardChain().Ensure}, edit{filter, here.healthChain().Ensure})
		} else {
			edits = append(edits, edit{filter, here.forwardChain().Remove}, edit{filter, here.healthChain().Remove})
		}

		// Plugins use the host's back end. Without the hint, it may be any that is in use.
		nat := iptables.ID{Backend: backend, Family: family, Name: iptables.NAT}
		inUse := s[nat].Exists || s[filter].Exists
		if backend == home || s[nat].Has(MarkChain) || !hinted && inUse {
			edits = append(edits, edit{nat, p.markChain().Ensure})
		}
	}
	return edits
}

// remove takes a family's chains out of both back ends, but for the guard.
func remove(family model.Family) (edits []edit) {
	for _, backend := range iptables.Backends {
		filter := iptables.ID{Backend: backend, Family: family, Name: iptables.Filter}
		nat := iptables.ID{Backend: backend, Family: family, Name: iptables.NAT}
		edits = append(edits,
			edit{filter, policy{}.forwardChain().Remove}, edit{filter, policy{}.healthChain().Remove},
			edit{nat, removeMarkChain})
	}
	return edits
}

// keepGuard needs only one back end, since a drop in either is final.
func (s tables) keepGuard() edit {
	home, _ := s.home()
	return edit{iptables.ID{Backend: home, Family: model.IPv4, Name: iptables.Filter}, guard.Ensure}
}
