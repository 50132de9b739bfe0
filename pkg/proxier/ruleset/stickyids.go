package ruleset

import (
	"hash/fnv"
	"strconv"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// stickyPool is one pool of a Service port with affinity, in both families.
type stickyPool struct {
	service  model.Name
	port     uint16
	protocol model.Protocol
	which    plan.Pool
}

// stickyIDs gives each stickyPool the id under which its clients are recorded.
//
// The id is a hash of the pool's name, so that a restarted daemon arrives at the same one. But the hash has only 32
// bits, and a tenant could choose a name that collides with another's Service, to disturb its records. So a pool
// whose id is taken gets the next of its candidates that is free, and keeps that for as long as it has affinity.
type stickyIDs struct {
	holders map[uint32]stickyPool
	// moved holds the ids of the pools that did not get their first candidate.
	moved map[stickyPool]uint32
}

func newStickyIDs() stickyIDs { return stickyIDs{map[uint32]stickyPool{}, map[stickyPool]uint32{}} }

// take returns a pool's id, and holds it until release.
func (s stickyIDs) take(p stickyPool) uint32 {
	if id, moved := s.moved[p]; moved {
		return id
	}
	for attempt := 0; ; attempt++ {
		if id := p.candidateID(attempt); s.hold(p, id, attempt > 0) {
			return id
		}
	}
}

// candidateID returns the id that a pool asks for after some attempts that failed.
func (p stickyPool) candidateID(attempt int) uint32 {
	if attempt == 0 {
		return idOf(p.name())
	}
	return idOf(p.name() + "#" + strconv.Itoa(attempt))
}

// hold reserves an id for a pool. It reports false if another pool has the id.
func (s stickyIDs) hold(p stickyPool, id uint32, moved bool) bool {
	if holder, taken := s.holders[id]; taken {
		return holder == p
	}
	s.holders[id] = p
	if moved {
		s.moved[p] = id
	}
	return true
}

// release frees the ids that a Service has given up.
func (s stickyIDs) release(c Change) {
	if c.Old == nil || c.Old.Plan.Service.Affinity == 0 {
		return
	}
	kept := map[uint32]bool{}
	for _, r := range c.New.frontends() {
		for _, id := range r.StickyIDs() {
			kept[id] = true
		}
	}
	for _, r := range c.Old.Frontends {
		for _, id := range r.StickyIDs() {
			if !kept[id] {
				delete(s.moved, s.holders[id])
				delete(s.holders, id)
			}
		}
	}
}

func idOf(name string) uint32 {
	h := fnv.New32a()
	h.Write([]byte(name))
	return h.Sum32()
}

// stickyPools returns a frontend's default pool and its port's other pool, or nil if the Service has no affinity.
func stickyPools(svc *model.Service, port *plan.Port, f plan.Frontend) []stickyPool {
	if svc.Affinity == 0 {
		return nil
	}
	own := f.Pool(plan.FromPod)
	return []stickyPool{{svc.Name, port.Port, port.Protocol, own}, {svc.Name, port.Port, port.Protocol, own.Other()}}
}

// StoredIDs is what an earlier run has left in [StickyIDMaps].
type StoredIDs map[storedKey]uint32

type storedKey struct {
	set      *rule.Set
	frontend model.Frontend
}

// Add takes an element of one of those maps.
func (s StoredIDs) Add(e rule.Element) { s[storedKey{e.Set, e.Frontend}] = e.ID }

// AdoptIDs lets the wanted Services keep the ids that an earlier run gave them. Without
// that, two whose names have one hash could swap ids at a restart. Call it before the first step.
func (s *State) AdoptIDs(stored StoredIDs) {
	for _, p := range s.dirty {
		if p == nil || p.Service.Affinity == 0 {
			continue
		}
		for i := range p.Ports {
			s.ids.sticky.adoptPort(p.Service, &p.Ports[i], stored)
		}
	}
}

// adoptPort adopts the ids that are stored for a port's ClusterIP. Any other frontend may have belonged to another
// Service when they were stored.
func (s stickyIDs) adoptPort(svc *model.Service, port *plan.Port, stored StoredIDs) {
	for _, f := range port.Frontends {
		for i, pool := range stickyPools(svc, port, f) {
			if id, found := stored[storedKey{StickyIDMaps[i], f.Key()}]; found && f.Kind == plan.ClusterIP {
				s.adopt(pool, id)
			}
		}
	}
}

// adopt reserves a stored id if it is one of the pool's candidates. It may not be, if the Service was changed or
// replaced while the daemon was down.
func (s stickyIDs) adopt(p stickyPool, id uint32) {
	const lastAttempt = 16
	for attempt := range lastAttempt + 1 {
		if id == p.candidateID(attempt) {
			s.hold(p, id, attempt > 0)
			return
		}
	}
}
