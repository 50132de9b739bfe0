package ruleset

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// turnSize is about the number of elements that the kernel takes in a tenth of a second.
const turnSize = 32_000

// backlog knows for how long changes have waited.
//
// A step writes about turnSize elements at most, and is then called a turn. Turns go alternately to the smallest
// changes and to the oldest. The first keeps one tenant's huge Services from delaying everybody's small updates, and
// the second keeps a huge Service from waiting for ever.
type backlog struct {
	// missed counts the turns that each changed Service has had to let go by. A step starts the count of its Services
	// anew. Otherwise one that is in a rollout, and has changed again by the next turn, would always be the oldest.
	missed map[model.Name]int
	due    bool // the oldest have the next turn
}

// bundle is the changed Services that must be written in one step. Nearly always that is one Service alone.
//
// But a Service that loses an installed frontend goes together with the one that wins it. Otherwise the frontend would
// be missing for a time, or the old owner would delete the new owner's elements.
type bundle struct {
	names  []model.Name
	cost   int // see cost.go
	missed int // the most turns that any of them has missed
}

// PrepareTurn is like [State.Prepare], but takes only as many Services as fit in one turn, and at least one.
// [State.Behind] then reports whether any are left. The settings must not have changed, except for [Settings.Hears].
func (s *State) PrepareTurn() *Step {
	s.settle()
	if len(s.dirty) <= 1 {
		return s.Prepare()
	}
	waiting, b := s.smallestFirst(nil), &s.backlog
	if b.due {
		slices.SortStableFunc(waiting, func(x, y bundle) int { return y.missed - x.missed })
	}
	turn, left := s.nextTurn(waiting, b.due)
	if b.missed == nil {
		b.missed = map[model.Name]int{}
	}
	for _, passedOver := range left {
		for _, name := range passedOver.names {
			b.missed[name]++
		}
	}
	b.due = len(left) > 0 && !b.due
	s.begin()
	return s.prepare(turn.names)
}

// Behind reports whether changes are waiting for a turn.
func (s *State) Behind() bool { return len(s.dirty) > 0 }

// nextTurn joins as many bundles as fit in one turn, and returns the others too. The first have the first claim.
//
// A bundle that is too large for any turn gets one to itself if no other fits, or if it is the first and inOrder is set.
func (s *State) nextTurn(waiting []bundle, inOrder bool) (turn bundle, left []bundle) {
	// Trials hold up the turn too, so they may take only as long as a turn does. The next call goes on with them.
	roomForTrials := turnSize
	for i, b := range waiting {
		if b.cost > max(turnSize-turn.cost, worthTrying) {
			b.cost = s.tryOut(b, &roomForTrials)
		}
		switch {
		case turn.cost+b.cost <= turnSize:
			turn.names = append(turn.names, b.names...)
			turn.cost += b.cost
		case i == 0 && inOrder:
			return b, waiting[1:]
		default:
			left = append(left, b)
		}
	}
	if len(turn.names) == 0 && len(left) > 0 {
		slices.SortStableFunc(left, byCost) // the trials may have changed the order
		return left[0], left[1:]
	}
	return turn, left
}

// byCost orders bundles from the smallest to the largest.
func byCost(x, y bundle) int { return cmp.Or(x.cost-y.cost, x.names[0].Compare(y.names[0])) }

// smallestFirst lists the bundles by their cost, except for those with a Service that must wait.
func (s *State) smallestFirst(mustWait sets.Set[model.Name]) (waiting []bundle) {
	partners, bundled := s.partners(), sets.New[model.Name]()
	for name := range s.dirty {
		if bundled.Has(name) {
			continue
		}
		b := bundle{names: connected(name, partners, bundled)}
		if mustWait.HasAny(b.names...) {
			continue
		}
		for _, member := range b.names {
			b.cost += s.cost(member)
			b.missed = max(b.missed, s.backlog.missed[member])
		}
		waiting = append(waiting, b)
	}
	slices.SortFunc(waiting, byCost)
	return waiting
}

// partners lists, for each Service that loses an installed frontend or wins one, those on the other side.
func (s *State) partners() map[model.Name][]model.Name {
	partners := map[model.Name][]model.Name{}
	for name := range s.dirty {
		for heir := range s.heirs(name, s.installed[name]) {
			partners[name] = append(partners[name], heir)
			partners[heir] = append(partners[heir], name)
		}
	}
	return partners
}

// connected returns a Service, its partners, their partners and so on, sorted. If it has any, all are added to seen.
func connected(first model.Name, partners map[model.Name][]model.Name, seen sets.Set[model.Name]) []model.Name {
	names := []model.Name{first}
	for i := 0; i < len(names); i++ {
		for _, partner := range partners[names[i]] {
			seen.Insert(names[i])
			if !seen.Has(partner) {
				seen.Insert(partner)
				names = append(names, partner)
			}
		}
	}
	slices.SortFunc(names, model.Name.Compare)
	return names
}

// heirs returns the other Services that now win frontends which a Service has in its rules.
func (s *State) heirs(name model.Name, rules *ServiceRules) sets.Set[model.Name] {
	var names []model.Name
	for _, r := range rules.frontends() {
		if heir, claimed := s.claims.frontends.first[r.Key()]; claimed && heir.service.Name != name {
			names = append(names, heir.service.Name)
		}
	}
	return sets.New(names...)
}
