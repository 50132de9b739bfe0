package ruleset

import (
	"math/bits"
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// FrontendRules is what the kernel has for one frontend of a Service.
type FrontendRules struct {
	plan.Frontend
	Port *plan.Port

	plan *plan.Plan
	// order is nil while each pool fills its slots in its own order, as most do.
	order *[len(poolRoles)][]uint16
}

// Service returns the name of the frontend's owner.
func (r *FrontendRules) Service() model.Name { return r.plan.Service.Name }

// Affinity returns how long a client sticks to an endpoint, or zero.
func (r *FrontendRules) Affinity() time.Duration { return r.plan.Service.Affinity }

// Sources returns the clients that the frontend admits; nil admits everybody.
func (r *FrontendRules) Sources() *plan.Sources {
	if r.Kind != plan.LoadBalancer {
		return nil
	}
	return r.Port.Sources
}

// outcome says what becomes of an admitted connection that is sent to a pool.
func (r *FrontendRules) outcome(pool plan.Pool) model.Outcome {
	switch {
	case !r.Port.HasEndpoints:
		return model.Rejected
	case len(r.Port.Backends(pool)) == 0:
		return model.Dropped
	}
	return model.Forwarded
}

// Counts reports whether the frontend has a counter for an outcome. That depends
// on the Service alone, so that no change of endpoints resets a counter.
func (r *FrontendRules) Counts(o model.Outcome) bool {
	return r.plan.Counted && (o != model.Dropped || r.Local) && (o != model.Denied || r.Sources() != nil)
}

// poolOf returns the pool that has a role for f, if any has.
func poolOf(f plan.Frontend, role poolRole) (pool plan.Pool, has bool) {
	if role == outsidePool {
		return plan.LocalPool, f.Local && f.Kind != plan.ClusterIP
	}
	return f.Pool(plan.FromPod), true
}

// The methods below take nil for a frontend with no elements.

func (r *FrontendRules) backends(role poolRole) plan.Backends {
	if r == nil {
		return nil
	}
	pool, has := poolOf(r.Frontend, role)
	if !has {
		return nil
	}
	return r.Port.Backends(pool)
}

func (r *FrontendRules) hashed(role poolRole) bool { return len(r.backends(role)) > 1 && r.plan.Hashed }

// table returns the slots of a pool or, if it is hashed, its buckets.
func (r *FrontendRules) table(role poolRole) slots {
	if r == nil || r.order == nil {
		return slots{pool: r.backends(role)}
	}
	return slots{r.backends(role), r.order[role]}
}

// slots returns what the backends map holds. A hashed pool keeps one endpoint
// there, for a packet whose lookups straddle a commit.
func (r *FrontendRules) slots(role poolRole) slots {
	if r.hashed(role) {
		return slots{pool: r.backends(role)[:1]}
	}
	return r.table(role)
}

func (r *FrontendRules) buckets(role poolRole) slots {
	if r.hashed(role) {
		return r.table(role)
	}
	return slots{}
}

func (r *FrontendRules) tokens(role poolRole) []token {
	if r == nil || r.Affinity() == 0 {
		return nil
	}
	return tokensOf(r.backends(role))
}

func (r *FrontendRules) ranges() []netip.Prefix {
	if r == nil || r.Sources() == nil {
		return nil
	}
	return r.Sources().Allowed
}

// memberships appends the elements of which a frontend has at most one in each set.
func (r *FrontendRules) memberships(to []rule.Element) []rule.Element {
	if r == nil {
		return to
	}
	f := r.Key()
	add := func(condition bool, set *rule.Set) {
		if condition {
			to = append(to, rule.Element{Set: set, Frontend: f})
		}
	}
	to = append(to, rule.Element{Set: Frontends, Frontend: f, Comment: comment(r.Service(), r.Port.Name)})
	add(r.Kind == plan.LoadBalancer || r.Kind == plan.ExternalIP, external)
	add(r.Kind != plan.ClusterIP && r.Local, externalLocal)
	add(r.Sources() != nil, restricted)
	add(r.outcome(r.Pool(plan.FromOutside)) == model.Rejected, rejected)
	add(r.outcome(r.Pool(plan.FromOutside)) == model.Dropped, dropped)
	add(r.plan.Hashed, hashed)
	for _, o := range CountedOutcomes {
		if r.Counts(o) {
			add(true, Counters[o])
		}
	}
	for _, role := range poolRoles {
		if n := r.table(role).len(); n > smallPool || r.hashed(role) {
			add(true, pools[role].large)
			to = append(to, rule.Element{Set: pools[role].sizes, Frontend: f, Number: 1 << bits.Len(uint(n-1))})
		}
	}
	for i, id := range r.PoolIDs() {
		to = append(to, rule.Element{Set: [...]*rule.Set{poolIDs, otherPoolIDs}[i], Frontend: f, ID: id})
	}
	return to
}

// PoolIDs returns, with affinity, the id of the default pool, and that of the
// port's other pool if it has two.
func (r *FrontendRules) PoolIDs() []uint32 {
	if r.Affinity() == 0 {
		return nil
	}
	own, other := plan.ClusterPool, plan.LocalPool
	if r.Pool(plan.FromPod) == plan.LocalPool {
		own, other = other, own
	}
	ids := []uint32{poolID(r.Service(), r.Port, own)}
	svc := r.plan.Service
	if len(r.Port.Frontends) > 1 && (svc.InternalLocal || svc.ExternalLocal) {
		ids = append(ids, poolID(r.Service(), r.Port, other))
	}
	return ids
}
