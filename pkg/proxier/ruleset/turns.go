package ruleset

import (
	"cmp"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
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
	order := s.smallestFirst(nil)
	b := &s.backlog
	b.queue = stillWaiting(b.queue, order)
	if b.due {
		order = b.queue
	}
	turn := s.fitting(order)
	// A change that is too large for a turn gets one to itself, when it is the oldest or nothing smaller waits.
	if len(turn) == 0 || b.due && turn[0] != order[0] {
		turn = []model.Name{order[0]}
	}
	behind := len(turn) < len(order)
	if behind {
		turn = append(turn, s.exchanging()...)
	}
	b.due = behind && !b.due
	// A Service in a rollout has changed again by the next turn. If it kept its place, it would always be the oldest.
	b.queue = slices.DeleteFunc(b.queue, sets.New(turn...).Has)
	s.begin()
	return s.prepare(turn)
}

// smallestFirst lists the changed Services by their cost, except for those that must wait.
func (s *State) smallestFirst(mustWait sets.Set[model.Name]) []model.Name {
	costs := map[model.Name]int{}
	for name := range s.dirty {
		if !mustWait.Has(name) {
			costs[name] = s.cost(name)
		}
	}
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
