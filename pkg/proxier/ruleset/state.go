// Package ruleset turns plans into nftables chains and set elements. Nothing here does I/O.
//
// No Service has a chain or a set of its own. A Service is a handful of elements in sets that all Services share.
// Those lead from its frontends, the addresses and ports that clients connect to, to its pools, the endpoints from
// which one is chosen. The mechanisms are described in these places:
//
//	chains.go     the chains, in the order in which a packet meets them
//	state.go      how plans become changes to the kernel: see [State]
//	delta.go      the order in which a change is written: see [Step.Deltas]
//	turns.go      how large changes share the time with small ones, with cost.go and overtake.go
//	pool.go       pools, with their ids, tables and slots
//	priority.go   handles, by which the rules pass a pool from one lookup to the next
//	weights.go    pools whose endpoints have different weights
//	affinity.go   ClientIP session affinity
//	claims.go     addresses that several Services ask for
//	trace.go      what the rules do with a packet, said in Go: see [Host.Trace]
package ruleset

import (
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// State holds the rules that are wanted, and those that are installed in the kernel. Only the sync loop uses it, so
// it has no lock. A sync goes like this:
//
//  1. [State.Put] takes the new plan of each Service that changed, and marks the Service as dirty.
//  2. [State.Prepare] compiles the dirty Services into a [Step]. That includes Services whose own plan is the same,
//     but which have won or lost an address or a part of the hash budget.
//  3. The loop writes [Step.Deltas] to the kernel, or [Step.Everything] if it loads all rules anew.
//  4. If the kernel took it all, [Step.Finish] makes the step the installed state. Otherwise the loop writes
//     [Step.Undo] and drops the step. Its Services stay dirty, so the next step includes them.
type State struct {
	settings *Settings
	claims   claims
	ids      ids
	budgets  model.PerFamily[hashBudget]
	// dirty holds the wanted plan of each Service that has to be compiled, or nil if the Service is deleted. For any
	// other Service, the wanted plan is the installed one.
	dirty   map[model.Name]*plan.Plan
	backlog backlog
	// tried holds the cost of those dirty Services' changes that have been tried out: see cost.go.
	tried map[model.Name]int
	// open is the step that is being written, if any.
	open *Step

	installed         map[model.Name]*ServiceRules
	uses              uses
	installedSettings *Settings
	chains            []chainChange
	// chainsInDoubt is set when a step that was not finished has changed the kernel's chains.
	chainsInDoubt bool
}

// NewState returns a state with no Services, of which nothing is installed.
func NewState() *State {
	s := &State{
		settings:          new(Settings),
		claims:            newClaims(),
		ids:               newIDs(),
		dirty:             map[model.Name]*plan.Plan{},
		tried:             map[model.Name]int{},
		installed:         map[model.Name]*ServiceRules{},
		uses:              newUses(),
		installedSettings: new(Settings),
	}
	for _, family := range model.Families {
		s.budgets[family] = hashBudget{limit: HashBudget, charges: map[model.Name]charge{}}
	}
	return s
}

// Configure replaces the settings, which must not be modified afterwards.
func (s *State) Configure(settings *Settings) { s.settings = settings }

// Settings returns what was last given to Configure.
func (s *State) Settings() *Settings { return s.settings }

// Put replaces the plan that is wanted for a Service; nil removes it.
func (s *State) Put(name model.Name, p *plan.Plan) {
	old := s.Wanted(name)
	s.claims.replace(old, p, s.touch)
	for _, family := range model.Families {
		s.budgets[family].put(name, family, old, p)
	}
	s.markDirty(name, p)
}

func (s *State) markDirty(name model.Name, wanted *plan.Plan) {
	s.dirty[name] = wanted
	delete(s.tried, name)
	for step := s.open; step != nil; step = step.overtakes {
		step.outdated.Insert(name)
	}
}

// touch has the next step compile a Service again, with the plan that it has.
func (s *State) touch(name model.Name) { s.markDirty(name, s.Wanted(name)) }

// Wanted returns the plan last given to Put, or nil.
func (s *State) Wanted(name model.Name) *plan.Plan {
	p, changed := s.dirty[name]
	if installed := s.installed[name]; !changed && installed != nil {
		return installed.Plan
	}
	return p
}

// Installed returns a Service's rules as of the last finished step, or nil.
func (s *State) Installed(name model.Name) *ServiceRules { return s.installed[name] }

// Change is one Service before and after a [Step]. Either may be nil.
type Change struct {
	Name     model.Name
	Old, New *ServiceRules
}

// Frontends calls visit once for each frontend that the Service has before or after the change, even if it stays the
// same. before is nil for a new frontend, and after for one that the Service loses.
func (c Change) Frontends(visit func(f model.Frontend, before, after *FrontendRules)) {
	old, next := c.Old.frontends(), c.New.frontends()
	for i := range old {
		if f := old[i].Key(); c.New.Frontend(f) == nil {
			visit(f, &old[i], nil)
		}
	}
	for i := range next {
		f := next[i].Key()
		visit(f, c.Old.Frontend(f), &next[i])
	}
}

// Step is the change from what is installed to what is wanted. It is valid until the next one begins.
type Step struct {
	// Changes is sorted by name.
	Changes []Change

	state    *State
	settings *Settings
	uses     uses // differences
	chains   []chainChange
	// addsFeatures is set if the step needs rules that no Service needed when it was prepared.
	addsFeatures bool

	// These serve overtake.go.
	midway    bool       // [Step.Deltas] is at a point where a smaller step may pass
	overtaken bool       // one has passed
	overtakes *Step      // the step that waits for this one, if any
	size      func() int // counts the elements that the step writes
	written   int        // how many of them [Step.Deltas] has yielded
	yielded   int        // the cost of the turns that it, and those turns, have yielded to
	// outdated holds the Services that have become dirty since the step was prepared. If the step has them, it has
	// compiled them too early, so they stay dirty when it is finished.
	outdated sets.Set[model.Name]
}

// Prepare compiles the Services that have changed.
func (s *State) Prepare() *Step {
	s.settle()
	s.backlog = backlog{}
	s.begin()
	return s.prepare(slices.Collect(maps.Keys(s.dirty)))
}

// settle marks as dirty the Services that are affected by the changes of others.
func (s *State) settle() {
	s.claims.settle(s.touch)
	for _, family := range model.Families {
		s.budgets[family].settle(s.touch)
	}
}

// begin starts a step, and forgets any that was not finished.
func (s *State) begin() {
	s.ids.pools.begin()
	s.ids.forks.begin()
	s.open = nil
}

// prepare compiles the named Services.
func (s *State) prepare(names []model.Name) *Step {
	slices.SortFunc(names, model.Name.Compare)
	step := &Step{
		Changes: make([]Change, 0, len(names)), state: s, settings: s.settings, uses: newUses(), chains: s.chains,
		overtakes: s.open, outdated: sets.New[model.Name](),
	}
	step.size = sync.OnceValue(func() int { return elementsWritten(step.Changes) })
	s.open = step
	for _, name := range names {
		delete(s.backlog.missed, name)
		c := s.change(name, &s.ids)
		step.uses.add(c.Old, -1)
		step.uses.add(c.New, +1)
		step.Changes = append(step.Changes, c)
	}
	added, _ := s.uses.features.transitions(step.uses.features)
	step.addsFeatures = len(added) > 0
	if step.changesFeatures() || s.installedSettings != s.settings || s.chainsInDoubt {
		step.chains = buildChains(s.settings, s.uses.features.after(step.uses.features))
	}
	return step
}

// change compiles one Service, and takes the ids that it needs from free.
func (s *State) change(name model.Name, free *ids) Change {
	c := Change{Name: name, Old: s.installed[name]}
	if p := s.Wanted(name); p != nil {
		coarse := model.PerFamily[bool]{s.budgets[model.IPv4].coarse[name], s.budgets[model.IPv6].coarse[name]}
		c.New = compile(p, c.Old, &s.claims, free, coarse)
	}
	return c
}

func (step *Step) changesFeatures() bool {
	added, removed := step.state.uses.features.transitions(step.uses.features)
	return len(added)+len(removed) > 0
}

func buildChains(settings *Settings, features []feature) (chains []chainChange) {
	for _, family := range model.FamiliesIn(settings.Families) {
		l := layout{Settings: settings, family: family, features: features}
		for _, c := range l.build() {
			chains = append(chains, chainChange{Object: c, Family: family})
		}
	}
	return chains
}

// Finish records that the step is in the kernel.
func (step *Step) Finish() {
	s := step.state
	for _, c := range step.Changes {
		if !step.outdated.Has(c.Name) {
			delete(s.dirty, c.Name)
		}
		delete(s.tried, c.Name)
		s.ids.mark(c.Old, false)
		s.ids.mark(c.New, true)
		s.ids.sticky.release(c)
		if c.New == nil {
			delete(s.installed, c.Name)
		} else {
			s.installed[c.Name] = c.New
		}
	}
	s.uses = uses{s.uses.elements.plus(step.uses.elements), s.uses.features.plus(step.uses.features)}
	s.chains, s.chainsInDoubt = step.chains, false
	s.installedSettings = step.settings
	s.open = step.overtakes
	if len(s.dirty) == 0 {
		s.dirty = map[model.Name]*plan.Plan{} // an emptied map would stay as slow to walk as it was large
	}
}

// Undo returns the transactions that take back the first parts of [Step.Deltas], after the kernel has refused the
// next one. They restore only the elements. The chains stay as they are, which does no harm, as they have the rules
// for both the old Services and the new. The next step writes all chains again.
func (step *Step) Undo(parts int) (inverses []*rule.Delta) {
	for d := range step.Deltas() {
		if len(inverses) == parts {
			break
		}
		inverses = append(inverses, &rule.Delta{Delete: slices.Clone(d.Add), Add: slices.Clone(d.Delete)})
	}
	if parts > 0 {
		s := step.state
		s.chains = withUnknownRules(slices.Concat(s.chains, step.interimChains()))
		s.chainsInDoubt = true
	}
	slices.Reverse(inverses)
	return inverses
}
