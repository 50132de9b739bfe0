package firewall

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// This file says what the chains hold. [model.Tag] describes the tags by which our nftables rules and these chains
// talk to each other. The first packet of a connection meets the chains in this order:
//
//	nat PREROUTING, OUTPUT         KUBE-SERVICES        The gate: lets our nftables rules translate the packet.
//	filter INPUT, FORWARD, OUTPUT  KUBE-PROXY-FIREWALL  Rejects or drops it, if our rules have tagged it so.
//	filter FORWARD                 KUBE-FORWARD         Accepts it, if it is Service traffic.
//	filter INPUT                   KUBE-NODEPORTS       Accepts it, if it is for a healthCheckNodePort.
//	filter INPUT, OUTPUT           KUBE-FIREWALL        The guard: drops it, if a neighbour sent it to 127.0.0.0/8.
//	nat POSTROUTING                KUBE-POSTROUTING     Masquerades it, if it has the masquerade mark.
//
// Within table filter, the order depends on where the jumps are.
//
// None of this can move to our own nftables table. Administrators and network plugins place their rules before or
// after these jumps, and rely on that order. And an accept ends only its own table: if iptables' FORWARD chain has
// the policy DROP, only a rule in iptables gets a packet past it.
//
// The chains' names and the jumps' comments are exactly kube-proxy's. So a takeover only replaces the rules inside
// the chains, and after a rollback kube-proxy finds its jumps in place and replaces them again.

// The chains that both proxies have.
const (
	// ForwardChain, in table filter, accepts Service traffic.
	ForwardChain = "KUBE-FORWARD"
	// HealthChain, in table filter, accepts health checks.
	HealthChain = "KUBE-NODEPORTS"
	// MarkChain, in table nat, sets the masquerade mark. Our rules do not use it, but others jump to it, such as
	// the portmap plugin's.
	MarkChain = "KUBE-MARK-MASQ"
	// GateChain, in table nat, lets connections through to our nftables rules.
	GateChain = "KUBE-SERVICES"
	// RefusalChain, in table filter, rejects and drops on behalf of our rules. kube-proxy has several chains that
	// could do so. This one it rewrites in both iptables and ipvs modes, so a rollback to either removes our
	// rules.
	RefusalChain = "KUBE-PROXY-FIREWALL"
	// MasqueradeChain, in table nat, masquerades packets that have the masquerade mark.
	MasqueradeChain = "KUBE-POSTROUTING"
	// GuardChain, in table filter, keeps other machines from reaching the node's loopback addresses. kubelet
	// writes it too.
	GuardChain = "KUBE-FIREWALL"
)

// PassedChain is the one chain that kube-proxy does not have. See [passed].
const PassedChain = "NFTPROXY-PASSED"

// policy is what one family's chains hold.
type policy struct {
	dropInvalid bool
	// mark is the masquerade mark. nextMark, if set, is about to replace it: see [Worker.Expect].
	mark, nextMark uint32
	healthPorts    []uint16
	// unmarked are the frontends whose connections ForwardChain accepts although they have no masquerade mark. In
	// ipvs mode these are the external ones with a Local policy, which IPVS would have taken past FORWARD.
	unmarked []model.Frontend
	// shielded are the addresses at which the node's own ports must not answer: see [Worker.Shield].
	shielded []netip.Addr
	// inherited says that the chains are in the back end that kube-proxy had them in.
	inherited bool
}

func accept(comment string, match iptables.Match) iptables.Rule {
	return iptables.Rule{Match: match, Comment: comment, Target: iptables.Accept}
}

// The comments on the gate's rule. The second records that kube-proxy used this back end. A takeover removes all
// other evidence of that, and a later run needs it to choose the same [home].
const gateComment, inheritedGateComment = "nftproxy translates these", "nftproxy translates these, in kube-proxy's place"

// gateChain turns TagServe into TagPassed, which tells our nftables rules that no earlier iptables rule has
// claimed the connection. It then accepts the packet, so that later NAT rules in iptables cannot translate it.
func (p policy) gateChain() iptables.OwnedChain {
	comment := gateComment
	if p.inherited {
		comment = inheritedGateComment
	}
	return iptables.OwnedChain{
		Name: GateChain, Hooks: []string{iptables.Prerouting, iptables.Output}, JumpComment: "kubernetes service portals",
		Rules: []iptables.Rule{
			// The tag is changed with an XOR. nft lists a CONNMARK rule that sets bits under a mask as a rule that
			// does nothing, so such a rule would be lost on a node that saves and loads its ruleset with nft.
			{Match: iptables.Match{Tag: model.TagServe}, Target: iptables.FlipConnMark, Bits: uint32(model.TagServe ^ model.TagPassed)},
			accept(comment, iptables.Match{Tag: model.TagPassed}),
			// This client is outside loadBalancerSourceRanges, and RefusalChain will drop the packet. Until then
			// no later NAT rule, such as a hostPort's, may translate it.
			accept("", iptables.Match{Tag: model.TagDrop}),
		},
	}
}

// passed goes in table nat of the back end that does not have the gate.
//
// If both back ends have a nat table, the kernel runs the newer one first, and stops at the first that translates.
// Under kube-proxy, a Service connection translated in the first table never reached the second. Our gate only
// accepts, so the second table's rules would see the connection and might translate it. This chain accepts it
// there as well.
var passed = iptables.OwnedChain{
	Name: PassedChain, Hooks: []string{iptables.Prerouting, iptables.Output}, JumpComment: gateComment,
	Rules: []iptables.Rule{accept("", iptables.Match{Tag: model.TagPassed})},
}

// keepPassed is the plan for [passed]. The chain is wanted only if PREROUTING or OUTPUT has another program's
// rules.
func keepPassed(nat iptables.Table) []iptables.Change {
	rules := slices.Concat(nat.Chains[iptables.Prerouting].Rules, nat.Chains[iptables.Output].Rules)
	notOurs := func(r iptables.Rule) bool { return r.Chain != PassedChain && r.Chain != GateChain }
	if slices.ContainsFunc(rules, notOurs) {
		return passed.Ensure(nat)
	}
	return passed.Remove(nat)
}

// refusalChain acts on the tags of connections that have no endpoint or are not allowed, and holds the shield
// rules.
func (p policy) refusalChain() iptables.OwnedChain {
	rules := []iptables.Rule{
		// TCP gets a reset. The kernel limits the rate of ICMP errors, so with those some clients would time out
		// instead.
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
		// Clear the mark. Otherwise a tunnel's outer packet would inherit it, and be masqueraded too.
		iptables.Rule{Target: iptables.FlipMark, Bits: p.mark},
		iptables.Rule{Comment: "kubernetes service traffic requiring SNAT", Target: iptables.Masquerade})
	return iptables.OwnedChain{
		Name: MasqueradeChain, Rules: rules, Hooks: []string{iptables.Postrouting}, JumpComment: "kubernetes postrouting rules",
	}
}

func (p policy) changesMark() bool { return p.nextMark != 0 && p.nextMark != p.mark }

// filterChains lists the chains of table filter, in the order in which they are written. Each missing jump is
// inserted at the top of its built-in chain. So on a new node the jump to KUBE-FORWARD ends up before the one to
// KUBE-PROXY-FIREWALL, and packets of established connections are accepted without meeting the latter.
func (p policy) filterChains() []iptables.OwnedChain {
	return []iptables.OwnedChain{p.refusalChain(), p.forwardChain(), p.healthChain()}
}

// natChains lists the chains of table nat that built-in chains jump to. The gate is written last, because the
// connections that it lets through need all the other chains.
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

// removeMarkChain is the plan that deletes MarkChain. While another program's rule jumps to the chain, it is left
// as it is, since that program's masquerading would stop if it were emptied.
func removeMarkChain(t iptables.Table) []iptables.Change {
	if t.Chains[MarkChain].References > 0 {
		return nil
	}
	return policy{}.markChain().Remove(t)
}

var loopback = model.Loopback[model.IPv4]

// guard closes the hole that route_localnet opens, through which a machine on the same link could reach services
// that listen on the node's 127.0.0.1: https://github.com/kubernetes/kubernetes/issues/90259
//
// The last rule is exactly kubelet's. kubelet would add it if it were missing, and we would remove it again. See
// syncNetworkUtil in
// https://github.com/kubernetes/kubernetes/blob/02c82103170054ca4a3db934a1129363dcb16dc9/pkg/kubelet/kubelet_network_linux.go
//
// That rule is not enough. nft lists it as "ct status dnat drop", with no negation, so it stops working on a node
// that saves and loads its ruleset with nft. The first three rules say the same in a form that every tool keeps.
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
