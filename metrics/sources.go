package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// LocalhostRejections counts packets to localhost NodePorts that were not relayed.
type LocalhostRejections struct {
	Family   model.Family
	Protocol model.Protocol
	Packets  uint64
}

// Sources are the functions that are called at each scrape. If one fails, the scrape goes on without its metric.
// Samples with the same labels are added up.
type Sources struct {
	Watches       func() []model.Staleness
	Connections   func() ([]model.Connections, error)
	Localhost     func() ([]LocalhostRejections, error)
	ConntrackUse  func() (entries, limit int, err error)
	FailedInserts func() (uint64, error)
	InvalidDrops  func() (uint64, error)
	// Unanswered is the node's total, and ServiceUnanswered those of counted Services.
	Unanswered        func() (uint64, error)
	ServiceUnanswered func() ([]model.Connections, error)
}

// AddSources registers the metrics that are read from them. It may be called once.
func (m *Metrics) AddSources(s Sources) {
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	m.source(gauge, "nftproxy_watch_stale_seconds", "Time for which a watch has been out of touch with the API server.",
		[]string{"resource"}, func(to samples) error {
			for _, w := range s.Watches() {
				to.add(w.Seconds, string(w.Resource))
			}
			return nil
		})
	m.source(counter, "nftproxy_service_connections_total", "New connections to a Service port.",
		[]string{"namespace", "service", "port", "outcome"}, func(to samples) error {
			list, err := s.Connections()
			for _, c := range list {
				to.add(float64(c.Count), c.Service.Namespace, c.Service.Name, c.Port, string(c.Outcome))
			}
			return err
		})
	m.source(counter, "nftproxy_connections_unanswered_total", "TCP connections whose client had to repeat its SYN.",
		nil, single(s.Unanswered))
	m.source(counter, "nftproxy_service_connections_unanswered_total", "The same, for each counted Service port.",
		[]string{"namespace", "service", "port"}, func(to samples) error {
			list, err := s.ServiceUnanswered()
			for _, c := range list {
				to.add(float64(c.Count), c.Service.Namespace, c.Service.Name, c.Port)
			}
			return err
		})
	m.source(counter, "kubeproxy_iptables_ct_state_invalid_dropped_packets_total",
		"Forwarded packets that were dropped as invalid.", nil, single(s.InvalidDrops))
	m.source(counter, "kubeproxy_nftables_localhost_nodeport_rejected_packets_total",
		"Packets to localhost NodePorts that were rejected.", []string{familyLabel, "protocol"}, func(to samples) error {
			list, err := s.Localhost()
			for _, r := range list {
				to.add(float64(r.Packets), r.Family.String(), r.Protocol.String())
			}
			return err
		})
	m.source(gauge, "nftproxy_conntrack_entries", "Flows in the conntrack table.", nil, func(to samples) error {
		entries, _, err := s.ConntrackUse()
		to.add(float64(entries))
		return err
	})
	m.source(gauge, "nftproxy_conntrack_entries_limit", "Flows that the conntrack table can hold.", nil, func(to samples) error {
		_, limit, err := s.ConntrackUse()
		to.add(float64(limit))
		return err
	})
	m.source(counter, "nftproxy_conntrack_insert_failed_total", "New flows that were lost because they clashed with another.",
		nil, single(s.FailedInserts))
}

// samples holds values by their label values. No source has more than four labels.
type samples map[[4]string]float64

func (s samples) add(value float64, labels ...string) {
	var key [4]string
	for i, label := range labels {
		key[i] = text(label)
	}
	s[key] += value
}

// source is a metric whose samples are fetched at scrape time.
type source struct {
	desc      *prometheus.Desc
	valueType prometheus.ValueType
	labels    int
	read      func(samples) error
}

func (b builder) source(valueType prometheus.ValueType, name, help string, labels []string, read func(samples) error) {
	b.registry.MustRegister(source{prometheus.NewDesc(name, help, labels, nil), valueType, len(labels), read})
}

func (s source) Describe(out chan<- *prometheus.Desc) { out <- s.desc }

func (s source) Collect(out chan<- prometheus.Metric) {
	all := samples{}
	if err := s.read(all); err != nil {
		// Partial counts would look like a counter reset.
		out <- prometheus.NewInvalidMetric(s.desc, err)
		return
	}
	for labels, value := range all {
		out <- prometheus.MustNewConstMetric(s.desc, s.valueType, value, labels[:s.labels]...)
	}
}

// single reads a metric that has no labels.
func single(read func() (uint64, error)) func(samples) error {
	return func(to samples) error {
		value, err := read()
		to.add(float64(value))
		return err
	}
}
