package ruleset

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// The priorities at which iptables, and kube-proxy in any mode, translate and filter.
const dnatPriority, filterPriority, snatPriority = -100, 0, 100

// hooks writes the base chains. In nftables mode they are among those that kube-proxy has,
// by name and by hook, so that it replaces them when it takes over again.
func (l *layout) hooks() {
	// In the other modes we translate just after iptables, and filter just before it.
	var offset int32
	if l.Gated {
		offset = 1
	} else {
		l.hooksWithoutIPTables()
	}

	// A packet that comes with a priority like ours must have it back too, wherever it goes.
	start := append([]rule.Rule{{isBorrowed, rule.Jump{Chain: "save-priority"}}}, l.afterGate()...)
	services := []rule.Rule{
		// The source was judged before iptables, but a rule there may have overwritten the verdict's tag.
		when(l.Gated && l.uses(restricting), byAddress.in(restricted), rule.Jump{Chain: "source-ranges"}),
		{rule.Jump{Chain: "services"}},
	}
	l.natHook("nat-prerouting", rule.Prerouting, dnatPriority+offset,
		slices.Concat(start, l.spareArriving(), []rule.Rule{l.jumpForRemotePods()}, services)...)
	// The node gives its own connection to an address on kube-ipvs0 that address as its
	// source too, and a pod on another node could not answer it.
	bound := when(l.IPVS, byAddress.in(Frontends), byAddress.notIn(external), l.toHost(), l.mark())
	l.natHook("nat-output", rule.Output, dnatPriority+offset,
		slices.Concat(start, l.spareDaemon(), []rule.Rule{bound}, services)...)

	// Nothing is left to do for a connection that has had a reply, unless it may still have a tag, or that reply is a refusal.
	settled := rule.SeenReply
	if l.Gated || l.Retry {
		settled = rule.Assured
	}
	// These follow DNAT, so what is still untranslated found no endpoint.
	afterDNAT := func(name string, point rule.HookPoint, unserved string) {
		l.filterHook(name, point, filterPriority-offset,
			when(point != rule.Output, l.hearReplies()...),
			l.hearRedials(),
			l.hearRequests(),
			rule.Rule{rule.Conn{Flag: settled}, rule.Return{}},
			rule.Rule{isBorrowed, firstPacket, rule.Jump{Chain: "restore-priority"}},
			when(l.Gated, rule.HasTag{Tag: model.AnyTag}, rule.Jump{Chain: "untag"}),
			l.hearRefusals(),
			when(settled != rule.SeenReply, rule.Conn{Flag: rule.SeenReply}, rule.Return{}),
			when(point == rule.Output, l.hearInstructions()...),
			when(l.uses(affinityTimeout), firstPacket, rule.Jump{Chain: "record"}),
			// A firewall accepts by the mark, so it is set before iptables' FORWARD chain.
			when(point == rule.Forward, firstPacket, translated, rule.Jump{Chain: "hairpin"}),
			rule.Rule{translated, rule.Goto{Chain: "observe"}},
			rule.Rule{isNew, rule.Goto{Chain: unserved}})
	}
	afterDNAT("filter-input", rule.Input, "unserved-input")
	afterDNAT("filter-forward", rule.Forward, "unserved")
	afterDNAT("filter-output", rule.Output, "unserved-output")
}

// hooksWithoutIPTables writes the base chains whose work the gate does in the other modes.
func (l *layout) hooksWithoutIPTables() {
	// Every packet pays for a filter chain, even an empty one.
	if l.uses(restricting) {
		ranges := rule.Rule{isNew, byAddress.in(restricted), rule.Jump{Chain: "source-ranges"}}
		l.filterHook("filter-prerouting-pre-dnat", rule.Prerouting, dnatPriority-10, ranges)
		l.filterHook("filter-output-pre-dnat", rule.Output, dnatPriority-10, ranges)
	}
	l.natHook("nat-postrouting", rule.Postrouting, snatPriority,
		// The mark is cleared so that a tunnel's outer packet does not inherit it.
		rule.Rule{rule.HasMark{Bit: l.Mark()}, rule.FlipMark{Bit: l.Mark()}, rule.Masquerade{}})
}

// spareArriving keeps neighbours from the NodePorts on localhost.
func (l *layout) spareArriving() []rule.Rule {
	return []rule.Rule{when(l.routesLoopback(), to(model.Loopback[l.family], rule.Return{})...)}
}

// spareDaemon leaves the daemon's connections to the API server alone. Only a ClusterIP needs our
// help to get there. Any other frontend, which a tenant can write, could lead the daemon away from it.
func (l *layout) spareDaemon() []rule.Rule {
	return []rule.Rule{
		l.fromDaemon(byAddress.notIn(Frontends), rule.Return{}),
		l.fromDaemon(byAddress.in(external), rule.Return{}),
	}
}

// fromDaemon limits a rule to the daemon's own connections to the API server.
func (l *layout) fromDaemon(statements ...rule.Statement) rule.Rule {
	return append(rule.Rule{rule.HasPriority{Value: model.DaemonPriority}, l.fromHost()}, statements...)
}
