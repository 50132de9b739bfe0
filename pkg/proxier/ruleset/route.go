package ruleset

import (
	"math/bits"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Route is a frontend that a Service owns, as the kernel has it.
type Route struct {
	plan.Frontend
	Port *plan.Port

	plan  *plan.Plan
	slots [len(lanes)][]netip.AddrPort
}

// Service returns the name of the route's owner.
func (r *Route) Service() model.Name { return r.plan.Service.Name }

// Affinity returns how long a client sticks to an endpoint, or zero.
func (r *Route) Affinity() time.Duration { return r.plan.Service.Affinity }

// Sources returns the clients that the route admits; nil admits everybody.
func (r *Route) Sources() *plan.Sources {
	if r.Kind != plan.LoadBalancer {
		return nil
	}
	return r.Port.Sources
}

// Outcome says what becomes of a connection from a client that the route admits.
func (r *Route) Outcome(origin plan.Origin) model.Outcome {
	switch {
	case !r.Port.HasEndpoints:
		return model.Rejected
	case len(r.Port.Targets(r.Pool(origin))) == 0:
		return model.Dropped
	}
	return model.Forwarded
}

// Counts reports whether the route has a counter for an outcome. That depends
// on the Service alone, so that no change of endpoints resets a counter.
func (r *Route) Counts(o model.Outcome) bool {
	return r.plan.Counted && (o != model.Dropped || r.Local) && (o != model.Denied || r.Sources() != nil)
}

// lanePool returns the pool that a lane serves f from, if f is in that lane.
func lanePool(f plan.Frontend, l lane) (pool plan.Pool, in bool) {
	if l == outsideLane {
		return plan.LocalPool, f.Local && f.Kind != plan.ClusterIP
	}
	return f.Pool(plan.FromPod), true
}

// picker returns the chain that a lane needs besides the fixed one, if any.
func (r *Route) picker(l lane) (picker, bool) {
	n := len(r.slots[l])
	if n <= 1 || n <= smallPool && !r.plan.Hashed {
		return picker{}, false
	}
	p := picker{family: r.Family(), lane: l, hashed: r.plan.Hashed, slots: 1 << bits.Len(uint(n-1))}
	if r.IsNodePort() {
		p.scope = byNodePort
	}
	return p, true
}

// flags appends the elements whose key is the frontend alone. A nil route has none.
func (r *Route) flags(to []rule.Element) []rule.Element {
	if r == nil {
		return to
	}
	add := func(condition bool, set *rule.Set, chain string) {
		if condition {
			to = append(to, rule.Element{Set: set, Frontend: r.Frontend.Frontend, Chain: chain})
		}
	}
	to = append(to, rule.Element{Set: Frontends, Frontend: r.Frontend.Frontend, Comment: comment(r.Service(), r.Port.Name)})
	add(r.Kind == plan.LoadBalancer || r.Kind == plan.ExternalIP, external, "")
	add(r.Kind != plan.ClusterIP && r.Local, externalLocal, "")
	add(r.Sources() != nil, restricted, "")
	add(r.Outcome(plan.FromOutside) == model.Rejected, rejected, "")
	add(r.Outcome(plan.FromOutside) == model.Dropped, dropped, "")
	for o, set := range Counters {
		add(r.Counts(model.Outcome(o)), set, "")
	}

	sticky := r.Affinity() > 0
	for _, l := range lanes {
		if p, ok := r.picker(l); ok {
			add(true, byLane[l].pickers, p.name())
		}
		if pool, _ := lanePool(r.Frontend, l); sticky && len(r.slots[l]) > 0 {
			add(true, byLane[l].recallers, recallChain(r.Service(), r.Port, pool))
		}
	}
	if sticky {
		add(true, recorders, recordChain(r.Service(), r.Port))
	}
	return to
}

func (r *Route) ranges() []netip.Prefix {
	if r == nil || r.Sources() == nil {
		return nil
	}
	return r.Sources().Allowed
}

func (r *Route) laneSlots(l lane) []netip.AddrPort {
	if r == nil {
		return nil
	}
	return r.slots[l]
}

// arrange puts a sorted pool into slots 0 to N-1, and leaves as many endpoints
// as it can in the slots that they had.
func arrange(pool, before []netip.AddrPort) []netip.AddrPort {
	if len(before) == 0 || slices.Equal(pool, before) {
		return pool
	}
	slots, placed := make([]netip.AddrPort, len(pool)), make([]bool, len(pool))
	for slot, target := range before[:min(len(before), len(pool))] {
		if i, found := slices.BinarySearchFunc(pool, target, netip.AddrPort.Compare); found && !placed[i] {
			slots[slot], placed[i] = target, true
		}
	}
	hole := 0
	for i, target := range pool {
		if !placed[i] {
			for slots[hole].IsValid() {
				hole++
			}
			slots[hole] = target
		}
	}
	return slots
}
