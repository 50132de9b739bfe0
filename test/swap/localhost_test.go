package swap

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

const relayMetrics = "kubeproxy_nftables_localhost_nodeport_"

func localhost(f lab.Family, svc lab.Service) netip.AddrPort {
	return lab.Loopback.At(f, nodePort(svc))
}

// Each configuration is reached by a reload from the one before, which must open and close the ports.
func TestWhenLocalhostIsServed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	svc := newService(s.a)
	config := s.newConfigMap("mode: ipvs")
	p := s.node.StartProxy(lab.NFTProxy, config.flag(), s.files(svc).Flag())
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
		s.reload(p, config, c.fields, "success")
		for _, f := range lab.Families {
			s.node.AwaitVerdict(lab.TCP, localhost(f, svc), c.want[f])
		}
		if value := s.sysctl("net.ipv4.conf.all.route_localnet"); value != "0" {
			t.Fatalf("route_localnet is %s", value)
		}
	}
}

// startRelay runs a proxy that serves both loopback addresses.
func (s *site) startRelay(store lab.Store, mode string) *lab.Proxy {
	s.Helper()
	return s.node.StartProxy(lab.NFTProxy, store.Flag(), "--proxy-mode="+mode, "--nodeport-addresses=primary,localhost")
}

// wantPool checks that exactly these pods answer a Service on localhost.
func (s *site) wantPool(svc lab.Service, names ...string) {
	s.Helper()
	for _, f := range lab.Families {
		seen := map[string]bool{}
		for n := 0; n < 30 || len(seen) < len(names); n++ {
			o := s.node.Send(lab.Probe{To: localhost(f, svc), Timeout: answerTimeout})
			s.must(o.WantPod(names...))
			if seen[o.Pod] = true; n == 200 {
				s.Fatalf("only %v answer at %s, want %v", seen, localhost(f, svc), names)
			}
		}
	}
}

func TestLocalhostPolicy(t *testing.T) {
	t.Parallel()
	// Under externalTrafficPolicy: Local, each mode keeps the pool that it has in kube-proxy.
	for mode, pool := range map[string][]string{"nftables": {"a"}, "iptables": {"a", "remote"}} {
		t.Run(mode, func(t *testing.T) {
			s := newSite(t)
			remote := s.lab.AddNode("other").AddPod("remote")
			wide, local := newService(s.a, remote), newService(s.a, remote)
			local.ExternalLocal = true
			s.startRelay(s.files(wide, local), mode)
			s.wantPool(wide, "a", "remote")
			s.wantPool(local, pool...)
		})
	}
}

func TestLocalhostAffinity(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	svc, newcomer := newService(s.a, s.b, s.c), s.node.AddPod("new")
	svc.AffinitySeconds = 600
	files := s.files(svc)
	s.startRelay(files, "nftables")
	l := &load{site: s}
	for _, f := range lab.Families {
		s.wantSticky(s.node.Host, lab.Probe{To: localhost(f, svc)})
		l.add(s.node.Host, localhost(f, svc), lab.TCP)
	}

	svc.Endpoints = lab.Endpoints(newcomer)
	files.Apply(svc.Slices()...)
	for _, f := range lab.Families {
		s.node.AwaitPod(lab.TCP, localhost(f, svc), "new")
	}
	l.wantNoLoss("a change of endpoints")
}

func TestLocalhostHalfClose(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	svc := newService(s.a)
	svc.Ports[0].TargetPort = 9000
	listener := s.listen(s.a.Host, ":9000")
	s.startRelay(s.files(svc), "nftables")

	for _, f := range lab.Families {
		client, err := s.node.DialContext(t.Context(), "tcp", localhost(f, svc).String())
		s.must(err)
		defer client.Close()
		server, err := listener.Accept()
		s.must(err)
		defer server.Close()
		// The answer starts only after the request has ended, as an upload's does.
		s.sendToEnd(client, server)
		s.sendToEnd(server, client)
	}
}

// listen opens a TCP port on a host.
func (s *site) listen(h *lab.Host, address string) (l net.Listener) {
	s.Helper()
	s.must(h.NS.Do(func() (err error) {
		l, err = net.Listen("tcp", address)
		return err
	}))
	s.Cleanup(func() { l.Close() })
	s.must(l.(*net.TCPListener).SetDeadline(time.Now().Add(lab.Patience)))
	return l
}

// sendToEnd sends more than any buffer holds, and closes that direction only.
func (s *site) sendToEnd(from, to net.Conn) {
	s.Helper()
	message := strings.Repeat("layer ", 1<<20)
	go func() {
		_, _ = io.WriteString(from, message) // the reader notices a failure
		_ = from.(*net.TCPConn).CloseWrite()
	}()
	s.must(to.SetReadDeadline(time.Now().Add(lab.Patience)))
	if got, err := io.ReadAll(to); err != nil || string(got) != message {
		s.Fatalf("received %d of %d bytes: %v", len(got), len(message), err)
	}
}

func TestLocalhostPortTaken(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	svc := newService(s.a)
	taken := localhost(lab.IPv4, svc)
	squatter := s.listen(s.node.Host, taken.String())
	p := s.startRelay(s.files(svc), "nftables")

	for _, part := range []string{"FailedToRelayLocalhostNodePort", svc.Name, taken.String()} {
		p.AwaitLog(part)
	}
	if p.Metric(relayMetrics+"listener_creation_failures_total", `ip_family="IPv4"`) == 0 {
		t.Error("no failure was counted")
	}
	s.node.AwaitPod(lab.TCP, localhost(lab.IPv6, svc), "a")
	s.awaitNodePort(s.node.IP, svc, lab.Answered)

	squatter.Close()
	s.node.AwaitPod(lab.TCP, taken, "a")
	if n := p.Metric(relayMetrics + "listeners"); n != 2 {
		t.Errorf("%v listeners, want 2", n)
	}
}

func TestLocalhostRejections(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	served, empty := newService(s.a), newService()
	p := s.startRelay(s.files(served, empty), "nftables")
	for _, f := range lab.Families {
		// Without a rule, these would answer in the Services' place.
		s.node.Serve("squatter", localhost(f, empty))
		for _, probe := range []lab.Probe{
			{Protocol: lab.TCP, To: localhost(f, empty)},
			{Protocol: lab.UDP, To: localhost(f, empty)},
			{Protocol: lab.UDP, To: localhost(f, served)},
		} {
			probe.Timeout = answerTimeout
			s.must(s.node.Send(probe).Want(lab.Rejected))
		}
		s.node.AwaitPod(lab.TCP, localhost(f, served), "a")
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
