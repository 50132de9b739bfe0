// Package ruleset turns plans into chains and set elements.
//
// The chains are few and nearly fixed, and chains.go has them all. A Service is
// a handful of elements in sets that all Services share; only affinity needs
// objects of its own. [State] holds what is wanted and what is installed, and
// works out the difference for the Services that changed. It does no I/O.
package ruleset

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// State is the ruleset as wanted and as installed. It is for one goroutine.
type State struct {
	settings *Settings
	claims   claims
	demand   hashDemand
	// dirty holds the plan, or nil, of each Service that the next step compiles.
	// The others want what they have installed.
	dirty map[model.Name]*plan.Plan

	installed map[model.Name]*Program
	uses      uses
	squeeze   model.PerFamily[squeeze]
	fixed     []chainChange
	fixedFor  *Settings
}

// NewState returns a state with no Services, of which nothing is installed.
func NewState() *State {
	return &State{
		settings:  new(Settings),
		claims:    claims{registry[model.Frontend]{}, registry[netip.Addr]{}, registry[netip.Addr]{}},
		demand:    hashDemand{budget: HashBudget},
		dirty:     map[model.Name]*plan.Plan{},
		installed: map[model.Name]*Program{},
		uses:      newUses(),
	}
}

// Configure replaces the settings, which must not be modified afterwards.
// Their families must always be the same.
func (s *State) Configure(settings *Settings) { s.settings = settings }

// Put replaces the plan that is wanted for a Service; nil removes it.
func (s *State) Put(name model.Name, p *plan.Plan) {
	old := s.Wanted(name)
	s.claims.put(old, false, s.touch)
	s.claims.put(p, true, s.touch)
	s.demand.add(old, -1)
	s.demand.add(p, +1)
	s.dirty[name] = p
}

func (s *State) touch(name model.Name) { s.dirty[name] = s.Wanted(name) }

// Wanted returns the plan last given to Put, or nil.
func (s *State) Wanted(name model.Name) *plan.Plan {
	p, changed := s.dirty[name]
	if installed := s.installed[name]; !changed && installed != nil {
		return installed.Plan
	}
	return p
}

// Installed returns a Service's program as of the last finished step, or nil.
func (s *State) Installed(name model.Name) *Program { return s.installed[name] }

// Change is one Service before and after a [Step]. Either side may be nil.
type Change struct {
	Name     model.Name
	Old, New *Program
}

// Routes calls visit for each frontend of either side. The side that lacks it is nil.
func (c Change) Routes(visit func(f model.Frontend, before, after *Route)) {
	old, next := c.Old.routes(), c.New.routes()
	for i := range old {
		if f := old[i].Frontend.Frontend; c.New.Route(f) == nil {
			visit(f, &old[i], nil)
		}
	}
	for i := range next {
		f := next[i].Frontend.Frontend
		visit(f, c.Old.Route(f), &next[i])
	}
}

// UpdateRoutes applies one visit of [Change.Routes] to an index of routes. A
// frontend can pass between two Services of one step, in either order.
func UpdateRoutes(index map[model.Frontend]*Route, f model.Frontend, before, after *Route) {
	if after != nil {
		index[f] = after
	} else if index[f] == before {
		delete(index, f)
	}
}

// Step leads from what is installed to what is wanted. It is valid until the
// state is next changed, and one that the kernel refuses is simply dropped.
type Step struct {
	// Changes is sorted by name.
	Changes []Change

	state   *State
	uses    uses // differences
	squeeze model.PerFamily[squeeze]
	fixed   []chainChange
}

// Prepare compiles the Services that have changed.
func (s *State) Prepare() *Step {
	step := &Step{state: s, uses: newUses(), squeeze: s.demand.squeeze(), fixed: s.fixed}
	if step.squeeze != s.squeeze {
		for name, p := range s.installed {
			if p.Plan.Hashed {
				s.touch(name)
			}
		}
	}
	step.Changes = make([]Change, 0, len(s.dirty))
	for _, name := range slices.SortedFunc(maps.Keys(s.dirty), model.Name.Compare) {
		c := Change{Name: name, Old: s.installed[name]}
		if p := s.dirty[name]; p != nil {
			c.New = compile(p, c.Old, &s.claims, s.demand.coarseness(p, step.squeeze))
		}
		step.uses.add(c.Old, -1)
		step.uses.add(c.New, +1)
		step.Changes = append(step.Changes, c)
	}
	if s.fixedFor != s.settings || len(step.uses.features) > 0 {
		step.fixed = fixedChains(s.settings, s.uses.features.after(step.uses.features))
	}
	return step
}

func fixedChains(settings *Settings, features []feature) (chains []chainChange) {
	for _, family := range model.Families {
		if !settings.Families[family] {
			continue
		}
		l := layout{
			Settings: settings, family: family,
			counting: slices.Contains(features, feature{family, counting}),
			sticking: slices.Contains(features, feature{family, sticking}),
		}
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
		if c.New == nil {
			delete(s.installed, c.Name)
		} else {
			s.installed[c.Name] = c.New
		}
	}
	s.uses = uses{
		s.uses.elements.plus(step.uses.elements), s.uses.pickers.plus(step.uses.pickers), s.uses.features.plus(step.uses.features),
	}
	s.squeeze, s.fixed, s.fixedFor = step.squeeze, step.fixed, s.settings
	s.dirty = map[model.Name]*plan.Plan{} // a cleared map would stay as slow to walk as it was large
}
