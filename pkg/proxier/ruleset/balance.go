package ruleset

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/buckets"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

const (
	// smallPool is the most slots that need no element in the sizes set.
	smallPool = 8
	// Each draw hits more often than not, so all miss for less than one
	// connection in a million.
	draws = 20
)

func gotoBalance(role poolRole, s scope) rule.Goto {
	return rule.Goto{Chain: role.prefix() + "balance" + s.suffix}
}

// balance chooses an endpoint. Each step that finds none leaves it to the next,
// so a packet whose lookups straddle a commit is still served.
//
// The rules do not know a pool's size. A draw beyond the end of the pool misses
// and is made again, which keeps the choice uniform.
//
// The kernel checks each new element of a map against every rule that names the
// map, and each new rule against every element. So those rules are few, and are
// in chains that never change.
func (l *layout) balance(role poolRole, s scope) {
	name := func(base string) string { return role.prefix() + base + s.suffix }
	l.chain(name("balance"),
		when(l.uses(counting), s.notIn(rejected), s.in(Counters[model.Forwarded])),
		when(l.uses(affinityTimeout), loadPoolID(role, s), rule.Jump{Chain: name("recall")}),
		rule.Rule{s.in(pools[role].large), rule.Jump{Chain: name("pick-large")}},
		rule.Rule{rule.Goto{Chain: name("pick-small")}})
	l.recall(name("recall"), role, s)

	draw := func(slots uint32) rule.DNAT {
		return rule.DNAT{Key: s.key(rule.Field{Source: rule.Random, N: slots}), Map: pools[role].backendsOf(s != byAddress)}
	}
	hasSize := func(size uint32) rule.In { return rule.In{Key: s.key(constant(size)), Set: pools[role].sizes} }

	// Try mod 8 down to mod 1. A hit is certain once the modulus is the pool's size.
	var small []rule.Rule
	for slots := uint32(smallPool); slots > 0; slots-- {
		small = append(small, rule.Rule{draw(slots)})
	}
	// A lookup can miss an element at the instant that it is replaced.
	l.chain(name("pick-small"), append(small, rule.Rule{draw(1)})...)

	l.chain(name("pick-large"), slices.Concat(
		[]rule.Rule{{s.in(hashed), rule.Goto{Chain: name("hash")}}},
		slices.Repeat([]rule.Rule{{rule.Jump{Chain: name("draw")}}}, draws))...)

	var large, byHash []rule.Rule
	for size := uint32(2); size <= buckets.MaxSize; size *= 2 {
		bucket := rule.DNAT{Key: s.key(rule.Field{Source: rule.SourceHash, N: size}), Map: pools[role].buckets}
		byHash = append(byHash, when(!l.NoHash, hasSize(size), bucket))
		if size > smallPool {
			large = append(large, rule.Rule{hasSize(size), draw(size)}, rule.Rule{hasSize(size), rule.Return{}})
		}
	}
	l.chain(name("draw"), large...)
	l.chain(name("hash"), byHash...)
}
