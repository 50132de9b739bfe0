package daemon

import (
	"context"
	"net/http"
	"net/netip"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/healthcheck"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	flowtable "github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/counters"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/deadnodes"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/gone"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/health"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/ipvsaddr"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/relay"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/retry"
)

// daemon connects the parts of the proxy. It waits once, serves once, and is then thrown away.
type daemon struct {
	*jobs
	version  string
	options  *options.Options // after start-up, for the reloading goroutine only
	families model.PerFamily[bool]

	conn          *nft.Conn
	reader        nft.Reader
	iptables      iptables.Conn
	flows         flowtable.Table
	registry      *prometheus.Registry
	metrics       *metrics.Metrics
	health        *healthcheck.Node
	proxier       *proxier.Proxier
	firewall      *firewall.Worker
	counters      *counters.Collector
	deadNodes     *deadnodes.Worker
	retries       *retry.Worker
	ipvsAddresses *ipvsaddr.Worker
	relay         *relay.Worker
	healthPorts   *health.Worker

	source         atomic.Pointer[Source]
	applied        atomic.Pointer[options.Options] // the options that the rules follow, for other goroutines
	waiting        atomic.Pointer[query.Waiting]   // nil while serving
	configError    atomic.Pointer[error]           // why the configuration file is refused
	metricsHandler atomic.Pointer[http.Handler]

	iptablesChanged chan struct{} // holds at most one notice

	healthServer, metricsServer *healthcheck.Server
	stopSource                  func()
	stopPending                 func() // stops confirm for the last reload; nil before the first
}

// newDaemon starts nothing, and changes nothing in the kernel.
func newDaemon(ctx context.Context, version string, o *options.Options) (*daemon, error) {
	conn, err := nft.Open()
	if err != nil {
		return nil, err
	}
	d := &daemon{
		jobs: newJobs(ctx), version: version, options: o, families: host.Families(),
		conn: conn, registry: prometheus.NewRegistry(), iptablesChanged: make(chan struct{}, 1),
	}
	d.applied.Store(o)
	for _, family := range model.Families {
		if !d.families[family] {
			klog.InfoS("This host lacks an IP family, which therefore gets no rules", "family", family)
		}
	}
	d.metrics = metrics.New(d.registry, version)
	d.health = healthcheck.NewNode(o.Proxy.SyncPeriod, d.metrics)
	d.healthServer = healthcheck.NewServer("health", d.health.Handler())
	d.metricsServer = healthcheck.NewServer("metrics", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		(*d.metricsHandler.Load()).ServeHTTP(w, r)
	}))
	d.proxier = proxier.New(proxier.Config{
		Options: o.Proxy, Host: proxier.HostFeatures{Families: d.families},
		Kernel:  conn,
		Metrics: d.metrics, Health: d.health,
		InheritedAffinity: inheritedAffinity,
		Warn:              func(service model.Name, uid string, p model.Problem) { d.source.Load().WarnService(service, uid, p) },
	})
	flows := conntrack.New(d.proxier.View, conn, d.metrics)
	d.proxier.OnReplaced(flows.Retire)
	d.firewall = firewall.New(firewall.Config{Report: d.proxier.SetGates, Opened: flows.Rescan})
	d.counters = counters.New(&d.reader)
	d.ipvsAddresses = ipvsaddr.New(ipvsaddr.Config{
		Services: d.proxier.View.Services, Shield: d.firewall.Shield,
		NodeIPs: func() model.PerFamily[netip.Addr] { return d.proxier.View.Installed().Node.IPs },
	})
	d.relay = relay.New(d.metrics, d.proxier.Warn)
	d.healthPorts = health.New(d.health, d.proxier.Warn)
	d.metrics.AddSources(metrics.Sources{
		Watches:     func() []model.Staleness { return d.source.Load().staleness() },
		Connections: d.counters.All, Localhost: d.counters.Localhost,
		ConntrackUse: host.ConntrackUse, FailedInserts: d.failedInserts,
		Unanswered: d.counters.Unanswered, ServiceUnanswered: d.counters.AllUnanswered,
		InvalidDrops: new(firewall.InvalidDrops).Total,
	})
	d.retries = retry.New(d.proxier.View, d.metrics, d.proxier.Warn)
	if o.Proxy.RetryRefused {
		// It must come before the conntrack worker. [retry.Worker.Apply] says what would go wrong.
		d.proxier.AddWorkers(d.retries)
	}
	d.proxier.AddWorkers(d.counters, flows, d.firewall, d.relay, d.healthPorts, d.ipvsAddresses)
	d.deadNodes = d.newDeadNodes()
	if o.Proxy.AvoidDeadNodes {
		d.proxier.AddWorkers(d.deadNodes)
	}
	if o.Proxy.ResetGone {
		d.proxier.AddWorkers(gone.New(d.proxier.View, d.proxier.Hear(ruleset.Reply), d.proxier.Hear(ruleset.Redial), d.metrics))
	}
	return d, nil
}

func (d *daemon) newDeadNodes() *deadnodes.Worker {
	return deadnodes.New(deadnodes.Config{
		Self:        func() string { return d.applied.Load().Proxy.NodeName },
		Objects:     d.proxier.Tracker.Objects,
		Slices:      d.proxier.Tracker.Slices,
		Node:        func(ctx context.Context, name string) (*model.Node, error) { return d.source.Load().Node(ctx, name) },
		Nodes:       func(ctx context.Context) ([]*model.Node, error) { return d.source.Load().Nodes(ctx) },
		Table:       func() rule.TableName { return d.proxier.View.Host().Table() },
		Match:       d.proxier.View.Match,
		SetOutages:  d.proxier.SetOutages,
		HearReplies: d.proxier.Hear(ruleset.Reply),
		Event:       func(node, kind, reason, message string) { d.source.Load().NodeEvent(node, kind, reason, message) },
		Metrics:     d.metrics,
	})
}

func (d *daemon) failedInserts() (uint64, error) {
	stats, err := d.flows.Stats()
	return stats.InsertFailed, err
}

func (d *daemon) closeServers() {
	d.healthServer.Close()
	d.metricsServer.Close()
}

// closePorts frees the health and metrics ports, the healthCheckNodePorts and the relay's ports. The sync loop must
// have ended, or it could open some again.
func (d *daemon) closePorts() {
	d.closeServers()
	d.healthPorts.Close()
	d.relay.Close()
}

func (d *daemon) close() {
	d.flows.Close()
	d.iptables.Close()
	d.reader.Close()
	d.conn.Close()
}

func (d *daemon) setWaiting(w *query.Waiting) {
	before := d.waiting.Swap(w)
	switch {
	case w != nil:
		logWaiting(w.String())
	case before != nil:
		klog.InfoS("kube-proxy is not running; taking over")
	}
}

// serve keeps the rules and holds the ports, until the daemon's context ends. It calls synced after the first sync.
//
// before is the predecessor, or nil. If there is one, it answers at the ports until that sync. The configuration file
// is not followed until then either, because a reload would open the ports.
func (d *daemon) serve(flags *options.Flags, before *predecessor, synced func()) error {
	monitor, err := d.conn.Monitor()
	if err != nil {
		return err
	}
	footprints := d.footprints()
	d.takeStock(footprints, before == nil)
	d.apply(d.options)
	d.publish(d.options)
	if before == nil {
		var fatal func(error)
		if d.options.BindAddressHardFail {
			fatal = d.fail
		}
		d.listen(d.options, fatal)
	} else if !before.ownProcess {
		d.start(d.giveUpIfSyncFails)
	}
	d.source.Load().NodeEvent(d.options.Proxy.NodeName, v1.EventTypeNormal, "Starting", "Starting nftproxy")
	ipvsExclude := d.options.IPVSExcludeCIDRs // a reload may replace the options
	d.start(
		d.proxier.Run,
		func(ctx context.Context) { d.fail(monitor.Run(ctx, d.notice)) },
		func(ctx context.Context) { host.WatchAddresses(ctx, d.proxier.SetAddresses) },
	)
	follow := func(ctx context.Context) { d.followConfig(ctx, flags) }
	if before == nil {
		d.start(follow)
	}
	select {
	case <-d.ctx.Done():
	case <-d.proxier.Synced():
		// Give the node back if we cannot serve a family that the predecessor served.
		if unserved := d.proxier.History().Unserved; unserved != "" && before != nil && before.ready {
			d.giveUp(unserved)
			break
		}
		if before != nil {
			d.listen(d.options, nil)
			d.start(follow)
		}
		synced()
		d.tuneForSteadyState()
		d.start(func(ctx context.Context) { d.takeOver(ctx, footprints, ipvsExclude) })
	}
	<-d.ctx.Done()
	return d.ctx.Err()
}

func (d *daemon) listen(o *options.Options, fatal func(error)) {
	d.healthServer.Listen(o.HealthzAddress, fatal)
	d.metricsServer.Listen(o.MetricsAddress, fatal)
}

// apply puts into effect the options that need nothing started or stopped.
// The channel is closed once the rules follow them.
func (d *daemon) apply(o *options.Options) <-chan struct{} {
	host.TuneConntrack(o.Conntrack)
	if err := host.SetOOMScoreAdj(o.OOMScoreAdj); err != nil {
		klog.V(1).InfoS("Cannot set oom_score_adj", "err", err)
	}
	return d.proxier.Configure(o.Proxy, proxier.HostFeatures{
		Families: d.families, TCPBeLiberal: host.TCPBeLiberal(), NoRawSockets: retry.Check() != nil,
	})
}

// publish makes o the options that queries and the metrics port report.
func (d *daemon) publish(o *options.Options) {
	d.applied.Store(o)
	// /proxyMode says nftables in every mode, since that is what the rules are. /configz has the configured mode.
	handler := metrics.NewHandler(metrics.HandlerOptions{
		Gatherer: d.registry, Version: d.version, Mode: string(options.ModeNFTables),
		Configz: o.Configz, Flagz: o.Flagz, Profiling: o.Profiling,
	})
	d.metricsHandler.Store(&handler)
}

// useSource starts feeding the tracker from s. Any earlier source must have been stopped.
func (d *daemon) useSource(s *Source) {
	feed := s.start(d.proxier.Tracker, d.metrics)
	d.source.Store(s)
	d.stopSource = d.start(feed)
}
