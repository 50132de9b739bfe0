package metrics

import (
	"context"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	clientmetrics "k8s.io/client-go/tools/metrics"
)

// rest holds the metrics of requests to the API server.
type rest struct {
	requests, retries         *prometheus.CounterVec
	duration, throttling      *prometheus.HistogramVec
	requestSize, responseSize *prometheus.HistogramVec
}

func defineREST(b *builder) *rest {
	seconds := []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60}
	bytes := []float64{64, 256, 512, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20}
	return &rest{
		requests:     b.counter("rest_client_requests_total", "Requests to the API server.", "code", "method", "host"),
		retries:      b.counter("rest_client_request_retries_total", "Requests to the API server that were retries.", "code", "verb", "host"),
		duration:     b.histogram("rest_client_request_duration_seconds", "Time taken by requests to the API server.", seconds, "verb", "host"),
		throttling:   b.histogram("rest_client_rate_limiter_duration_seconds", "Time that requests waited for the client's rate limit.", seconds, "verb", "host"),
		requestSize:  b.histogram("rest_client_request_size_bytes", "Sizes of request bodies.", bytes, "verb", "host"),
		responseSize: b.histogram("rest_client_response_size_bytes", "Sizes of response bodies.", bytes, "verb", "host"),
	}
}

// client-go takes one set of hooks for the life of the process, so they report
// to the Metrics made last.
var (
	currentREST atomic.Pointer[rest]
	hookREST    sync.Once
)

func observeRESTClients(r *rest) {
	currentREST.Store(r)
	hookREST.Do(func() {
		clientmetrics.Register(clientmetrics.RegisterOpts{
			RequestResult:      countHook{},
			RequestRetry:       countHook{},
			RequestLatency:     latencyHook(func(r *rest) prometheus.ObserverVec { return r.duration }),
			RateLimiterLatency: latencyHook(func(r *rest) prometheus.ObserverVec { return r.throttling }),
			RequestSize:        sizeHook(func(r *rest) prometheus.ObserverVec { return r.requestSize }),
			ResponseSize:       sizeHook(func(r *rest) prometheus.ObserverVec { return r.responseSize }),
		})
	})
}

type countHook struct{}

func (countHook) Increment(_ context.Context, code, method, host string) {
	currentREST.Load().requests.WithLabelValues(code, method, text(host)).Inc()
}

func (countHook) IncrementRetry(_ context.Context, code, method, host string) {
	currentREST.Load().retries.WithLabelValues(code, method, text(host)).Inc()
}

type latencyHook func(*rest) prometheus.ObserverVec

func (h latencyHook) Observe(_ context.Context, verb string, u url.URL, took time.Duration) {
	h(currentREST.Load()).WithLabelValues(verb, text(u.Host)).Observe(took.Seconds())
}

type sizeHook func(*rest) prometheus.ObserverVec

func (h sizeHook) Observe(_ context.Context, verb, host string, size float64) {
	h(currentREST.Load()).WithLabelValues(verb, text(host)).Observe(size)
}
