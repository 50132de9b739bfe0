package nft

import (
	"cmp"
	"errors"
	"iter"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Load replaces all that a table holds, except the dynamic sets, which packets fill. It reads the table first, and
// relies on nothing that earlier calls have written. The first of parts is the skeleton: it names the table, and
// has all sets and chains. The other parts have the elements.
//
// The names of our sets and regular chains end in a generation number, as in "backends.2", so a new ruleset can be
// built beside the one that serves. If generation 1 serves, the steps are:
//
//  1. prepare lists the table, deletes what failed loads have left, and picks the free generation 2.
//  2. fill writes generation 2 in small transactions. No packet reaches it yet.
//  3. Load calls beforeSwitch.
//  4. switchOver points the base chains at generation 2, in one transaction.
//  5. Later, the caller uses [Conn.Replaced], [Conn.Retire] and [Conn.DeleteStale] to deal with the old rules.
//
// So after any error but [ErrOutOfSync], the old rules still serve. The exception is a table that step 1 had to
// delete: see [inventory.obstructs].
//
// The monitor is muted during step 2. If another program commits then, it may have changed our table unheard, so
// Load starts again without muting. parts is then iterated a second time.
func (c *Conn) Load(parts iter.Seq[*rule.Delta], beforeSwitch func()) error {
	err := c.load(parts, c.monitor != nil, beforeSwitch)
	if errors.Is(err, errDisturbed) {
		err = c.load(parts, false, beforeSwitch)
	}
	return err
}

// loader is one attempt at a load.
type loader struct {
	*Conn
	found      model.PerFamily[stale]
	generation int
	skeleton   *rule.Delta
}

func (c *Conn) load(parts iter.Seq[*rule.Delta], muted bool, beforeSwitch func()) error {
	l := &loader{Conn: c}
	for _, family := range model.Families {
		c.stale[family].unlisted = true // a load that fails leaves objects that no inventory names
	}
	if err := l.fill(parts, muted); err != nil {
		return err
	}
	beforeSwitch()
	if err := l.switchOver(); err != nil {
		return err
	}
	c.serving, c.skeleton = rule.Table{Name: l.skeleton.Table, Generation: l.generation}, l.skeleton
	c.stale = l.found
	return nil
}

// fill writes all but the base chains.
func (l *loader) fill(parts iter.Seq[*rule.Delta], muted bool) (err error) {
	b := l.chunked("") // the first part names the table
	var m *mute
	defer func() { err = cmp.Or(m.end(), err) }()
	for part := range parts {
		if l.skeleton != nil {
			b.delta(l.generation, part)
			if err := cmp.Or(b.err, m.check()); err != nil {
				return err
			}
			continue
		}
		l.skeleton, b.table = part, part.Table
		if err := l.prepare(); err != nil {
			return err
		}
		b.addSets(l.generation, slices.DeleteFunc(slices.Clone(part.AddSets), func(c rule.Change[*rule.Set]) bool {
			_, exists := l.found[c.Family].sets[c.Object.Name]
			return exists && c.Object.Dynamic
		}))
		b.putChains(l.generation, chainsOf(part, false))
		if muted {
			m, err = l.mute(b, part.PutChains[0].Family)
		}
		if err != nil {
			return err
		}
	}
	return b.commit()
}

// chainsOf returns the base chains, or the others.
func chainsOf(skeleton *rule.Delta, base bool) []rule.Change[*rule.Chain] {
	return slices.DeleteFunc(slices.Clone(skeleton.PutChains), func(c rule.Change[*rule.Chain]) bool {
		return (c.Object.Hook != nil) != base
	})
}

// prepare creates or wakes the table in each of the skeleton's families, and chooses a generation that is free in
// all of them. It leaves any other family alone, since the rules there, which may be kube-proxy's, are all that
// serve it.
func (l *loader) prepare() error {
	b := l.transaction(l.skeleton.Table)
	var taken []int
	for _, family := range model.FamiliesIn(familiesOf(l.skeleton)) {
		found, err := l.dropUnfinished(family)
		if err != nil {
			return err
		}
		if found.obstructs(family, l.skeleton) {
			b.deleteTable(family, b.table)
			found = stale{}
		}
		if !found.exists || found.dormant {
			b.putTable(family, b.table, 0)
		}
		found.tables, err = l.tablesBut(b.table, family)
		if err != nil {
			return err
		}
		l.found[family] = found
		taken = append(taken, found.generations()...)
	}
	l.generation = 1
	for slices.Contains(taken, l.generation) {
		l.generation++
	}
	return b.commit()
}

// survey lists the table. On a busy node other programs' commits may interrupt every dump, which must not stop a
// load. Our own chains are then found by name. Any other object that the dump missed either makes a transaction of
// the load fail, or is found later by DeleteStale.
func (l *loader) survey(family model.Family) (stale, error) {
	found, err := l.inventory(l.skeleton.Table, family)
	if !errors.Is(err, netfilter.ErrInterrupted) {
		return stale{inventory: found}, err
	}
	return stale{inventory: found, unlisted: true}, l.askByName(found, family, l.skeleton)
}

// dropUnfinished deletes the generations that no base chain leads to, and lists what remains. Each load that fails
// or is killed leaves one, so a proxy in a crash loop would otherwise fill the kernel's memory.
func (l *loader) dropUnfinished(family model.Family) (stale, error) {
	found, err := l.survey(family)
	if err != nil || len(found.generations()) == 0 {
		return found, err
	}
	serving, err := l.jumpedTo(l.skeleton.Table, family, "nat-prerouting", "nat-output")
	if errors.Is(err, netfilter.ErrInterrupted) {
		return found, nil
	}
	abandoned := found.only(func(name string) bool {
		_, generation := rule.GenerationOf(name)
		return generation != 0 && !slices.ContainsFunc(serving, func(chain string) bool {
			_, g := rule.GenerationOf(chain)
			return g == generation
		})
	})
	if err != nil || abandoned.empty() {
		return found, err
	}
	// If this fails, the load picks a generation that is still free, and DeleteStale tries again later.
	_ = l.remove(l.skeleton.Table, family, abandoned)
	return l.survey(family)
}

// switchOver writes our base chains and deletes all others in the table, in one transaction.
func (l *loader) switchOver() error {
	b, base := l.transaction(l.skeleton.Table), chainsOf(l.skeleton, true)
	for _, family := range model.Families {
		for name, hook := range l.found[family].chains {
			stays := slices.ContainsFunc(base, func(c rule.Change[*rule.Chain]) bool {
				return c.Family == family && c.Object.Name == name && hookOf(c.Object) == hook
			})
			// putChains flushes and refills a base chain that stays, so that its NAT hook is never unregistered.
			if hook.Type != "" && !stays {
				b.delete(unix.NFT_MSG_DELRULE, family, name)
				b.delete(unix.NFT_MSG_DELCHAIN, family, name)
			}
		}
	}
	b.putChains(l.generation, base)
	return b.commit()
}
