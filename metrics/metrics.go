// Package metrics holds the proxy's Prometheus metrics, and serves the metrics port.
//
// Metrics named kubeproxy_ and rest_client_ have kube-proxy's names, labels and
// buckets, so that its dashboards and alerts keep working. Everything here may
// be used from any goroutine, and recording never blocks.
package metrics

import (
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const familyLabel = "ip_family"

var (
	syncBuckets        = prometheus.ExponentialBuckets(0.001, 2, 15)
	programmingBuckets = slices.Concat(
		[]float64{0, 0.25, 0.5},
		prometheus.LinearBuckets(1, 1, 59),
		prometheus.LinearBuckets(60, 5, 12),
		prometheus.LinearBuckets(120, 30, 7),
	)
)

// Metrics is the set of all metrics. Those without labels are fields, and the
// others are recorded through methods.
type Metrics struct {
	serviceChanges         prometheus.Counter
	ServiceChangesPending  prometheus.Gauge
	EndpointChanges        prometheus.Counter
	EndpointChangesPending prometheus.Gauge

	Services         prometheus.Gauge
	Endpoints        prometheus.Gauge
	ElementsWritten  prometheus.Counter
	ConfigRefused    prometheus.Gauge
	manifestsRefused prometheus.Gauge

	syncDuration, fullSyncDuration, partialSyncDuration *prometheus.HistogramVec
	programmingDuration, scanDuration                   *prometheus.HistogramVec

	lastSync, lastQueued, noLocalEndpoints, relayListeners, problems *prometheus.GaugeVec

	syncFailures, cleanupFailures, flowsDeleted, relayFailures *prometheus.CounterVec
	healthz, livez, repairs, configReloads, manifestReloads    *prometheus.CounterVec

	// NodesKnown counts the other nodes that are known to answer probes.
	NodesKnown prometheus.Gauge
	nodesAside *prometheus.GaugeVec
	nodeChecks *prometheus.CounterVec

	refusals, serviceRefusals *prometheus.CounterVec
	resets, serviceResets     *prometheus.CounterVec

	builder
	families atomic.Pointer[[]model.Family]
}

// New registers every metric, those of the process, of Go and of client-go
// included. It panics if the registry has one of them already.
func New(registry prometheus.Registerer, version string) *Metrics {
	registry.MustRegister(
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), collectors.NewGoCollector(), restMetrics())
	b := builder{registry}
	b.gauge("nftproxy_build_info", "Always 1; the labels identify the build.", "version", "go_version").
		WithLabelValues(text(version), runtime.Version()).Set(1)

	m := &Metrics{builder: b}
	m.families.Store(new([]model.Family))
	m.defineSync(b)
	m.defineWorkers(b)
	m.defineOwn(b)
	return m
}

func (m *Metrics) defineSync(b builder) {
	const rules = "kubeproxy_sync_proxy_rules_"
	m.syncDuration = b.histogram(rules+"duration_seconds", "Time taken by each sync, failed ones too.",
		syncBuckets, familyLabel)
	m.fullSyncDuration = b.histogram("kubeproxy_sync_full_proxy_rules_duration_seconds",
		"Time taken by syncs that write every rule.", syncBuckets, familyLabel)
	m.partialSyncDuration = b.histogram("kubeproxy_sync_partial_proxy_rules_duration_seconds",
		"Time taken by syncs that write only changes.", syncBuckets, familyLabel)
	m.programmingDuration = b.histogram("kubeproxy_network_programming_duration_seconds",
		"Time from the cause of an EndpointSlice change to its rules.", programmingBuckets, familyLabel)
	m.lastSync = b.gauge(rules+"last_timestamp_seconds", "Unix time of the last successful sync.", familyLabel)
	m.lastQueued = b.gauge(rules+"last_queued_timestamp_seconds", "Unix time of the last request for a sync.", familyLabel)
	m.serviceChanges = b.counter(rules+"service_changes_total", "Service events received.").WithLabelValues()
	m.ServiceChangesPending = b.gauge(rules+"service_changes_pending", "Service changes that await a sync.").WithLabelValues()
	m.EndpointChanges = b.counter(rules+"endpoint_changes_total", "EndpointSlice events received.").WithLabelValues()
	m.EndpointChangesPending = b.gauge(rules+"endpoint_changes_pending",
		"EndpointSlice changes that await a sync.").WithLabelValues()
	m.noLocalEndpoints = b.gauge(rules+"no_local_endpoints_total",
		"Service ports with a Local policy whose endpoints are all on other nodes.", "traffic_policy", familyLabel)
	m.syncFailures = b.counter(rules+"nftables_sync_failures_total", "Syncs that failed.", familyLabel)
	m.cleanupFailures = b.counter(rules+"nftables_cleanup_failures_total",
		"Failed removals of chains and sets no longer in use.", familyLabel)
}

func (m *Metrics) defineWorkers(b builder) {
	m.healthz = b.counter("kubeproxy_proxy_healthz_total", "Answers to /healthz on the health port.", "code")
	m.livez = b.counter("kubeproxy_proxy_livez_total", "Answers to /livez on the health port.", "code")
	m.scanDuration = b.histogram("kubeproxy_conntrack_reconciler_sync_duration_seconds",
		"Time taken by each scan for stale flows.", syncBuckets, familyLabel)
	m.flowsDeleted = b.counter("kubeproxy_conntrack_reconciler_deleted_entries_total", "Stale flows deleted.", familyLabel)
	m.relayListeners = b.gauge("kubeproxy_nftables_localhost_nodeport_listeners", "Localhost NodePorts being relayed.",
		familyLabel)
	m.relayFailures = b.counter("kubeproxy_nftables_localhost_nodeport_listener_creation_failures_total",
		"Failed binds of localhost NodePorts.", familyLabel)
}

func (m *Metrics) defineOwn(b builder) {
	m.Services = b.gauge("nftproxy_services", "Services that have rules.").WithLabelValues()
	m.Endpoints = b.gauge("nftproxy_endpoints", "Endpoints of the Services that have rules.").WithLabelValues()
	m.ElementsWritten = b.counter("nftproxy_elements_written_total",
		"Set and map elements added or deleted.").WithLabelValues()
	m.problems = b.gauge("nftproxy_service_problems", "1 for each kind of problem that a Service has now.",
		"namespace", "service", "reason")
	m.repairs = b.counter("nftproxy_repairs_total",
		"Rewrites of rules that were, or may have been, changed from outside.", "reason")
	m.configReloads = b.counter("nftproxy_config_reloads_total", "Changes to the configuration file.", "result")
	m.manifestReloads = b.counter("nftproxy_manifest_reloads_total", "Changes to the manifests of --from-files.", "result")
	m.ConfigRefused = b.gauge("nftproxy_config_refused", "1 while the configuration file is refused.").WithLabelValues()
	m.manifestsRefused = b.gauge("nftproxy_manifests_refused", "1 while a manifest is refused.").WithLabelValues()
	m.NodesKnown = b.gauge("nftproxy_nodes_known",
		"Other nodes that are known to answer probes, and so can be set aside.").WithLabelValues()
	m.nodesAside = b.gauge("nftproxy_node_set_aside",
		"1 for each node that gets no new connections because it seems dead.", "peer")
	m.nodeChecks = b.counter("nftproxy_node_checks_total", "Checks of nodes whose endpoints left a client waiting.", "result")
	m.refusals = b.counter("nftproxy_endpoint_refusals_total",
		"TCP connections that an endpoint refused, by what followed.", "outcome")
	m.serviceRefusals = b.counter("nftproxy_service_endpoint_refusals_total", "The same, for each counted Service port.",
		"namespace", "service", "port", "outcome")
	m.resets = b.counter("nftproxy_connections_reset_total", "TCP connections that were ended because their pod was gone.")
	m.serviceResets = b.counter("nftproxy_service_connections_reset_total", "The same, for each counted Service port.",
		"namespace", "service", "port")

	// increase() misses the first step of a series that does not start at zero.
	m.repairs.WithLabelValues(string(ForeignWrite))
	m.repairs.WithLabelValues(string(LostEvents))
	m.refusals.WithLabelValues(string(Retried))
	m.refusals.WithLabelValues(string(Refused))
	m.resets.WithLabelValues()
	for _, result := range []string{success, failure} {
		m.configReloads.WithLabelValues(result)
		m.manifestReloads.WithLabelValues(result)
	}
}

// builder makes and registers a metric in one short call.
type builder struct{ registry prometheus.Registerer }

func (b builder) counter(name, help string, labels ...string) *prometheus.CounterVec {
	return promauto.With(b.registry).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

func (b builder) gauge(name, help string, labels ...string) *prometheus.GaugeVec {
	return promauto.With(b.registry).NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
}

func (b builder) histogram(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
	opts := prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}
	return promauto.With(b.registry).NewHistogramVec(opts, labels)
}
