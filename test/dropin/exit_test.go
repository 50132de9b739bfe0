package dropin

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestAnExitWritesNothingAndTheRulesServeOn(t *testing.T) {
	eachIPTablesNode(t, func(n *iptablesNode) {
		n.startBare()
		before := n.Node.NFTListing()
		if state := n.Proxy.Stop(); !state.Success() {
			n.Errorf("the proxy ended with %v", state)
		}
		if after := n.Node.NFTListing(); after != before {
			n.Errorf("the exit changed the rules to\n%s", after)
		}
		n.WantPod(n.Outside, n.Frontends(n.web), "a")
	})
}

func TestHealthChecksAreAnsweredWhileTheAPIServerIsAway(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{lab.IPTablesMode, lab.NFTablesMode} {
		t.Run(mode, func(t *testing.T) {
			r := lab.NewRig(t, mode)
			local, elsewhere := lab.NewService(1, r.A).WithHealthCheck(), lab.NewService(2).WithHealthCheck()
			elsewhere.Endpoints = lab.AbsentEndpoints(1)
			r.Apply(local, elsewhere)
			r.Start()
			local.Endpoints = lab.Endpoints(r.A, r.B) // so that an update has stored the count
			r.Apply(local)
			want := func(s lab.Service, ips lab.IPs, status int, body string) {
				t.Helper()
				for _, to := range ips.Both(s.HealthCheckNodePort) {
					r.Proxy.Await(lab.Patience, func() error { return wantHealthAnswer(r.Outside, to, status, body) })
				}
			}
			const two = `{"service":{"namespace":"default","name":"service-1"},"localEndpoints":2,"serviceProxyHealthy":true}`
			want(local, r.Node.IP, http.StatusOK, two)

			r.Proxy.Kill()
			r.Proxy = r.Node.LaunchProxy(lab.NFTProxy, mode, "--master=http://127.0.0.1:1")
			want(local, r.Node.IP, http.StatusOK, two)
			want(elsewhere, r.Node.IP, http.StatusServiceUnavailable, `"localEndpoints":0`)
			r.Must(r.Health(http.StatusOK, http.StatusServiceUnavailable, http.StatusOK))
			// nftables mode has NodePorts only on the Node's addresses, which no API server can tell now.
			if _, err := r.Outside.Get("http://" + r.Node.SecondIP.At(lab.IPv4, local.HealthCheckNodePort).String()); (err == nil) != (mode == lab.IPTablesMode) {
				t.Errorf("on the second address: %v", err)
			}

			r.Proxy.Kill()
			r.Delete(local)
			r.Start()
			r.AwaitVerdict(r.Outside, r.Node.IP.Both(local.HealthCheckNodePort), lab.Refused)
		})
	}
}

func wantHealthAnswer(from *lab.Host, to netip.AddrPort, status int, body string) error {
	got, err := from.Get("http://" + to.String())
	if err == nil && (got.Status != status || !strings.Contains(got.Body, body)) {
		return fmt.Errorf("%s answers %d %s", to, got.Status, got.Body)
	}
	return err
}
