package ruleset

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

const (
	// Each draw hits more often than not, so all miss for less than one connection in a million.
	draws = 20
	// smallPool is the largest size that the first chain of draws has.
	smallPool = 8
)

// sizes lists the moduli of draws. A size class is an index into it.
var sizes = []int{0, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536}

// classOf returns the size class of the least modulus that covers some slots.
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

// balance sends a packet to an endpoint of the pool whose handle it has. The chains end
// without a verdict only if a commit has just changed that pool.
//
// The rules know a pool's size only roughly. A draw beyond the end misses and is
// made again, which keeps the choice uniform.
//
// The kernel checks each new element of a map against every rule that names the map, and each
// new rule against every element. So the chains that name the largest map never change.
func (l *layout) balance() {
	l.chain("balance",
		when(l.usesTables(hashedTable, sharedHashedTable), has(isHashed), rule.Goto{Chain: "hash"}),
		when(l.uses(forking), has(isWeighted), rule.Goto{Chain: "weigh"}),
		rule.Rule{setBits(tierMask, 0), toPick})
	l.weigh()

	chosen := []rule.Rule{l.followChoice()}
	l.chain("pick", slices.Concat(chosen, slices.Repeat([]rule.Rule{{rule.Jump{Chain: "draw"}}}, draws),
		[]rule.Rule{{setBits(sizeMask, classOf(1)), rule.Goto{Chain: "draw"}}})...)

	large := slices.Index(sizes, smallPool) + 1
	l.chain("draw", append(l.draws(plainTable, sizes[1:large]),
		l.sharedDraws("draw-shared", sharedTable), rule.Rule{rule.Goto{Chain: "draw-large"}})...)
	l.chain("draw-large", l.draws(plainTable, sizes[large:])...)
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

// draw has the protocol in its key because nft takes a port only from a rule that names it.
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
