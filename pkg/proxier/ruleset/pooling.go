package ruleset

import (
	"maps"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// pooling finds the ports of one Service that can share a pool.
type pooling struct {
	plan   *plan.Plan
	tables hashTables
	// open holds the latest pool for each protocol and traffic policy. A port is compared only with that one.
	// Otherwise a Service with thousands of ports that all differ would take quadratic time.
	open map[poolUse]*sharing
	all  []*sharing
}

type poolUse struct {
	protocol model.Protocol
	which    plan.Pool
}

// sharing is a pool that further ports may join. targets maps each port number that leads to it to the endpoints'
// port.
type sharing struct {
	*pool
	targets map[uint16]uint16
}

// poolFor returns a port's Cluster or Local pool, or nil if that has no endpoint.
func (g *pooling) poolFor(port *plan.Port, which plan.Pool) *pool {
	members := port.Backends(which)
	if len(members) == 0 {
		return nil
	}
	if len(g.plan.Service.Ports) == 1 {
		return g.newPool(port, members)
	}
	use := poolUse{port.Protocol, which}
	s := g.open[use]
	if s == nil || !s.admits(port, members) {
		if g.open == nil {
			g.open = map[poolUse]*sharing{}
		}
		s = &sharing{g.newPool(port, members), map[uint16]uint16{}}
		g.open[use] = s
		g.all = append(g.all, s)
	}
	for _, f := range port.Frontends {
		s.targets[f.Port] = members[0].Port
	}
	return s.pool
}

func (g *pooling) newPool(port *plan.Port, members plan.Backends) *pool {
	p := &pool{slots: slots{members: members}, protocol: port.Protocol, hashed: g.plan.Hashed && len(members) > 1}
	if p.hashed {
		p.order = g.tables.order(members, int(port.MaxSlots))
	}
	return p
}

// admits reports whether a port can join the pool. It can if it has the very same endpoints. It also can if only the
// target port differs, provided that within each of the two lists all endpoints have one port.
func (s *sharing) admits(port *plan.Port, members plan.Backends) bool {
	// The map target-ports goes by port number alone. A NodePort may have the number of another of the Service's
	// ports, and the two cannot then have different target ports in one pool.
	for _, f := range port.Frontends {
		if to, taken := s.targets[f.Port]; taken && to != members[0].Port {
			return false
		}
	}
	return slices.Equal(s.members, members) || slices.EqualFunc(s.members, members, func(a, b plan.Backend) bool {
		return a.Addr == b.Addr && a.Weight == b.Weight && a.Port == s.members[0].Port && b.Port == members[0].Port
	})
}

// finish makes a pool's table a shared one if the ports that have joined it have different target ports.
func (g *pooling) finish() {
	for _, s := range g.all {
		var ports []targetPort
		for _, from := range slices.Sorted(maps.Keys(s.targets)) {
			ports = append(ports, targetPort{from, s.targets[from]})
		}
		if slices.ContainsFunc(ports, func(p targetPort) bool { return p.to != s.members[0].Port }) {
			s.more = &poolDetails{ports: ports}
		}
	}
}

// fairPools bounds the pools of one Service once half of the node's ids are in use, so that a few huge Services
// cannot take them all. A pool that has an id already keeps it.
const fairPools = 256

// fillPools lists the pools that the frontends use, and gives them ids and tables. A pool that has a predecessor
// takes over its id. Any other gets a new id, and is written beside the old pools before its frontends switch to it.
func (p *ServiceRules) fillPools(before *ServiceRules, free *ids) {
	predecessors := p.predecessors(before)
	for i := range p.Frontends {
		r := &p.Frontends[i]
		for _, role := range poolRoles {
			next := r.pools[role]
			if next == nil || next.id != 0 {
				continue
			}
			old := predecessors[next]
			overShare := old == nil && len(p.pools) >= fairPools && free.pools.halfFull()
			if overShare || !next.fill(old, free) {
				p.outOfIDs = true
			}
			if next.id == 0 {
				r.pools[role] = nil
			} else {
				p.pools = append(p.pools, next)
			}
		}
	}
}

// predecessors finds, for each new pool, the old one whose elements it can change in place, if there is one.
//
// While that change is under way, every frontend of either pool gets a mix of old and new endpoints. That is right
// only for a frontend that goes from the one pool to the other. An address that passes to another Service, for
// instance, must not lead to its old owner's new pods meanwhile. So the two pools must have the same frontends, or
// else the same endpoints.
func (p *ServiceRules) predecessors(before *ServiceRules) map[*pool]*pool {
	if before == nil {
		return nil
	}
	// A move is a pair of pools between which some frontend goes. users counts the frontends of each pool, and moved
	// those that make each move.
	type move struct{ from, to *pool }
	var moves []move
	users := map[*pool]int{}
	moved := map[move]int{}
	Change{Old: before, New: p}.Frontends(func(_ model.Frontend, old, next *FrontendRules) {
		for _, role := range poolRoles {
			m := move{old.pool(role), next.pool(role)}
			users[m.from]++
			users[m.to]++
			moved[m]++
			if m.from != nil && m.to != nil && moved[m] == 1 {
				moves = append(moves, m)
			}
		}
	})

	found, taken := map[*pool]*pool{}, map[*pool]bool{}
	for _, m := range moves {
		sameFrontends := users[m.from] == users[m.to] && users[m.to] == moved[m]
		if found[m.to] != nil || taken[m.from] || !m.to.canReplace(m.from) {
			continue
		}
		if sameFrontends || slices.Equal(m.from.members, m.to.members) {
			found[m.to], taken[m.from] = m.from, true
		}
	}
	return found
}
