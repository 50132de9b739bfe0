package metrics

import (
	"context"
	"net/url"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	clientmetrics "k8s.io/client-go/tools/metrics"
)

// restMetrics returns the metrics of requests to the API server. Each daemon has a new registry, but client-go
// accepts hooks only once in a process, so all registries share these. See Register in
// https://github.com/kubernetes/client-go/blob/v0.37.2/tools/metrics/metrics.go
var restMetrics = sync.OnceValue(func() prometheus.Collector {
	seconds := []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60}
	bytes := []float64{64, 256, 512, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20}
	registry := prometheus.NewRegistry()
	b := builder{registry}
	counter := func(name, help, verb string) countHook {
		return countHook{b.counter("rest_client_"+name, help, "code", verb, "host")}
	}
	histogram := func(name, help string, buckets []float64) *prometheus.HistogramVec {
		return b.histogram("rest_client_"+name, help, buckets, "verb", "host")
	}
	clientmetrics.Register(clientmetrics.RegisterOpts{
		RequestResult:      counter("requests_total", "Requests to the API server.", "method"),
		RequestRetry:       counter("request_retries_total", "Requests that were retries.", "verb"),
		RequestLatency:     latencyHook{histogram("request_duration_seconds", "Time taken by requests.", seconds)},
		RateLimiterLatency: latencyHook{histogram("rate_limiter_duration_seconds", "Waits for the rate limit.", seconds)},
		RequestSize:        sizeHook{histogram("request_size_bytes", "Sizes of request bodies.", bytes)},
		ResponseSize:       sizeHook{histogram("response_size_bytes", "Sizes of response bodies.", bytes)},
	})
	return registry
})

type countHook struct{ vec *prometheus.CounterVec }

func (h countHook) Increment(_ context.Context, code, verb, host string) {
	h.vec.WithLabelValues(code, verb, text(host)).Inc()
}

func (h countHook) IncrementRetry(ctx context.Context, code, verb, host string) {
	h.Increment(ctx, code, verb, host)
}

type latencyHook struct{ vec *prometheus.HistogramVec }

func (h latencyHook) Observe(_ context.Context, verb string, u url.URL, took time.Duration) {
	h.vec.WithLabelValues(verb, text(u.Host)).Observe(took.Seconds())
}

type sizeHook struct{ vec *prometheus.HistogramVec }

func (h sizeHook) Observe(_ context.Context, verb, host string, size float64) {
	h.vec.WithLabelValues(verb, text(host)).Observe(size)
}
