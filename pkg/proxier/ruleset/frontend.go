package ruleset

import (
	"cmp"
	"net/netip"
	"strconv"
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
	// pools holds the pool of each role. It is nil if the frontend lacks that role, or the pool is empty or got no
	// id.
	pools     [len(poolRoles)]*pool
	stickyIDs [len(StickyIDMaps)]uint32
}

// Service returns the name of the frontend's owner.
func (r *FrontendRules) Service() model.Name { return r.plan.Service.Name }

// Affinity returns how long a client sticks to an endpoint, or zero.
func (r *FrontendRules) Affinity() time.Duration { return r.plan.Service.Affinity }

// Hashed reports whether endpoints are chosen by the client's address.
func (r *FrontendRules) Hashed() bool { return r.plan.Hashed }

// PortLabel names the Service port in metrics: by its name, or else its number.
func (r *FrontendRules) PortLabel() string {
	return cmp.Or(r.Port.Name, strconv.Itoa(int(r.Port.Port)))
}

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

// Counts reports whether the frontend has a counter for an outcome. That depends on the Service's spec and never on
// its endpoints, since deleting and adding the element would reset the counter.
func (r *FrontendRules) Counts(o model.Outcome) bool {
	switch o {
	case model.Dropped:
		return r.plan.Counted && r.Local
	case model.Denied:
		return r.plan.Counted && r.Sources() != nil
	case model.Unanswered:
		return r.plan.Counted && r.Protocol == model.TCP
	}
	return r.plan.Counted
}

// poolOf says which of its port's pools a frontend uses in a role. Only an external frontend with a Local policy has
// an outside pool.
func poolOf(f plan.Frontend, role poolRole) (pool plan.Pool, has bool) {
	if role == outsidePool {
		return plan.LocalPool, f.Local && f.Kind != plan.ClusterIP
	}
	return f.Pool(plan.FromPod), true
}

// The methods from here to memberships accept a nil frontend, which has no elements.

func (r *FrontendRules) pool(role poolRole) *pool {
	if r == nil {
		return nil
	}
	return r.pools[role]
}

// stickyBackends returns the endpoints that have affinity tokens.
func (r *FrontendRules) stickyBackends(role poolRole) plan.Backends {
	if r == nil || r.Affinity() == 0 {
		return nil
	}
	pool, has := poolOf(r.Frontend, role)
	if !has {
		return nil
	}
	return r.Port.Backends(pool)
}

func (r *FrontendRules) ranges() []netip.Prefix {
	if r == nil || r.Sources() == nil {
		return nil
	}
	return r.Sources().Allowed
}

// memberships appends the elements whose key is just the frontend. Those are all its elements but for source ranges
// and tokens.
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
	add(r.Sources() != nil, restricted)
	add(r.outcome(r.Pool(plan.FromOutside)) != model.Forwarded, lacking)
	add(r.outcome(r.Pool(plan.FromOutside)) == model.Rejected, rejected)
	add(r.isLocalNodePort(), localNodePorts)
	add(r.Affinity() > 0, sticky)
	add(len(r.recordedIDs()) > 1, twoPools)
	for _, o := range CountedOutcomes {
		if r.Counts(o) {
			add(true, Counters[o])
		}
	}
	for role, p := range r.pools {
		if p != nil {
			to = append(to, rule.Element{Set: poolMaps[role], Frontend: f, Priority: uint32(p.handle() | r.flags())})
		}
	}
	for i, id := range r.StickyIDs() {
		to = append(to, rule.Element{Set: StickyIDMaps[i], Frontend: f, ID: id})
	}
	return to
}

func (r *FrontendRules) isLocalNodePort() bool { return r.IsNodePort() && r.pools[outsidePool] != nil }

// flags returns the bits that the frontend adds to its pools' handles.
func (r *FrontendRules) flags() (flags handle) {
	if r.Kind != plan.ClusterIP {
		flags |= isExternal
	}
	if r.Kind != plan.ClusterIP && r.Local {
		flags |= isLocal
	}
	if r.plan.Counted || r.Affinity() > 0 {
		flags |= hasExtras
	}
	return flags
}

// StickyIDs returns the sticky id of the default pool and that of the port's other pool, or nil without affinity.
func (r *FrontendRules) StickyIDs() []uint32 {
	if r.Affinity() == 0 {
		return nil
	}
	return r.stickyIDs[:]
}

// stickyID returns the id of one of the port's pools. The Service must have affinity.
func (r *FrontendRules) stickyID(which plan.Pool) uint32 {
	if which == r.Pool(plan.FromPod) {
		return r.stickyIDs[0]
	}
	return r.stickyIDs[1]
}

// recordedIDs returns the sticky ids under which the rules write records. That is both only if the port may use both
// of its pools, which takes a Local policy and more than one frontend.
func (r *FrontendRules) recordedIDs() []uint32 {
	ids, svc := r.StickyIDs(), r.plan.Service
	if len(r.Port.Frontends) == 1 || !svc.InternalLocal && !svc.ExternalLocal {
		return ids[:min(len(ids), 1)]
	}
	return ids
}
