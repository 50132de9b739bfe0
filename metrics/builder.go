package metrics

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
)

type kind string

const (
	counter   kind = "counter"
	gauge     kind = "gauge"
	histogram kind = "histogram"
)

type definition struct {
	name   string
	kind   kind
	labels []string
}

// builder registers metrics and lists them, which a registry cannot do for
// those that have no series yet.
type builder struct {
	registry    prometheus.Registerer
	definitions []definition
}

func (b *builder) add(c prometheus.Collector, d definition) {
	b.registry.MustRegister(c)
	b.definitions = append(b.definitions, d)
}

func (b *builder) counter(name, help string, labels ...string) *prometheus.CounterVec {
	vec := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	b.add(vec, definition{name, counter, labels})
	return vec
}

func (b *builder) gauge(name, help string, labels ...string) *prometheus.GaugeVec {
	vec := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
	b.add(vec, definition{name, gauge, labels})
	return vec
}

func (b *builder) histogram(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
	vec := prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	b.add(vec, definition{name, histogram, labels})
	return vec
}

// Names lists, in order, every metric that /metrics can export, whether or not
// it has series yet. A histogram is listed under its own name and under those
// of its _bucket, _count and _sum series.
func Names() []string {
	registry := prometheus.NewRegistry()
	b := &builder{registry: registry}
	define(b, "")
	defineREST(b)

	var names []string
	for _, d := range b.definitions {
		names = append(names, d.name)
		if d.kind == histogram {
			names = append(names, d.name+"_bucket", d.name+"_count", d.name+"_sum")
		}
	}
	// The process and Go collectors. With no source set, gathering cannot fail.
	gathered, _ := registry.Gather()
	for _, family := range gathered {
		names = append(names, family.GetName())
	}
	slices.Sort(names)
	return slices.Compact(names)
}
