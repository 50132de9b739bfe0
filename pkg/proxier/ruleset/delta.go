package ruleset

import (
	"cmp"
	"iter"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

type (
	chainChange   = rule.Change[*rule.Chain]
	setChange     = rule.Change[*rule.Set]
	elementChange = rule.Change[rule.Element]
)

// partSize is about the number of elements in one transaction. It keeps each
// hold of the kernel's lock to a few milliseconds. A part ends between two
// frontends, unless one alone makes it twice as large.
const partSize = 2048

// NeedsLoad reports whether the step moves the rules to another table or changes families, which no
// difference can do.
func (step *Step) NeedsLoad() bool {
	before := step.state.installedSettings
	return before.Table() != step.settings.Table() || before.Families != step.settings.Families
}

// Deltas yields what the step changes, one transaction at a time. After each,
// every frontend is served. A part is valid until the next.
func (step *Step) Deltas() iter.Seq[*rule.Delta] {
	return func(yield func(*rule.Delta) bool) {
		s := step.state
		// Until the last part, the rules serve the features of before and after.
		chains := s.chains
		put := func(next []chainChange) (changed []chainChange) {
			changed, chains = changedChains(chains, next), next
			return changed
		}
		interim := sync.OnceValue(step.interimChains)
		w := writer{yield: func(d *rule.Delta) bool {
			d.PutChains = put(interim())
			return yield(d)
		}}

		step.sharedElements(&w, timeouts)
		step.frontends(&w)
		step.sharedElements(&w, clusterIPs)
		step.nodeElements(&w)
		w.PutChains = put(step.chains)
		if !w.stopped && !w.Empty() {
			yield(&w.Delta)
		}
	}
}

func (step *Step) interimChains() []chainChange {
	features := step.state.uses.features
	if !step.changesFeatures() {
		return step.chains
	}
	return buildChains(step.settings, append(features.after(nil), features.after(step.uses.features)...))
}

// changedChains takes two layouts, of which the first is nil if it is unknown.
// A chain that is no longer needed is emptied, and goes with the next load.
func changedChains(before, after []chainChange) (changed []chainChange) {
	if len(before) > 0 && &before[0] == &after[0] {
		return nil
	}
	type key struct {
		family model.Family
		name   string
	}
	old := map[key]*rule.Chain{}
	for _, c := range before {
		old[key{c.Family, c.Object.Name}] = c.Object
	}
	for _, c := range after {
		k := key{c.Family, c.Object.Name}
		if !reflect.DeepEqual(c.Object, old[k]) {
			changed = append(changed, c)
		}
		delete(old, k)
	}
	for _, c := range before {
		if old[key{c.Family, c.Object.Name}] != nil {
			changed = append(changed, chainChange{Object: &rule.Chain{Name: c.Object.Name}, Family: c.Family})
		}
	}
	return changed
}

// frontends writes the frontends that change. One that passes to another Service
// does so in one go.
func (step *Step) frontends(w *writer) {
	released := map[model.Frontend]*FrontendRules{}
	var order []model.Frontend
	for _, c := range step.Changes {
		c.Frontends(func(f model.Frontend, before, after *FrontendRules) {
			if after == nil {
				released[f], order = before, append(order, f)
			}
		})
	}
	for _, c := range step.Changes {
		c.Frontends(func(f model.Frontend, before, after *FrontendRules) {
			if after == nil {
				return
			}
			w.endPartAt(partSize)
			if previous := released[f]; previous != nil {
				w.frontend(f, previous, nil)
				delete(released, f)
			}
			w.frontend(f, before, after)
		})
	}
	for _, f := range order {
		w.endPartAt(partSize)
		w.frontend(f, released[f], nil)
	}
}

func (step *Step) sharedElements(w *writer, set *rule.Set) {
	added, removed := step.state.uses.elements.transitions(step.uses.elements)
	write := func(list []sharedElement, to *[]elementChange) {
		// A failed step is undone by going through the same parts again.
		slices.SortFunc(list, sharedElement.compare)
		for _, e := range list {
			if c := e.change(); c.Object.Set == set {
				w.endPartAt(partSize)
				*to = append(*to, c)
			}
		}
	}
	write(added, &w.Add)
	write(removed, &w.Delete)
}

// Everything builds the whole ruleset from nothing. The first part has all sets
// and chains, and the others have elements. A part is valid until the next.
func (step *Step) Everything() iter.Seq[*rule.Delta] {
	return func(yield func(*rule.Delta) bool) {
		all := step.services()
		skeleton := rule.Delta{Table: step.settings.Table(), PutChains: step.chains}
		w := writer{yield: yield}
		for _, family := range model.FamiliesIn(step.settings.Families) {
			for _, set := range allSets(family) {
				skeleton.AddSets = append(skeleton.AddSets, setChange{Object: set, Family: family})
			}
			for _, e := range fixedElements(family) {
				w.Add = append(w.Add, elementChange{Object: e, Family: family})
			}
		}
		if !yield(&skeleton) {
			return
		}
		w.replace(nil, step.settings.elements())
		for _, p := range all {
			w.replace(nil, p.healthElements())
			for i := 0; i < len(p.Frontends) && !w.stopped; i++ {
				w.endPartAt(partSize)
				w.frontend(p.Frontends[i].Key(), nil, &p.Frontends[i])
			}
		}
		shared := step.state.uses.elements.after(step.uses.elements)
		slices.SortFunc(shared, sharedElement.compare)
		for _, e := range shared {
			w.endPartAt(partSize)
			w.Add = append(w.Add, e.change())
		}
		w.endPartAt(0)
	}
}

// services returns the rules of every Service as they are after the step.
func (step *Step) services() []*ServiceRules {
	s := step.state
	all := make([]*ServiceRules, 0, max(len(s.installed), len(step.Changes)))
	for _, c := range step.Changes {
		if c.New != nil {
			all = append(all, c.New)
		}
	}
	for name, p := range s.installed {
		_, changed := slices.BinarySearchFunc(step.Changes, name, func(c Change, n model.Name) int { return c.Name.Compare(n) })
		if !changed {
			all = append(all, p)
		}
	}
	return all
}

// writer collects the differences between frontends, and hands them on in parts.
type writer struct {
	rule.Delta
	yield   func(*rule.Delta) bool
	stopped bool

	oldMemberships, newMemberships []rule.Element // scratch
}

func (w *writer) endPartAt(elements int) {
	if w.Elements() >= elements {
		w.stopped = w.stopped || !w.yield(&w.Delta)
		w.Delta = rule.Delta{Delete: w.Delete[:0], Add: w.Add[:0]}
	}
}

// frontend adds a frontend's new endpoints and ranges, then changes the memberships that
// lead to them, and then deletes the old ones. A part may therefore end anywhere in between.
func (w *writer) frontend(f model.Frontend, before, after *FrontendRules) {
	d := frontendDiff{w, f, before, after}
	d.contents(true)

	w.oldMemberships, w.newMemberships = before.memberships(w.oldMemberships[:0]), after.memberships(w.newMemberships[:0])
	for _, e := range w.oldMemberships {
		if !slices.Contains(w.newMemberships, e) {
			d.delete(e)
		}
	}
	for _, e := range w.newMemberships {
		if !slices.Contains(w.oldMemberships, e) {
			d.add(e)
		}
	}

	if before != nil {
		d.contents(false)
	}
}

// frontendDiff is one frontend before and after a step. Either may be nil.
type frontendDiff struct {
	*writer
	key           model.Frontend
	before, after *FrontendRules
}

func (d frontendDiff) add(e rule.Element)    { d.Add = append(d.Add, d.change(e, d.after)) }
func (d frontendDiff) delete(e rule.Element) { d.Delete = append(d.Delete, d.change(e, d.before)) }

func (d frontendDiff) change(e rule.Element, owner *FrontendRules) elementChange {
	e.Frontend = d.key
	return elementChange{Object: e, Family: d.key.Family(), Service: &owner.plan.Service.Name}
}

// contents writes the new and changed elements if adding, and otherwise deletes the removed ones.
func (d frontendDiff) contents(adding bool) {
	own, other := d.before, d.after
	if adding {
		own, other = d.after, d.before
	}
	// write takes an element of own, and what other maps its key to, if anything.
	write := func(e rule.Element, otherTarget netip.AddrPort, otherHas bool) {
		if otherHas && (!adding || otherTarget == e.Target) {
			return
		}
		d.endPartAt(2 * partSize)
		if !adding {
			d.delete(e)
			return
		}
		d.add(e)
		if otherHas {
			e.Target = otherTarget
			d.delete(e)
		}
	}

	for _, r := range own.ranges() {
		_, found := slices.BinarySearchFunc(other.ranges(), r, netip.Prefix.Compare)
		write(rule.Element{Set: Allowed, Range: r}, netip.AddrPort{}, found)
	}
	table := func(set *rule.Set, ownSlots, others slots) {
		for slot := range ownSlots.len() {
			var otherTarget netip.AddrPort
			if slot < others.len() {
				otherTarget = others.target(slot)
			}
			if target := ownSlots.target(slot); target != otherTarget {
				write(rule.Element{Set: set, Number: uint32(slot), Target: target}, otherTarget, otherTarget.IsValid())
			}
		}
	}
	for _, s := range poolRoles {
		table(pools[s].backendsOf(d.key.IsNodePort()), own.slots(s), other.slots(s))
		table(pools[s].buckets, own.buckets(s), other.buckets(s))

		otherTokens := other.tokens(s)
		for _, t := range own.tokens(s) {
			var otherTarget netip.AddrPort
			i, found := slices.BinarySearchFunc(otherTokens, t.value, func(o token, value uint32) int {
				return cmp.Compare(o.value, value)
			})
			if found {
				otherTarget = other.backends(s)[otherTokens[i].backend].Target()
			}
			write(rule.Element{Set: pools[s].tokens, Token: t.value, Target: own.backends(s)[t.backend].Target()},
				otherTarget, found)
		}
	}
}
