package proxier

import (
	"fmt"

	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// size measures what Services ask of the kernel.
type size struct {
	frontends int // pairs of address and port
	backends  int // pairs of frontend and endpoint
	ranges    int // pairs of frontend and source range
}

// capacity is the most that all Services together may ask for. The kernel takes
// longer for each source range the more it has, hence that low figure.
var capacity = size{frontends: 1_000_000, backends: 10_000_000, ranges: 50_000}

// share is the most that one Service may ask for, so that it can neither crowd
// the others out nor hold up their syncs for long. Package plan bounds its frontends.
var share = size{frontends: capacity.frontends, backends: 1_000_000, ranges: 10_000}

// mostAffinityMaps bounds one Service's maps. The kernel finds a map by walking
// a list, so the time to make them grows with the square of their number.
const mostAffinityMaps = 2_000

// affinityMaps counts one for each target port of each pool.
func affinityMaps(p *plan.Plan) (n int) {
	if p.Service.Affinity == 0 {
		return 0
	}
	for i := range p.Ports {
		for _, pool := range [...]plan.Pool{plan.ClusterPool, plan.LocalPool} {
			numbers := map[uint16]bool{}
			for _, target := range p.Ports[i].Targets(pool) {
				numbers[target.Port()] = true
			}
			n += len(numbers)
		}
	}
	return n
}

func sizeOf(p *plan.Plan) (s size) {
	if p == nil {
		return s
	}
	for i := range p.Ports {
		port := &p.Ports[i]
		for _, f := range port.Frontends {
			s.frontends++
			inside, outside := f.Pool(plan.FromPod), f.Pool(plan.FromOutside)
			if s.backends += len(port.Targets(inside)); outside != inside {
				s.backends += len(port.Targets(outside))
			}
			if f.Kind == plan.LoadBalancer && port.Sources != nil {
				s.ranges += len(port.Sources.Allowed)
			}
		}
	}
	return s
}

// replace returns the total with one plan exchanged for another.
func (s size) replace(old, next *plan.Plan) size {
	a, b := sizeOf(old), sizeOf(next)
	return size{s.frontends - a.frontends + b.frontends, s.backends - a.backends + b.backends, s.ranges - a.ranges + b.ranges}
}

// beyond names the limit that s is past, or returns "". It leaves s itself out,
// or a Service would get a new event whenever another changed the total.
func (s size) beyond(limit size, whose string) string {
	const format = "%s would have too many pairs of %s, and the limit is %d"
	switch {
	case s.frontends > limit.frontends:
		return fmt.Sprintf(format, whose, "address and port", limit.frontends)
	case s.backends > limit.backends:
		return fmt.Sprintf(format, whose, "frontend and endpoint", limit.backends)
	case s.ranges > limit.ranges:
		return fmt.Sprintf(format, whose, "frontend and source range", limit.ranges)
	}
	return ""
}
