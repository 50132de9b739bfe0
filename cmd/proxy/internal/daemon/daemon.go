package daemon

import (
	"context"
	"net/http"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/healthcheck"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/affinity"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/counters"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/deadnodes"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/health"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/relay"
)

// daemon connects the parts of one term.
type daemon struct {
	*jobs
	version  string
	options  *options.Options // after start-up, for the reloading goroutine only
	families model.PerFamily[bool]

	conn      *nft.Conn
	reader    nft.Reader
	iptables  iptables.Conn
	registry  *prometheus.Registry
	metrics   *metrics.Metrics
	health    *healthcheck.Node
	proxier   *proxier.Proxier
	firewall  *firewall.Worker
	counters  *counters.Collector
	deadNodes *deadnodes.Worker

	source         atomic.Pointer[Source]
	applied        atomic.Pointer[options.Options] // for queries
	waiting        atomic.Pointer[query.Waiting]   // nil while serving
	refusal        atomic.Pointer[error]           // of the configuration file
	metricsHandler atomic.Pointer[http.Handler]

	// tampered is set when another program has changed our table.
	tampered atomic.Bool

	healthServer, metricsServer *server
	stopSource                  func()
	stopPending                 func() // gives up waiting for the last reload; nil before the first
}

// newDaemon starts nothing, and changes nothing in the kernel.
func newDaemon(ctx context.Context, version string, o *options.Options) (*daemon, error) {
	conn, err := nft.Open()
	if err != nil {
		return nil, err
	}
	d := &daemon{
		jobs: newJobs(ctx), version: version, options: o, families: host.Families(),
		conn: conn, registry: prometheus.NewRegistry(),
	}
	d.applied.Store(o)
	for _, family := range model.Families {
		if !d.families[family] {
			klog.InfoS("This host lacks an IP family, which therefore gets no rules", "family", family)
		}
	}
	d.metrics = metrics.New(d.registry, version)
	d.metrics.SetWatchSource(func() []model.Staleness { return d.source.Load().staleness() })
	d.health = healthcheck.NewNode(o.Proxy.SyncPeriod, d.metrics)
	d.healthServer = newServer(d.jobs, "health", d.health.Handler())
	d.metricsServer = newServer(d.jobs, "metrics", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		(*d.metricsHandler.Load()).ServeHTTP(w, r)
	}))
	d.proxier = proxier.New(proxier.Config{
		Options: o.Proxy, Host: proxier.Host{Families: d.families},
		Kernel:  conn,
		Metrics: d.metrics, Health: d.health,
		InheritedAffinity: inheritedAffinity,
		Warn:              func(service model.Name, uid string, p model.Problem) { d.source.Load().WarnService(service, uid, p) },
	})
	d.firewall, d.counters = firewall.New(), counters.New(&d.reader)
	d.metrics.SetConnectionSource(d.counters.All)
	d.metrics.SetLocalhostRejectionSource(d.counters.Localhost)
	d.metrics.SetConntrackSources(host.ConntrackUse, failedInserts)
	flows := conntrack.New(d.proxier.View, conn, d.metrics)
	d.proxier.AddWorkers(
		affinity.New(conn), d.counters, flows, d.firewall,
		relay.NewWorker(d.metrics, d.proxier.Warn), health.New(d.health, d.proxier.Warn))
	d.deadNodes = d.newDeadNodes()
	if o.Proxy.AvoidDeadNodes {
		d.proxier.AddWorkers(d.deadNodes)
	}
	return d, nil
}

func (d *daemon) newDeadNodes() *deadnodes.Worker {
	return deadnodes.New(deadnodes.Config{
		Self:      func() string { return d.applied.Load().Proxy.NodeName },
		Endpoints: d.proxier.Tracker.Endpoints,
		Node:      func(ctx context.Context, name string) (*model.Node, error) { return d.source.Load().Node(ctx, name) },
		SetAside:  d.proxier.SetDeadNodes,
		Event:     func(node, kind, reason, message string) { d.source.Load().NodeEvent(node, kind, reason, message) },
		Metrics:   d.metrics,
	})
}

func (d *daemon) close() {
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

// serve writes the rules and holds the ports, until the daemon's context ends.
func (d *daemon) serve(flags *options.Flags) error {
	monitor, err := d.conn.Monitor()
	if err != nil {
		return err
	}
	d.health.SetInherited(rulesInPlace(&d.reader))
	d.apply(d.options)
	d.publish(d.options)
	d.healthServer.listen(d.options.HealthzAddress, d.options.BindAddressHardFail)
	d.metricsServer.listen(d.options.MetricsAddress, d.options.BindAddressHardFail)
	d.source.Load().NodeEvent(d.options.Proxy.NodeName, v1.EventTypeNormal, "Starting", "Starting nftproxy")
	ipvsExclude := d.options.IPVSExcludeCIDRs // a reload may replace the options
	unopposed := make(chan struct{})
	d.start(
		infallible(d.proxier.Run),
		infallible(func(ctx context.Context) { d.watchTraces(ctx, unopposed) }),
		func(ctx context.Context) error { return monitor.Run(ctx, d.notice) },
		infallible(func(ctx context.Context) { host.WatchAddresses(ctx, d.proxier.SetAddresses) }),
		infallible(func(ctx context.Context) { removeLeftoversAfter(ctx, unopposed, d.firewall, ipvsExclude) }),
		infallible(func(ctx context.Context) { d.followConfig(ctx, flags) }),
		infallible(func(ctx context.Context) { limitGarbage(ctx, d.proxier.Synced()) }),
	)
	<-d.ctx.Done()
	return d.ctx.Err()
}

// apply puts into effect the options that need nothing started or stopped.
// The channel is closed once the rules follow them.
func (d *daemon) apply(o *options.Options) <-chan struct{} {
	host.TuneConntrack(o.Conntrack)
	if err := host.SetOOMScoreAdj(o.OOMScoreAdj); err != nil {
		klog.V(1).InfoS("Cannot set oom_score_adj", "err", err)
	}
	return d.proxier.Configure(o.Proxy, proxier.Host{Families: d.families, TCPBeLiberal: host.TCPBeLiberal()})
}

// publish shows o as the options in force, to queries and on the metrics port.
func (d *daemon) publish(o *options.Options) {
	d.applied.Store(o)
	handler := metrics.NewHandler(metrics.HandlerOptions{
		Gatherer: d.registry, Version: d.version, Mode: string(options.ModeNFTables),
		Configz: o.Configz, Flagz: o.Flagz, Profiling: o.Profiling,
	})
	d.metricsHandler.Store(&handler)
}

func (d *daemon) useSource(s *Source) {
	list := s.start(d.proxier.Tracker, d.metrics)
	d.source.Store(s)
	d.stopSource = d.start(list...)
}
