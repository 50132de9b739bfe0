package metrics

import (
	"fmt"
	"io"
	"net/http"
	"net/http/pprof"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/klog/v2"
)

// maxScrapes bounds the memory and kernel reads that scrapers can cause at once.
const maxScrapes = 8

var started = time.Now()

// HandlerOptions is what the metrics port tells about the process.
type HandlerOptions struct {
	Gatherer prometheus.Gatherer
	Version  string
	Mode     string // for /proxyMode
	Configz  []byte // the body of /configz, in JSON
	Flagz    string // the body of /flagz

	// Profiling adds /debug/pprof/ and PUT /debug/flags/v.
	Profiling bool
}

// NewHandler returns the handler of the metrics port.
func NewHandler(o HandlerOptions) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/metrics", scrapeHandler(o.Gatherer))
	handleHealthz(mux)
	mux.HandleFunc("/proxyMode", func(w http.ResponseWriter, _ *http.Request) { writeText(w, o.Mode) })
	mux.HandleFunc("/configz", func(w http.ResponseWriter, _ *http.Request) {
		write(w, "application/json", string(o.Configz))
	})
	mux.HandleFunc("/flagz", func(w http.ResponseWriter, _ *http.Request) { writeText(w, o.Flagz) })
	mux.HandleFunc("/statusz", o.statusz)
	if o.Profiling {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/cmdline", pprof.Cmdline)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
		mux.HandleFunc("PUT /debug/flags/v", setVerbosity)
	}
	return mux
}

func scrapeHandler(g prometheus.Gatherer) http.Handler {
	return promhttp.HandlerFor(g, promhttp.HandlerOpts{
		ErrorLog:            klog.NewStandardLogger("ERROR"),
		ErrorHandling:       promhttp.ContinueOnError,
		MaxRequestsInFlight: maxScrapes,
	})
}

// handleHealthz adds a /healthz that only shows that the process answers, and
// the /metrics/slis in which Kubernetes components count such checks.
func handleHealthz(mux *http.ServeMux) {
	registry := prometheus.NewRegistry()
	b := builder{registry}
	state := b.gauge("kubernetes_healthcheck", "Result of the last health check.", "name", "type")
	total := b.counter("kubernetes_healthchecks_total", "Health checks by result.", "name", "type", "status")
	b.gauge("process_start_time_seconds",
		"Unix time at which the process started.").WithLabelValues().Set(float64(started.Unix()))
	mux.Handle("/metrics/slis", scrapeHandler(registry))
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) {
		state.WithLabelValues("ping", "healthz").Set(1)
		total.WithLabelValues("ping", "healthz", success).Inc()
		writeText(w, "ok")
	})
}

func (o HandlerOptions) statusz(w http.ResponseWriter, _ *http.Request) {
	writeText(w, fmt.Sprintf("nftproxy statusz\n\nStarted: %s\nUp: %s\nGo version: %s\nBinary version: %s\n",
		started.Format(time.RFC3339), time.Since(started).Round(time.Second), runtime.Version(), o.Version))
}

func setVerbosity(w http.ResponseWriter, r *http.Request) {
	body, readErr := io.ReadAll(http.MaxBytesReader(w, r.Body, 64))
	value := strings.TrimSpace(string(body))
	level, err := strconv.ParseUint(value, 10, 31)
	// Setting any klog.Level sets the process's verbosity.
	if readErr != nil || err != nil || new(klog.Level).Set(value) != nil {
		http.Error(w, "the body must be a log level: a whole number, 0 or more", http.StatusBadRequest)
		return
	}
	writeText(w, fmt.Sprintf("log level set to %d\n", level))
}

func writeText(w http.ResponseWriter, body string) { write(w, "text/plain; charset=utf-8", body) }

func write(w http.ResponseWriter, contentType, body string) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, _ = io.WriteString(w, body) // fails only if the client has gone
}
