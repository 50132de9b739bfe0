package ruleset

import (
	"fmt"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

const (
	// smallPool is the largest pool that needs no element in a pickers map.
	// Such elements make the kernel check the whole table again.
	smallPool = 8
	// draws in a larger pool all miss less than once in 2^draws connections.
	draws = 12
)

// A picker is a chain that chooses among a power of two of slots. Pools of
// many sizes share it: a draw beyond the end of the pool misses and is made
// again, which keeps the choice uniform.
type picker struct {
	family model.Family
	lane   lane
	scope  scope
	hashed bool
	slots  uint32
}

func (p picker) name() string {
	method := "pick"
	if p.hashed {
		method = "hash"
	}
	return fmt.Sprintf("%s%s%s-%d", p.lane.prefix(), method, p.scope.suffix(), p.slots)
}

func (p picker) chain() *rule.Chain {
	c := &rule.Chain{Name: p.name()}
	try := func(source rule.FieldSource, modulus uint32) {
		key := p.scope.key(rule.Field{Source: source, N: modulus})
		c.Rules = append(c.Rules, rule.Rule{rule.DNAT{Key: key, Map: byLane[p.lane].backends}})
	}
	switch {
	case p.hashed:
		try(rule.SourceHash, p.slots)
	case p.slots == smallPool:
		// The count reaches the pool's size, where no draw can miss.
		for n := p.slots; n > 0; n-- {
			try(rule.Random, n)
		}
		// A lookup can miss an element at the instant that it is replaced.
		try(rule.Random, 1)
	default:
		for range draws {
			try(rule.Random, p.slots)
		}
		try(rule.Random, p.slots/2)
	}
	return c
}

// HashProbe returns the least that shows whether a kernel can hash sources.
func HashProbe(family model.Family) *rule.Delta {
	return &rule.Delta{
		AddSets:   []setChange{{Object: byLane[mainLane].backends, Family: family}},
		PutChains: pickerChains([]picker{{family: family, hashed: true, slots: 2}}),
	}
}
