package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Need says what cannot be had without a kernel module.
type Need uint8

// The needs.
const (
	ForFamily  Need = iota // any rule of the IP family
	ForHashing             // source hashing and session affinity
	ForLogging             // noticing dead nodes
)

func (n Need) String() string {
	return [...]string{"the basic rules", "source hashing and session affinity", "avoiding dead nodes"}[n]
}

// Module is a kernel module that the rules use.
type Module struct {
	// Name may name several, with spaces between them, as modprobe -a takes them.
	Name string
	Need Need
	// Probe is the least that the kernel refuses if it lacks the module.
	Probe *rule.Delta
}

// Modules lists what one family's rules use beyond nf_tables itself.
func Modules(family model.Family) []Module {
	probe := func(hook *rule.Hook, statements ...rule.Statement) *rule.Delta {
		chain := &rule.Chain{Name: "probe", Hook: hook, Rules: []rule.Rule{statements}}
		return &rule.Delta{
			AddSets:   []setChange{{Object: pools[defaultPool].backends, Family: family}},
			PutChains: []chainChange{{Object: chain, Family: family}},
		}
	}
	slot := func(source rule.FieldSource) rule.Key { return byAddress.key(rule.Field{Source: source, N: 2}) }
	dnat := func(slot rule.Key) rule.DNAT { return rule.DNAT{Key: slot, Map: pools[defaultPool].backends} }
	counter := probe(nil, rule.Return{})
	counter.AddSets[0].Object = LocalhostCounters
	suffix := model.PerFamily[string]{"_ipv4", "_ipv6"}[family]
	return []Module{
		{"nft_chain_nat", ForFamily, probe(&rule.Hook{NAT: true, Point: rule.Output}, rule.Return{})},
		{"nft_ct", ForFamily, probe(nil, isNew)},
		{"nft_nat nft_numgen", ForFamily, probe(nil, dnat(slot(rule.Random)))},
		{"nft_masq", ForFamily, probe(nil, rule.Masquerade{})},
		{"nft_fib" + suffix, ForFamily, probe(nil, toHost)},
		{"nft_reject" + suffix, ForFamily, probe(nil, rule.Reject{})},
		{"nft_counter", ForFamily, counter},
		{"nft_hash", ForHashing, probe(nil, dnat(slot(rule.SourceHash)))},
		{"nft_log nfnetlink_log", ForLogging, probe(nil, rule.Log{Group: RetryLogGroup})},
	}
}
