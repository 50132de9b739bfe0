package ruleset

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

const (
	// draws is how many times the rules draw a slot. More than half of the numbers below a table's rounded size are
	// slots, so all draws miss for less than one connection in a million. That one gets slot 0.
	draws = 20
	// firstLarge is the first size class in the chain "draw-large". It is a power of two, so that one test of bits
	// finds all such classes.
	firstLarge handle = 8
)

// sizes lists the moduli with which the rules can draw a slot. A modulus must be a constant, so each takes a rule,
// and a table's size is rounded up to the next of these. A size class is an index into this list.
var sizes = []int{0, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536}

// classOf returns the size class of a table with that many slots.
func classOf(slots int) handle {
	class, _ := slices.BinarySearch(sizes, slots)
	return handle(class)
}

// tableKind is the isHashed and isShared bits of a handle. Each kind has a map of its own.
type tableKind handle

const (
	plainTable        tableKind = 0
	sharedTable                 = tableKind(isShared)
	hashedTable                 = tableKind(isHashed)
	sharedHashedTable           = tableKind(isShared | isHashed)
)

func (k tableKind) is(flag handle) bool { return handle(k)&flag != 0 }

var toPick = rule.Goto{Chain: "pick"}

// balance writes the chains that DNAT a packet to an endpoint of the pool whose handle it carries. A packet gets
// through them untranslated only if a commit has just changed that pool.
//
// The handle gives the table's size rounded up, so a draw can be past the end. The lookup then misses and the packet
// draws again, which keeps the choice uniform.
//
// The kernel validates each new element of a map against every rule that uses the map, and walks the whole map when a
// chain starts to use it: see nf_tables_bind_set in
// https://github.com/torvalds/linux/blob/002f2176532093753cb6ced61e5ea7b8904c6cae/net/netfilter/nf_tables_api.c. The
// map backends is the largest. So the chains that use it have all sizes from the start, and never change.
func (l *layout) balance() {
	l.chain("balance",
		when(l.usesTables(hashedTable, sharedHashedTable), has(isHashed), rule.Goto{Chain: "hash"}),
		when(l.uses(forking), has(isWeighted), rule.Goto{Chain: "weigh"}),
		rule.Rule{setBits(tierMask, 0), toPick})
	l.weigh()

	chosen := []rule.Rule{l.followChoice()}
	l.chain("pick", slices.Concat(chosen, slices.Repeat([]rule.Rule{{rule.Jump{Chain: "draw"}}}, draws),
		[]rule.Rule{{setBits(sizeMask, classOf(1)), rule.Goto{Chain: "draw"}}})...)

	l.chain("draw", append([]rule.Rule{
		l.sharedDraws("draw-shared", sharedTable),
		{has(sizeMask &^ (firstLarge - 1)), rule.Goto{Chain: "draw-large"}},
	}, l.draws(plainTable, sizes[1:firstLarge])...)...)
	l.chain("draw-large", l.draws(plainTable, sizes[firstLarge:])...)
	if l.usesTables(hashedTable, sharedHashedTable) {
		l.chain("hash", slices.Concat(chosen, l.draws(hashedTable, l.sizesInUse(hashedTable)),
			[]rule.Rule{l.sharedDraws("hash-shared", sharedHashedTable)})...)
	}
}

// sharedDraws writes the chain for a kind of shared table, if that is in use, and returns the rule that leads there.
func (l *layout) sharedDraws(name string, kind tableKind) rule.Rule {
	if !l.usesTables(kind) {
		return nil
	}
	l.chain(name, l.draws(kind, l.sizesInUse(kind))...)
	return rule.Rule{has(isShared), rule.Goto{Chain: name}}
}

// draws has a rule for each size of one kind of table.
func (l *layout) draws(kind tableKind, sizes []int) (rules []rule.Rule) {
	for _, size := range sizes {
		matches := bitsAre(isShared|sizeMask, handle(kind)&isShared|classOf(size))
		rules = append(rules, rule.Rule{matches, draw(kind, size)})
	}
	return rules
}

// draw returns the statement that picks a slot and translates to it. The id alone would identify the pool. The key
// has the protocol too, because nft accepts a DNAT to a port only in a rule that mentions the protocol.
func draw(kind tableKind, size int) rule.DNAT {
	table, slot := bitsOf(tableMask), rule.Field{Source: rule.Random, N: uint32(size)}
	if kind.is(isHashed) {
		table, slot.Source = bitsOf(idMask), rule.SourceHash
	}
	dnat := rule.DNAT{Key: rule.Key{table, {Source: rule.Protocol}, slot}, Map: tableMaps[kind]}
	if kind.is(isShared) {
		dnat.PortKey, dnat.PortMap = rule.Key{bitsOf(idMask), {Source: rule.DestPort}}, targetPorts
	}
	return dnat
}

func (l *layout) sizesInUse(kind tableKind) []int { return l.inUse(tableFeatures[kind]) }

func (l *layout) usesTables(kinds ...tableKind) bool {
	return slices.ContainsFunc(kinds, func(kind tableKind) bool { return l.uses(tableFeatures[kind]) })
}
