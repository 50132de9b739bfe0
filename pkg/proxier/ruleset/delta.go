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
		chains := s.chains
		put := func(d *rule.Delta, next []chainChange) {
			d.PutChains, d.DeleteChains = changedChains(chains, next)
			chains = next
		}
		// Until the last part, the chains serve the features of before and after.
		interim := sync.OnceValue(step.interimChains)
		w := writer{yield: func(d *rule.Delta) bool {
			put(d, interim())
			return yield(d)
		}}
		// A packet that is inside the chains during a commit goes on with the old rules, but finds the new
		// elements. If those needed a rule that came with them, as for the first hashed Service, the packet would
		// leave untranslated, and so would the client's repeats of it. So new rules get a transaction of their own.
		if added, _ := s.uses.features.transitions(step.uses.features); len(added) > 0 {
			w.endPartAt(0)
		}

		step.sharedElements(&w, timeouts)
		for _, c := range step.Changes {
			w.pools(c.Old, c.New, true)
		}
		step.frontends(&w)
		for _, c := range step.Changes {
			w.pools(c.Old, c.New, false)
		}
		step.sharedElements(&w, clusterIPs)
		step.nodeElements(&w)
		put(&w.Delta, step.chains)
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

// withUnknownRules returns chains that differ from any that a layout has.
func withUnknownRules(chains []chainChange) []chainChange {
	for i, c := range chains {
		chains[i].Object = &rule.Chain{Name: c.Object.Name, Hook: c.Object.Hook, Rules: []rule.Rule{nil}}
	}
	return chains
}

// changedChains compares two layouts.
func changedChains(before, after []chainChange) (changed, gone []chainChange) {
	if len(before) > 0 && &before[0] == &after[0] {
		return nil, nil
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
		if k := (key{c.Family, c.Object.Name}); old[k] != nil {
			gone = append(gone, chainChange{Object: &rule.Chain{Name: k.name, Hook: c.Object.Hook}, Family: c.Family})
			delete(old, k)
		}
	}
	return changed, gone
}

// frontends writes the frontends that change. One that passes to another Service
// does so in one go.
func (step *Step) frontends(w *writer) {
	released := map[model.Frontend]*FrontendRules{}
	var order []model.Frontend
	for _, c := range step.Changes {
		c.Frontends(func(f model.Frontend, before, after *FrontendRules) {
			if after == nil {
				released[f] = before
				order = append(order, f)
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
				before = previous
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
		w.replaceList(nil, step.settings.elements())
		for _, p := range all {
			w.replaceList(nil, p.healthElements())
			w.pools(nil, p, true)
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

// Whole returns all parts of [Step.Everything] in one, for printing.
func (step *Step) Whole() *rule.Delta {
	all := &rule.Delta{Table: step.settings.Table()}
	for part := range step.Everything() {
		all.AddSets = append(all.AddSets, part.AddSets...)
		all.PutChains = append(all.PutChains, part.PutChains...)
		all.Add = append(all.Add, part.Add...)
	}
	return all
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
	byName := func(c Change, name model.Name) int { return c.Name.Compare(name) }
	for name, p := range s.installed {
		if _, changed := slices.BinarySearchFunc(step.Changes, name, byName); !changed {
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
		if !w.stopped {
			w.stopped = !w.yield(&w.Delta)
		}
		w.Delta = rule.Delta{Delete: w.Delete[:0], Add: w.Add[:0]}
	}
}

// elementDiff is one of the two passes that turn the old version of a pool or a frontend into the new.
// Each pass walks the elements of its own version, and compares them with the other version:
//
//	the other version has      adding pass, over the new     deleting pass, over the old
//	no such key                adds the element              deletes the element
//	the key, another value     replaces the old element      does nothing
//	the very same element      does nothing                  does nothing
//
// Between the passes both versions are whole, so that is when frontends move from one to the other.
type elementDiff struct {
	*writer
	family model.Family
	adding bool
}

// write is for an element whose key the other version lacks.
func (d elementDiff) write(e rule.Element) {
	c := elementChange{Object: e, Family: d.family}
	if d.adding {
		d.Add = append(d.Add, c)
	} else {
		d.Delete = append(d.Delete, c)
	}
}

// replace is for a key that the two versions map to different values.
func (d elementDiff) replace(other, own rule.Element) {
	if d.adding {
		d.Delete = append(d.Delete, elementChange{Object: other, Family: d.family})
		d.write(own)
	}
}

func onlyPort(port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.Addr{}, port) }

// frontend adds a frontend's new tokens and ranges, then changes the memberships that lead to them, and then
// deletes the old ones. A part may therefore end anywhere in between. Either side may be nil, or another Service's.
func (w *writer) frontend(f model.Frontend, before, after *FrontendRules) {
	deleting, adding := elementDiff{w, f.Family(), false}, elementDiff{w, f.Family(), true}
	adding.ranges(after, before)
	adding.tokens(after, before)

	w.oldMemberships = before.memberships(w.oldMemberships[:0])
	w.newMemberships = after.memberships(w.newMemberships[:0])
	// A new owner counts from zero.
	stays := func(e rule.Element, others []rule.Element) bool {
		return slices.Contains(others, e) && (!e.Set.Counters || before.Service() == after.Service())
	}
	for _, e := range w.oldMemberships {
		if !stays(e, w.newMemberships) {
			deleting.write(e)
		}
	}
	for _, e := range w.newMemberships {
		if !stays(e, w.oldMemberships) {
			adding.write(e)
		}
	}

	deleting.ranges(before, after)
	deleting.tokens(before, after)
}

// ranges writes the source ranges that own admits and other does not.
func (d elementDiff) ranges(own, other *FrontendRules) {
	for _, r := range own.ranges() {
		if _, found := slices.BinarySearchFunc(other.ranges(), r, netip.Prefix.Compare); !found {
			d.endPartAt(2 * partSize)
			d.write(rule.Element{Set: Allowed, Frontend: own.Key(), Range: r})
		}
	}
}

// tokens writes the affinity tokens in which own differs from other. The two can map one
// token to different endpoints, if those have the same hash.
func (d elementDiff) tokens(own, other *FrontendRules) {
	byValue := func(t token, value uint32) int { return cmp.Compare(t.value, value) }
	for _, role := range poolRoles {
		otherTokens := other.tokens(role)
		for _, t := range own.tokens(role) {
			d.endPartAt(2 * partSize)
			target := own.backends(role)[t.backend].Target()
			e := rule.Element{Set: tokenMaps[role], Frontend: own.Key(), Token: t.value, Target: target}
			i, found := slices.BinarySearchFunc(otherTokens, t.value, byValue)
			if !found {
				d.write(e)
				continue
			}
			old := e
			old.Target = other.backends(role)[otherTokens[i].backend].Target()
			if old != e {
				d.replace(old, e)
			}
		}
	}
}
