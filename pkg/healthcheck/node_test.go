package healthcheck

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const syncPeriod = 30 * time.Second

func newNode() *Node { return NewNode(syncPeriod, metrics.New(prometheus.NewRegistry(), "test")) }

func ask(h http.Handler, path string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	return w
}

type step = func(*Node)

func wait(d time.Duration) step { return func(*Node) { time.Sleep(d) } }

var (
	queued, began, succeeded step = (*Node).Queued, (*Node).SyncBegan, (*Node).SyncSucceeded

	known     step = func(n *Node) { n.SetNode(&model.Node{}) }
	leaving   step = func(n *Node) { n.SetNode(&model.Node{Leaving: true}) }
	deleted   step = func(n *Node) { n.SetNode(nil) }
	inherited step = func(n *Node) { n.SetInherited(model.PerFamily[bool]{true, true}) }
	synced    step = func(n *Node) { began(n); succeeded(n) }

	almostTooLong, tooLong, half = wait(2*syncPeriod - 1), wait(2 * syncPeriod), wait(syncPeriod)
)

func TestStatusCodes(t *testing.T) {
	for _, c := range []struct {
		name                   string
		steps                  []step
		livez, readyz, healthz int
	}{
		{"before the first sync", []step{known}, 200, 503, 503},
		{"waiting for the API server", []step{queued, tooLong}, 200, 503, 503},
		{"earlier rules serve, Node unknown", []step{inherited, tooLong}, 200, 503, 200},
		{"earlier rules serve, Node leaving", []step{inherited, leaving}, 200, 503, 503},
		{"earlier rules serve, first sync fails", []step{inherited, known, began, tooLong}, 503, 503, 503},
		{"earlier rules do not excuse a missing Node for ever", []step{inherited, synced}, 200, 200, 503},

		{"synced", []step{known, synced}, 200, 200, 200},
		{"idle for a day", []step{known, synced, wait(24 * time.Hour)}, 200, 200, 200},
		{"Node leaving", []step{leaving, synced}, 200, 200, 503},
		{"Node deleted", []step{known, synced, deleted}, 200, 200, 503},

		{"a change waits", []step{known, synced, queued, almostTooLong}, 200, 200, 200},
		{"a change waits too long", []step{known, synced, queued, tooLong}, 503, 503, 503},
		{"the oldest change counts", []step{known, synced, queued, half, queued, half}, 503, 503, 503},
		{"retries do not reset the clock", []step{known, synced, queued, began, half, queued, began, half}, 503, 503, 503},
		{"a change made during a sync stays pending", []step{known, began, queued, succeeded, tooLong}, 503, 503, 503},
		{"handing over with a change queued", []step{known, synced, queued, (*Node).Rest, queued, tooLong}, 200, 200, 200},
		{"a success cures", []step{known, synced, queued, tooLong, synced, tooLong}, 200, 200, 200},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := newNode()
				for _, step := range c.steps {
					step(n)
				}
				for path, want := range map[string]int{"/livez": c.livez, "/readyz": c.readyz, "/healthz": c.healthz} {
					if w := ask(n.Handler(), path); w.Code != want {
						t.Errorf("%s: %d, want %d: %s", path, w.Code, want, w.Body)
					}
				}
			})
		})
	}
}

// The kernel cannot serve IPv6. A load balancer that sends IPv4 has no reason to drop the node.
func TestEachFamilyHasItsOwnHealth(t *testing.T) {
	for name, c := range map[string]struct {
		inherited model.PerFamily[bool]
		v6        int
	}{
		"on a new node":                     {v6: 503},
		"earlier rules serve only IPv4":     {model.PerFamily[bool]{model.IPv4: true}, 503},
		"earlier rules go on to serve IPv6": {model.PerFamily[bool]{true, true}, 200},
	} {
		n := newNode()
		known(n)
		n.SetInherited(c.inherited)
		n.SetUnserved(model.PerFamily[bool]{model.IPv6: true})
		synced(n)
		for prober, want := range map[string]int{"192.0.2.1:9": 200, "[2001:db8::1]:9": c.v6, "127.0.0.1:9": c.v6} {
			w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/healthz", nil)
			r.RemoteAddr = prober
			if n.Handler().ServeHTTP(w, r); w.Code != want {
				t.Errorf("%s, asked by %s: %d, want %d", name, prober, w.Code, want)
			}
		}
		if n.Snapshot().Ready {
			t.Errorf("%s: the node is ready", name)
		}
	}
}

func wantJSONHeaders(t *testing.T, h http.Header) {
	t.Helper()
	if h.Get("Content-Type") != "application/json" || h.Get("X-Content-Type-Options") != "nosniff" {
		t.Errorf("headers: %v", h)
	}
}

func TestBodiesAreKubeProxys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode()
		n.SetFamilies(model.IPv6)
		stamp := func() string { return `"` + time.Now().Format(time.RFC3339) + `"` }
		start := stamp()
		want := func(path, body string) {
			t.Helper()
			w := ask(n.Handler(), path)
			body = strings.NewReplacer("NOW", stamp(), "SYNC", start).Replace(body)
			if got := strings.TrimSpace(w.Body.String()); got != body {
				t.Errorf("%s:\n got %s\nwant %s", path, got, body)
			}
			wantJSONHeaders(t, w.Header())
		}
		want("/livez", `{"lastUpdated":NOW,"currentTime":NOW,"healthy":true}`)

		known(n)
		synced(n)
		half(n)
		want("/healthz", `{"lastUpdated":NOW,"currentTime":NOW,"nodeEligible":true,"healthy":true,"status":{"IPv6":{"lastUpdated":SYNC,"healthy":true}}}`)
		leaving(n)
		want("/healthz", `{"lastUpdated":SYNC,"currentTime":NOW,"nodeEligible":false,"healthy":true,"status":{"IPv6":{"lastUpdated":SYNC,"healthy":true}}}`)
		queued(n)
		tooLong(n)
		want("/livez", `{"lastUpdated":SYNC,"currentTime":NOW,"healthy":false,"status":{"IPv6":{"lastUpdated":SYNC,"healthy":false}}}`)
	})
}

func TestAnswersAreCounted(t *testing.T) {
	registry := prometheus.NewRegistry()
	h := NewNode(syncPeriod, metrics.New(registry, "test")).Handler()
	for _, path := range []string{"/healthz", "/healthz", "/livez", "/readyz"} {
		ask(h, path)
	}
	scrape := ask(metrics.NewHandler(metrics.HandlerOptions{Gatherer: registry}), "/metrics").Body.String()
	for _, want := range []string{`kubeproxy_proxy_healthz_total{code="503"} 2`, `kubeproxy_proxy_livez_total{code="200"} 1`} {
		if !strings.Contains(scrape, want+"\n") {
			t.Errorf("the scrape lacks %s", want)
		}
	}
}
