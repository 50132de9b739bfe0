package metrics

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"k8s.io/klog/v2"
)

func request(o HandlerOptions, method, path, body string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	NewHandler(o).ServeHTTP(w, httptest.NewRequest(method, path, strings.NewReader(body)))
	return w
}

func TestPaths(t *testing.T) {
	const plain = "text/plain; charset=utf-8"
	o := HandlerOptions{
		Mode:    "iptables",
		Configz: []byte(`{"mode":"iptables"}`), Flagz: "v=2\n",
	}
	for _, c := range []struct{ path, contentType, body string }{
		{"/healthz", plain, "ok"},
		{"/proxyMode", plain, "iptables"},
		{"/configz", "application/json", `{"mode":"iptables"}`},
		{"/flagz", plain, "v=2\n"},
	} {
		w := request(o, http.MethodGet, c.path, "")
		if w.Code != http.StatusOK || w.Body.String() != c.body ||
			w.Header().Get("Content-Type") != c.contentType || w.Header().Get("X-Content-Type-Options") != "nosniff" {
			t.Errorf("%s: %d %v %q, want %s %q", c.path, w.Code, w.Header(), w.Body, c.contentType, c.body)
		}
	}
	if body := request(HandlerOptions{Version: "v1.2.3"}, http.MethodGet, "/statusz", "").Body.String(); !strings.Contains(body, "Binary version: v1.2.3\n") {
		t.Errorf("/statusz: %s", body)
	}
}

func TestHealthChecksAreCountedAsSLIs(t *testing.T) {
	h, w := NewHandler(HandlerOptions{}), httptest.NewRecorder()
	for _, path := range []string{"/healthz", "/healthz", "/metrics/slis"} {
		h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	}
	for _, want := range []string{
		`kubernetes_healthcheck{name="ping",type="healthz"} 1`,
		`kubernetes_healthchecks_total{name="ping",status="success",type="healthz"} 2`,
		"\nprocess_start_time_seconds ",
	} {
		if !strings.Contains(w.Body.String(), want) {
			t.Errorf("want %s in %s", want, w.Body)
		}
	}
}

func TestDebugPathsNeedProfiling(t *testing.T) {
	for _, c := range []struct{ method, path string }{
		{http.MethodGet, "/debug/pprof/"},
		{http.MethodGet, "/debug/pprof/goroutine"},
		{http.MethodGet, "/debug/pprof/cmdline"},
		{http.MethodPut, "/debug/flags/v"},
	} {
		for profiling, want := range map[bool]int{false: http.StatusNotFound, true: http.StatusOK} {
			if got := request(HandlerOptions{Profiling: profiling}, c.method, c.path, "0").Code; got != want {
				t.Errorf("%s with profiling %v: %d, want %d", c.path, profiling, got, want)
			}
		}
	}
}

func TestSetVerbosity(t *testing.T) {
	o := HandlerOptions{Profiling: true}
	put := func(body string) int { return request(o, http.MethodPut, "/debug/flags/v", body).Code }
	defer put("0")
	if code := put("4\r\n"); code != http.StatusOK {
		t.Errorf("status %d", code)
	}
	for _, bad := range []string{"", "-1", "high", "2147483648", strings.Repeat("0", 100)} {
		if code := put(bad); code != http.StatusBadRequest {
			t.Errorf("%q: status %d", bad, code)
		}
	}
	if !klog.V(4).Enabled() || klog.V(5).Enabled() {
		t.Error("the level is not 4")
	}
}
