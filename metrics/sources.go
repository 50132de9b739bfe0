package metrics

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// ServiceConnections counts the connections to a Service port that had one outcome.
type ServiceConnections struct {
	Service model.Name
	Port    string // the value of the port label
	Outcome model.Outcome
	Count   uint64
}

// LocalhostRejections counts packets to localhost NodePorts that were not relayed.
type LocalhostRejections struct {
	Family   model.Family
	Protocol model.Protocol
	Packets  uint64
}

// SetWatchSource sets the function that each scrape asks about the watches.
func (m *Metrics) SetWatchSource(read func() []model.Staleness) {
	m.staleness.set(func() ([]model.Staleness, error) { return read(), nil })
}

// SetConnectionSource sets the function that each scrape asks for connection
// counts. Samples with the same labels are added up. After an error the scrape
// goes on without this metric.
func (m *Metrics) SetConnectionSource(read func() ([]ServiceConnections, error)) {
	m.connections.set(read)
}

// SetLocalhostRejectionSource is like SetConnectionSource, for packets rejected
// on localhost NodePorts.
func (m *Metrics) SetLocalhostRejectionSource(read func() ([]LocalhostRejections, error)) {
	m.rejected.set(read)
}

func (m *Metrics) defineSources(b *builder) {
	m.staleness = newSource(b, gauge, "nftproxy_watch_stale_seconds",
		"Time for which a watch has been out of touch with the API server.", []string{"resource"},
		func(s model.Staleness) (labelValues, float64) { return labelValues{s.Resource}, s.Stale.Seconds() })
	m.connections = newSource(b, counter, "nftproxy_service_connections_total",
		"New connections to a Service port.", []string{"namespace", "service", "port", "outcome"},
		func(s ServiceConnections) (labelValues, float64) {
			return labelValues{s.Service.Namespace, s.Service.Name, s.Port, s.Outcome.String()}, float64(s.Count)
		})
	m.rejected = newSource(b, counter, "kubeproxy_nftables_localhost_nodeport_rejected_packets_total",
		"Packets to localhost NodePorts that were rejected.", []string{familyLabel, "protocol"},
		func(s LocalhostRejections) (labelValues, float64) {
			return labelValues{s.Family.String(), s.Protocol.String()}, float64(s.Packets)
		})
}

// labelValues has room for the labels of any source.
type labelValues [4]string

// source is a metric whose samples are fetched at scrape time.
type source[Sample any] struct {
	desc      *prometheus.Desc
	valueType prometheus.ValueType
	labels    int
	convert   func(Sample) (labelValues, float64)
	read      atomic.Pointer[func() ([]Sample, error)]
}

const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue

func newSource[Sample any](b *builder, valueType prometheus.ValueType, name, help string, labels []string,
	convert func(Sample) (labelValues, float64),
) *source[Sample] {
	desc := prometheus.NewDesc(name, help, labels, nil)
	s := &source[Sample]{desc: desc, valueType: valueType, labels: len(labels), convert: convert}
	b.registry.MustRegister(s)
	return s
}

func (s *source[Sample]) set(read func() ([]Sample, error)) { s.read.Store(&read) }

func (s *source[Sample]) Describe(out chan<- *prometheus.Desc) { out <- s.desc }

func (s *source[Sample]) Collect(out chan<- prometheus.Metric) {
	read := s.read.Load()
	if read == nil {
		return
	}
	samples, err := (*read)()
	if err != nil {
		// Partial counts would look like a counter reset.
		out <- prometheus.NewInvalidMetric(s.desc, err)
		return
	}
	sums := make(map[labelValues]float64, len(samples))
	for _, sample := range samples {
		labels, value := s.convert(sample)
		for i, label := range labels {
			labels[i] = text(label)
		}
		sums[labels] += value
	}
	for labels, value := range sums {
		out <- prometheus.MustNewConstMetric(s.desc, s.valueType, value, labels[:s.labels]...)
	}
}
