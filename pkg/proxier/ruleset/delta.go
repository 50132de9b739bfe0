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

// NeedsLoad reports whether the step moves hooks or changes families, which no
// difference can do.
func (step *Step) NeedsLoad() bool {
	before := step.state.installedSettings
	return before.NATFirst != step.settings.NATFirst || before.Families != step.settings.Families
}

// Deltas yields what the step changes, one transaction at a time. After each,
// every frontend is served. A part is valid until the next.
func (step *Step) Deltas() iter.Seq[*rule.Delta] {
	return func(yield func(*rule.Delta) bool) {
		s := step.state
		// Until the last part, the rules serve the features of both sides.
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
		step.routes(&w)
		step.sharedElements(&w, clusterIPs)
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
	for k := range old {
		changed = append(changed, chainChange{Object: &rule.Chain{Name: k.name}, Family: k.family})
	}
	return changed
}

// routes writes the frontends that change. One that passes to another Service
// does so in one go.
func (step *Step) routes(w *writer) {
	released := map[model.Frontend]*Route{}
	var order []model.Frontend
	for _, c := range step.Changes {
		c.Routes(func(f model.Frontend, before, after *Route) {
			if after == nil {
				released[f], order = before, append(order, f)
			}
		})
	}
	for _, c := range step.Changes {
		c.Routes(func(f model.Frontend, before, after *Route) {
			if after == nil {
				return
			}
			w.endPartAt(partSize)
			if previous := released[f]; previous != nil {
				w.route(f, previous, nil)
				delete(released, f)
			}
			w.route(f, before, after)
		})
	}
	for _, f := range order {
		w.endPartAt(partSize)
		w.route(f, released[f], nil)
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
func (step *Step) Everything() iter.Seq[*rule.Delta] { return step.everything(nil) }

func (step *Step) everything(moreSets []setChange) iter.Seq[*rule.Delta] {
	return func(yield func(*rule.Delta) bool) {
		programs := step.programs()
		skeleton := rule.Delta{AddSets: slices.Clone(moreSets), PutChains: step.chains}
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
		for _, p := range programs {
			for i := 0; i < len(p.Routes) && !w.stopped; i++ {
				w.endPartAt(partSize)
				w.route(p.Routes[i].Frontend.Frontend, nil, &p.Routes[i])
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
		_, changed := slices.BinarySearchFunc(step.Changes, name, func(c Change, n model.Name) int { return c.Name.Compare(n) })
		if !changed {
			programs = append(programs, p)
		}
	}
	return programs
}

// writer collects the differences between routes, and hands them on in parts.
type writer struct {
	rule.Delta
	yield   func(*rule.Delta) bool
	stopped bool

	oldFlags, newFlags []rule.Element // scratch
}

func (w *writer) endPartAt(elements int) {
	if w.Elements() >= elements {
		w.stopped = w.stopped || !w.yield(&w.Delta)
		w.Delta = rule.Delta{Delete: w.Delete[:0], Add: w.Add[:0]}
	}
}

// route writes what a frontend's flags will refer to, then the flags, and then
// deletes what they referred to. A part may therefore end anywhere in between.
func (w *writer) route(f model.Frontend, before, after *Route) {
	d := routeDiff{w, f, before, after}
	d.contents(true)

	w.oldFlags, w.newFlags = before.flags(w.oldFlags[:0]), after.flags(w.newFlags[:0])
	for _, e := range w.oldFlags {
		if !slices.Contains(w.newFlags, e) {
			d.delete(e)
		}
	}
	for _, e := range w.newFlags {
		if !slices.Contains(w.oldFlags, e) {
			d.add(e)
		}
	}

	if before != nil {
		d.contents(false)
	}
}

// routeDiff is one frontend before and after a step. Either route may be nil.
type routeDiff struct {
	*writer
	frontend      model.Frontend
	before, after *Route
}

func (d routeDiff) add(e rule.Element)    { d.Add = append(d.Add, d.change(e, d.after)) }
func (d routeDiff) delete(e rule.Element) { d.Delete = append(d.Delete, d.change(e, d.before)) }

func (d routeDiff) change(e rule.Element, owner *Route) elementChange {
	e.Frontend = d.frontend
	return elementChange{Object: e, Family: d.frontend.Family(), Service: &owner.plan.Service.Name}
}

// contents writes the elements that are new or get another value or, without
// adding, those that go.
func (d routeDiff) contents(adding bool) {
	route, other := d.before, d.after
	if adding {
		route, other = d.after, d.before
	}
	// write takes an element of route, and what other maps its key to, if anything.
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

	for _, r := range route.ranges() {
		_, found := slices.BinarySearchFunc(other.ranges(), r, netip.Prefix.Compare)
		write(rule.Element{Set: Allowed, Range: r}, netip.AddrPort{}, found)
	}
	table := func(set *rule.Set, own, others slots) {
		for slot := range own.len() {
			var otherTarget netip.AddrPort
			if slot < others.len() {
				otherTarget = others.target(slot)
			}
			if target := own.target(slot); target != otherTarget {
				write(rule.Element{Set: set, Number: uint32(slot), Target: target}, otherTarget, otherTarget.IsValid())
			}
		}
	}
	for _, s := range sides {
		table(pools[s].backendsOf(d.frontend.IsNodePort()), route.slots(s), other.slots(s))
		table(pools[s].buckets, route.buckets(s), other.buckets(s))

		otherTokens := other.tokens(s)
		for _, t := range route.tokens(s) {
			var otherTarget netip.AddrPort
			i, found := slices.BinarySearchFunc(otherTokens, t.value, func(o token, value uint32) int {
				return cmp.Compare(o.value, value)
			})
			if found {
				otherTarget = other.backends(s)[otherTokens[i].backend].Target()
			}
			write(rule.Element{Set: pools[s].tokens, Token: t.value, Target: route.backends(s)[t.backend].Target()},
				otherTarget, found)
		}
	}
}
