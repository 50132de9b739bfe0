package firewall

import (
	"net/netip"
	"slices"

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
	// GateChain, in table nat, lets connections through to our rules. [model.Tag] gives the model.
	GateChain = "KUBE-SERVICES"
	// RefusalChain, in table filter, rejects and drops on behalf of our rules. Of the chains
	// that could, it is the one that kube-proxy rewrites in both iptables and ipvs modes.
	RefusalChain = "KUBE-PROXY-FIREWALL"
	// MasqueradeChain, in table nat, masquerades what has the mark.
	MasqueradeChain = "KUBE-POSTROUTING"
	// GuardChain, in table filter, keeps neighbours from loopback. kubelet writes it too.
	GuardChain = "KUBE-FIREWALL"
)

// PassedChain, in table nat of the back end that lacks the gate, is ours alone.
const PassedChain = "NFTPROXY-PASSED"

// policy is what one family's chains hold.
type policy struct {
	dropInvalid bool
	// mark asks for masquerading. nextMark, if set, is about to replace it.
	mark, nextMark uint32
	healthPorts    []uint16
	// unmarked are the frontends whose traffic is accepted though it has no mark.
	unmarked []model.Frontend
	// shielded are the addresses at which the node's own ports must not answer.
	shielded []netip.Addr
	// inherited says that the chains are in the back end that kube-proxy had them in.
	inherited bool
}

func accept(comment string, match iptables.Match) iptables.Rule {
	return iptables.Rule{Match: match, Comment: comment, Target: iptables.Accept}
}

// The comments of the gate. A later run learns from the second which back end to stay in.
const gateComment, inheritedGateComment = "nftproxy translates these", "nftproxy translates these, in kube-proxy's place"

func (p policy) gateChain() iptables.OwnedChain {
	comment := gateComment
	if p.inherited {
		comment = inheritedGateComment
	}
	return iptables.OwnedChain{
		Name: GateChain, Hooks: []string{iptables.Prerouting, iptables.Output}, JumpComment: "kubernetes service portals",
		Rules: []iptables.Rule{
			// It inverts bits, because nft lists a rule that sets the connection mark under a mask as one that does nothing.
			{Match: iptables.Match{Tag: model.TagServe}, Target: iptables.FlipConnMark, Bits: uint32(model.TagServe ^ model.TagPassed)},
			accept(comment, iptables.Match{Tag: model.TagPassed}),
			// A client outside the source ranges must not get in by a later rule, such as a hostPort's.
			accept("", iptables.Match{Tag: model.TagDrop}),
		},
	}
}

// passed keeps the other back end's NAT rules from a connection that has come through the gate. Of two
// nat tables the newer comes first, and kube-proxy's would have translated it before the older saw it.
var passed = iptables.OwnedChain{
	Name: PassedChain, Hooks: []string{iptables.Prerouting, iptables.Output}, JumpComment: gateComment,
	Rules: []iptables.Rule{accept("", iptables.Match{Tag: model.TagPassed})},
}

// keepPassed puts that chain only in a table that has others' rules to keep connections from.
func keepPassed(nat iptables.Table) []iptables.Change {
	rules := slices.Concat(nat.Chains[iptables.Prerouting].Rules, nat.Chains[iptables.Output].Rules)
	notOurs := func(r iptables.Rule) bool { return r.Chain != PassedChain && r.Chain != GateChain }
	if slices.ContainsFunc(rules, notOurs) {
		return passed.Ensure(nat)
	}
	return passed.Remove(nat)
}

func (p policy) refusalChain() iptables.OwnedChain {
	rules := []iptables.Rule{
		// The kernel limits the rate of ICMP errors, but not that of resets.
		{Match: iptables.Match{Tag: model.TagReject}, Comment: "has no endpoints", Target: iptables.Reset},
		{Match: iptables.Match{Tag: model.TagReject}, Comment: "has no endpoints", Target: iptables.Reject},
		{Match: iptables.Match{Tag: model.TagDrop}, Comment: "has no local endpoints, or denies this source", Target: iptables.Drop},
	}
	for _, addr := range p.shielded {
		rules = append(rules, shield(addr))
	}
	return iptables.OwnedChain{
		Name: RefusalChain, Rules: rules, Hooks: []string{iptables.Input, iptables.Forward, iptables.Output},
		JumpComment: "kubernetes load balancer firewall", JumpMatch: iptables.Match{States: iptables.New},
	}
}

func shield(addr netip.Addr) iptables.Rule {
	to := iptables.Match{Destination: netip.PrefixFrom(addr, addr.BitLen()), States: iptables.New}
	return iptables.Rule{Match: to, Comment: "is no port of a Service", Target: iptables.Reject}
}

func (p policy) masqueradeChain() iptables.OwnedChain {
	var rules []iptables.Rule
	if p.changesMark() {
		// A packet with the next mark gets the current one in its place, so that the rules below serve both.
		next := iptables.Match{Mark: p.nextMark}
		rules = append(rules,
			iptables.Rule{Match: next, Target: iptables.SetMark, Bits: p.mark},
			iptables.Rule{Match: next, Target: iptables.FlipMark, Bits: p.nextMark})
	}
	rules = append(rules,
		iptables.Rule{Match: iptables.Match{Mark: p.mark, NotMark: true}, Target: iptables.Return},
		// The mark is cleared so that a tunnel's outer packet does not inherit it.
		iptables.Rule{Target: iptables.FlipMark, Bits: p.mark},
		iptables.Rule{Comment: "kubernetes service traffic requiring SNAT", Target: iptables.Masquerade})
	return iptables.OwnedChain{
		Name: MasqueradeChain, Rules: rules, Hooks: []string{iptables.Postrouting}, JumpComment: "kubernetes postrouting rules",
	}
}

func (p policy) changesMark() bool { return p.nextMark != 0 && p.nextMark != p.mark }

// filterChains lists the chains of table filter. A missing jump goes first in its hook, so on a
// new node KUBE-FORWARD comes first, and spares established packets the other jump.
func (p policy) filterChains() []iptables.OwnedChain {
	return []iptables.OwnedChain{p.refusalChain(), p.forwardChain(), p.healthChain()}
}

// natChains lists the chains of table nat that have jumps. The gate is last, since it needs the others.
func (p policy) natChains() []iptables.OwnedChain {
	return []iptables.OwnedChain{p.masqueradeChain(), p.gateChain()}
}

func (p policy) forwardChain() iptables.OwnedChain {
	const comment = "kubernetes forwarding rules"
	// This comes first, unlike in kube-proxy's chain, because nearly every packet matches it.
	established := iptables.Match{States: iptables.Related | iptables.Established}
	rules := []iptables.Rule{accept("kubernetes forwarding conntrack rule", established)}
	if p.dropInvalid {
		rules = append(rules, invalidDrop)
	}
	rules = append(rules, accept(comment, iptables.Match{Mark: p.mark}))
	if p.changesMark() {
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

// guard closes the hole that route_localnet opens: https://github.com/kubernetes/kubernetes/issues/90259
//
// The last rule is the very one that kubelet writes, or kubelet would add it. nft lists that rule
// as "ct status dnat drop", with no negation, so a ruleset that was saved with nft and loaded again
// would let neighbours in. The rules before it say the same in a way that every tool keeps.
var guard = iptables.OwnedChain{
	Name:  GuardChain,
	Hooks: []string{iptables.Input, iptables.Output},
	Rules: []iptables.Rule{
		{Match: iptables.Match{Destination: loopback, States: iptables.Related | iptables.Established}, Target: iptables.Return},
		{Match: iptables.Match{Destination: loopback, States: iptables.DNAT}, Target: iptables.Return},
		{Match: iptables.Match{Source: loopback, NotSource: true, Destination: loopback}, Target: iptables.Drop},
		{
			Comment: "block incoming localnet connections",
			Match: iptables.Match{
				Source: loopback, NotSource: true, Destination: loopback,
				States: iptables.Related | iptables.Established | iptables.DNAT, NotStates: true,
			},
			Target: iptables.Drop,
		},
	},
}
