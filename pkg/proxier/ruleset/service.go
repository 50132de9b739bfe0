package ruleset

import (
	"fmt"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// ServiceRules is what the kernel has for one Service. It is never modified, and may
// be shared between goroutines.
type ServiceRules struct {
	Plan *plan.Plan
	// Frontends is sorted.
	Frontends []FrontendRules
	Losses    []Loss

	// coarse is set if a source-hash table was made smaller to fit the budget.
	coarse   bool
	outOfIDs bool
	pools    []*pool
}

// compile turns a plan into rules. before is what the Service has installed, or nil. Pools keep their ids and
// endpoints their slots where they can, so that little has to be written.
func compile(p *plan.Plan, before *ServiceRules, owners *claims, free *ids, coarse model.PerFamily[bool]) *ServiceRules {
	rules := &ServiceRules{Plan: p, coarse: slices.Contains(coarse[:], true)}
	pooling := pooling{plan: p, tables: hashTables{coarse: coarse}}
	for i := range p.Ports {
		port := &p.Ports[i]
		pools := [...]*pool{pooling.poolFor(port, plan.ClusterPool), pooling.poolFor(port, plan.LocalPool)}
		for _, f := range port.Frontends {
			if loss, lost := owners.loss(p.Service, f); lost {
				rules.Losses = append(rules.Losses, loss)
				continue
			}
			r := FrontendRules{Frontend: f, Port: port, plan: p}
			for _, role := range poolRoles {
				if which, has := poolOf(f, role); has {
					r.pools[role] = pools[which]
				}
			}
			rules.Frontends = append(rules.Frontends, r)
		}
	}
	// The API server refuses two ports with one NodePort, but a Service from a file may have them. The first port
	// gets it.
	slices.SortStableFunc(rules.Frontends, func(a, b FrontendRules) int { return a.Compare(b.Key()) })
	rules.Frontends = slices.CompactFunc(rules.Frontends, func(a, b FrontendRules) bool { return a.Key() == b.Key() })
	pooling.finish()
	rules.fillPools(before, free)
	for i := range rules.Frontends {
		rules.Frontends[i].takeStickyIDs(free.sticky)
	}
	return rules
}

func (r *FrontendRules) takeStickyIDs(free stickyIDs) {
	for i, p := range stickyPools(r.plan.Service, r.Port, r.Frontend) {
		r.stickyIDs[i] = free.take(p)
	}
}

func (p *ServiceRules) allPools() []*pool {
	if p == nil {
		return nil
	}
	return p.pools
}

// Frontend returns the rules of a frontend, or nil. A nil p has none.
func (p *ServiceRules) Frontend(f model.Frontend) *FrontendRules {
	all := p.frontends()
	if i, found := slices.BinarySearchFunc(all, f, func(r FrontendRules, f model.Frontend) int { return r.Compare(f) }); found {
		return &all[i]
	}
	return nil
}

func (p *ServiceRules) frontends() []FrontendRules {
	if p == nil {
		return nil
	}
	return p.Frontends
}

// HealthCheck returns the Service's health check. A nil p has none.
func (p *ServiceRules) HealthCheck() (check model.HealthCheck) {
	if len(p.frontends()) == 0 || p.Plan.Service.HealthCheckNodePort == 0 {
		return check
	}
	check.Port, check.LocalReady = p.Plan.Service.HealthCheckNodePort, p.Plan.LocalReady
	for i := range p.Plan.Ports {
		check.Families[p.Plan.Ports[i].Family] = true
	}
	return check
}

// Problems lists what is wrong with the Service on this node, for events and status. A nil p has none.
func (p *ServiceRules) Problems() []model.Problem {
	if p == nil {
		return nil
	}
	problems := slices.Clip(p.Plan.Problems)
	if p.coarse {
		problems = append(problems, model.Problem{Reason: ReasonHashBudget, Message: fmt.Sprintf(
			"source-hash Services need more than %d buckets in all, so this one has a smaller table and less even shares", HashBudget)})
	}
	const maxLosses = 16 // each problem is an event
	for _, loss := range p.Losses[:min(len(p.Losses), maxLosses)] {
		if !slices.Contains(problems, loss.Problem) {
			problems = append(problems, loss.Problem)
		}
	}
	if p.outOfIDs {
		problems = append(problems, model.Problem{Reason: plan.ReasonOverLimit,
			Message: "the node is short of room for pools or weights, so this Service lacks some"})
	}
	return problems
}
