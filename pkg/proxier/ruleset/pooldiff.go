package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// pools makes one pass of an [elementDiff] over a Service's pools. An old and a new pool are two versions of each
// other if they have the same id.
func (w *writer) pools(before, after *ServiceRules, adding bool) {
	own, other := before, after
	if adding {
		own, other = after, before
	}
	byID := map[handle]*pool{}
	for _, p := range other.allPools() {
		byID[p.id] = p
	}
	for _, p := range own.allPools() {
		w.pool(p, byID[p.id], adding)
	}
}

func (w *writer) pool(own, other *pool, adding bool) {
	if w.stopped {
		return
	}
	w.endPartAt(partSize)
	d := poolDiff{elementDiff{w, own.family(), adding}, own, other}
	d.ports()
	d.tables()
	d.forks()
}

// poolDiff is a pool and its other version, which may be nil.
type poolDiff struct {
	elementDiff
	own, other *pool
}

// ports writes the target ports of a shared table, once under each id of the pool. It never has to replace one, since
// [pool.canReplace] gives a new id to a pool whose target port changes.
func (d poolDiff) ports() {
	for i := range d.own.idCount() {
		for _, port := range d.own.ports() {
			if _, found := findPort(d.other.ports(), port.from); !found || i >= d.other.idCount() {
				d.endPartAt(2 * partSize)
				d.write(rule.Element{
					Set: targetPorts, ID: uint32(d.own.idAt(i)),
					Frontend: model.Frontend{Port: port.from}, Target: onlyPort(port.to),
				})
			}
		}
	}
}

func (d poolDiff) tables() {
	e := rule.Element{Set: tableMaps[d.own.kind()], Frontend: model.Frontend{Protocol: d.own.protocol}}
	for number := range d.own.tableCount() {
		own, other := d.own.table(number), d.other.table(number)
		e.ID = uint32(d.own.tableID(number))
		for slot := range own.len() {
			e.Number, e.Target = uint32(slot), d.own.target(own, slot)
			otherTarget := d.other.target(other, slot)
			if e.Target == otherTarget {
				continue
			}
			d.endPartAt(2 * partSize)
			if !otherTarget.IsValid() {
				d.write(e)
				continue
			}
			old := e
			old.Target = otherTarget
			d.replace(old, e)
		}
	}
}

// forks writes the tree of a weighted pool. All of it goes in one part, because a mix of old and new branches could
// lead a packet to no table.
func (d poolDiff) forks() {
	other := d.other.branches()
	for i, e := range d.own.branches() {
		if i >= len(other) {
			d.write(e)
		} else if e != other[i] {
			d.replace(other[i], e)
		}
	}
}

// branches lists the elements of a pool's tree: the one that leads to the root, and then two for each fork. A new
// version of a pool reuses the old one's fork ids in order, so the two lists have the same key at each index.
func (p *pool) branches() (list []rule.Element) {
	for i, f := range p.forks() {
		if i == 0 {
			list = append(list, rule.Element{Set: branches, ID: uint32(p.id), Priority: uint32(p.more.root)})
		}
		for side, next := range f.sides {
			list = append(list, rule.Element{Set: branches, ID: uint32(f.id), Number: uint32(side), Priority: uint32(next)})
		}
	}
	return list
}
