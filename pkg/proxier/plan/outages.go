package plan

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// outageOf says whether an endpoint is set aside, and at which stage.
type outageOf func(candidate) model.Outage

// outages sets no endpoint aside if that would leave none.
func (b *builder) outages(all []candidate) outageOf {
	outage := func(c candidate) model.Outage { return b.Observed.Outages.Of(c.Endpoint) }
	usable := func(c candidate) bool { return c.usable() && outage(c) == model.NoOutage }
	if !slices.ContainsFunc(all, usable) {
		return func(candidate) model.Outage { return model.NoOutage }
	}
	return outage
}

// below leaves out the endpoints whose outage has reached a stage.
func (outage outageOf) below(stage model.Outage) selector {
	return func(c candidate) string {
		if outage(c) >= stage {
			return NodeSetAside
		}
		return ""
	}
}

// avoidingPool is the cluster pool without the endpoints that are set aside.
// During a short outage, those of a Service with affinity stay in it at weight
// zero, or a node that only pauses would lose its sticky clients for good.
func (b *builder) avoidingPool(c *choice, all []candidate, outage outageOf, limit int) Backends {
	answering := clusterPool(all, b.Node, b.undrained(all, outage.below(model.ShortOutage)))
	if b.Service.Affinity == 0 || b.Observed.Outages == nil {
		return b.pool(c, ClusterPool, all, answering, limit)
	}
	notLongGone := clusterPool(all, b.Node, b.undrained(all, outage.below(model.LongOutage)))
	pool := b.pool(c, ClusterPool, all, func(e candidate) string {
		if outage(e) == model.ShortOutage {
			return notLongGone(e)
		}
		return answering(e)
	}, limit)

	held := slices.Clone(pool)
	for _, e := range all {
		if i, in := held.Index(e.target()); in && outage(e) == model.ShortOutage {
			held[i].Weight = 0
		}
	}
	// A hash knows no weights, and a pool at its limit may have nobody else.
	if b.plan.Hashed || !slices.ContainsFunc(held, func(b Backend) bool { return b.Weight > 0 }) {
		return pool
	}
	return held
}
