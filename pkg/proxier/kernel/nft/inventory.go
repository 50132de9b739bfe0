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

// From linux/netfilter/nf_tables.h: a chain that goes with the rule that holds it.
const attrChainFlags, chainBinding = 10, 4

// inventory names what one of our tables holds, whoever wrote it.
type inventory struct {
	exists, dormant bool
	chains          map[string]netfilter.Hook
	sets            map[string]shape
}

func (r *Reader) table(name rule.TableName, family model.Family) (inventory, error) {
	var t inventory
	// A dump, because asking for a family that the kernel lacks may be an error.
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

// inventory is not whole if the error is [netfilter.ErrInterrupted]. That is common beside a large
// and busy ruleset, since the kernel walks the chains of all tables, and any commit interrupts it.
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

// askByName adds to an inventory that is not whole the chains that the skeleton has in any generation.
func (r *Reader) askByName(t inventory, family model.Family, skeleton *rule.Delta) (err error) {
	for _, generation := range t.generations() {
		for _, c := range skeleton.PutChains {
			name := rule.Table{Generation: generation}.ChainName(c.Object)
			if _, known := t.chains[name]; !known && c.Family == family {
				err = errors.Join(err, r.socket.Get(tableOf(family, skeleton.Table), unix.NFT_MSG_GETCHAIN, name, nil, t.noteChain))
			}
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

// only returns the sets, and chains other than base chains, that keep accepts.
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

// obstructs reports whether an object of the wrong kind has a name that the
// skeleton needs. Anything may refer to it, so the whole table has to go.
func (t inventory) obstructs(family model.Family, skeleton *rule.Delta) bool {
	setClashes := func(c rule.Change[*rule.Set]) bool {
		found, ok := t.sets[c.Object.Name]
		return ok && c.Object.Dynamic && c.Family == family && !found.holds(shapeOf(c.Object, family))
	}
	chainClashes := func(c rule.Change[*rule.Chain]) bool {
		hook, ok := t.chains[c.Object.Name]
		return ok && c.Object.Hook != nil && hook.Type == ""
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
