package ruleset

import (
	"cmp"
	"iter"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

type (
	chainChange = rule.Change[*rule.Chain]
	setChange   = rule.Change[*rule.Set]
)

const (
	// largestDelta bounds the elements of one transaction, and so the time for
	// which it holds the kernel's lock.
	largestDelta = 40_000
	// partSize bounds the memory that a load takes.
	partSize = 2048
)

// Delta returns what the step changes. It reports false if that is too much
// for one transaction, and [Step.Everything] must be loaded instead.
func (step *Step) Delta() (*rule.Delta, bool) {
	var w writer
	s := step.state
	if len(step.uses.features) > 0 || s.fixedFor != s.settings {
		w.chains(s.fixed, step.fixed)
	}
	born, gone := s.uses.pickers.transitions(step.uses.pickers)
	w.chains(pickerChains(gone), pickerChains(born))
	for _, c := range step.Changes {
		w.affinity(c)
		if w.routes(c); w.Elements() > largestDelta {
			return nil, false
		}
	}
	added, removed := s.uses.elements.transitions(step.uses.elements)
	for _, e := range removed {
		w.Delete = append(w.Delete, e.change())
	}
	for _, e := range added {
		w.Add = append(w.Add, e.change())
	}
	return &w.Delta, true
}

// Everything builds the whole ruleset from nothing. The first part has all sets
// and chains, and the others have elements. A part is valid until the next.
func (step *Step) Everything() iter.Seq[*rule.Delta] {
	return func(yield func(*rule.Delta) bool) {
		programs := step.programs()
		if !yield(step.skeleton(programs)) {
			return
		}
		var w writer
		room := func() bool {
			if len(w.Add) < partSize {
				return true
			}
			defer func() { w.Add = w.Add[:0] }()
			return yield(&w.Delta)
		}
		for _, p := range programs {
			if w.routes(Change{New: p}); !room() {
				return
			}
		}
		shared := step.state.uses.elements.after(step.uses.elements)
		slices.SortFunc(shared, func(a, b sharedElement) int { return cmp.Or(cmp.Compare(a.number, b.number), a.addr.Compare(b.addr)) })
		for _, e := range shared {
			if w.Add = append(w.Add, e.change()); !room() {
				return
			}
		}
		yield(&w.Delta)
	}
}

// programs returns every program as it is after the step.
func (step *Step) programs() []*Program {
	s := step.state
	programs := make([]*Program, 0, max(len(s.installed), len(step.Changes)))
	for _, c := range step.Changes {
		if c.New != nil {
			programs = append(programs, c.New)
		}
	}
	for name, p := range s.installed {
		if _, changed := s.dirty[name]; !changed {
			programs = append(programs, p)
		}
	}
	return programs
}

func (step *Step) skeleton(programs []*Program) *rule.Delta {
	var w writer
	for _, family := range model.Families {
		if !step.state.settings.Families[family] {
			continue
		}
		for _, set := range sharedSets() {
			w.AddSets = append(w.AddSets, setChange{Object: set, Family: family})
		}
		for _, protocol := range model.Protocols {
			e := rule.Element{Set: LocalhostCounters, Frontend: model.Frontend{Protocol: protocol}}
			w.Add = append(w.Add, rule.Change[rule.Element]{Object: e, Family: family})
		}
	}
	w.PutChains = slices.Concat(step.fixed, pickerChains(step.state.uses.pickers.after(step.uses.pickers)))
	for _, p := range programs {
		w.affinity(Change{New: p})
	}
	return &w.Delta
}

func pickerChains(pickers []picker) (chains []chainChange) {
	for _, p := range pickers {
		chains = append(chains, chainChange{Object: p.chain(), Family: p.family})
	}
	slices.SortFunc(chains, func(a, b chainChange) int { return strings.Compare(a.Object.Name, b.Object.Name) })
	return chains
}

// writer collects differences.
type writer struct {
	rule.Delta
	oldFlags, newFlags []rule.Element // scratch
}

// objectKey identifies a chain or a set.
type objectKey struct {
	family model.Family
	name   string
}

// diffObjects returns what must be put and removed to get from before to after.
func diffObjects[T interface{ *rule.Set | *rule.Chain }](before, after []rule.Change[T], name func(T) string) (put, removed []rule.Change[T]) {
	if len(before) == 0 {
		return after, nil
	}
	left := make(map[objectKey]T, len(before))
	for _, c := range before {
		left[objectKey{c.Family, name(c.Object)}] = c.Object
	}
	for _, c := range after {
		key := objectKey{c.Family, name(c.Object)}
		if !reflect.DeepEqual(left[key], c.Object) {
			put = append(put, c)
		}
		delete(left, key)
	}
	for _, c := range before {
		if left[objectKey{c.Family, name(c.Object)}] != nil {
			removed = append(removed, c)
		}
	}
	return put, removed
}

func (w *writer) chains(before, after []chainChange) {
	put, removed := diffObjects(before, after, func(c *rule.Chain) string { return c.Name })
	w.PutChains, w.DeleteChains = append(w.PutChains, put...), append(w.DeleteChains, removed...)
}

func (w *writer) affinity(c Change) {
	objects := func(p *Program) (sets []setChange, chains []chainChange) {
		if p == nil {
			return nil, nil
		}
		for _, r := range p.Records {
			sets = append(sets, setChange{Object: r.Set, Family: r.Family, Service: &p.Plan.Service.Name})
		}
		return sets, p.chains
	}
	oldSets, oldChains := objects(c.Old)
	newSets, newChains := objects(c.New)
	added, removed := diffObjects(oldSets, newSets, func(s *rule.Set) string { return s.Name })
	w.AddSets, w.DeleteSets = append(w.AddSets, added...), append(w.DeleteSets, removed...)
	w.chains(oldChains, newChains)
}

func (w *writer) routes(c Change) {
	c.Routes(func(f model.Frontend, before, after *Route) {
		w.oldFlags, w.newFlags = before.flags(w.oldFlags[:0]), after.flags(w.newFlags[:0])
		w.Delete = appendMissing(w.Delete, f, before, after, w.oldFlags, w.newFlags)
		w.Add = appendMissing(w.Add, f, after, before, w.newFlags, w.oldFlags)
	})
}

// appendMissing appends the elements that route has and other lacks.
func appendMissing(to []rule.Change[rule.Element], f model.Frontend, route, other *Route, flags, otherFlags []rule.Element) []rule.Change[rule.Element] {
	if route == nil {
		return to
	}
	add := func(e rule.Element) {
		to = append(to, rule.Change[rule.Element]{Object: e, Family: f.Family(), Service: &route.plan.Service.Name})
	}
	for _, e := range flags {
		if !slices.Contains(otherFlags, e) {
			add(e)
		}
	}
	for _, r := range route.ranges() {
		if _, found := slices.BinarySearchFunc(other.ranges(), r, netip.Prefix.Compare); !found {
			add(rule.Element{Set: allowed[f.Protocol], Frontend: f, Range: r})
		}
	}
	for _, l := range lanes {
		otherSlots := other.laneSlots(l)
		for slot, target := range route.slots[l] {
			if slot >= len(otherSlots) || otherSlots[slot] != target {
				add(rule.Element{Set: byLane[l].backends, Frontend: f, Number: uint32(slot), Target: target})
			}
		}
	}
	return to
}
