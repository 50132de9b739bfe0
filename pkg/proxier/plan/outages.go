package plan

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// outageOf says whether an endpoint is set aside because its node does not answer, and at which stage.
type outageOf func(candidate) model.Outage

// outages returns the outage of each endpoint of a port. If all usable endpoints are on silent nodes, it reports
// none, since trying those is better than refusing every client.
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

// avoidingPool returns the Cluster pool without the endpoints that are set aside.
//
// A Service with affinity keeps such endpoints during a short outage, with a weight of zero. They get no new clients
// then, but their tokens stay. Otherwise a node that only pauses would lose its sticky clients for good.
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
	// The weights stay as they are in two cases. A hashed pool ignores weights. And a pool that was cut to its limit
	// may have only such endpoints left, and could then choose none.
	if b.plan.Hashed || !slices.ContainsFunc(held, func(b Backend) bool { return b.Weight > 0 }) {
		return pool
	}
	return held
}
