package scenario

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/lab"
)

// getJSON expects a status and the headers that every health answer has.
func (w *world) getJSON(url string, status int, body any) (http.Header, error) {
	resp, err := w.outside.Get(url)
	if err != nil {
		return nil, err
	}
	if resp.Status != status || resp.Header.Get("Content-Type") != "application/json" || resp.Header.Get("X-Content-Type-Options") != "nosniff" {
		return nil, fmt.Errorf("%s: %v, want status %d and JSON", url, resp, status)
	}
	return resp.Header, json.Unmarshal([]byte(resp.Body), body)
}

func healthCheckPort(w *world) {
	s := w.service(Case{Service: lab.Service{ExternalLocal: true}})
	w.start()
	for _, step := range []struct {
		endpoints     []ep
		status, count int
	}{
		{nil, http.StatusServiceUnavailable, 0},
		{ready("a1", "a2", "b1"), http.StatusOK, 2},
		{[]ep{{Pod: "a1"}, {Pod: "a2", State: lab.NotReady}}, http.StatusOK, 1},
		{[]ep{{Pod: "a1", State: lab.Draining}, {Pod: "b1"}}, http.StatusServiceUnavailable, 0},
	} {
		s.Endpoints = step.endpoints
		w.apply(s)
		for _, f := range lab.Families {
			lab.Eventually(w, fmt.Sprint("the health check of ", step.endpoints), func() error {
				return w.wantServiceHealth(s, f, step.status, step.count)
			})
		}
	}
	for _, f := range lab.Families {
		w.must(w.outside.Probe(lab.TCP, w.node1.SecondIP.At(f, s.HealthCheckNodePort)).Want(lab.Refused), "the health check on an address without NodePorts")
	}

	w.delete(s)
	for _, f := range lab.Families {
		w.outside.AwaitVerdict(lab.TCP, w.node1.IP.At(f, s.HealthCheckNodePort), lab.Refused)
	}
}

func (w *world) wantServiceHealth(s lab.Service, f lab.Family, status, count int) error {
	type answer struct {
		Service             struct{ Namespace, Name string }
		LocalEndpoints      int
		ServiceProxyHealthy bool
	}
	var got answer
	want := answer{LocalEndpoints: count, ServiceProxyHealthy: true}
	want.Service.Namespace, want.Service.Name = "default", s.Name
	header, err := w.getJSON(fmt.Sprintf("http://%s/any/path", w.node1.IP.At(f, s.HealthCheckNodePort)), status, &got)
	if weight := header.Get("X-Load-Balancing-Endpoint-Weight"); err == nil && (got != want || weight != strconv.Itoa(count)) {
		return fmt.Errorf("%+v with weight %q, want %+v", got, weight, want)
	}
	return err
}

func nodeHealth(w *world) {
	started := time.Now().Truncate(time.Second)
	w.start()
	w.must(w.wantNodeHealth("/healthz", http.StatusOK, started), "at first")
	w.must(w.wantNodeHealth("/livez", http.StatusOK, started), "at first")
	readyz := http.StatusOK
	if w.isKubeProxy() {
		readyz = http.StatusNotFound
	}
	w.must(w.node1.WantStatus(lab.HealthURL+"/readyz", readyz), "at first")
	metricsPort(w)

	for _, step := range []struct {
		taint  string
		status int
	}{
		{"ToBeDeletedByClusterAutoscaler", http.StatusServiceUnavailable},
		{v1.TaintNodeUnschedulable, http.StatusOK},
	} {
		node := w.node1.Object()
		node.Spec.Taints = []v1.Taint{{Key: step.taint, Effect: v1.TaintEffectNoSchedule}}
		w.store.Apply(node)
		lab.Eventually(w, "the taint "+step.taint, func() error { return w.wantNodeHealth("/healthz", step.status, started) })
		w.must(w.wantNodeHealth("/livez", http.StatusOK, started), "with the taint "+step.taint)
	}
}

// wantNodeHealth expects a healthy proxy, so the status depends on the Node alone.
func (w *world) wantNodeHealth(path string, status int, since time.Time) error {
	type health struct {
		LastUpdated time.Time
		Healthy     bool
	}
	var got struct {
		health
		CurrentTime  time.Time
		NodeEligible *bool
		Status       struct{ IPv4, IPv6 health }
	}
	if _, err := w.getJSON(fmt.Sprint("http://", w.node1.IP.At(lab.IPv4, 10256), path), status, &got); err != nil {
		return err
	}
	for _, h := range []health{got.health, got.Status.IPv4, got.Status.IPv6} {
		if !h.Healthy || h.LastUpdated.Before(since) || got.CurrentTime.Before(since) {
			return fmt.Errorf("%s: %+v, want all healthy and updated since %v", path, got, since)
		}
	}
	if eligible := got.NodeEligible; (eligible != nil) != (path == "/healthz") || eligible != nil && *eligible != (status == http.StatusOK) {
		return fmt.Errorf("%s: wrong nodeEligible in %+v", path, got)
	}
	return nil
}

func metricsPort(w *world) {
	if resp, err := w.node1.Get(lab.MetricsURL + "/proxyMode"); err != nil || resp.Body != "nftables" {
		w.Errorf("/proxyMode: %v, %v", resp, err)
	}
	w.must(w.node1.WantStatus(lab.MetricsURL+"/healthz", http.StatusOK), "the metrics port")
	w.must(w.outside.Probe(lab.TCP, w.node1.IP.At(lab.IPv4, 10249)).Want(lab.Refused), "the metrics port from outside")

	w.apply(w.service(Case{Service: lab.Service{ExternalLocal: true, Endpoints: ready("b1")}}))
	const rules = "kubeproxy_sync_proxy_rules_"
	lab.Eventually(w, "metrics", func() error {
		m := w.proxies[0].Metrics()
		for _, name := range []string{
			rules + "duration_seconds_count", rules + "last_timestamp_seconds", rules + "last_queued_timestamp_seconds",
			rules + "service_changes_total", rules + "endpoint_changes_total", "kubeproxy_proxy_healthz_total", "kubeproxy_proxy_livez_total",
			"process_resident_memory_bytes", "go_goroutines",
		} {
			if m.Sum(name) == 0 {
				return fmt.Errorf("%s is missing or zero", name)
			}
		}
		if n := m.Sum(rules+"no_local_endpoints_total", `traffic_policy="external"`, `ip_family="IPv6"`); int(n) != len(protocols) {
			return fmt.Errorf("%v ports have no local endpoints, want %d", n, len(protocols))
		}
		return nil
	})
}
