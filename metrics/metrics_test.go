package metrics

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	clientmetrics "k8s.io/client-go/tools/metrics"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var (
	web         = model.Name{Namespace: "shop", Name: "web"}
	errInjected = errors.New("injected failure")
)

// scraped is a set of metrics, as Prometheus sees it.
type scraped struct {
	*Metrics
	t        *testing.T
	registry *prometheus.Registry
}

func newScraped(t *testing.T) scraped {
	registry := prometheus.NewPedanticRegistry()
	return scraped{New(registry, "v1.2.3"), t, registry}
}

func (s scraped) lines() []string {
	s.t.Helper()
	w := request(HandlerOptions{Gatherer: s.registry}, http.MethodGet, "/metrics", "")
	if w.Code != http.StatusOK {
		s.t.Fatalf("status %d: %s", w.Code, w.Body)
	}
	return strings.Split(w.Body.String(), "\n")
}

func (s scraped) series(prefix string) []string {
	return slices.DeleteFunc(s.lines(), func(line string) bool { return !strings.HasPrefix(line, prefix) })
}

func (s scraped) want(series ...string) {
	s.t.Helper()
	lines := s.lines()
	for _, want := range series {
		if !slices.Contains(lines, want) {
			name, _, _ := strings.Cut(want, "{")
			s.t.Errorf("want %s, among %q", want, s.series(name))
		}
	}
}

// exercise gives every metric a series.
func (s scraped) exercise() {
	s.SetFamilies(model.Families[:]...)
	s.ObserveSync(true, time.Second, nil)
	s.ObserveSync(false, time.Second, nil)
	for _, family := range model.Families {
		s.ObserveFlowScan(family, time.Second)
	}
	s.HealthzAnswered(http.StatusOK)
	s.LivezAnswered(http.StatusOK)
	s.useText("text")
}

// sampleSources gives one sample each, with v in every label that takes text.
func sampleSources(v string) Sources {
	return Sources{
		Watches: func() []model.Staleness { return []model.Staleness{{Resource: model.Resource(v), Seconds: 1}} },
		Connections: func() ([]model.Connections, error) {
			return []model.Connections{{Service: model.Name{Namespace: v, Name: v}, Port: v, Outcome: model.Forwarded, Count: 1}}, nil
		},
		Localhost:     func() ([]LocalhostRejections, error) { return []LocalhostRejections{{model.IPv4, model.UDP, 1}}, nil },
		ConntrackUse:  func() (int, int, error) { return 1, 2, nil },
		FailedInserts: func() (uint64, error) { return 3, nil },
		InvalidDrops:  func() (uint64, error) { return 4, nil },
		Unanswered:    func() (uint64, error) { return 5, nil },
		ServiceUnanswered: func() ([]model.Connections, error) {
			return []model.Connections{{Service: model.Name{Namespace: v, Name: v}, Port: v, Count: 1}}, nil
		},
	}
}

// useText puts v in every label that takes text from outside.
func (s scraped) useText(v string) {
	name := model.Name{Namespace: v, Name: v}
	s.ProblemsChanged(name, nil, []model.Problem{{Reason: v}})
	s.CountServiceRefusal(name, v, Retried)
	s.SetNodeAside(v, true)
	s.NodesChecked("dead", 1)
	s.CountServiceReset(name, v)
	s.AddSources(sampleSources(v))
	ctx := context.Background()
	clientmetrics.RequestResult.Increment(ctx, "200", http.MethodGet, v)
	clientmetrics.RequestRetry.IncrementRetry(ctx, "200", http.MethodGet, v)
	clientmetrics.RequestLatency.Observe(ctx, http.MethodGet, url.URL{Host: v}, time.Second)
	clientmetrics.RateLimiterLatency.Observe(ctx, http.MethodGet, url.URL{Host: v}, time.Second)
	clientmetrics.RequestSize.Observe(ctx, http.MethodGet, v, 1)
	clientmetrics.ResponseSize.Observe(ctx, http.MethodGet, v, 1)
}

func TestProcessMetricsThatDashboardsUse(t *testing.T) {
	s := newScraped(t)
	for _, name := range []string{"process_resident_memory_bytes", "process_cpu_seconds_total", "go_goroutines"} {
		if len(s.series(name+" ")) != 1 {
			t.Errorf("%s is missing", name)
		}
	}
}

func TestBucketsAreKubeProxys(t *testing.T) {
	const doubling = "0.001 0.002 0.004 0.008 0.016 0.032 0.064 0.128 0.256 0.512 1.024 2.048 4.096 8.192 16.384"
	programming := "0 0.25 0.5"
	for second := 1; second < 60; second++ {
		programming += " " + strconv.Itoa(second)
	}
	s := newScraped(t)
	s.exercise()
	for name, want := range map[string]string{
		"kubeproxy_sync_proxy_rules_duration_seconds":          doubling,
		"kubeproxy_sync_full_proxy_rules_duration_seconds":     doubling,
		"kubeproxy_sync_partial_proxy_rules_duration_seconds":  doubling,
		"kubeproxy_conntrack_reconciler_sync_duration_seconds": doubling,
		"kubeproxy_network_programming_duration_seconds":       programming + " 60 65 70 75 80 85 90 95 100 105 110 115 120 150 180 210 240 270 300",
		"rest_client_request_duration_seconds":                 "0.005 0.025 0.1 0.25 0.5 1 2 4 8 15 30 60",
	} {
		var bounds []string
		for _, line := range s.series(name + "_bucket") {
			_, rest, _ := strings.Cut(line, `le="`)
			bound, _, _ := strings.Cut(rest, `"`)
			bounds = append(bounds, bound)
		}
		if got, _, _ := strings.Cut(strings.Join(bounds, " "), " +Inf"); got != want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, want)
		}
	}
}

func TestSyncsAreRecordedUnderEachRunningFamily(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newScraped(t)
		s.SetFamilies(model.IPv6)
		s.want(`kubeproxy_sync_proxy_rules_nftables_sync_failures_total{ip_family="IPv6"} 0`)
		s.ObserveSync(true, 2*time.Second, nil)
		succeeded := float64(time.Now().Unix())
		time.Sleep(time.Minute)
		s.SyncQueued()
		s.ObserveSync(false, time.Second, errInjected)
		s.CleanupFailed()
		s.want(
			`kubeproxy_sync_proxy_rules_duration_seconds_sum{ip_family="IPv6"} 3`,
			`kubeproxy_sync_full_proxy_rules_duration_seconds_sum{ip_family="IPv6"} 2`,
			`kubeproxy_sync_partial_proxy_rules_duration_seconds_sum{ip_family="IPv6"} 1`,
			`kubeproxy_sync_proxy_rules_nftables_sync_failures_total{ip_family="IPv6"} 1`,
			`kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total{ip_family="IPv6"} 1`,
			fmt.Sprint(`kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv6"} `, succeeded),
			fmt.Sprint(`kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{ip_family="IPv6"} `, succeeded+60),
		)
		if all := strings.Join(s.lines(), "\n"); strings.Contains(all, "IPv4") {
			t.Errorf("a family that is not running has series:\n%s", all)
		}
	})
}

func TestEventsReachTheirSeries(t *testing.T) {
	s := newScraped(t)
	s.ObserveProgramming(model.IPv4, 3*time.Second)
	s.SetNoLocalEndpoints(model.IPv4, 1, 2)
	s.Repaired(ForeignWrite)
	s.ConfigReloaded(nil)
	s.ManifestsReloaded(errInjected)
	s.want(
		`kubeproxy_network_programming_duration_seconds_sum{ip_family="IPv4"} 3`,
		`kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="internal"} 1`,
		`kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="external"} 2`,
		`nftproxy_repairs_total{reason="foreign_write"} 1`,
		`nftproxy_repairs_total{reason="lost_events"} 0`,
		`nftproxy_config_reloads_total{result="success"} 1`,
		`nftproxy_config_reloads_total{result="failure"} 0`,
		`nftproxy_manifest_reloads_total{result="failure"} 1`,
	)
}

func TestProblemsLeaveNothingBehind(t *testing.T) {
	s := newScraped(t)
	first := []model.Problem{{Reason: "A"}, {Reason: "B", Message: "one"}}
	second := []model.Problem{{Reason: "B", Message: "two"}, {Reason: "B", Message: "three"}}
	s.ProblemsChanged(web, nil, first)
	s.ProblemsChanged(web, first, second)
	want := []string{`nftproxy_service_problems{namespace="shop",reason="B",service="web"} 1`}
	if got := s.series("nftproxy_service_problems"); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	s.ProblemsChanged(web, second, nil)
	if got := s.series("nftproxy_service_problems"); len(got) != 0 {
		t.Errorf("left over: %q", got)
	}
}

func TestConnectionsAreReadAtEachScrape(t *testing.T) {
	s := newScraped(t)
	samples := []model.Connections{
		{Service: web, Port: "http", Outcome: model.Forwarded, Count: 2},
		{Service: web, Port: "http", Outcome: model.Denied, Count: 1},
		{Service: web, Port: "http", Outcome: model.Forwarded, Count: 3},
	}
	var err error
	sources := sampleSources("text")
	sources.Connections = func() ([]model.Connections, error) { return samples, err }
	s.AddSources(sources)
	s.want(
		`nftproxy_service_connections_total{namespace="shop",outcome="forwarded",port="http",service="web"} 5`,
		`nftproxy_service_connections_total{namespace="shop",outcome="denied",port="http",service="web"} 1`,
	)
	err = errInjected
	if got := s.series("nftproxy_service_connections_total"); len(got) != 0 {
		t.Errorf("a failed read gave %q", got)
	}
	s.want("nftproxy_services 0")
}

func TestAnyTextIsASafeLabel(t *testing.T) {
	for v, want := range map[string]string{
		"a\"} 1\nforged{x=\"\\": `a\"} 1\nforged{x=\"\\`,
		"\xff\xfe":              "\uFFFD",
		"größe":                 "größe",
	} {
		s := newScraped(t)
		s.useText(v)
		s.want(
			fmt.Sprintf(`nftproxy_service_problems{namespace="%s",reason="%[1]s",service="%[1]s"} 1`, want),
			fmt.Sprintf(`nftproxy_service_connections_total{namespace="%s",outcome="forwarded",port="%[1]s",service="%[1]s"} 1`, want),
			fmt.Sprintf(`nftproxy_watch_stale_seconds{resource="%s"} 1`, want),
		)
		if len(s.series(fmt.Sprintf(`rest_client_requests_total{code="200",host="%s",method="GET"} `, want))) != 1 {
			t.Errorf("no requests are counted for the host %q", v)
		}
	}
}
