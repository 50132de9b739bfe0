package ruleset

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Program is what one Service has in the kernel. It is never modified, and may
// be shared between goroutines.
type Program struct {
	Plan *plan.Plan
	// Routes is sorted by frontend.
	Routes  []Route
	Losses  []Loss
	Records []*Records
	// Coarse is set if a source-hash table was made smaller to fit the budget.
	Coarse bool

	chains []chainChange
}

// compile turns a plan into a program that differs as little as it can from
// the one before, which may be nil.
func compile(p *plan.Plan, before *Program, owners *claims, coarseness model.PerFamily[int]) *Program {
	program := &Program{Plan: p}
	for i := range p.Ports {
		program.addPort(&p.Ports[i], before, owners, coarseness[p.Ports[i].Family])
	}
	// Two ports of a hand-written Service may have one NodePort; the first gets it.
	slices.SortStableFunc(program.Routes, func(a, b Route) int { return a.Compare(b.Frontend.Frontend) })
	program.Routes = slices.CompactFunc(program.Routes, func(a, b Route) bool { return a.Frontend.Frontend == b.Frontend.Frontend })
	return program
}

func (p *Program) addPort(port *plan.Port, before *Program, owners *claims, coarseness int) {
	var tables [2][]netip.AddrPort // by pool
	for _, f := range port.Frontends {
		if loss, lost := owners.loss(p.Plan.Service, port, f); lost {
			p.Losses = append(p.Losses, loss)
			continue
		}
		r := Route{Frontend: f, Port: port, plan: p.Plan}
		for _, l := range lanes {
			pool, in := lanePool(f, l)
			switch targets := port.Targets(pool); {
			case !in:
			case !p.Plan.Hashed:
				r.slots[l] = arrange(targets, before.Route(f.Frontend).laneSlots(l))
			default:
				if tables[pool] == nil {
					tables[pool] = hashSlots(targets, coarseness)
				}
				r.slots[l] = tables[pool]
				p.Coarse = p.Coarse || len(r.slots[l]) < tableSize(len(targets), 0)
			}
		}
		p.Routes = append(p.Routes, r)
	}
	if p.Plan.Service.Affinity > 0 {
		p.addAffinity(port)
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

// HealthCheck describes a Service's healthCheckNodePort. The zero value is none.
type HealthCheck struct {
	Port     uint16
	Families model.PerFamily[bool]
	// LocalReady counts the distinct addresses of ready endpoints on this node.
	LocalReady model.PerFamily[int32]
}

// HealthCheck returns the Service's health check. A nil program has none.
func (p *Program) HealthCheck() (check HealthCheck) {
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
	const mostLosses = 16 // each problem is an event
	for _, loss := range p.Losses[:min(len(p.Losses), mostLosses)] {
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

// sharedElement is an element that several Services may need at once.
type sharedElement struct {
	set    *rule.Set
	number uint32
	addr   netip.Addr
}

func (e sharedElement) change() rule.Change[rule.Element] {
	return rule.Change[rule.Element]{Family: model.FamilyOf(e.addr), Object: rule.Element{
		Set: e.set, Number: e.number, Frontend: model.Frontend{Addr: e.addr}, Target: netip.AddrPortFrom(e.addr, 0),
	}}
}

// uses counts the users of each thing that Services share.
type uses struct {
	elements counts[sharedElement]
	pickers  counts[picker]
	features counts[feature]
}

func newUses() uses { return uses{counts[sharedElement]{}, counts[picker]{}, counts[feature]{}} }

// add counts what p uses, n times.
func (u uses) add(p *Program, n int32) {
	if p == nil {
		return
	}
	for i := range p.Routes {
		r := &p.Routes[i]
		if r.Kind == plan.ClusterIP {
			u.elements.add(sharedElement{set: clusterIPs, addr: r.Addr}, n)
		}
		for _, l := range lanes {
			if picker, ok := r.picker(l); ok {
				u.pickers.add(picker, n)
			}
		}
	}
	for i := range p.Plan.Ports {
		port := &p.Plan.Ports[i]
		for _, addr := range port.Hairpin {
			u.elements.add(sharedElement{set: hairpin, addr: addr}, n)
		}
		if p.Plan.Counted {
			u.features.add(feature{port.Family, counting}, n)
		}
		if p.Plan.Service.Affinity > 0 {
			u.features.add(feature{port.Family, sticking}, n)
		}
	}
	for _, r := range p.Records {
		for _, addr := range r.Members {
			u.elements.add(sharedElement{members, r.id, addr}, n)
		}
	}
}

// counts holds no zeros, so it is as small as what is in use.
type counts[K comparable] map[K]int32

func (c counts[K]) add(key K, n int32) {
	if n += c[key]; n == 0 {
		delete(c, key)
	} else {
		c[key] = n
	}
}

// plus returns c with changes applied. It may reuse either map.
func (c counts[K]) plus(changes counts[K]) counts[K] {
	if len(c) == 0 {
		return changes
	}
	for key, n := range changes {
		c.add(key, n)
	}
	return c
}

// transitions returns the keys that changes bring into and out of use.
func (c counts[K]) transitions(changes counts[K]) (born, gone []K) {
	for key, n := range changes {
		if c[key] == 0 {
			born = append(born, key)
		} else if c[key]+n == 0 {
			gone = append(gone, key)
		}
	}
	return born, gone
}

// after returns the keys that are in use once changes apply.
func (c counts[K]) after(changes counts[K]) []K {
	keys, _ := c.transitions(changes)
	for key, n := range c {
		if n+changes[key] > 0 {
			keys = append(keys, key)
		}
	}
	return keys
}
