package daemon

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/instance"
	"github.com/nftproxy/nftproxy/test/lab"
)

// holdIdleClients opens connections that send a part of a request at most. The proxy may close them.
func holdIdleClients(r *lab.Rig, n int, dial func() (net.Conn, error)) {
	r.Helper()
	parts := []string{"", "GET /livez HTTP/1.1\r\n", "POST /livez HTTP/1.1\r\nHost: node\r\nContent-Length: 9\r\n\r\n"}
	for i := range n {
		lab.Eventually(r, "a connection", func() error {
			conn, err := dial()
			if err == nil {
				r.Cleanup(func() { conn.Close() })
				_, _ = io.WriteString(conn, parts[i%len(parts)])
			}
			return err
		})
	}
}

func TestIdleClientsKeepNobodyOut(t *testing.T) {
	const descriptors = 1024
	r := lab.NewRig(t, lab.NFTablesMode, "--nodeport-addresses=all,localhost",
		"--feature-gates=KubeProxyNFTablesLocalhostNodePorts=true")
	s := lab.NewService(1, r.A).WithHealthCheck()
	r.Apply(s)
	r.StartUnder([]string{"prlimit", fmt.Sprint("--nofile=", descriptors)})

	serviceHealth := r.Node.IP.At(lab.IPv4, s.HealthCheckNodePort).String()
	for addr, n := range map[string]int{
		strings.TrimPrefix(lab.HealthURL, "http://"):  5000,
		strings.TrimPrefix(lab.MetricsURL, "http://"): descriptors,
		serviceHealth: descriptors,
	} {
		holdIdleClients(r, n, func() (net.Conn, error) { return r.Node.DialContext(t.Context(), "tcp", addr) })
	}
	holdIdleClients(r, descriptors, func() (conn net.Conn, err error) {
		err = r.Node.NS.Do(func() error {
			conn, err = instance.Dial(t.Context())
			return err
		})
		return conn, err
	})
	relay := lab.Loopback.At(lab.IPv4, s.NodePort())
	relayed := r.Node.Hold(relay)
	holdIdleClients(r, descriptors/4, func() (net.Conn, error) {
		return r.Node.DialContext(t.Context(), "tcp", relay.String())
	})
	r.Proxy.AwaitLog("too many are open")

	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))
	r.Must(r.Outside.WantStatus("http://"+serviceHealth, http.StatusOK))
	r.Command("status").Want(0, "READY")
	r.Must(relayed.AskWithin(lab.Patience).WantPod("a"))
	s.Endpoints = lab.Endpoints(r.B)
	r.Apply(s)
	r.AwaitPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "b")

	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", r.Proxy.Pid()))
	r.Must(err)
	if len(open) > descriptors*7/8 {
		t.Errorf("%d of %d descriptors are in use", len(open), descriptors)
	}
	r.WantQuietLog()
}

// Each open connection costs memory, so their number is bounded even if descriptors are not.
func TestIdleClientsAreBoundedWithManyDescriptors(t *testing.T) {
	r := lab.NewRig(t)
	r.Start()
	holdIdleClients(r, 5000, func() (net.Conn, error) {
		return r.Node.DialContext(t.Context(), "tcp", strings.TrimPrefix(lab.HealthURL, "http://"))
	})
	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))
	if open := r.Proxy.Metric("process_open_fds"); open > 400 {
		t.Errorf("%v descriptors are open", open)
	}
	t.Logf("resident: %.0f MiB", r.Proxy.Metric("process_resident_memory_bytes")/(1<<20))
}

func TestServiceHealthInEachFamily(t *testing.T) {
	r := lab.NewRig(t)
	halfLocal := lab.NewService(1, r.A).WithHealthCheck()
	single := lab.NewService(2, r.A).WithHealthCheck()
	single.ClusterIP[lab.IPv6], single.ExternalIP, single.LoadBalancerIP[lab.IPv6] = netip.Addr{}, lab.IPs{}, netip.Addr{}
	r.Apply(single)
	r.Store.Apply(halfLocal.Object(), halfLocal.Slice(lab.IPv4))
	r.Start()
	want := func(s lab.Service, f lab.Family, status int) {
		t.Helper()
		r.Must(r.Outside.WantStatus("http://"+r.Node.IP.At(f, s.HealthCheckNodePort).String(), status))
	}
	want(halfLocal, lab.IPv4, http.StatusOK)
	want(halfLocal, lab.IPv6, http.StatusServiceUnavailable)
	want(single, lab.IPv4, http.StatusOK)
	want(single, lab.IPv6, http.StatusOK)
}
