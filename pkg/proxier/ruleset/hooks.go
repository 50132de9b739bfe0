package ruleset

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// The priorities at which iptables, and kube-proxy in any mode, translate and filter.
const dnatPriority, filterPriority, snatPriority = -100, 0, 100

// hooks writes the base chains. In nftables mode each has the name and the hook of one of kube-proxy's. A kube-proxy
// that takes the node back flushes those, which disconnects all our rules: see setupNFTables in
// https://github.com/kubernetes/kubernetes/blob/master/pkg/proxy/nftables/proxier.go.
func (l *layout) hooks() {
	// In the other modes we translate just after iptables, and filter just before it.
	var offset int32
	if l.Gated {
		offset = 1
	} else {
		l.hooksWithoutIPTables()
	}

	// The filter chains restore the priority of any first packet that looks borrowed. So if a packet arrives with
	// such a priority, it must be saved even if the packet is for no Service. Otherwise it would be reset to zero.
	start := append([]rule.Rule{{isBorrowed, rule.Jump{Chain: toTranslate.saveChain()}}}, l.afterGate()...)
	services := []rule.Rule{
		// The gate has checked the source already, but an iptables rule may since have overwritten the tag that says
		// to drop.
		when(l.Gated && l.uses(restricting), byAddress.in(restricted), rule.Jump{Chain: "source-ranges"}),
		{rule.Jump{Chain: "services"}},
	}
	l.natHook("nat-prerouting", rule.Prerouting, dnatPriority+offset,
		slices.Concat(start, l.spareArriving(), []rule.Rule{l.jumpForRemotePods()}, services)...)
	// When the node connects to a ClusterIP that is on kube-ipvs0, the kernel picks that same address as the source.
	// A pod on another node could not reply to it, so the connection is masqueraded.
	bound := when(l.IPVS, byAddress.in(Frontends), byAddress.notIn(external), l.toHost(), l.mark())
	l.natHook("nat-output", rule.Output, dnatPriority+offset,
		slices.Concat(start, l.spareDaemon(), []rule.Rule{bound}, services)...)

	// Every packet passes the filter chains, so those of an established connection return early. That is normally
	// once conntrack has seen a reply. But with the gate such a connection may still have a tag to remove, and with
	// retries the reply may be a reset to hold back. The chains then return early only once the handshake is
	// complete.
	settled := rule.SeenReply
	if l.Gated || l.Retry {
		settled = rule.Assured
	}
	// These chains run after DNAT, so a new connection to a frontend that is still untranslated has found no
	// endpoint.
	afterDNAT := func(name string, point rule.HookPoint, unserved string) {
		l.filterHook(name, point, filterPriority-offset,
			when(point != rule.Output, l.hearReplies()...),
			l.hearRedials(),
			l.hearRequests(),
			rule.Rule{rule.Conn{Flag: settled}, rule.Return{}},
			rule.Rule{isBorrowed, firstPacket, rule.Jump{Chain: toTranslate.restoreChain()}},
			when(l.Gated, rule.HasTag{Tag: model.AnyTag}, rule.Jump{Chain: "untag"}),
			l.hearRefusals(),
			when(settled != rule.SeenReply, rule.Conn{Flag: rule.SeenReply}, rule.Return{}),
			when(point == rule.Output, l.hearInstructions()...),
			when(l.uses(affinityTimeout), firstPacket, rule.Jump{Chain: "record"}),
			// KUBE-FORWARD and host firewalls accept packets by the masquerade mark, so it is set before iptables'
			// FORWARD chain.
			when(point == rule.Forward, firstPacket, translated, rule.HasMark{Bit: l.Mark(), Not: true}, rule.Jump{Chain: "hairpin"}),
			rule.Rule{translated, rule.Goto{Chain: "observe"}},
			rule.Rule{isNew, rule.Goto{Chain: unserved}})
	}
	afterDNAT("filter-input", rule.Input, "unserved-input")
	afterDNAT("filter-forward", rule.Forward, "unserved")
	afterDNAT("filter-output", rule.Output, "unserved-output")
}

// hooksWithoutIPTables writes the base chains whose work the gate does in the other modes.
func (l *layout) hooksWithoutIPTables() {
	// Every packet passes a filter base chain, even an empty one, so these exist only while a Service has source
	// ranges.
	if l.uses(restricting) {
		ranges := rule.Rule{isNew, byAddress.in(restricted), rule.Jump{Chain: "source-ranges"}}
		l.filterHook(rule.PreroutingRanges, rule.Prerouting, dnatPriority-10, ranges)
		l.filterHook(rule.OutputRanges, rule.Output, dnatPriority-10, ranges)
	}
	l.natHook("nat-postrouting", rule.Postrouting, snatPriority,
		// The mark is cleared. Otherwise a tunnel's outer packet would inherit it, and be masqueraded too.
		rule.Rule{rule.HasMark{Bit: l.Mark()}, rule.FlipMark{Bit: l.Mark()}, rule.Masquerade{}})
}

// spareArriving returns the rule that leaves alone packets that arrive from the network for 127.0.0.0/8. With
// route_localnet on, a neighbour could otherwise use the NodePorts on localhost.
func (l *layout) spareArriving() []rule.Rule {
	return []rule.Rule{when(l.routesLoopback(), to(model.Loopback[l.family], rule.Return{})...)}
}

// spareDaemon returns the rules that leave the daemon's connections to the API server untranslated, unless they are
// to a ClusterIP. A tenant could give a Service the API server's address as an externalIP. The daemon would then be
// cut off from the API server, and would never learn that the Service had been deleted.
func (l *layout) spareDaemon() []rule.Rule {
	return []rule.Rule{
		l.fromDaemon(byAddress.notIn(Frontends), rule.Return{}),
		l.fromDaemon(byAddress.in(external), rule.Return{}),
	}
}

// fromDaemon limits a rule to the daemon's own packets: those to the API server, and probes.
func (l *layout) fromDaemon(statements ...rule.Statement) rule.Rule {
	return append(rule.Rule{rule.HasPriority{Value: model.DaemonPriority}, l.fromHost()}, statements...)
}
