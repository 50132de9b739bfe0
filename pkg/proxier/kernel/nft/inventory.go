package nft

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// From linux/netfilter/nf_tables.h: a chain that goes with the rule that holds it.
const attrChainFlags, chainBinding = 10, 4

// inventory names what one of our tables holds, whoever wrote it.
type inventory struct {
	exists, dormant bool
	chains          map[string]*rule.Hook // nil for a chain that is only jumped to
	sets            map[string]shape
}

func (r *Reader) table(family model.Family) (inventory, error) {
	var t inventory
	// A dump, because asking for a family that the kernel lacks may be an error.
	err := r.ask(query{kind: unix.NFT_MSG_GETTABLE, family: family, dump: true}, func(a attributes) {
		t.exists, t.dormant = true, a.get(unix.NFTA_TABLE_FLAGS).number()&unix.NFT_TABLE_F_DORMANT != 0
	})
	if err != nil {
		return t, fmt.Errorf("list the %s tables: %w", family, err)
	}
	return t, nil
}

func (r *Reader) inventory(family model.Family) (inventory, error) {
	t, err := r.table(family)
	if !t.exists {
		return t, err
	}
	t.chains, t.sets = map[string]*rule.Hook{}, map[string]shape{}
	err = errors.Join(
		r.ask(query{kind: unix.NFT_MSG_GETCHAIN, family: family, dump: true}, t.noteChain),
		r.ask(query{kind: unix.NFT_MSG_GETSET, family: family, dump: true}, t.noteSet))
	if err != nil {
		return t, fmt.Errorf("list the %s table: %w", family, err)
	}
	return t, nil
}

func (t inventory) noteChain(a attributes) {
	if a.get(attrChainFlags).number()&chainBinding != 0 {
		return
	}
	var hook *rule.Hook
	if h := a.get(unix.NFTA_CHAIN_HOOK); h != nil {
		kind := a.get(unix.NFTA_CHAIN_TYPE).string()
		hook = &rule.Hook{
			NAT:      kind == "nat",
			Point:    rule.HookPoint(h.get(unix.NFTA_HOOK_HOOKNUM).number()),
			Priority: int32(h.get(unix.NFTA_HOOK_PRIORITY).number()),
		}
		if kind != hook.Type() {
			hook.Point = ^rule.HookPoint(0) // a route chain must equal none of ours
		}
	}
	t.chains[a.get(unix.NFTA_CHAIN_NAME).string()] = hook
}

func (t inventory) noteSet(a attributes) {
	number := func(kind uint16) uint32 { return uint32(a.get(kind).number()) }
	if flags := number(unix.NFTA_SET_FLAGS); flags&unix.NFT_SET_ANONYMOUS == 0 {
		t.sets[a.get(unix.NFTA_SET_NAME).string()] = shape{
			flags, number(unix.NFTA_SET_KEY_TYPE), number(unix.NFTA_SET_KEY_LEN), number(unix.NFTA_SET_DATA_TYPE), number(unix.NFTA_SET_DATA_LEN),
		}
	}
}

func (t inventory) empty() bool { return len(t.chains)+len(t.sets) == 0 }

// only returns the sets, and chains other than base chains, that keep accepts.
func (t inventory) only(keep func(name string) bool) inventory {
	t.chains, t.sets = maps.Clone(t.chains), maps.Clone(t.sets)
	maps.DeleteFunc(t.chains, func(name string, hook *rule.Hook) bool { return hook != nil || !keep(name) })
	maps.DeleteFunc(t.sets, func(name string, _ shape) bool { return !keep(name) })
	return t
}

// generations lists the generations that have any object.
func (t inventory) generations() (list []int) {
	for _, name := range slices.AppendSeq(slices.Collect(maps.Keys(t.chains)), maps.Keys(t.sets)) {
		if _, generation := rule.GenerationOf(name); generation != 0 && !slices.Contains(list, generation) {
			list = append(list, generation)
		}
	}
	return list
}

// obstructs reports whether an object of the wrong kind has a name that the
// skeleton needs. Anything may refer to it, so the whole table has to go.
func (t inventory) obstructs(family model.Family, skeleton *rule.Delta) bool {
	return slices.ContainsFunc(skeleton.AddSets, func(c rule.Change[*rule.Set]) bool {
		found, ok := t.sets[c.Object.Name]
		return ok && c.Object.Records && c.Family == family && found != shapeOf(c.Object, family)
	}) || slices.ContainsFunc(skeleton.PutChains, func(c rule.Change[*rule.Chain]) bool {
		hook, ok := t.chains[c.Object.Name]
		return ok && c.Object.Hook != nil && hook == nil
	})
}

// jumpedTo lists the chains that the rules of the named chains go on to.
func (r *Reader) jumpedTo(family model.Family, chains ...string) (targets []string, err error) {
	for _, chain := range chains {
		q := query{kind: unix.NFT_MSG_GETRULE, family: family, dump: true, fill: func(e *encoder) { e.string(unix.NFTA_RULE_CHAIN, chain) }}
		if err := r.ask(q, func(a attributes) { targets = append(targets, jumps(a)...) }); err != nil {
			return nil, fmt.Errorf("list chain %s (%s): %w", chain, family, err)
		}
	}
	return targets, nil
}

func jumps(r attributes) (targets []string) {
	for _, e := range r.get(unix.NFTA_RULE_EXPRESSIONS).all() {
		chain := e.get(unix.NFTA_EXPR_DATA, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT, unix.NFTA_VERDICT_CHAIN)
		if chain != nil && e.get(unix.NFTA_EXPR_NAME).string() == "immediate" {
			targets = append(targets, chain.string())
		}
	}
	return targets
}
