package migrate

import (
	"fmt"
	"net"
	"net/http"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/test/lab"
)

const healthBody = `{"lastUpdated": "2025-01-01T00:00:00Z","currentTime": "2025-01-01T00:00:01Z"}`

// servePage serves one page until the listener is closed.
func servePage(l net.Listener, path, body string) {
	mux := http.NewServeMux()
	mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) })
	go func() { _ = http.Serve(l, mux) }()
}

func findInProcess(t *testing.T, ports ...uint16) *KubeProxy {
	t.Helper()
	listeners, err := instance.Listeners()
	if err != nil {
		t.Fatal(err)
	}
	return findAmong(t.Context(), listeners, ports)
}

func TestKubeProxyIsKnownByEitherServer(t *testing.T) {
	for _, c := range []struct{ addr, path, body, mode string }{
		{"127.0.0.1:10249", "/proxyMode", "iptables", "iptables"},
		{"[::1]:10249", "/proxyMode", "nftables", "nftables"},
		{"0.0.0.0:10256", "/healthz", healthBody, ""},
		{"127.0.0.9:20249", "/proxyMode", "ipvs", "ipvs"},
	} {
		t.Run(c.addr, func(t *testing.T) {
			l := lab.Listen(t, c.addr)
			servePage(l, c.path, c.body)
			found := findInProcess(t, 20249)
			if found == nil || found.Mode != c.mode || !found.Alive() {
				t.Fatalf("found %v, want a live one in mode %q", found, c.mode)
			}
			if own, err := FindKubeProxy(t.Context(), 20249); own != nil || err != nil {
				t.Errorf("found %v, %v; want this process's own servers left out", own, err)
			}
			l.Close()
			lab.Listen(t, c.addr)
			if found.Alive() {
				t.Error("the next holder of its port passes for it")
			}
		})
	}
}

func TestOtherServersAreNotKubeProxy(t *testing.T) {
	servePage(lab.Listen(t, ":10249"), "/", "ok")
	lab.Listen(t, ":10256") // silent
	servePage(lab.Listen(t, ":8080"), "/proxyMode", "iptables")
	if found := findInProcess(t); found != nil {
		t.Errorf("found %v", found)
	}
}
