//go:build e2e

package daemon

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

var (
	compared = regexp.MustCompile(`^(kubeproxy|rest_client_(request|response|rate))`)
	// The values of these labels depend on what has happened.
	incidental = regexp.MustCompile(`\b(code|host|method|verb)="[^"]*"`)
)

// seriesShapes returns the types, and the series without their values, of a scrape.
func seriesShapes(lines []string) map[string]bool {
	found := map[string]bool{}
	for _, line := range lines {
		if declared, ok := strings.CutPrefix(line, "# TYPE "); ok && compared.MatchString(declared) {
			found[declared] = true
		} else if compared.MatchString(line) {
			found[incidental.ReplaceAllString(line[:strings.LastIndexByte(line, ' ')], "$1")] = true
		}
	}
	return found
}

func TestEverySeriesOfTheRealKubeProxyIsExported(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t)
	theirs := scrapeInUse(t, c, lab.KubeProxy)
	if len(theirs) < 200 || !theirs["rest_client_request_retries_total counter"] {
		t.Fatalf("only %d series to compare, or no retries among them", len(theirs))
	}
	ours := scrapeInUse(t, c, lab.NFTProxy)
	for shape := range theirs {
		if !ours[shape] {
			t.Errorf("kube-proxy has %s", shape)
		}
	}
}

// scrapeInUse runs a proxy until all that it measures has happened.
func scrapeInUse(t *testing.T, c *cluster.Cluster, program lab.Program) map[string]bool {
	r := lab.NewRigOn(t, c)
	f := newFront(r, c)
	server := f.next
	var busyOnce atomic.Bool
	f.mu.Lock()
	f.next = http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if busyOnce.CompareAndSwap(false, true) {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		server.ServeHTTP(w, request)
	})
	f.mu.Unlock()
	proxy := r.Node.StartProxy(program, "--master="+f.url, lab.NFTablesMode)
	defer proxy.Kill()

	// A UDP Service that loses an endpoint, with a trigger time, brings out the remaining histograms.
	s := lab.NewService(lab.UniqueID(), r.A)
	r.Apply(s)
	r.AwaitPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "a")
	s.Endpoints = lab.Endpoints(r.B)
	applyTriggered(c, s)
	lab.Eventually(t, "the change to be measured", func() error {
		m := proxy.Metrics()
		for _, name := range []string{
			"kubeproxy_network_programming_duration_seconds_count",
			"kubeproxy_conntrack_reconciler_sync_duration_seconds_count",
			"rest_client_request_retries_total",
			"rest_client_response_size_bytes_count",
		} {
			if m.Sum(name) == 0 {
				return errors.New("no " + name)
			}
		}
		return errors.Join(r.Node.WantStatus(lab.HealthURL+"/healthz", 200), r.Node.WantStatus(lab.HealthURL+"/livez", 200))
	})
	scrape, err := r.Node.Get(lab.MetricsURL + "/metrics")
	r.Must(err)
	return seriesShapes(strings.Split(scrape.Body, "\n"))
}

// counters are the series whose values alerts and dashboards compare across an upgrade from kube-proxy.
var counters = []string{
	"kubeproxy_sync_proxy_rules_service_changes_total",
	"kubeproxy_sync_proxy_rules_endpoint_changes_total",
	"kubeproxy_sync_proxy_rules_no_local_endpoints_total",
	"kubeproxy_network_programming_duration_seconds_count",
	"kubeproxy_proxy_healthz_total",
	"kubeproxy_proxy_livez_total",
}

func TestCountersRiseAsTheRealKubeProxysDo(t *testing.T) {
	t.Parallel()
	theirs := rises(t, lab.KubeProxy)
	for _, name := range counters {
		if theirs.Sum(name) == 0 {
			t.Errorf("kube-proxy's %s did not rise", name)
		}
	}
	if diff := cmp.Diff(theirs, rises(t, lab.NFTProxy)); diff != "" {
		t.Errorf("the rises differ (-kube-proxy +nftproxy):\n%s", diff)
	}
}

// rises returns how much each of the counters grows over a fixed series of events.
func rises(t *testing.T, program lab.Program) lab.Metrics {
	c := cluster.Start(t)
	r := lab.NewRigOn(t, c)
	web := lab.NewService(1, r.A)
	r.Apply(web)
	r.StartProgram(program, lab.NFTablesMode)
	defer r.Proxy.Kill()
	r.AwaitPod(r.Client, web.ClusterIP.Both(lab.ServicePort), "a")
	before := r.Proxy.Metrics()

	elsewhere, deleted := lab.NewService(2), lab.NewService(3, r.A)
	elsewhere.Endpoints, elsewhere.InternalLocal, elsewhere.ExternalLocal = lab.AbsentEndpoints(1), true, true
	r.Apply(elsewhere, deleted)
	r.AwaitPod(r.Client, deleted.ClusterIP.Both(lab.ServicePort), "a")
	c.Delete(deleted.Objects()...)
	r.AwaitVerdict(r.Client, deleted.ClusterIP.Both(lab.ServicePort), lab.Dropped)
	r.Must(errors.Join(r.Node.WantStatus(lab.HealthURL+"/healthz", 200), r.Node.WantStatus(lab.HealthURL+"/livez", 200)))

	web.Endpoints = lab.Endpoints(r.B)
	applyTriggered(c, web)
	rise := lab.Metrics{}
	lab.Eventually(t, "the change to be measured in both families", func() error {
		now := r.Proxy.Metrics()
		for _, name := range counters {
			for series, value := range now.Select(name) {
				rise[series] = value - before[series]
			}
		}
		if measured := rise.Sum("kubeproxy_network_programming_duration_seconds_count"); measured < 2 {
			return fmt.Errorf("%v are", measured)
		}
		return nil
	})
	return rise
}

// applyTriggered writes a Service's slices as the EndpointSlice controller does, with the time of their cause.
func applyTriggered(c *cluster.Cluster, s lab.Service) {
	for _, slice := range s.Slices() {
		slice.SetAnnotations(map[string]string{v1.EndpointsLastChangeTriggerTime: time.Now().Format(time.RFC3339Nano)})
		c.Apply(slice)
	}
}
