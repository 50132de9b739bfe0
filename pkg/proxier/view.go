package proxier

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// View shows other goroutines what is in the kernel. It hands out values that
// never change, so no reader holds up a sync for longer than a lookup or a copy.
type View struct {
	tracker *Tracker
	// committing is the commit that is under way, or nil. Only the loop changes it.
	committing atomic.Pointer[commit]

	mu        sync.RWMutex
	installed Installed
	services  map[model.Name]*ruleset.ServiceRules
	frontends ruleset.RulesByFrontend
	problems  map[model.Name][]model.Problem
}

// Installed describes the rules in the kernel as a whole.
type Installed struct {
	// Host has the Node's IPs as its addresses if the host's own are unknown, as in a preview.
	ruleset.Host
	Node plan.Node
	// Generation is the suffix of the chains' and sets' names, or zero before the first load.
	Generation int
	Totals     Totals
}

// Totals counts the Services that have rules, and their frontends and endpoints.
type Totals struct {
	Services  int `json:"services"`
	Frontends int `json:"frontends"`
	Endpoints int `json:"endpoints"`

	// Service ports with a Local policy whose endpoints are all elsewhere.
	noLocalInternal, noLocalExternal model.PerFamily[int]
	// byFamily counts the Services that have a ClusterIP in each family, with rules or without.
	byFamily model.PerFamily[int]
}

// add counts a Service in if sign is +1, and out if it is -1.
func (t *Totals) add(p *ruleset.ServiceRules, sign int) {
	if p == nil {
		return
	}
	for _, ip := range p.Plan.Service.ClusterIPs {
		t.byFamily[model.FamilyOf(ip)] += sign
	}
	if len(p.Frontends) == 0 {
		return
	}
	t.Services += sign
	t.Frontends += sign * len(p.Frontends)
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
		tracker: t, installed: Installed{Host: ruleset.Host{Settings: new(ruleset.Settings)}},
		services: map[model.Name]*ruleset.ServiceRules{}, frontends: ruleset.RulesByFrontend{},
		problems: map[model.Name][]model.Problem{},
	}
}

// problemChange is a Service whose problems are not what they were.
type problemChange struct {
	name          model.Name
	before, after []model.Problem
}

// publish updates the view with changes that have been committed. It returns the Services whose problems changed.
func (v *View) publish(changes []ruleset.Change, p *planner, addresses []netip.Addr, generation int) (news []problemChange) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if len(addresses) == 0 {
		addresses = slices.DeleteFunc(slices.Clone(p.facts.Node.IPs[:]), func(a netip.Addr) bool { return !a.IsValid() })
	}
	host := ruleset.Host{Settings: p.facts.Settings, Addresses: addresses}
	v.installed = Installed{host, p.facts.Node, generation, v.installed.Totals}
	for _, c := range changes {
		v.installed.Totals.add(c.Old, -1)
		v.installed.Totals.add(c.New, +1)
		c.Frontends(v.frontends.Update)
		if c.New == nil {
			delete(v.services, c.Name)
		} else {
			v.services[c.Name] = c.New
		}
		before, after := v.problems[c.Name], c.New.Problems()
		if !slices.Equal(before, after) {
			news = append(news, problemChange{c.Name, before, after})
		}
		if len(after) == 0 {
			delete(v.problems, c.Name)
		} else {
			v.problems[c.Name] = after
		}
	}
	return news
}

// Installed describes the rules as a whole.
func (v *View) Installed() Installed {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.installed
}

// Host returns the installed settings and the host's addresses.
func (v *View) Host() ruleset.Host { return v.Installed().Host }

// Trace says what the installed rules do with a packet.
func (v *View) Trace(p ruleset.Packet) ruleset.Fate {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.installed.Trace(v.frontends, p)
}

// Match returns the frontend that a destination is translated by, or nil.
func (v *View) Match(to model.Frontend) *ruleset.FrontendRules {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.installed.Match(v.frontends, to)
}

// Node returns the proxy's own Node, or nil if there has been none.
func (v *View) Node() *model.Node { return v.tracker.ownNode() }

func (v *View) hasFrontend(f model.Frontend) bool {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.frontends[f] != nil
}

// Services returns what each Service has installed, ignored Services too, in no order.
func (v *View) Services() []*ruleset.ServiceRules {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return slices.AppendSeq(make([]*ruleset.ServiceRules, 0, len(v.services)), maps.Values(v.services))
}

// Names lists the Services that keep accepts, in order. A nil keep accepts all.
func (v *View) Names(keep func(*ruleset.ServiceRules) bool) (names []model.Name) {
	for _, p := range v.Services() {
		if keep == nil || keep(p) {
			names = append(names, p.Plan.Service.Name)
		}
	}
	slices.SortFunc(names, model.Name.Compare)
	return names
}

// Inspection is all that is known of one Service.
type Inspection struct {
	// Objects are the latest from the tracker. If Pending is set, no sync has taken them yet, and Rules is older.
	Objects
	Pending bool
	// Rules is nil if the Service has not been synced.
	Rules      *ruleset.ServiceRules
	Generation int
	Problems   []model.Problem
}

// Inspect looks a Service up by name.
func (v *View) Inspect(name model.Name) Inspection {
	objects, pending := v.tracker.get(name)
	v.mu.RLock()
	defer v.mu.RUnlock()
	return Inspection{objects, pending, v.services[name], v.installed.Generation, v.problems[name]}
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
	return Summary{v.installed.Totals, listed, pending, maps.Clone(v.problems)}
}
