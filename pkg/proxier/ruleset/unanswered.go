package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// UnansweredCounters counts for the node what the set of [model.Unanswered] in [Counters] does for a frontend.
var UnansweredCounters = &rule.Set{
	Name: "count-all-unanswered", Comment: "connections to any frontend whose first SYN got no answer",
	Key: []rule.Column{rule.ProtocolColumn}, Counters: true,
}

var repeated = &rule.Set{
	Name: "repeated", Comment: "sequence numbers of SYNs that were counted as unanswered",
	Key: []rule.Column{rule.NumberColumn}, Size: 1 << 16, Dynamic: true,
}

// countUnanswered sees SYNs whose connection is tracked and has had no reply. It counts each connection once.
func (l *layout) countUnanswered() {
	remember := note(repeated, rule.Key{sequence}, retriedTimeout)
	l.chain("syn-again",
		rule.Rule{rule.FromInterface{Name: "lo"}, rule.Return{}}, // the output hook has seen it, perhaps as a first SYN
		rule.Rule{isTCP, rule.In{Key: rule.Key{sequence}, Set: repeated}, remember, rule.Return{}},
		// While the set is full, nothing is counted.
		rule.Rule{isTCP, remember, rule.Goto{Chain: "unanswered"}})

	// These rules must not read the TCP header. nft would list them without their protocol, and could not load that.
	var rules []rule.Rule
	for _, s := range []scope{byAddress, l.byNodePort()} {
		count := l.chain("tally-unanswered"+s.suffix,
			rule.Rule{rule.In{Key: rule.Key{{Source: rule.Protocol}}, Set: UnansweredCounters}},
			when(l.uses(counting), isTCP, rule.In{Key: s.dialled(), Set: Counters[model.Unanswered]}))
		rules = append(rules, rule.Rule{isTCP, rule.In{Key: s.dialled(), Set: Frontends}, rule.Goto{Chain: count.Name}})
	}
	l.chain("unanswered", rules...)
}
