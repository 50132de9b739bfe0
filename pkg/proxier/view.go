package proxier

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/conntrack"
)

// View shows other goroutines what is in the kernel. It hands out values that
// never change, so no reader holds up a sync for longer than a lookup or a copy.
type View struct {
	tracker *Tracker
	// behind is held from before a commit until the view and the followers show it.
	behind sync.RWMutex

	mu         sync.RWMutex
	facts      Facts
	generation int
	programs   map[model.Name]*ruleset.Program
	routes     map[model.Frontend]*ruleset.Route
	problems   map[model.Name][]model.Problem
	totals     Totals
	addresses  []netip.Addr // the host's, sorted
}

// Totals counts what has rules.
type Totals struct {
	Services  int `json:"services"`
	Frontends int `json:"frontends"`
	Endpoints int `json:"endpoints"`

	// Service ports with a Local policy whose endpoints are all elsewhere.
	noLocalInternal, noLocalExternal model.PerFamily[int]
}

func (t *Totals) add(p *ruleset.Program, sign int) {
	if p == nil || len(p.Routes) == 0 {
		return
	}
	t.Services += sign
	t.Frontends += sign * len(p.Routes)
	t.Endpoints += sign * int(p.Plan.Endpoints[model.IPv4]+p.Plan.Endpoints[model.IPv6])
	for i := range p.Plan.Ports {
		port := &p.Plan.Ports[i]
		if !port.HasEndpoints || len(port.Local) > 0 {
			continue
		}
		if p.Plan.Service.InternalLocal {
			t.noLocalInternal[port.Family] += sign
		}
		if p.Plan.Service.ExternalLocal && len(port.Frontends) > 1 {
			t.noLocalExternal[port.Family] += sign
		}
	}
}

func newView(t *Tracker) *View {
	return &View{
		tracker: t, facts: Facts{Settings: new(ruleset.Settings)},
		programs: map[model.Name]*ruleset.Program{}, routes: map[model.Frontend]*ruleset.Route{}, problems: map[model.Name][]model.Problem{},
	}
}

// problemChange is a Service whose problems are not what they were.
type problemChange struct {
	ruleset.Change
	before, after []model.Problem
}

// publish takes in a step that has been committed.
func (v *View) publish(changes []ruleset.Change, p *planner, generation int) (news []problemChange) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.facts, v.generation = p.facts, generation
	for _, c := range changes {
		v.totals.add(c.Old, -1)
		v.totals.add(c.New, +1)
		c.Routes(func(f model.Frontend, before, after *ruleset.Route) {
			if after != nil {
				v.routes[f] = after
			} else if v.routes[f] == before { // or it has a new owner already
				delete(v.routes, f)
			}
		})
		if v.programs[c.Name] = c.New; c.New == nil {
			delete(v.programs, c.Name)
		}
		if before, after := v.problems[c.Name], p.problems(c); !slices.Equal(before, after) {
			news = append(news, problemChange{c, before, after})
			if v.problems[c.Name] = after; len(after) == 0 {
				delete(v.problems, c.Name)
			}
		}
	}
	return news
}

func (v *View) setAddresses(addresses []netip.Addr) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.addresses = addresses
}

// Addresses returns the host's addresses, sorted. It is empty in a preview.
func (v *View) Addresses() []netip.Addr {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.addresses
}

// Facts returns the facts that the installed rules were made from.
func (v *View) Facts() Facts {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.facts
}

// Route returns the installed route of a frontend, or nil.
func (v *View) Route(f model.Frontend) *ruleset.Route {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.routes[f]
}

// Programs returns what each Service has installed, ignored Services too, in no order.
func (v *View) Programs() []*ruleset.Program {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return slices.AppendSeq(make([]*ruleset.Program, 0, len(v.programs)), maps.Values(v.programs))
}

// Inspection is all that is known of one Service.
type Inspection struct {
	// Objects are the latest. With Pending they are newer than Program.
	Objects
	Pending bool
	Facts
	// Program is nil if the Service has not been synced.
	Program    *ruleset.Program
	Generation int
	Problems   []model.Problem
}

// Inspect looks a Service up by name.
func (v *View) Inspect(name model.Name) Inspection {
	objects, pending := v.tracker.get(name)
	v.mu.RLock()
	defer v.mu.RUnlock()
	return Inspection{objects, pending, v.facts, v.programs[name], v.generation, v.problems[name]}
}

// Summary is the state of all Services.
type Summary struct {
	Totals
	// Listed is set once the first lists have arrived.
	Listed bool
	// Pending counts the Services whose changes no sync has taken yet.
	Pending  int
	Problems map[model.Name][]model.Problem
}

// Summary returns the state of all Services.
func (v *View) Summary() Summary {
	pending, listed := v.tracker.progress()
	v.mu.RLock()
	defer v.mu.RUnlock()
	return Summary{v.totals, listed, pending, maps.Clone(v.problems)}
}

// Lookup implements [conntrack.Services].
func (v *View) Lookup(f model.Frontend, target netip.AddrPort) conntrack.Status {
	route := v.Route(f)
	if route == nil {
		return conntrack.Unknown
	}
	if len(route.Port.Serving) == 0 {
		return conntrack.Empty
	}
	if _, found := slices.BinarySearchFunc(route.Port.Serving, target, netip.AddrPort.Compare); found {
		return conntrack.Serving
	}
	return conntrack.NotServing
}

// CatchUp implements [conntrack.Services].
func (v *View) CatchUp() {
	v.behind.RLock()
	defer v.behind.RUnlock()
}

// IsNodePortAddress implements [conntrack.Services].
func (v *View) IsNodePortAddress(addr netip.Addr) bool {
	v.mu.RLock()
	defer v.mu.RUnlock()
	_, ours := slices.BinarySearchFunc(v.addresses, addr, netip.Addr.Compare)
	return ours && v.facts.Settings.AnswersNodePorts(addr)
}

func (v *View) sums() Totals {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.totals
}

// Generation returns the suffix of the installed chains' and sets' names, or
// zero before the first load.
func (v *View) Generation() int {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.generation
}
