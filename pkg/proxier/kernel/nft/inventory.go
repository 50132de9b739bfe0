package nft

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// NFTA_CHAIN_FLAGS and NFT_CHAIN_BINDING, from linux/netfilter/nf_tables.h. A chain with that flag is part of the
// rule that jumps to it, and is deleted with that rule.
const attrChainFlags, chainBinding = 10, 4

// inventory names what one of our tables holds, whoever wrote it.
type inventory struct {
	exists, dormant bool
	chains          map[string]netfilter.Hook
	sets            map[string]shape
}

func (r *Reader) table(name rule.TableName, family model.Family) (inventory, error) {
	var t inventory
	// This is a dump, because a request for one table may fail if the kernel lacks the family.
	err := r.list(name, family, unix.NFT_MSG_GETTABLE, "", func(a netfilter.Attributes) {
		t.exists, t.dormant = true, netfilter.Dormant(a)
	})
	if err != nil && !t.exists {
		return t, fmt.Errorf("list the %s tables: %w", family, err)
	}
	return t, nil
}

// sets is [Reader.inventory] without the chains.
func (r *Reader) sets(name rule.TableName, family model.Family) (inventory, error) {
	t, err := r.table(name, family)
	if !t.exists {
		return t, err
	}
	t.chains, t.sets = map[string]netfilter.Hook{}, map[string]shape{}
	if err := r.list(name, family, unix.NFT_MSG_GETSET, "", t.noteSet); err != nil {
		return t, fmt.Errorf("list the sets of table %s (%s): %w", name, family, err)
	}
	return t, nil
}

// inventory lists a table's sets and chains. If the error is [netfilter.ErrInterrupted], some may be missing. That
// is common beside a large and busy ruleset: a dump of chains walks those of all tables, and a commit to any table
// interrupts it.
func (r *Reader) inventory(name rule.TableName, family model.Family) (inventory, error) {
	t, setsErr := r.sets(name, family)
	if !t.exists {
		return t, setsErr
	}
	if err := r.list(name, family, unix.NFT_MSG_GETCHAIN, "", t.noteChain); err != nil {
		return t, fmt.Errorf("list the chains of table %s (%s): %w", name, family, err)
	}
	return t, setsErr
}

// askByName completes an interrupted inventory, as far as our own chains go. For each generation that the
// inventory shows, it asks the kernel for each of the skeleton's chains by name. No commit can interrupt such a
// request.
func (r *Reader) askByName(t inventory, family model.Family, skeleton *rule.Delta) (err error) {
	if !t.exists {
		return nil
	}
	// The skeleton may lack these. If the load left them in place, the old source ranges would stay in force.
	names := []string{rule.PreroutingRanges, rule.OutputRanges, rule.RawOutput}
	for _, generation := range t.generations() {
		for _, c := range skeleton.PutChains {
			if c.Family == family {
				names = append(names, rule.Table{Generation: generation}.ChainName(c.Object))
			}
		}
	}
	for _, name := range names {
		if _, known := t.chains[name]; !known {
			err = errors.Join(err, r.socket.Get(tableOf(family, skeleton.Table), unix.NFT_MSG_GETCHAIN, name, nil, t.noteChain))
		}
	}
	return err
}

func (t inventory) noteChain(a netfilter.Attributes) {
	if a.Get(attrChainFlags).Number()&chainBinding == 0 {
		t.chains[a.Get(unix.NFTA_CHAIN_NAME).String()] = netfilter.HookOf(a)
	}
}

func (t inventory) noteSet(a netfilter.Attributes) {
	number := func(kind uint16) uint32 { return uint32(a.Get(kind).Number()) }
	if flags := number(unix.NFTA_SET_FLAGS); flags&unix.NFT_SET_ANONYMOUS == 0 {
		t.sets[a.Get(unix.NFTA_SET_NAME).String()] = shape{
			flags, number(unix.NFTA_SET_KEY_TYPE), number(unix.NFTA_SET_KEY_LEN),
			number(unix.NFTA_SET_DATA_TYPE), number(unix.NFTA_SET_DATA_LEN),
		}
	}
}

func (t inventory) empty() bool { return len(t.chains)+len(t.sets) == 0 }

// only returns a copy with just the sets and chains whose names keep accepts. Base chains are always left out.
func (t inventory) only(keep func(name string) bool) inventory {
	t.chains, t.sets = maps.Clone(t.chains), maps.Clone(t.sets)
	maps.DeleteFunc(t.chains, func(name string, hook netfilter.Hook) bool { return hook.Type != "" || !keep(name) })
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

// obstructs reports whether another program has made an object that blocks a load: a set with the name of one of
// our dynamic sets but another shape, or a regular chain with the name of one of our base chains. Any rule may
// refer to that object, so the whole table has to be deleted.
func (t inventory) obstructs(family model.Family, skeleton *rule.Delta) bool {
	setClashes := func(c rule.Change[*rule.Set]) bool {
		found, ok := t.sets[c.Object.Name]
		return ok && c.Object.Dynamic && c.Family == family && !found.holds(shapeOf(c.Object, family))
	}
	chainClashes := func(c rule.Change[*rule.Chain]) bool {
		hook, ok := t.chains[c.Object.Name]
		return ok && c.Object.Hook != nil && c.Family == family && hook.Type == ""
	}
	return slices.ContainsFunc(skeleton.AddSets, setClashes) || slices.ContainsFunc(skeleton.PutChains, chainClashes)
}

// jumpedTo lists the chains that the rules of the named chains go on to.
func (r *Reader) jumpedTo(table rule.TableName, family model.Family, chains ...string) (targets []string, err error) {
	for _, chain := range chains {
		err := r.list(table, family, unix.NFT_MSG_GETRULE, chain, func(a netfilter.Attributes) {
			if _, target, _ := netfilter.Verdict(a); target != "" {
				targets = append(targets, target)
			}
		})
		if err != nil {
			return nil, fmt.Errorf("list chain %s (%s): %w", chain, family, err)
		}
	}
	return targets, nil
}
