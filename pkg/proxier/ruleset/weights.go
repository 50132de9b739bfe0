package ruleset

import (
	"cmp"
	"maps"
	"math"
	"math/bits"
	"slices"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// A weighted pool is one whose members have different weights, from a slow start, a split or a slice's annotation.
//
// The members of equal weight form a tier. Each tier has a table of its own, with one slot for each member. A packet
// gets to a tier through a binary tree. Each inner node of the tree is a fork, where the rules toss a biased coin.
// For a canary that is to get 5% of the connections:
//
//	frontend -> pool -> fork, odds 5% -> side 1, the light one: the tier of the canary's pods
//	                                  -> side 0, the heavy one: the tier of the others
//
// The tree is in the map branches. It maps the pool's id to the first fork, and a fork's id and a side to the next
// fork, or to the handle of a tier's table. From there the packet draws a slot as in any other pool.
//
// Repeating each endpoint in proportion to its weight would be simpler, but could take hundreds of slots for each.
// This way N endpoints in T tiers take N + 2T - 1 elements whatever the weights are, and a new weight for a whole
// tier changes only the odds above it.

// fork is an inner node of the tree. Its odds, the chance of the light side, are not stored with it: they are the low
// bits of the value that leads to it. The light side is the one with at most half of the weight.
type fork struct {
	id    handle
	sides [2]handle
}

const heavySide, lightSide = 0, 1

// coin is how the rules take the light side with given odds. nftables can compare a random number only with a
// constant, and the odds differ from fork to fork. So there is a fixed row of random tests, and each bit of the odds
// switches one of them on. A packet takes the light side if it passes all tests that are on. For example, the tests
// that 1 in 16 and 4 in 5 pass give 5% together.
//
// Such products come within 0.4% of any chance from one half down to 1 in 75,000.
var coin = [idShift]struct {
	outOf uint32
	// With rarely, one packet in outOf passes the test. Without it, one in outOf fails.
	rarely bool
}{
	{2, true}, {4, true}, {16, true}, {256, true},
	{3, false}, {5, false}, {9, false}, {17, false}, {33, false}, {65, false}, {129, false},
}

// chance returns how likely a packet is to pass the tests that odds switch on.
func chance(odds handle) float64 {
	p := 1.0
	for bit, test := range coin {
		switch {
		case odds>>bit&1 == 0:
		case test.rarely:
			p /= float64(test.outOf)
		default:
			p *= 1 - 1/float64(test.outOf)
		}
	}
	return p
}

// allOdds lists every combination of tests, sorted by its chance.
var allOdds = sync.OnceValue(func() []handle {
	all := make([]handle, 1<<len(coin))
	for i := range all {
		all[i] = handle(i)
	}
	slices.SortStableFunc(all, func(a, b handle) int { return cmp.Compare(chance(a), chance(b)) })
	return all
})

// oddsOf returns the odds whose chance is nearest to p.
func oddsOf(p float64) handle {
	all := allOdds()
	i, _ := slices.BinarySearchFunc(all, p, func(odds handle, p float64) int { return cmp.Compare(chance(odds), p) })
	return slices.MinFunc(all[max(i-1, 0):min(i+1, len(all))], func(a, b handle) int {
		return cmp.Compare(math.Abs(chance(a)-p), math.Abs(chance(b)-p))
	})
}

// weigh writes the chains that lead from a weighted pool to one of its tiers. nftables has no loops, so the jump to
// the chain "fork" is repeated for the deepest tree in use. A packet that has reached a table skips the remaining
// jumps.
func (l *layout) weigh() {
	if !l.uses(forking) {
		return
	}
	follow := func(side uint32) rule.Rule {
		return rule.Rule{rule.LoadPriority{Key: rule.Key{bitsOf(idMask), constant(side)}, Map: branches}}
	}
	atFork := bitsAre(1<<31, 0)
	l.chain("weigh", slices.Concat(
		[]rule.Rule{follow(0)},
		slices.Repeat([]rule.Rule{{atFork, rule.Jump{Chain: "fork"}}}, slices.Max(l.inUse(forking))),
		[]rule.Rule{{isBorrowed, toPick}})...)

	var tests []rule.Rule
	for bit, test := range coin {
		fails := rule.OneIn{N: test.outOf, Not: test.rarely}
		tests = append(tests, rule.Rule{has(1 << bit), fails, rule.Goto{Chain: "heavy-side"}})
	}
	l.chain("fork", append(tests, follow(lightSide))...)
	l.chain("heavy-side", follow(heavySide))
}

// tier is the members of a pool that have one weight.
type tier struct {
	members []uint16
	weight  float64 // of all together
	number  int     // of its table
}

// tiersOf groups members by weight, lightest first. It leaves out those whose weight is zero.
func tiersOf(members plan.Backends) []tier {
	byWeight := map[float32][]uint16{}
	for i, b := range members {
		if b.Weight > 0 {
			byWeight[b.Weight] = append(byWeight[b.Weight], uint16(i))
		}
	}
	var tiers []tier
	for _, weight := range slices.Sorted(maps.Keys(byWeight)) {
		tiers = append(tiers, tier{members: byWeight[weight], weight: float64(weight) * float64(len(byWeight[weight]))})
	}
	return tiers
}

// numberTiers gives each tier the number of a table, and returns how many tables that takes. was holds each member's
// old table, or -1.
//
// A tier gets the table in which most of its members are already, and larger tiers choose first. So when a slow start
// raises the weight of a whole tier, no slot has to be written. The other tiers get the lowest free numbers.
func numberTiers(tiers []tier, was []int) (tables int) {
	largestFirst := make([]*tier, len(tiers))
	for i := range tiers {
		largestFirst[i] = &tiers[i]
	}
	slices.SortStableFunc(largestFirst, func(a, b *tier) int { return len(b.members) - len(a.members) })

	taken := map[int]bool{}
	for _, t := range largestFirst {
		votes := map[int]int{}
		t.number = -1
		for _, member := range t.members {
			if table := was[member]; table >= 0 && !taken[table] {
				votes[table]++
				if votes[table] > votes[t.number] {
					t.number = table
				}
			}
		}
		taken[t.number] = true
	}
	free := 0
	for _, t := range largestFirst {
		for t.number < 0 {
			if !taken[free] {
				t.number = free
			}
			free++
		}
		tables = max(tables, t.number+1)
	}
	return tables
}

// buildTree arranges tiers in a balanced tree, and returns the value that leads to its root. forks must have one
// entry fewer than tiers, with their ids set. It fills in their sides.
func (p *pool) buildTree(tiers []tier, forks []fork) handle {
	if len(tiers) == 1 {
		return p.tableHandle(tiers[0].number)
	}
	half := len(tiers) / 2
	sides := [2]handle{p.buildTree(tiers[half:], forks[half:]), p.buildTree(tiers[:half], forks[1:half])}
	light, all := weightOf(tiers[:half]), weightOf(tiers)
	if light > all/2 {
		sides[heavySide], sides[lightSide] = sides[lightSide], sides[heavySide]
		light = all - light
	}
	forks[0].sides = sides
	return forks[0].id | oddsOf(light/all)
}

func weightOf(tiers []tier) (sum float64) {
	for _, t := range tiers {
		sum += t.weight
	}
	return sum
}

// depth returns the largest number of forks that a packet passes on its way to a tier.
func depth(forks []fork) int { return bits.Len(uint(len(forks))) }
