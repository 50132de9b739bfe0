package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// FullWeight is the weight of an endpoint that nothing holds back.
	FullWeight = 100
	// RampSteps is the number of steps in which a slow start reaches the full weight.
	RampSteps = 10
)

// Group is the pods that get one share of a Service's new connections. It is an index into
// the Service's Split or, past its end, stands for all other pods.
type Group uint8

// groups says which group each endpoint of a Service is in. The zero value has one group.
type groups struct {
	percents []float64
	of       map[netip.Addr]Group
}

// findGroups puts each pod in the group of the longest prefix that matches its name.
func findGroups(split []model.Share, endpointSlices []*model.EndpointSlice) (g groups) {
	if len(split) == 0 {
		return g
	}
	g.of = map[netip.Addr]Group{}
	for _, share := range split {
		g.percents = append(g.percents, share.Percent)
	}
	g.percents = append(g.percents, model.PercentLeft(split))
	for _, s := range endpointSlices {
		for i, pod := range s.Pods() {
			e := &s.Endpoints[i]
			// A pod that has ended may still be listed, while a new pod in another group has its address.
			if !(candidate{Endpoint: e}).usable() {
				continue
			}
			group, longest := Group(len(split)), 0
			for j, share := range split {
				if len(share.Prefix) > longest && strings.HasPrefix(pod, share.Prefix) {
					group, longest = Group(j), len(share.Prefix)
				}
			}
			if earlier, listed := g.of[e.Addr]; !listed || group < earlier {
				g.of[e.Addr] = group
			}
		}
	}
	return g
}

func (g groups) percent(group Group) float64 {
	if g.percents == nil {
		return 100
	}
	return g.percents[group]
}

// drained says why the Service's owner wants no new connections for an endpoint, or returns "".
func (b *builder) drained(c candidate) string {
	switch {
	case c.slice.Drained:
		return "its EndpointSlice has " + model.WeightAnnotation + " 0"
	case b.groups.of != nil && c.usable() && b.groups.percent(b.groups.of[c.Addr]) == 0:
		return model.SplitAnnotation + " leaves it no share"
	}
	return ""
}

// undrained narrows a selector to the endpoints that are not drained. It returns the selector as it is if all the
// endpoints that it would otherwise use are drained. So a drained pod that is ready is preferred to one that is
// terminating.
func (b *builder) undrained(all []candidate, in selector) selector {
	if !slices.ContainsFunc(all, func(c candidate) bool { return b.drained(c) != "" }) {
		return in
	}
	best := readyElseDraining(all, in)
	if !slices.ContainsFunc(all, func(c candidate) bool { return best(c) == "" && b.drained(c) == "" }) {
		return in
	}
	return func(c candidate) string { return cmp.Or(in(c), b.drained(c)) }
}

// sliceWeight is an endpoint's weight before ramps and groups.
func (b *builder) sliceWeight(c candidate) float32 {
	if b.plan.Hashed {
		return FullWeight
	}
	return float32(cmp.Or(c.slice.Weight, FullWeight))
}

// weigh turns the weights that a pool's members have from their slices into the final ones. It first lowers the
// weight of each endpoint that is in its slow start: its warmth is the fraction that it keeps. With a split, it then
// scales each group so that the group's weights add up to its percentage.
func (b *builder) weigh(pool Backends) {
	if b.plan.Hashed || len(b.Observed.Warming) == 0 && b.groups.of == nil {
		return
	}
	warmth := func(e Backend) float64 { return float64(cmp.Or(b.Observed.Warming[e.Addr], RampSteps)) / RampSteps }
	totals := make([]groupTotal, len(b.Service.Split)+1)
	for _, e := range pool {
		total := &totals[b.groups.of[e.Addr]]
		total.full += float64(e.Weight)
		total.ramped += float64(e.Weight) * warmth(e)
	}
	for i, e := range pool {
		group := b.groups.of[e.Addr]
		pool[i].Group = group
		if e.Weight == 0 {
			continue
		}
		total := totals[group]
		weight := float64(e.Weight) * total.lift(warmth(e))
		// A group with 0% is in the pool only if no other group has a pod there, and its weights then stay as they
		// are.
		if percent := b.groups.percent(group); b.groups.of != nil && percent > 0 {
			weight *= percent / max(total.ramped, total.full/2)
		}
		pool[i].Weight = float32(weight)
	}
}

// groupTotal is the sum of a group's weights: full without slow starts, and ramped with them.
type groupTotal struct{ full, ramped float64 }

// lift returns the fraction of its weight that an endpoint gets. That is its warmth, unless the group as a whole
// would have less than half of its full weight. The warming endpoints are then all raised until it has half.
//
// Otherwise, when nine new pods start at a tenth of their weight, the last old pod of the rollout would get over half
// of the connections. With the lift, no pod gets more than twice its usual share.
func (t groupTotal) lift(warmth float64) float64 {
	if t.ramped >= t.full/2 {
		return warmth
	}
	return warmth + (1-warmth)*(t.full/2-t.ramped)/(t.full-t.ramped)
}

// Shares returns each member's share of new connections, out of 1.
func (list Backends) Shares() []float64 {
	total := 0.0
	for _, b := range list {
		total += float64(b.Weight)
	}
	shares := make([]float64, len(list))
	for i, b := range list {
		shares[i] = float64(b.Weight) / total
	}
	return shares
}
