package plan

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Pool names one of a port's two pools.
type Pool uint8

// The pools.
const (
	ClusterPool Pool = iota
	LocalPool
)

func (p Pool) String() string { return [...]string{"cluster", "local"}[p] }

// Other returns the port's other pool.
func (p Pool) Other() Pool { return ClusterPool + LocalPool - p }

// Backends returns the members of one pool.
func (port *Port) Backends(pool Pool) Backends {
	if pool == LocalPool {
		return port.Local
	}
	return port.Cluster
}

// Backend is an endpoint as a member of a pool.
type Backend struct {
	Addr netip.Addr
	// A member's share of new connections is its Weight divided by the pool's total. Zero is for an endpoint in a short
	// outage (see [builder.avoidingPool]): it gets no new clients, and keeps those with an affinity record. The
	// annotation's weight 0 is different, and takes the endpoint out of the pool.
	Weight float32
	Port   uint16
	Group  Group
	// Outage is set only in [Port.Serving], for an endpoint whose node does not answer.
	Outage model.Outage
}

// Target returns where connections to b go.
func (b Backend) Target() netip.AddrPort { return netip.AddrPortFrom(b.Addr, b.Port) }

// Backends is sorted by target.
type Backends []Backend

// Index finds a target.
func (list Backends) Index(target netip.AddrPort) (int, bool) {
	return slices.BinarySearchFunc(list, target, func(b Backend, t netip.AddrPort) int { return b.Target().Compare(t) })
}

// Match returns the index in other of each backend of the list, or -1.
func (list Backends) Match(other Backends) []int {
	indexes, j := make([]int, len(list)), 0
	for i, b := range list {
		for j < len(other) && other[j].Target().Compare(b.Target()) < 0 {
			j++
		}
		indexes[i] = -1
		if j < len(other) && other[j].Target() == b.Target() {
			indexes[i] = j
		}
	}
	return indexes
}

// Targets lists where connections go.
func (list Backends) Targets() []netip.AddrPort {
	targets := make([]netip.AddrPort, len(list))
	for i, b := range list {
		targets[i] = b.Target()
	}
	return targets
}

// choice holds the pools that were chosen for one port. The next port reuses them if it has the same endpoints.
type choice struct {
	offers   []offer
	external bool

	hasEndpoints            bool
	cluster, local, serving Backends
	localReady              []netip.Addr
	excluded                []Exclusion
}

// choose fills the pools that the port's frontends use.
func (b *builder) choose(port *Port, offers []offer) *choice {
	all := gather(offers)
	c := &choice{offers: offers, external: port.isExternal(), hasEndpoints: slices.ContainsFunc(all, candidate.usable)}
	outage := b.outages(all)
	wanted := b.undrained(all, everyone)
	if !b.Service.InternalLocal || c.external {
		c.cluster = b.avoidingPool(c, all, outage, int(port.MaxSlots))
		b.weigh(c.cluster)
	}
	if b.Service.InternalLocal || c.external && b.Service.ExternalLocal {
		local := readyElseDraining(all, b.undrained(all, b.onThisNode))
		c.local = b.pool(c, LocalPool, all, local, int(port.MaxSlots))
		b.weigh(c.local)
	}
	c.serving = c.stillServing(all, outage, int(port.MaxSlots))
	for _, e := range all {
		// Drained pods do not count for the health check, or a load balancer would go on sending traffic to a node
		// that has only those.
		if b.Service.HealthCheckNodePort != 0 && e.Ready && e.Node == b.Node.Name && wanted(e) == "" {
			c.localReady = append(c.localReady, e.Addr)
		}
	}
	return c
}

// pool lists the endpoints that a selector admits, up to a limit. It counts them first, so as to allocate no spare
// capacity: a pool stays in memory for as long as it is installed.
func (b *builder) pool(c *choice, which Pool, all []candidate, in selector, limit int) (pool Backends) {
	n := 0
	for _, e := range all {
		if in(e) == "" {
			n++
		}
	}
	if n > limit {
		b.problem(ReasonOverLimit,
			"it has too many endpoints for its addresses and ports, so each pool has only the first %d", limit)
	}
	if n > 0 {
		pool = make(Backends, 0, min(n, limit))
	}
	for _, e := range all {
		reason := in(e)
		if reason == "" && len(pool) == limit {
			reason = "the pool is at its limit"
		}
		if reason == "" {
			pool = append(pool, Backend{Addr: e.Addr, Port: e.port, Weight: b.sliceWeight(e)})
		} else if b.why != nil {
			c.excluded = append(c.excluded, Exclusion{Pool: which, Target: e.target(), Node: e.Node, Reason: reason})
		}
	}
	return pool
}

// stillServing returns [Port.Serving]: the pools' members, and up to limit other endpoints that get no new
// connections but may keep those they have. Most often that is just the Cluster pool, whose memory it then shares.
func (c *choice) stillServing(all []candidate, outage outageOf, limit int) (list Backends) {
	if len(c.cluster) == len(all) {
		return c.cluster
	}
	for _, e := range all {
		_, inCluster := c.cluster.Index(e.target())
		_, inLocal := c.local.Index(e.target())
		if !inCluster && !inLocal {
			if !e.Serving && !e.Ready || limit == 0 {
				continue
			}
			limit--
		}
		list = append(list, Backend{Addr: e.Addr, Port: e.port, Outage: outage(e)})
	}
	if len(list) == len(c.cluster) {
		return c.cluster
	}
	return slices.Clone(list)
}

// fits reports whether a port can reuse these pools. It must have the same slices, and each of the two ports must
// have one target port in all of them. A nil choice fits no port.
func (c *choice) fits(port *Port, offers []offer) bool {
	if c == nil || c.external != port.isExternal() {
		return false
	}
	return slices.EqualFunc(c.offers, offers, func(a, b offer) bool {
		return a.slice == b.slice && a.port == c.offers[0].port && b.port == offers[0].port
	})
}

// fill gives the pools to a port that they fit. If that has another target port, it gets copies with that port.
func (c *choice) fill(port *Port, offers []offer, why *Reasons) {
	renumber := len(offers) > 0 && offers[0].port != c.offers[0].port
	adapt := func(list Backends) Backends {
		if renumber {
			list = slices.Clone(list)
			for i := range list {
				list[i].Port = offers[0].port
			}
		}
		return list
	}
	port.HasEndpoints = c.hasEndpoints
	port.Cluster, port.Local = adapt(c.cluster), adapt(c.local)
	port.Serving = port.Cluster
	if len(c.serving) > len(c.cluster) {
		port.Serving = adapt(c.serving)
	}
	for _, e := range c.excluded {
		e.Port = port.ServicePort
		if renumber {
			e.Target = netip.AddrPortFrom(e.Target.Addr(), offers[0].port)
		}
		why.Excluded = append(why.Excluded, e)
	}
}
