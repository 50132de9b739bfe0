package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// This file has the nftables half of the gate. [model.Tag] gives the model, and package
// firewall keeps the other half in iptables.

var (
	untagged = rule.HasTag{Tag: model.NoTag}
	untag    = rule.SetTag{Tag: model.NoTag}
)

// gate writes the chains that set and remove tags. Those before iptables change nothing but the
// tag, so that it does not matter whether another program's chain runs before or after them.
func (l *layout) gate() {
	find := rule.Rule{rule.Jump{Chain: "tag"}}
	l.natHook("gate-prerouting", rule.Prerouting, dnatPriority-1, append(l.spareArriving(), find)...)
	l.natHook("gate-output", rule.Output, dnatPriority-1, append(l.spareDaemon(), find)...)
	l.chain("tag", l.findFrontend("tag-frontend", "tag-frontend-nodeport")...)
	l.tagFrontend(byAddress)
	l.tagFrontend(l.byNodePort())

	// A connection whose mark has no room for a tag is refused at once.
	l.chain("reject-by-gate", tagAs(model.TagReject), rule.Rule{turnAway})
	l.chain("drop-by-gate", tagAs(model.TagDrop), rule.Rule{rule.Drop{}})

	// The filter chains go on after this one only with what is ours to judge.
	l.chain("untag",
		rule.Rule{translated, untag, rule.Accept{}},
		rule.Rule{rule.HasTag{Tag: model.TagServe}, untag, rule.Accept{}},
		rule.Rule{rule.HasTag{Tag: model.TagDrop}, firstPacket, rule.Accept{}},
		rule.Rule{untag})
}

// tagFrontend foretells whether the frontend has an endpoint for this client. If it has none,
// kube-proxy leaves the packet to later NAT rules, such as the hostPorts of k3s's load balancer.
func (l *layout) tagFrontend(s scope) {
	serve, unserved := tagAs(model.TagServe), tagAs(model.TagUnserved)
	only := func(then rule.Rule, conditions ...rule.Statement) rule.Rule { return append(conditions, then...) }
	l.chain("tag-frontend"+s.suffix,
		when(s == byAddress && l.uses(restricting), s.in(restricted), rule.Jump{Chain: "source-ranges"}),
		only(serve, s.notIn(lacking)),
		only(unserved, s.in(rejected)),
		// A Local policy has no endpoint here. The external one holds only for outside clients.
		when(s == byAddress, only(unserved, s.notIn(external))...),
		when(l.DetectsPods(l.family), only(serve, l.fromPod()...)...),
		only(serve, l.fromHost()),
		unserved)
}

func tagAs(tag model.Tag) rule.Rule { return rule.Rule{untagged, rule.SetTag{Tag: tag}, rule.Accept{}} }

// afterGate starts the chains that translate. It keeps out what has not come through the gate.
func (l *layout) afterGate() []rule.Rule {
	return []rule.Rule{
		when(l.Gated, rule.HasTag{Tag: model.TagPassed}, untag),
		when(l.Gated, rule.HasTag{Tag: model.AnyTag}, rule.Return{}),
	}
}

// reject and drop end a connection, or have the gate do so.
func (l *layout) reject() rule.Statement {
	if l.Gated {
		return rule.Goto{Chain: "reject-by-gate"}
	}
	return turnAway
}

func (l *layout) drop() rule.Statement {
	if l.Gated {
		return rule.Goto{Chain: "drop-by-gate"}
	}
	return rule.Drop{}
}
