package ruleset

import (
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Redialled holds the endpoints that were just sent a SYN on an open connection.
//
// A client that has lost a connection without closing it may dial again from the same port. Conntrack sends that
// SYN to the old endpoint, even one that is gone, and changes nothing in the entry that the daemon could read. So
// package gone learns from this set that a client is waiting. It is filled only while the rules hear the sign [Redial].
var Redialled = endpointSet("redialled", "endpoints that were just sent a SYN on an open connection", 1<<16)

// RedialledTimeout is more than the time between two of the daemon's looks at [Redialled].
const RedialledTimeout = 10 * time.Second

// hearRedials must come before the filter hooks return for established connections. Every packet
// pays for it there, so the rule exists only while there are connections to an endpoint that has left.
func (l *layout) hearRedials() rule.Rule {
	return when(l.Hears[Redial], isTCP, rule.IsSYN{}, rule.Conn{Flag: rule.Assured}, translated, rule.Jump{Chain: "redial"})
}

// noteRedials writes the chain to which [layout.hearRedials] jumps.
func (l *layout) noteRedials() {
	if l.Hears[Redial] {
		l.chain("redial",
			rule.Rule{rule.HasPriority{Value: model.DaemonPriority}, rule.Return{}}, // the daemon's own probe
			rule.Rule{note(Redialled, rule.Key{daddr}, RedialledTimeout)})
	}
}
