package nft

import (
	"cmp"
	"errors"
	"iter"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// grace lets packets leave the old chains before those are emptied.
const grace = 20 * time.Millisecond

// Load replaces whatever the tables hold, dynamic sets aside. It trusts nothing
// that it remembers. A new generation is filled in small transactions while the
// old rules serve, and a last one points the base chains at it. So after any
// error but [ErrOutOfSync], the old rules are as they were, unless their
// table had an object of the wrong kind under one of our names.
//
// The first part has all sets and chains. beforeSwitch is called when they are filled.
func (c *Conn) Load(parts iter.Seq[*rule.Delta], beforeSwitch func()) error {
	err := c.load(parts, c.monitor != nil, beforeSwitch)
	if errors.Is(err, errDisturbed) {
		err = c.load(parts, false, beforeSwitch)
	}
	if f := blamable(err); f != nil && f.mixed {
		c.byService = true
		err = c.load(parts, false, beforeSwitch)
	}
	c.byService = c.byService && err != nil
	return classify(err)
}

// loader is one attempt at a load.
type loader struct {
	*Conn
	found      model.PerFamily[inventory]
	generation int
	skeleton   *rule.Delta
}

func (c *Conn) load(parts iter.Seq[*rule.Delta], muted bool, beforeSwitch func()) error {
	l := &loader{Conn: c}
	c.hasStale = true
	if err := l.fill(parts, muted); err != nil {
		return err
	}
	beforeSwitch()
	if err := l.switchOver(); err != nil {
		return err
	}
	c.generation, c.dynamic = l.generation, map[string]bool{}
	for _, s := range l.skeleton.AddSets {
		c.dynamic[s.Object.Name] = s.Object.Dynamic
	}
	c.hasStale = slices.ContainsFunc(l.found[:], func(t inventory) bool { return t.exists })
	return nil
}

// fill writes all but the base chains.
func (l *loader) fill(parts iter.Seq[*rule.Delta], muted bool) (err error) {
	b := l.chunked(rule.TableName)
	b.byService = l.byService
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
		l.skeleton = part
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

// prepare makes sure of the tables, and chooses a generation that is free.
func (l *loader) prepare() error {
	b := l.transaction()
	for _, family := range model.Families {
		// Other writers can interrupt every dump. What that hides makes a
		// transaction fail, or is found by DeleteStale.
		found, err := l.dropUnfinished(family)
		if err != nil && !errors.Is(err, netfilter.ErrInterrupted) {
			return err
		}
		if found.obstructs(family, l.skeleton) {
			b.deleteTable(family, b.table)
			found = inventory{}
		}
		if familiesOf(l.skeleton)[family] && (!found.exists || found.dormant) {
			b.putTable(family)
		}
		l.found[family] = found
	}
	taken := slices.Concat(l.found[model.IPv4].generations(), l.found[model.IPv6].generations())
	for l.generation = 1; slices.Contains(taken, l.generation); {
		l.generation++
	}
	return b.commit()
}

// dropUnfinished lists a table, after removing generations that loads left unfinished:
// a proxy that keeps failing must not fill the kernel with them.
func (l *loader) dropUnfinished(family model.Family) (inventory, error) {
	found, err := l.inventory(family)
	if err != nil || len(found.generations()) == 0 {
		return found, err
	}
	serving, err := l.jumpedTo(family, "nat-prerouting", "nat-output")
	if err != nil {
		return found, err
	}
	abandoned := found.only(func(name string) bool {
		_, generation := rule.GenerationOf(name)
		return generation != 0 && !slices.ContainsFunc(serving, func(chain string) bool {
			_, g := rule.GenerationOf(chain)
			return g == generation
		})
	})
	if abandoned.empty() {
		return found, nil
	}
	_ = l.remove(family, abandoned) // what stays keeps its number, and DeleteStale tries again
	return l.inventory(family)
}

func (l *loader) switchOver() error {
	b, base := l.transaction(), chainsOf(l.skeleton, true)
	for _, family := range model.Families {
		if err := l.deleteIfPresent(b, rule.StandbyTableName, family); err != nil {
			return err
		}
		if !familiesOf(l.skeleton)[family] && l.found[family].exists {
			b.deleteTable(family, b.table)
			continue
		}
		for name, hook := range l.found[family].chains {
			// A base chain that stays is flushed in place, which keeps NAT hooked.
			if hook.Type != "" && !slices.ContainsFunc(base, func(c rule.Change[*rule.Chain]) bool {
				return c.Object.Name == name && hookOf(c.Object) == hook
			}) {
				b.delete(unix.NFT_MSG_DELRULE, family, name)
				b.delete(unix.NFT_MSG_DELCHAIN, family, name)
			}
		}
	}
	b.putChains(l.generation, base)
	return b.commit()
}

// DeleteStale deletes what loads have put out of use: other generations, and objects
// that are not ours. After an error it should be called again; with nothing to
// do it costs nothing.
func (c *Conn) DeleteStale() error {
	if !c.hasStale || c.generation == 0 {
		return nil
	}
	time.Sleep(grace)
	var failures error
	for _, family := range model.Families {
		found, listErr := c.inventory(family)
		failures = errors.Join(failures, listErr, c.remove(family, found.only(func(name string) bool {
			_, generation := rule.GenerationOf(name)
			return generation != c.generation && !c.dynamic[name]
		})))
	}
	c.hasStale = failures != nil
	return failures
}

// remove takes references away before what they refer to.
func (c *Conn) remove(family model.Family, stale inventory) error {
	b := c.chunked(rule.TableName)
	for name := range stale.chains {
		b.delete(unix.NFT_MSG_DELRULE, family, name)
	}
	for name, s := range stale.sets {
		// Older kernels release a deleted map's chains only later: https://git.kernel.org/torvalds/c/628bd3e49cba
		if s.dataType == unix.NFT_DATA_VERDICT {
			b.delete(unix.NFT_MSG_DELSETELEM, family, name)
		}
		b.delete(unix.NFT_MSG_DELSET, family, name)
	}
	if err := b.commit(); err != nil {
		return err
	}
	for name := range stale.chains {
		b.delete(unix.NFT_MSG_DELCHAIN, family, name)
	}
	return b.commit()
}
