package ruleset

import (
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Redialled is filled only while the rules hear the sign [Redial]. A client that has lost a connection without closing it may dial
// again from the same port. Conntrack sends that SYN to the old endpoint, even one that is gone, and keeps no trace of it.
var Redialled = endpointSet("redialled", "endpoints that were just sent a SYN on an open connection", 1<<16)

// RedialledTimeout is more than the time between two of the daemon's looks at [Redialled].
const RedialledTimeout = 10 * time.Second

// hearRedials belongs first in the filter hooks. Every packet pays for it, so
// the rule exists only while there are connections to an endpoint that has left.
func (l *layout) hearRedials() rule.Rule {
	return when(l.Hears[Redial], isTCP, rule.IsSYN{}, rule.Conn{Flag: rule.Assured}, translated, rule.Jump{Chain: "redial"})
}

func (l *layout) noteRedials() {
	if l.Hears[Redial] {
		l.chain("redial",
			rule.Rule{rule.HasPriority{Value: model.DaemonPriority}, rule.Return{}}, // the daemon's own probe
			rule.Rule{note(Redialled, rule.Key{daddr}, RedialledTimeout)})
	}
}
