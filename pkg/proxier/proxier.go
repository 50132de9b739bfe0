// Package proxier keeps the kernel in line with the cluster.
//
// Handlers fill a [Tracker]. One loop, in sync.go, owns everything else: it
// plans the Services that changed, commits the difference, and only then tells
// the workers, the metrics and the health port. The cost of a change to one Service does not depend on how many others
// there are.
package proxier

import (
	"context"
	"iter"
	"net/netip"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/healthcheck"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

// lostEventsPause is the least time between two repairs after lost nftables notices. A program whose commits
// overflowed the monitor's socket once is likely to do so again, and each repair loads all rules.
const lostEventsPause = 10 * time.Second

// Kernel is what the proxier needs of nftables. [nft.Conn] documents it.
type Kernel interface {
	Update(*rule.Delta) error
	Load(parts iter.Seq[*rule.Delta], beforeSwitch func()) error
	Generation() int
	Replaced(frontends *rule.Set) ([]model.Frontend, error)
	Retire(model.Family) (bool, error)
	DeleteStale() error
	Try(*rule.Delta) error
	AddrRecords(prefix string, visit func(nft.AddrRecord)) error
	Elements(rule.Table, *rule.Set, func(rule.Element)) error
	AddRecords(rule.TableName, []rule.Record) error
}

// Config is what a [Proxier] is made of.
type Config struct {
	Options options.Proxy
	Host    HostFeatures

	Kernel  Kernel
	Metrics *metrics.Metrics
	Health  *healthcheck.Node
	// Warn reports a problem to the Service's owner. It must not block.
	Warn func(service model.Name, uid string, problem model.Problem)
	// InheritedAffinity, if not nil, reads kube-proxy's affinity records. It is
	// called just before and just after the first rules start to serve.
	InheritedAffinity func() ruleset.StickyClients
}

// Proxier runs the sync loop and its workers.
type Proxier struct {
	// Tracker takes the cluster's objects, and View shows the result.
	Tracker *Tracker
	View    *View

	kernel            Kernel
	metrics           *metrics.Metrics
	health            *healthcheck.Node
	warn              func(model.Name, string, model.Problem)
	inheritedAffinity func() ruleset.StickyClients

	runner     *runner.Runner
	workers    []workers.Worker
	retire     func(...model.Frontend)
	loop       loop
	synced     chan struct{}
	markSynced func()

	mu      sync.Mutex
	inbox   inbox
	history History
	// gateErrors is what SetGates was last given.
	gateErrors model.PerFamily[error]
	// lostRepairAt is when the latest repair after lost notices was due, or will be.
	lostRepairAt time.Time
}

// inbox holds what other goroutines have for the loop.
type inbox struct {
	options   options.Proxy
	host      HostFeatures
	addresses []netip.Addr
	repair    metrics.RepairReason // empty if none is needed
	culprit   string               // the process whose write caused the repair, if known
	outages   *model.Outages
	hearers   [ruleset.Signs]int // how many workers have each sign turned on; see Hear
	awaiting  []chan struct{}    // to be closed by the next complete sync
}

// History tells how syncs have gone.
type History struct {
	Repairs    int       `json:"repairs"`
	LastRepair time.Time `json:"lastRepair,omitzero"`
	// LastError is that of the last sync, if it failed.
	LastError string `json:"lastError,omitempty"`
	// Unserved says why a family that has Services gets no rules.
	Unserved string `json:"unserved,omitempty"`
}

// New returns a proxier that writes nothing until it runs and its tracker has synced.
func New(c Config) *Proxier {
	p := &Proxier{
		kernel: c.Kernel, metrics: c.Metrics, health: c.Health, warn: c.Warn, inheritedAffinity: c.InheritedAffinity,
		inbox: inbox{options: c.Options, host: c.Host}, synced: make(chan struct{}), retire: func(...model.Frontend) {},
	}
	p.markSynced = sync.OnceFunc(func() { close(p.synced) })
	p.runner = runner.New(p.sync, c.Options.MinSyncPeriod, c.Options.SyncPeriod)
	p.Tracker = newTracker(c.Metrics, p.request, c.Health.SetNode)
	p.View = newView(p.Tracker)
	p.loop = loop{planner: newPlanner(), in: p.inbox, passEvery: defaultPassEvery}

	families := model.FamiliesIn(c.Host.Families)
	c.Metrics.SetFamilies(families...)
	c.Health.SetFamilies(families...)
	return p
}

// Run works until ctx ends, and leaves the rules in place.
func (p *Proxier) Run(ctx context.Context) {
	var running sync.WaitGroup
	// Workers outlast the loop, which may be publishing when ctx ends.
	workersCtx, stopWorkers := context.WithCancel(context.WithoutCancel(ctx))
	for _, w := range p.workers {
		running.Go(func() { w.Run(workersCtx) })
	}
	p.runner.Run(ctx)
	stopWorkers()
	running.Wait()
}

// AddWorkers adds to those that hear of each commit, in order. Call it before Run.
func (p *Proxier) AddWorkers(list ...workers.Worker) { p.workers = append(p.workers, list...) }

// OnReplaced sets the function that is told, after each load, which frontends the replaced rules had and ours do not.
// Those rules may have been another program's. Call it before Run.
func (p *Proxier) OnReplaced(retire func(...model.Frontend)) { p.retire = retire }

// KeepStickyIDs takes the ids under which an earlier run stored each Service port's affinity records. The ports keep
// those ids, and so their clients keep their pods. Call it before Run.
func (p *Proxier) KeepStickyIDs(stored ruleset.StoredIDs) { p.loop.planner.storedIDs = stored }

// Synced is closed once the first sync is in, and the workers have heard of it.
func (p *Proxier) Synced() <-chan struct{} { return p.synced }

// Warn implements [workers.Warn].
func (p *Proxier) Warn(service model.Name, problem model.Problem) {
	klog.InfoS("Service has a problem", "service", service, "reason", problem.Reason, "message", problem.Message)
	if objects, _ := p.Tracker.get(service); objects.Service != nil {
		p.warn(service, objects.Service.UID, problem)
	}
}

// request asks for a sync.
func (p *Proxier) request() {
	p.health.Queued()
	p.runner.Wake()
	p.metrics.SyncQueued()
}

// post changes the inbox, and asks for a sync.
func (p *Proxier) post(write func(*inbox)) {
	p.mu.Lock()
	write(&p.inbox)
	p.mu.Unlock()
	p.request()
}

// Configure changes the settings in place. The host's families must stay the same.
// The channel is closed once the kernel's rules follow them.
func (p *Proxier) Configure(o options.Proxy, host HostFeatures) <-chan struct{} {
	p.health.SetSyncPeriod(o.SyncPeriod)
	applied := make(chan struct{})
	p.post(func(in *inbox) { in.options, in.host, in.awaiting = o, host, append(in.awaiting, applied) })
	return applied
}

// SetAddresses takes the host's addresses, sorted.
func (p *Proxier) SetAddresses(addresses []netip.Addr) {
	p.post(func(in *inbox) { in.addresses = addresses })
}

// SetOutages names the nodes whose endpoints are to be set aside. Their Services
// are planned again. Clients are waiting, so minSyncPeriod does not apply.
func (p *Proxier) SetOutages(outages *model.Outages) {
	p.post(func(in *inbox) { in.outages = outages })
	p.runner.Hurry()
}

// Hear returns the function with which a worker turns on, and later off, the rules that record a kind of packet (see
// [ruleset.Sign]). The rules stay while any worker has them on. The channel is closed once the change is in the
// kernel.
func (p *Proxier) Hear(sign ruleset.Sign) func(on bool) <-chan struct{} {
	return func(on bool) <-chan struct{} {
		applied := make(chan struct{})
		p.post(func(in *inbox) {
			if on {
				in.hearers[sign]++
			} else {
				in.hearers[sign]--
			}
			in.awaiting = append(in.awaiting, applied)
		})
		p.runner.Hurry()
		return applied
	}
}

// Notice is called when another program has committed to nftables. It starts a repair if our tables were written to,
// or may have been.
func (p *Proxier) Notice(n nft.Notice) {
	switch {
	case n.OurTable:
		p.post(func(in *inbox) { in.repair, in.culprit = metrics.ForeignWrite, n.Process })
	case n.Lost:
		p.repairAfterLostNotices()
	}
}

// repairAfterLostNotices schedules a repair, because a lost notice may have been about our tables.
func (p *Proxier) repairAfterLostNotices() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Until(p.lostRepairAt) > 0 {
		return // one is due already
	}
	wait := max(0, time.Until(p.lostRepairAt.Add(lostEventsPause)))
	p.lostRepairAt = time.Now().Add(wait)
	time.AfterFunc(wait, func() {
		p.post(func(in *inbox) {
			if in.repair == "" {
				in.repair, in.culprit = metrics.LostEvents, ""
			}
		})
	})
}

// History tells how syncs have gone.
func (p *Proxier) History() History {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.history
}
