package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// This file has the chains that tag connections for the gate, which package firewall keeps in iptables. [model.Tag]
// gives the model.

var (
	untagged = rule.HasTag{Tag: model.NoTag}
	untag    = rule.SetTag{Tag: model.NoTag}
)

// gate writes the chains that set and remove tags. Those that run before iptables change nothing but the tag, so it
// does not matter whether another program's chain runs before or after them.
func (l *layout) gate() {
	find := rule.Rule{rule.Jump{Chain: "tag"}}
	l.natHook("gate-prerouting", rule.Prerouting, dnatPriority-1, append(l.spareArriving(), find)...)
	l.natHook("gate-output", rule.Output, dnatPriority-1, append(l.spareDaemon(), find)...)
	l.chain("tag", l.findFrontend("tag-frontend", "tag-frontend-nodeport")...)
	l.tagFrontend(byAddress)
	l.tagFrontend(l.byNodePort())

	// If another program uses the top byte of the connection mark, no tag can be set, and these chains give the
	// verdict themselves.
	l.chain("reject-by-gate", tagAs(model.TagReject), rule.Rule{turnAway})
	l.chain("drop-by-gate", tagAs(model.TagDrop), rule.Rule{rule.Drop{}})

	// The filter chains call "untag" for a connection that still has a tag. It accepts one that another program has
	// translated, one that has not come through the gate, and one that iptables is about to drop. For any other it
	// returns, and the filter chain goes on to decide whether to reject or drop it.
	l.chain("untag",
		rule.Rule{translated, untag, rule.Accept{}},
		rule.Rule{rule.HasTag{Tag: model.TagServe}, untag, rule.Accept{}},
		rule.Rule{rule.HasTag{Tag: model.TagDrop}, firstPacket, rule.Accept{}},
		rule.Rule{untag})
}

// tagFrontend writes the chain that tags a connection by whether its frontend has an endpoint for this client. If it
// has none, the packet must go on to later NAT rules, as it does under kube-proxy. k3s's load balancer relies on that
// for its hostPorts.
func (l *layout) tagFrontend(s scope) {
	serve, unserved := tagAs(model.TagServe), tagAs(model.TagUnserved)
	only := func(then rule.Rule, conditions ...rule.Statement) rule.Rule { return append(conditions, then...) }
	l.chain("tag-frontend"+s.suffix,
		when(s == byAddress && l.uses(restricting), s.in(restricted), rule.Jump{Chain: "source-ranges"}),
		only(serve, s.notIn(lacking)),
		only(unserved, s.in(rejected)),
		// What is left is a Local policy with no endpoint on this node. For a ClusterIP that affects every client.
		// For an external frontend, pods and the node itself are still served from the Cluster pool.
		when(s == byAddress, only(unserved, s.notIn(external))...),
		when(l.DetectsPods(l.family), only(serve, l.fromPod()...)...),
		only(serve, l.fromHost()),
		unserved)
}

// tagAs sets a tag and leaves the base chain, unless the top byte of the connection mark is in use.
func tagAs(tag model.Tag) rule.Rule { return rule.Rule{untagged, rule.SetTag{Tag: tag}, rule.Accept{}} }

// afterGate returns the first rules of the chains that translate. A connection that iptables has tagged as passed
// loses its tag and goes on. One with any other tag has not come through the gate, and is left untranslated.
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
