package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// UnansweredCounters counts the [model.Unanswered] connections of the whole node. [Counters] has them by frontend.
var UnansweredCounters = &rule.Set{
	Name: "count-all-unanswered", Comment: "connections to any frontend whose first SYN got no answer",
	Key: []rule.Column{rule.ProtocolColumn}, Counters: true,
}

var repeated = &rule.Set{
	Name: "repeated", Comment: "sequence numbers of SYNs that were counted as unanswered",
	Key: []rule.Column{rule.NumberColumn}, Size: 1 << 16, Dynamic: true,
}

// countUnanswered writes the chains that count connections whose SYN had to be retransmitted. They see each such
// retransmission, so they remember its sequence number in the set repeated, and count a connection only once.
func (l *layout) countUnanswered() {
	remember := note(repeated, rule.Key{sequence}, retriedTimeout)
	l.chain("syn-again",
		l.noteRepeat(),
		rule.Rule{isTCP, rule.In{Key: rule.Key{sequence}, Set: repeated}, remember, rule.Return{}},
		// While the set is full, nothing is counted.
		rule.Rule{isTCP, remember, rule.Goto{Chain: "unanswered"}})

	// These rules must not use a tcp expression. nft would then leave their protocol match out of a listing, and
	// could not load that listing, as the original port needs the match.
	var rules []rule.Rule
	for _, s := range []scope{byAddress, l.byNodePort()} {
		count := l.chain("tally-unanswered"+s.suffix,
			rule.Rule{rule.In{Key: rule.Key{{Source: rule.Protocol}}, Set: UnansweredCounters}},
			when(l.uses(counting), isTCP, rule.In{Key: s.dialled(), Set: Counters[model.Unanswered]}))
		rules = append(rules, rule.Rule{isTCP, rule.In{Key: s.dialled(), Set: Frontends}, rule.Goto{Chain: count.Name}})
	}
	l.chain("unanswered", rules...)
}
