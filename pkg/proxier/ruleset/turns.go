package ruleset

import (
	"cmp"
	"maps"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/buckets"
)

// turnSize is about the number of elements that the kernel takes in a tenth of a second.
const turnSize = 32_000

// backlog holds the Services whose changes did not fit in a step, so that one tenant's
// large change delays nobody else's. They and the latest changes take turns.
type backlog struct {
	queue []model.Name
	due   bool // it has the next turn
}

// PrepareTurn is Prepare for as many of the changes as take little time. [State.Behind] tells of the others.
func (s *State) PrepareTurn() *Step {
	s.settle()
	if s.installedSettings != s.settings || len(s.dirty) == 1 {
		return s.Prepare()
	}
	b, waiting := &s.backlog, map[model.Name]bool{}
	b.queue = slices.DeleteFunc(b.queue, func(name model.Name) bool {
		_, waiting[name] = s.dirty[name]
		return !waiting[name]
	})
	latest, costs := []model.Name{}, map[model.Name]int{}
	for name := range s.dirty {
		if !waiting[name] {
			latest, costs[name] = append(latest, name), s.cost(name)
		}
	}
	slices.SortFunc(latest, func(x, y model.Name) int { return cmp.Or(costs[x]-costs[y], x.Compare(y)) })

	var turn []model.Name
	if len(b.queue) > 0 && (b.due || len(latest) == 0) {
		n := max(s.fitting(b.queue), 1)
		turn, b.queue, b.due = b.queue[:n], b.queue[n:], false
	} else {
		n := s.fitting(latest)
		if len(b.queue) == 0 {
			n = max(n, min(len(latest), 1))
		}
		turn, b.queue, b.due = latest[:n], append(b.queue, latest[n:]...), true
	}
	if len(turn) < len(s.dirty) {
		turn = slices.Concat(turn, s.exchanging())
	}
	return s.prepare(turn)
}

// Behind reports whether changes are waiting for a turn.
func (s *State) Behind() bool { return len(s.dirty) > 0 }

// fitting returns how many of the first Services fit in a turn.
func (s *State) fitting(names []model.Name) int {
	spent := 0
	for i, name := range names {
		if spent += s.cost(name); spent > turnSize {
			return i
		}
	}
	return len(names)
}

// cost bounds roughly what a Service's change may write.
func (s *State) cost(name model.Name) int {
	if installed := s.installed[name]; installed != nil {
		return max(size(installed.Plan), size(s.dirty[name]))
	}
	return size(s.dirty[name])
}

func size(p *plan.Plan) (elements int) {
	if p == nil {
		return 0
	}
	for i := range p.Ports {
		port := &p.Ports[i]
		endpoints, each := len(port.Cluster)+len(port.Local), 3
		if p.Service.Affinity > 0 {
			each += endpoints
		}
		if port.Sources != nil {
			each += len(port.Sources.Allowed)
		}
		if p.Hashed {
			endpoints = buckets.Size(endpoints, 0)
		}
		elements += endpoints + each*len(port.Frontends)
	}
	return elements
}

// exchanging lists the Services between which a frontend passes. They must change in one step.
func (s *State) exchanging() []model.Name {
	names := map[model.Name]bool{}
	for name := range s.dirty {
		for _, r := range s.installed[name].frontends() {
			if heir, claimed := s.claims.frontends.first[r.Key()]; claimed && heir.service.Name != name {
				names[name], names[heir.service.Name] = true, true
			}
		}
	}
	return slices.Collect(maps.Keys(names))
}
