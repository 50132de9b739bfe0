package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/buckets"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// The cost of a Service's change is counted in elements written. It is first estimated as if all of the Service's
// elements changed, which is quick. But a huge Service mostly changes by one pod, and must not be kept waiting as if
// that were a huge change. So if the estimate does not fit in a turn, the change is tried out: it is compiled, and its
// elements are counted but not written.
const (
	// worthTrying is the estimate from which a trial pays. Below it, a turn takes dozens of Services anyway.
	worthTrying = turnSize / 32
	// comparesPerWrite is about how many elements are compared in the time that the kernel takes to write one.
	comparesPerWrite = 32
)

// tryOut tries the changes of a bundle for as long as there is room for trials, and returns its cost.
func (s *State) tryOut(b bundle, roomForTrials *int) (cost int) {
	for _, name := range b.names {
		if _, tried := s.tried[name]; !tried && *roomForTrials > 0 {
			comparing := costOfComparing(s.cost(name))
			*roomForTrials -= comparing
			s.tried[name] = comparing + elementsWritten([]Change{s.change(name, s.ids.forTrial())})
		}
		cost += s.cost(name)
	}
	return cost
}

// cost returns what the trial of a Service's change found or, if there has been none, the estimate.
func (s *State) cost(name model.Name) int {
	if cost, tried := s.tried[name]; tried {
		return cost
	}
	if installed := s.installed[name]; installed != nil {
		return max(elementsOf(installed.Plan), elementsOf(s.dirty[name]))
	}
	return elementsOf(s.dirty[name])
}

// elementsWritten counts the Services' own elements that some changes add and delete.
func elementsWritten(changes []Change) (elements int) {
	w := writer{yield: func(part *rule.Delta) bool {
		elements += part.Elements()
		return true
	}}
	w.services(changes)
	w.endPartAt(0)
	return elements
}

// costOfComparing is the cost of finding out which of a Service's elements change. It is at most half a turn, so that
// even the largest Service has room for a small change.
func costOfComparing(elements int) int { return min(elements/comparesPerWrite, turnSize/2) }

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
