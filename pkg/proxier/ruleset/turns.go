package ruleset

import (
	"cmp"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/buckets"
)

// turnSize is about the number of elements that the kernel takes in a tenth of a second.
const turnSize = 32_000

// backlog holds the Services whose changes did not fit in a step.
//
// A step writes about turnSize elements at most, and is then called a turn. Turns go alternately to the smallest
// changes and to the oldest. The first keeps one tenant's huge Services from delaying everybody's small updates, and
// the second keeps a huge Service from waiting for ever.
type backlog struct {
	queue []model.Name // oldest first
	due   bool         // the oldest have the next turn
}

// PrepareTurn is like [State.Prepare], but takes only as many Services as fit in one turn, and at least one.
// [State.Behind] then reports whether any are left. New settings take all Services at once.
func (s *State) PrepareTurn() *Step {
	s.settle()
	if s.installedSettings != s.settings || len(s.dirty) <= 1 {
		return s.Prepare()
	}
	costs := map[model.Name]int{}
	for name := range s.dirty {
		costs[name] = s.cost(name)
	}
	order := smallestFirst(costs)
	b := &s.backlog
	b.queue = stillWaiting(b.queue, order)
	if b.due {
		order = b.queue
	}
	turn := slices.Clone(order[:max(fitting(order, costs), 1)])
	behind := len(turn) < len(order)
	if behind {
		turn = append(turn, s.exchanging()...)
	}
	b.due = behind && !b.due
	s.begin()
	return s.prepare(turn)
}

func smallestFirst(costs map[model.Name]int) []model.Name {
	byCost := func(x, y model.Name) int { return cmp.Or(costs[x]-costs[y], x.Compare(y)) }
	return slices.SortedFunc(maps.Keys(costs), byCost)
}

// stillWaiting returns the changed Services, of which those in the queue come first and keep their order.
func stillWaiting(queue, changed []model.Name) (next []model.Name) {
	unplaced := sets.New(changed...)
	for _, name := range slices.Concat(queue, changed) {
		if unplaced.Has(name) {
			unplaced.Delete(name)
			next = append(next, name)
		}
	}
	return next
}

// Behind reports whether changes are waiting for a turn.
func (s *State) Behind() bool { return len(s.dirty) > 0 }

// fitting returns how many of the first Services fit in a turn.
func fitting(names []model.Name, costs map[model.Name]int) int {
	spent := 0
	for i, name := range names {
		spent += costs[name]
		if spent > turnSize {
			return i
		}
	}
	return len(names)
}

// cost estimates how many elements a Service's change writes, assuming that all of them change.
func (s *State) cost(name model.Name) int {
	if installed := s.installed[name]; installed != nil {
		return max(elementsOf(installed.Plan), elementsOf(s.dirty[name]))
	}
	return elementsOf(s.dirty[name])
}

// elementsOf estimates how many elements a plan has in the kernel. A plain frontend is taken to have three.
func elementsOf(p *plan.Plan) (elements int) {
	if p == nil {
		return 0
	}
	for i := range p.Ports {
		port := &p.Ports[i]
		endpoints, perFrontend := len(port.Cluster)+len(port.Local), 3
		if p.Service.Affinity > 0 {
			perFrontend += endpoints
		}
		if port.Sources != nil {
			perFrontend += len(port.Sources.Allowed)
		}
		if p.Hashed {
			endpoints = buckets.Size(endpoints, 0)
		}
		elements += endpoints + perFrontend*len(port.Frontends)
	}
	return elements
}

// exchanging lists the Services that lose an installed frontend to another, and those that win it. Both must be in
// one step. Otherwise the frontend would be missing for a time, or the old owner would delete the new owner's
// elements.
func (s *State) exchanging() (names []model.Name) {
	for name := range s.dirty {
		if heirs := s.heirs(name, s.installed[name]); len(heirs) > 0 {
			names = append(names, name)
			names = append(names, heirs...)
		}
	}
	return names
}

// heirs lists the other Services that now win frontends which a Service has in its rules.
func (s *State) heirs(name model.Name, rules *ServiceRules) (names []model.Name) {
	for _, r := range rules.frontends() {
		if heir, claimed := s.claims.frontends.first[r.Key()]; claimed && heir.service.Name != name {
			names = append(names, heir.service.Name)
		}
	}
	return names
}
