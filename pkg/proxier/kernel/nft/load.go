package nft

import (
	"cmp"
	"errors"
	"iter"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// grace lets packets leave the old chains before those are emptied.
const grace = 20 * time.Millisecond

// Load replaces whatever the tables hold, affinity records aside. It trusts
// nothing that it remembers. A new generation is filled in small transactions
// while the old rules serve, and a last one points the base chains at it, so
// after an error traffic flows as before. The first part has all sets and chains.
func (c *Conn) Load(parts iter.Seq[*rule.Delta]) error {
	err := c.load(parts, c.monitor != nil)
	if errors.Is(err, errDisturbed) {
		err = c.load(parts, false)
	}
	if f := blamable(err); f != nil && f.mixed {
		c.suspicious = true
		err = c.load(parts, false)
	}
	c.suspicious = c.suspicious && err != nil
	return blame(err)
}

// loader is one attempt at a load.
type loader struct {
	*Conn
	found      model.PerFamily[inventory]
	generation int
	families   familySet
	sets       []rule.Change[*rule.Set]
	base       []rule.Change[*rule.Chain]
}

func (c *Conn) load(parts iter.Seq[*rule.Delta], hushed bool) error {
	l := &loader{Conn: c}
	if err := l.fill(parts, hushed); err != nil {
		return err
	}
	if err := l.switchOver(); err != nil {
		return err
	}
	c.generation, c.records = l.generation, model.PerFamily[map[string]bool]{{}, {}}
	c.noteRecords(l.sets, true)
	c.litter = slices.ContainsFunc(l.found[:], func(t inventory) bool { return t.exists })
	return nil
}

// fill writes all but the base chains.
func (l *loader) fill(parts iter.Seq[*rule.Delta], hushed bool) (err error) {
	b := l.stages()
	b.apart = l.suspicious
	var h *hush
	defer func() { err = cmp.Or(h.end(), err) }()
	for part := range parts {
		if l.generation != 0 {
			b.delta(l.generation, part)
			err = cmp.Or(b.err, h.check())
		} else if err = l.prepare(part); err == nil {
			if b.delta(l.generation, l.withoutBaseChains(part)); hushed {
				h, err = b.hush(l.families.list()[0])
			}
		}
		if err != nil {
			return err
		}
	}
	return b.commit()
}

func (l *loader) withoutBaseChains(skeleton *rule.Delta) *rule.Delta {
	rest := *skeleton
	rest.PutChains = nil
	for _, c := range skeleton.PutChains {
		if c.Object.Hook != nil {
			l.base = append(l.base, c)
		} else {
			rest.PutChains = append(rest.PutChains, c)
		}
	}
	return &rest
}

// prepare makes sure of the tables, and chooses a generation that is free.
func (l *loader) prepare(skeleton *rule.Delta) (err error) {
	l.families, l.sets = familiesOf(skeleton), skeleton.AddSets
	b := l.transaction()
	for _, family := range model.Families {
		if l.found[family], err = l.survey(family); err != nil {
			return err
		}
		if l.found[family].obstructs(family, skeleton) {
			b.deleteTable(family)
			l.found[family] = inventory{}
		}
		if t := l.found[family]; l.families[family] && (!t.exists || t.dormant) {
			b.putTable(family)
		}
	}
	taken := slices.Concat(l.found[model.IPv4].generations(), l.found[model.IPv6].generations())
	for l.generation = 1; slices.Contains(taken, l.generation); {
		l.generation++
	}
	return b.commit()
}

// survey lists a table, after removing generations that loads left unfinished:
// a proxy that keeps failing must not fill the kernel with them.
func (l *loader) survey(family model.Family) (inventory, error) {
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
	_ = l.remove(family, abandoned) // what stays keeps its number, and Collect tries again
	return l.inventory(family)
}

func (l *loader) switchOver() error {
	b := l.transaction()
	for _, family := range model.Families {
		if !l.families[family] && l.found[family].exists {
			b.deleteTable(family)
			continue
		}
		for name, hook := range l.found[family].chains {
			// A base chain that stays is flushed in place, which keeps NAT hooked.
			if hook != nil && !slices.ContainsFunc(l.base, func(c rule.Change[*rule.Chain]) bool {
				return c.Object.Name == name && *c.Object.Hook == *hook
			}) {
				b.flushChain(family, name)
				b.deleteChain(family, name)
			}
		}
	}
	b.putChains(l.generation, l.base)
	return b.commit()
}

// Collect deletes what the last Load put out of use: earlier generations,
// kube-proxy's objects, and affinity maps that no Service has any more. After
// an error it should be called again; with nothing to do it costs nothing.
func (c *Conn) Collect() error {
	if !c.litter {
		return nil
	}
	time.Sleep(grace)
	for _, family := range model.Families {
		found, err := c.inventory(family)
		if err != nil {
			return err
		}
		err = c.remove(family, found.only(func(name string) bool {
			_, generation := rule.GenerationOf(name)
			return generation != c.generation && !c.records[family][name]
		}))
		if err != nil {
			return err
		}
	}
	c.litter = false
	return nil
}

// remove takes references away before what they refer to.
func (c *Conn) remove(family model.Family, stale inventory) error {
	b := c.stages()
	for name := range stale.chains {
		b.flushChain(family, name)
	}
	for name, s := range stale.sets {
		// Older kernels release a deleted map's chains only later.
		if s.dataType == unix.NFT_DATA_VERDICT {
			b.flushSet(family, name)
		}
		b.deleteSet(family, name)
	}
	if err := b.commit(); err != nil {
		return err
	}
	for name := range stale.chains {
		b.deleteChain(family, name)
	}
	return b.commit()
}
