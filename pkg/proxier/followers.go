package proxier

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/healthcheck"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/xtables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/affinity"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/counters"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/relay"
)

// Firewall lets Service traffic through a host firewall that drops by default.
// Its methods must not block.
type Firewall interface {
	Set(xtables.Accept)
	Recheck()
}

// followers are all that acts on a commit once it is in the kernel. The other
// way round, a load balancer could be told of an endpoint that has no rule yet,
// and a busy UDP client could be pinned to a dead pod again.
type followers struct {
	view    *View
	metrics *metrics.Metrics
	warn    func(model.Name, string, model.Problem)

	flows    *conntrack.Worker
	sweeper  *affinity.Sweeper
	counters *counters.Collector
	relay    *relay.Relay
	health   *healthcheck.Services
	firewall Firewall

	// For the loop only.
	facts       Facts
	healthPorts map[model.Name]healthPort

	addressesMu       sync.Mutex // orders the loop's and the address watch's updates
	nodePortAddresses []netip.Addr
}

type healthPort struct {
	number   uint16
	families []model.Family
}

func newFollowers(c Config, view *View) *followers {
	f := &followers{
		view: view, metrics: c.Metrics, warn: c.Warn, firewall: c.Firewall,
		flows: conntrack.New(view, c.Metrics), counters: counters.New(c.Counters),
		healthPorts: map[model.Name]healthPort{},
	}
	// A flow deleted before its affinity record went would have come back.
	f.sweeper = affinity.NewSweeper(caughtUp{c.Kernel, view}, f.flows.Scan)
	f.relay = relay.New(c.Metrics, f.bindFailure("FailedToRelayLocalhostNodePort"))
	f.health = healthcheck.NewServices(c.Health, f.bindFailure("FailedToStartServiceHealthcheck"))
	c.Metrics.SetConnectionSource(f.counters.All)
	c.Metrics.SetLocalhostRejectionSource(f.counters.Localhost)
	return f
}

// caughtUp hands the sweeper no record made by rules that it has not heard of.
type caughtUp struct {
	affinity.Kernel
	view *View
}

func (k caughtUp) Records(family model.Family, set *rule.Set) ([]rule.Record, error) {
	defer k.view.CatchUp()
	return k.Kernel.Records(family, set)
}

func (f *followers) bindFailure(reason string) func(model.Name, error) {
	return func(name model.Name, err error) {
		if svc := f.view.Inspect(name).Service; svc != nil {
			f.report(svc, model.Problem{Reason: reason, Message: err.Error() + "; retrying"})
		}
	}
}

func (f *followers) report(svc *model.Service, p model.Problem) {
	klog.InfoS("Service has a problem", "service", svc.Name, "reason", p.Reason, "message", p.Message)
	f.warn(svc.Name, svc.UID, p)
}

func (f *followers) run(ctx context.Context) {
	var workers sync.WaitGroup
	workers.Go(func() { f.flows.Run(ctx) })
	workers.Go(func() { f.sweeper.Run(ctx) })
	workers.Wait()
}

func (f *followers) close() {
	f.relay.Close()
	f.health.Close()
}

// follow acts on a commit that the view shows already.
func (f *followers) follow(changes []ruleset.Change, problems []problemChange, full bool) {
	before := f.facts
	f.facts = f.view.Facts()
	reconfigured := before.Settings != f.facts.Settings || before.Mode != f.facts.Mode
	if full {
		f.counters.Reloaded(f.view.Generation())
	}

	healthChanged := false
	for _, c := range changes {
		f.sweeper.Apply(c)
		f.counters.Apply(c)
		healthChanged = f.followHealth(c) || healthChanged
		c.Routes(f.followRoute)
	}
	if full {
		f.sweeper.SweepAll()
		f.firewall.Recheck() // the monitor may be deaf during a load
	}
	if reconfigured {
		f.followSettings(before)
	} else if full {
		f.scanAll()
	}
	if reconfigured || healthChanged {
		f.firewall.Set(f.accept())
	}
	f.followProblems(problems)
	f.followTotals()
}

func (f *followers) followRoute(frontend model.Frontend, before, after *ruleset.Route) {
	if frontend.IsNodePort() {
		f.followRelay(frontend)
	}
	if after == nil {
		f.flows.Retire(frontend)
	} else if before == nil || strands(before.Port.Serving, after.Port.Serving) {
		f.flows.Scan(frontend.Family(), frontend.Protocol)
	}
}

// strands reports whether a change of serving endpoints can leave flows with
// the wrong one, or with none.
func strands(before, after []netip.AddrPort) bool {
	return len(before) == 0 && len(after) > 0 || slices.ContainsFunc(before, func(target netip.AddrPort) bool {
		_, stays := slices.BinarySearchFunc(after, target, netip.AddrPort.Compare)
		return !stays
	})
}

// followRelay asks the view, since the port may have passed to another Service.
func (f *followers) followRelay(nodePort model.Frontend) {
	route := f.view.Route(nodePort)
	if route == nil || !f.facts.Settings.Localhost[nodePort.Family()] {
		f.relay.Delete(nodePort)
		return
	}
	pool := route.Pool(f.facts.LoopbackOrigin())
	f.relay.Set(nodePort, relay.Target{Service: route.Service(), Endpoints: route.Port.Targets(pool), Affinity: route.Affinity()})
}

// followHealth reports whether the Service's health port opened, closed or moved.
func (f *followers) followHealth(c ruleset.Change) bool {
	var port healthPort
	ready := 0
	if c.New != nil && len(c.New.Routes) > 0 && c.New.Plan.Service.HealthCheckNodePort != 0 {
		p := c.New.Plan
		port.number = p.Service.HealthCheckNodePort
		for _, family := range model.Families {
			if slices.ContainsFunc(p.Ports, func(port plan.Port) bool { return port.Family == family }) {
				// A dual-stack pod has an address in each family, and counts once.
				port.families, ready = append(port.families, family), max(ready, int(p.LocalReady[family]))
			}
		}
	}
	old := f.healthPorts[c.Name]
	if port.number == 0 && old.number == 0 {
		return false
	}
	f.health.Set(c.Name, port.number, port.families, ready)
	if f.healthPorts[c.Name] = port; port.number == 0 {
		delete(f.healthPorts, c.Name)
	}
	return old.number != port.number || !slices.Equal(old.families, port.families)
}

func (f *followers) accept() (a xtables.Accept) {
	if f.facts.Mode == options.ModeNFTables {
		return a
	}
	a.Families, a.Mark = f.facts.Settings.Families, f.facts.Settings.Mark()
	for _, port := range f.healthPorts {
		for _, family := range port.families {
			a.HealthPorts[family] = append(a.HealthPorts[family], port.number)
		}
	}
	return a
}

func (f *followers) followSettings(before Facts) {
	now := f.facts.Settings
	f.addressesChanged()
	f.counters.SetLocalhost(now.Localhost)
	if before.Settings != nil && (before.Settings.Localhost != now.Localhost || before.Mode != f.facts.Mode) {
		for _, nodePort := range f.view.nodePorts() {
			f.followRelay(nodePort)
		}
	}
	if none := withoutNodePorts(now); len(none) > 0 && (before.Settings == nil || !slices.Equal(none, withoutNodePorts(before.Settings))) {
		klog.InfoS("These IP families have no NodePorts, because nodePortAddresses gives them no address", "families", none)
	}
}

// addressesChanged may be called from any goroutine.
func (f *followers) addressesChanged() {
	f.addressesMu.Lock()
	defer f.addressesMu.Unlock()
	settings, host := f.view.Facts().Settings, f.view.Addresses()
	f.health.SetAddresses(healthAddresses(settings, host))

	before := f.nodePortAddresses
	f.nodePortAddresses = slices.DeleteFunc(slices.Clone(host), func(a netip.Addr) bool { return !settings.AnswersNodePorts(a) })
	for _, addr := range before {
		if _, stays := slices.BinarySearchFunc(f.nodePortAddresses, addr, netip.Addr.Compare); stays {
			continue
		}
		for _, nodePort := range f.view.nodePorts() {
			if nodePort.Family() == model.FamilyOf(addr) {
				f.flows.Retire(model.Frontend{Addr: addr, Port: nodePort.Port, Protocol: nodePort.Protocol})
			}
		}
	}
	f.scanAll()
}

func (f *followers) scanAll() {
	for _, family := range running(f.view.Facts().Settings.Families) {
		for _, protocol := range model.Protocols {
			f.flows.Scan(family, protocol)
		}
	}
}

// retire has the flows of frontends deleted, unless they are still ours.
func (f *followers) retire(frontends []model.Frontend) {
	f.flows.Retire(slices.DeleteFunc(frontends, func(frontend model.Frontend) bool { return f.view.Route(frontend) != nil })...)
}

func (f *followers) followProblems(changes []problemChange) {
	for _, c := range changes {
		f.metrics.SetProblems(c.Name, c.after)
		for _, p := range c.after {
			if !slices.Contains(c.before, p) {
				f.report(c.New.Plan.Service, p)
			}
		}
	}
}

func (f *followers) followTotals() {
	totals := f.view.sums()
	f.metrics.Services.Set(float64(totals.Services))
	f.metrics.Endpoints.Set(float64(totals.Endpoints))
	for _, family := range running(f.facts.Settings.Families) {
		f.metrics.SetNoLocalEndpoints(family, totals.noLocalInternal[family], totals.noLocalExternal[family])
	}
}
