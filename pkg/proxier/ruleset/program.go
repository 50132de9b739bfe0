package ruleset

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// Program is what one Service has in the kernel. It is never modified, and may
// be shared between goroutines.
type Program struct {
	Plan *plan.Plan
	// Routes is sorted by frontend.
	Routes []Route
	Losses []Loss
	// Coarse is set if a source-hash table was made smaller to fit the budget.
	Coarse bool
}

// compile turns a plan into a program that differs as little as it can from
// the one before, which may be nil.
func compile(p *plan.Plan, before *Program, owners *claims, coarse model.PerFamily[bool]) *Program {
	program := &Program{Plan: p, Coarse: slices.Contains(coarse[:], true)}
	tables := &hashTables{coarse: coarse}
	for i := range p.Ports {
		port := &p.Ports[i]
		for _, f := range port.Frontends {
			if loss, lost := owners.loss(p.Service, f); lost {
				program.Losses = append(program.Losses, loss)
				continue
			}
			r := Route{Frontend: f, Port: port, plan: p}
			r.fillSlots(before.Route(f.Frontend), tables)
			program.Routes = append(program.Routes, r)
		}
	}
	// Two ports of a hand-written Service may have one NodePort; the first gets it.
	slices.SortStableFunc(program.Routes, func(a, b Route) int { return a.Compare(b.Frontend.Frontend) })
	program.Routes = slices.CompactFunc(program.Routes, func(a, b Route) bool { return a.Frontend.Frontend == b.Frontend.Frontend })
	return program
}

func (r *Route) fillSlots(before *Route, tables *hashTables) {
	for _, d := range sides {
		var order []uint16
		if r.plan.Hashed {
			order = tables.order(r.backends(d), int(r.Port.MaxSlots))
		} else {
			order = arrange(r.backends(d), int(r.Port.MaxSlots), before.slots(d))
		}
		if order != nil {
			r.order = cmp.Or(r.order, new([len(sides)][]uint16))
			r.order[d] = order
		}
	}
}

// Route returns the route of a frontend, or nil. A nil program has none.
func (p *Program) Route(f model.Frontend) *Route {
	routes := p.routes()
	if i, found := slices.BinarySearchFunc(routes, f, func(r Route, f model.Frontend) int { return r.Compare(f) }); found {
		return &routes[i]
	}
	return nil
}

func (p *Program) routes() []Route {
	if p == nil {
		return nil
	}
	return p.Routes
}

// HealthCheck returns the Service's health check. A nil program has none.
func (p *Program) HealthCheck() (check model.HealthCheck) {
	if len(p.routes()) == 0 || p.Plan.Service.HealthCheckNodePort == 0 {
		return check
	}
	check.Port, check.LocalReady = p.Plan.Service.HealthCheckNodePort, p.Plan.LocalReady
	for i := range p.Plan.Ports {
		check.Families[p.Plan.Ports[i].Family] = true
	}
	return check
}

// Problems lists what the Service's owner should hear of.
func (p *Program) Problems() []model.Problem {
	if p == nil {
		return nil
	}
	problems := slices.Clip(p.Plan.Problems)
	const maxLosses = 16 // each problem is an event
	for _, loss := range p.Losses[:min(len(p.Losses), maxLosses)] {
		if !slices.Contains(problems, loss.Problem) {
			problems = append(problems, loss.Problem)
		}
	}
	if p.Coarse {
		problems = append(problems, model.Problem{Reason: ReasonHashBudget, Message: fmt.Sprintf(
			"source-hash Services need more than %d buckets in all, so this one has a smaller table and less even shares", HashBudget)})
	}
	return problems
}
