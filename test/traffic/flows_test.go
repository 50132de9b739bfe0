package traffic

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// pin starts a pinned UDP client for each address.
func pin(from *lab.Host, addrs []netip.AddrPort) (clients []*lab.Pinned) {
	for _, to := range addrs {
		clients = append(clients, from.Pin(to))
	}
	return clients
}

// withdrawals take something away from a Service whose endpoint is on PodPort.
// Each returns the addresses whose clients must then stop reaching that.
var withdrawals = map[string]func(*lab.Rig, lab.Service) []netip.AddrPort{
	"the Service is deleted": func(r *lab.Rig, s lab.Service) []netip.AddrPort {
		r.Delete(s)
		return r.Frontends(s)
	},
	"it scales to zero": func(r *lab.Rig, s lab.Service) []netip.AddrPort {
		s.Endpoints = nil
		r.Apply(s)
		return r.Frontends(s)
	},
	"the port is deleted": func(r *lab.Rig, s lab.Service) []netip.AddrPort {
		s.Ports = s.Ports[:1]
		r.Apply(s)
		return r.Frontends(s)
	},
	"the externalIP is deleted": func(r *lab.Rig, s lab.Service) []netip.AddrPort {
		gone := s.ExternalIP.Both(lab.ServicePort)
		s.ExternalIP = lab.IPs{}
		r.Apply(s)
		return gone
	},
	"the target port changes": func(r *lab.Rig, s lab.Service) []netip.AddrPort {
		s.Ports[1].TargetPort = lab.OtherPodPort
		r.Apply(s)
		return r.Frontends(s)
	},
}

func TestPinnedClientsStopReachingWhatHasGone(t *testing.T) {
	t.Parallel()
	for name, down := range map[string]bool{"while the proxy runs": false, "while the proxy is down": true} {
		t.Run(name, func(t *testing.T) {
			r := lab.NewRig(t)
			r.Start()
			n := 0
			for name, withdraw := range withdrawals {
				n++
				s := lab.NewService(n, r.A)
				r.Apply(s)
				r.AwaitPod(r.Outside, r.Frontends(s), "a")
				clients := map[netip.AddrPort]*lab.Conn{}
				for _, to := range r.Frontends(s) {
					clients[to] = r.Outside.DialUDP(to)
					lab.Eventually(t, "a first answer", func() error { return clients[to].Ask().WantPod("a") })
				}
				if down {
					r.Proxy.Kill()
				}
				gone := withdraw(r, s)
				if down {
					r.Proxy.Relaunch()
					r.Proxy.AwaitReady()
				}
				wantWithdrawn(r, name, clients, gone)
			}
		})
	}
}

// wantWithdrawn expects the clients of the addresses gone to leave PodPort, and
// the other flows to stay.
func wantWithdrawn(r *lab.Rig, when string, clients map[netip.AddrPort]*lab.Conn, gone []netip.AddrPort) {
	r.Helper()
	left := make(chan error, len(gone))
	for _, to := range gone {
		go func() { // at once, as each may have to wait for no answer
			left <- lab.Poll(lab.Patience, func() error {
				if o := clients[to].Ask(); o.Port == lab.PodPort {
					return fmt.Errorf("after %s, %s is still %v", when, to, o)
				}
				return nil
			})
		}()
	}
	for range gone {
		r.Must(<-left)
	}
	for to := range clients {
		if !slices.Contains(gone, to) && r.Flows(lab.UDP, to) != 1 {
			r.Errorf("after %s, the healthy flow to %s is gone", when, to)
		}
	}
}

func TestPinnedClientsAreServedOnceALocalEndpointIsReady(t *testing.T) {
	r := lab.NewRig(t)
	r.Start()
	s := lab.NewService(1)
	s.ExternalLocal = true
	clients := pin(r.Outside, r.Frontends(s)[2:])

	s.Endpoints = append(lab.AbsentEndpoints(1), r.A.Endpoint().In(lab.NotReady))
	r.Apply(s)
	r.AwaitMetric(1, "nftproxy_services")
	clients = append(clients, pin(r.Outside, r.Frontends(s)[2:])...)

	s.Endpoints[1].State = lab.Ready
	r.Apply(s)
	for _, c := range clients {
		c.AwaitPod("a")
	}
}

// attempt starts TCP connections, and returns once the node has seen each SYN.
// The function that it returns expects them to reach a pod in the end.
func attempt(r *lab.Rig, addrs []netip.AddrPort) (wantPod func(name string)) {
	r.Helper()
	ignoreSYNs(r, r.Lab.Gateway) // or it would say that it has no route
	outcomes := make(chan lab.Outcome, len(addrs))
	for _, to := range addrs {
		known := r.Flows(lab.TCP, to)
		go func() { outcomes <- r.Client.Connect(lab.TCP, to) }()
		r.AwaitFlows(lab.TCP, to, known+1)
	}
	return func(name string) {
		r.Helper()
		for range addrs {
			r.Must((<-outcomes).WantPod(name))
		}
	}
}

func ignoreSYNs(r *lab.Rig, h *lab.Host) {
	r.Helper()
	h.Run(lab.Tool(r, "nft"), "table inet deaf { chain arrivals { type filter hook prerouting priority 0; tcp flags syn drop; }; }")
}

func TestARepeatedSYNConnects(t *testing.T) {
	t.Parallel()
	t.Run("when the Service appears", func(t *testing.T) {
		r := lab.NewRig(t)
		s := lab.NewService(1, r.A)
		r.Start()
		wantPod := attempt(r, s.ExternalIP.Both(lab.ServicePort))
		r.Apply(s)
		wantPod("a")
	})
	t.Run("when the proxy first starts", func(t *testing.T) {
		r := lab.NewRig(t)
		s := lab.NewService(1, r.A)
		r.TrackConnections()
		r.Apply(s)
		wantPod := attempt(r, s.ClusterIP.Both(lab.ServicePort))
		r.Start()
		wantPod("a")
	})
	t.Run("when a flush is repaired", func(t *testing.T) {
		r := lab.NewRig(t)
		s := lab.NewService(1, r.A)
		r.Apply(s)
		r.Start()
		var wantPod func(string)
		r.Frozen(func() {
			r.Node.NFT("flush ruleset\n" + lab.CNITable)
			wantPod = attempt(r, s.ClusterIP.Both(lab.ServicePort))
		})
		wantPod("a")
	})
	t.Run("when its pod has gone", func(t *testing.T) {
		r := lab.NewRig(t)
		s := lab.NewService(1, r.A)
		r.Apply(s)
		r.Start()
		held := r.Client.Hold(s.ClusterIP.At(lab.IPv4, lab.ServicePort))
		ignoreSYNs(r, r.A.Host)
		wantPod := attempt(r, s.ClusterIP.Both(lab.ServicePort))
		s.Endpoints = lab.Endpoints(r.B)
		r.Apply(s)
		wantPod("b")
		r.Must(held.Ask().WantPod("a"))
	})
}

// The scan that IPv6 needs shows that there was time for one in IPv4.
func TestAnEndpointWithNoNewConnectionLeavesWithoutAScan(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	s.Ports = s.Ports[:1]
	r.Apply(s)
	r.Start()
	replace := func(old, next *lab.Pod) (ipv4Scans float64) {
		ignoreSYNs(r, old.Host)
		wantPod := attempt(r, []netip.AddrPort{s.ClusterIP.At(lab.IPv6, lab.ServicePort)})
		s.Endpoints = lab.Endpoints(next)
		r.Apply(s)
		wantPod(next.Name)
		return r.Proxy.Metric("kubeproxy_conntrack_reconciler_sync_duration_seconds_count", `ip_family="IPv4"`)
	}
	afterStart := replace(r.A, r.B)
	if scans := replace(r.B, r.C) - afterStart; scans != 0 {
		t.Errorf("there were %v scans of IPv4 flows, want none", scans)
	}
}

func TestOnlyStaleSCTPFlowsGo(t *testing.T) {
	r := lab.NewRig(t)
	moved, deleted, kept := lab.NewService(1, r.A), lab.NewService(2, r.A), lab.NewService(3, r.A)
	r.Apply(moved, deleted, kept)
	r.Start()
	for _, state := range []string{"closed", "cookie_wait", "cookie_echoed"} {
		r.Node.Sysctl("net.netfilter.nf_conntrack_sctp_timeout_"+state, "600")
	}
	stale, healthy := slices.Concat(r.Frontends(moved), r.Frontends(deleted)), append(r.Frontends(kept), r.A.IP.Both(lab.PodPort)...)
	for _, to := range slices.Concat(stale, healthy) {
		r.Must(r.Client.Connect(lab.SCTP, to).WantPod("a"))
	}
	r.AwaitFlows(lab.SCTP, stale[0], 1)

	moved.Endpoints = lab.Endpoints(r.B)
	r.Apply(moved)
	r.Delete(deleted)
	for _, to := range stale {
		r.AwaitFlows(lab.SCTP, to, 0)
	}
	for _, to := range healthy {
		r.AwaitFlows(lab.SCTP, to, 1)
	}
}
