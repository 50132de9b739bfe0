package traffic

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

const relayMetrics = "kubeproxy_nftables_localhost_nodeport_"

// Each configuration is reached by a reload from the one before, which must open and close the ports.
func TestWhenLocalhostIsServed(t *testing.T) {
	r := lab.NewRig(t)
	svc := lab.NewService(1, r.A)
	config := r.NewConfig("mode: ipvs", lab.AsConfigMap)
	r.Apply(svc)
	r.Start(config.Flag())
	const yes, no = lab.Answered, lab.Refused
	for _, c := range []struct {
		fields string
		want   [2]lab.Verdict
	}{
		{"mode: iptables", [...]lab.Verdict{yes, no}},
		{"mode: nftables", [...]lab.Verdict{no, no}},
		{"mode: nftables\nnodePortAddresses: [primary, localhost]", [...]lab.Verdict{yes, yes}},
		{"mode: nftables\nnodePortAddresses: [all]", [...]lab.Verdict{no, no}},
		{"mode: nftables\nnodePortAddresses: [127.0.0.0/8]", [...]lab.Verdict{yes, no}},
		{"mode: nftables\nnodePortAddresses: ['::1/128']", [...]lab.Verdict{no, yes}},
		{"nodePortAddresses: [0.0.0.0/0]", [...]lab.Verdict{yes, no}},
		{"iptables: {localhostNodePorts: false}", [...]lab.Verdict{no, no}},
		{"nodePortAddresses: [localhost]", [...]lab.Verdict{yes, yes}},
		{"nodePortAddresses: [192.168.0.0/24]", [...]lab.Verdict{no, no}},
	} {
		t.Log(c.fields)
		config.Reload(c.fields, "success")
		for _, f := range lab.Families {
			r.Node.AwaitVerdict(lab.TCP, lab.Loopback.At(f, svc.NodePort()), c.want[f])
		}
	}
}

func TestTheRelayNeedsNoRouteLocalnet(t *testing.T) {
	r := lab.NewRig(t)
	svc := lab.NewService(1, r.A)
	r.Apply(svc)
	startRelay(r, "nftables")
	wantLocalhostPool(r, svc, "a")
	if value := r.Node.ReadSysctl("net.ipv4.conf.all.route_localnet"); value != "0" {
		t.Errorf("route_localnet is %s", value)
	}
}

// startRelay runs a proxy that serves both loopback addresses.
func startRelay(r *lab.Rig, mode string) *lab.Proxy {
	r.Helper()
	return r.Start("--proxy-mode="+mode, "--nodeport-addresses=primary,localhost")
}

// wantLocalhostPool checks that exactly these pods answer a Service on localhost.
func wantLocalhostPool(r *lab.Rig, svc lab.Service, names ...string) {
	r.Helper()
	for _, f := range lab.Families {
		seen := map[string]bool{}
		for n := 0; n < 30 || len(seen) < len(names); n++ {
			o := r.Node.Send(lab.Probe{To: lab.Loopback.At(f, svc.NodePort()), Timeout: lab.Patience})
			r.Must(o.WantPod(names...))
			seen[o.Pod] = true
			if n == 200 {
				r.Fatalf("only %v answer at %s, want %v", seen, lab.Loopback.At(f, svc.NodePort()), names)
			}
		}
	}
}

func TestLocalhostPolicy(t *testing.T) {
	t.Parallel()
	// Under externalTrafficPolicy: Local, each mode keeps the pool that it has in kube-proxy.
	for mode, pool := range map[string][]string{"nftables": {"a"}, "iptables": {"a", "remote"}} {
		t.Run(mode, func(t *testing.T) {
			r := lab.NewRig(t)
			remote := r.Lab.AddNode("other").AddPod("remote")
			wide, local := lab.NewService(1, r.A, remote), lab.NewService(2, r.A, remote)
			local.ExternalLocal = true
			r.Apply(wide, local)
			startRelay(r, mode)
			wantLocalhostPool(r, wide, "a", "remote")
			wantLocalhostPool(r, local, pool...)
		})
	}
}

func TestLocalhostAffinity(t *testing.T) {
	r := lab.NewRig(t)
	svc, newcomer := lab.NewService(1, r.A, r.B, r.C), r.Node.AddPod("new")
	svc.AffinitySeconds = 600
	r.Apply(svc)
	startRelay(r, "nftables")
	l := r.NewLoad()
	for _, f := range lab.Families {
		r.WantSticky(r.Node.Host, lab.Loopback.At(f, svc.NodePort()))
		l.Add(r.Node.Host, lab.Loopback.At(f, svc.NodePort()), lab.TCP)
	}

	svc.Endpoints = lab.Endpoints(newcomer)
	r.Store.Apply(svc.Slices()...)
	for _, f := range lab.Families {
		r.Node.AwaitPod(lab.TCP, lab.Loopback.At(f, svc.NodePort()), "new")
	}
	l.WantNoLoss("a change of endpoints")
}

func TestLocalhostHalfClose(t *testing.T) {
	r := lab.NewRig(t)
	svc := lab.NewService(1, r.A)
	svc.Ports[0].TargetPort = 9000
	listener := r.A.Listen(":9000")
	r.Apply(svc)
	startRelay(r, "nftables")

	for _, f := range lab.Families {
		client, err := r.Node.DialContext(t.Context(), "tcp", lab.Loopback.At(f, svc.NodePort()).String())
		r.Must(err)
		defer client.Close()
		server, err := listener.Accept()
		r.Must(err)
		defer server.Close()
		// The answer starts only after the request has ended, as an upload's does.
		sendToEnd(r, client, server)
		sendToEnd(r, server, client)
	}
}

// sendToEnd sends more than any buffer holds, and closes that direction only.
func sendToEnd(r *lab.Rig, from, to net.Conn) {
	r.Helper()
	message := strings.Repeat("layer ", 1<<20)
	go func() {
		_, _ = io.WriteString(from, message) // the reader notices a failure
		_ = from.(*net.TCPConn).CloseWrite()
	}()
	r.Must(to.SetReadDeadline(time.Now().Add(lab.Patience)))
	if got, err := io.ReadAll(to); err != nil || string(got) != message {
		r.Fatalf("received %d of %d bytes: %v", len(got), len(message), err)
	}
}

func TestLocalhostPortTaken(t *testing.T) {
	r := lab.NewRig(t)
	svc := lab.NewService(1, r.A)
	taken := lab.Loopback.At(lab.IPv4, svc.NodePort())
	squatter := r.Node.Listen(taken.String())
	r.Apply(svc)
	p := startRelay(r, "nftables")

	for _, part := range []string{"FailedToRelayLocalhostNodePort", svc.Name, taken.String()} {
		p.AwaitLog(part)
	}
	if p.Metric(relayMetrics+"listener_creation_failures_total", `ip_family="IPv4"`) == 0 {
		t.Error("no failure was counted")
	}
	r.Node.AwaitPod(lab.TCP, lab.Loopback.At(lab.IPv6, svc.NodePort()), "a")
	r.AwaitVerdict(r.Outside, r.Node.IP.Both(svc.NodePort()), lab.Answered)

	squatter.Close()
	r.Node.AwaitPod(lab.TCP, taken, "a")
	if n := p.Metric(relayMetrics + "listeners"); n != 2 {
		t.Errorf("%v listeners, want 2", n)
	}
}

func TestLocalhostRejections(t *testing.T) {
	r := lab.NewRig(t)
	served, empty := lab.NewService(1, r.A), lab.NewService(2)
	r.Apply(served, empty)
	p := startRelay(r, "nftables")
	for _, f := range lab.Families {
		// Without a rule, these would answer in the Services' place.
		r.Node.Serve("squatter", lab.Loopback.At(f, empty.NodePort()))
		for _, probe := range []lab.Probe{
			{Protocol: lab.TCP, To: lab.Loopback.At(f, empty.NodePort())},
			{Protocol: lab.UDP, To: lab.Loopback.At(f, empty.NodePort())},
			{Protocol: lab.UDP, To: lab.Loopback.At(f, served.NodePort())},
		} {
			probe.Timeout = lab.Patience
			r.Must(r.Node.Send(probe).Want(lab.NFTProxy.Rejection(probe.Protocol)))
		}
		r.Node.AwaitPod(lab.TCP, lab.Loopback.At(f, served.NodePort()), "a")
	}
	for _, f := range lab.Families {
		for protocol, want := range map[string]float64{"TCP": 1, "UDP": 2} {
			labels := []string{fmt.Sprintf("ip_family=%q", f), fmt.Sprintf("protocol=%q", protocol)}
			if got := p.Metric(relayMetrics+"rejected_packets_total", labels...); got != want {
				t.Errorf("%v rejections with %v, want %v", got, labels, want)
			}
		}
	}
}
