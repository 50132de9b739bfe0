package faults

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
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

// flows counts the node's flows to an address.
func (r *rig) flows(protocol lab.Protocol, to netip.AddrPort) int {
	r.Helper()
	return strings.Count(r.node.Run(lab.Tool(r, "conntrack"), "--dump", "--proto", strings.ToLower(string(protocol)),
		"--orig-dst", to.Addr().String(), "--orig-port-dst", fmt.Sprint(to.Port())), "\n")
}

func (r *rig) awaitFlows(protocol lab.Protocol, to netip.AddrPort, want int) {
	r.Helper()
	lab.Eventually(r, fmt.Sprint("the flows to ", to), func() error {
		if got := r.flows(protocol, to); got != want {
			return fmt.Errorf("%d, want %d", got, want)
		}
		return nil
	})
}

// withdrawals take something away from a Service whose endpoint is on PodPort.
// Each returns the addresses whose clients must then stop reaching that.
var withdrawals = map[string]func(*rig, lab.Service) []netip.AddrPort{
	"the Service is deleted": func(r *rig, s lab.Service) []netip.AddrPort {
		r.store.Delete(s.Objects()...)
		return r.frontends(s)
	},
	"it scales to zero": func(r *rig, s lab.Service) []netip.AddrPort {
		s.Endpoints = nil
		r.apply(s)
		return r.frontends(s)
	},
	"the port is deleted": func(r *rig, s lab.Service) []netip.AddrPort {
		s.Ports = s.Ports[:1]
		r.apply(s)
		return r.frontends(s)
	},
	"the externalIP is deleted": func(r *rig, s lab.Service) []netip.AddrPort {
		gone := both(s.ExternalIP, port)
		s.ExternalIP = lab.IPs{}
		r.apply(s)
		return gone
	},
	"the target port changes": func(r *rig, s lab.Service) []netip.AddrPort {
		s.Ports[1].TargetPort = lab.OtherPodPort
		r.apply(s)
		return r.frontends(s)
	},
}

func TestPinnedClientsStopReachingWhatHasGone(t *testing.T) {
	t.Parallel()
	for name, down := range map[string]bool{"while the proxy runs": false, "while the proxy is down": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.start()
			n := 0
			for name, withdraw := range withdrawals {
				n++
				s := service(n, r.a)
				r.apply(s)
				r.awaitPod(r.outside, r.frontends(s), "a")
				clients := map[netip.AddrPort]*lab.Conn{}
				for _, to := range r.frontends(s) {
					clients[to] = r.outside.DialUDP(to)
					lab.Eventually(t, "a first answer", func() error { return clients[to].Ask().WantPod("a") })
				}
				if down {
					r.proxy.Kill()
				}
				gone := withdraw(r, s)
				if down {
					r.proxy.Relaunch()
					r.proxy.AwaitReady()
				}
				r.wantWithdrawn(name, clients, gone)
			}
		})
	}
}

// wantWithdrawn expects the clients of the addresses gone to leave PodPort, and
// the other flows to stay.
func (r *rig) wantWithdrawn(when string, clients map[netip.AddrPort]*lab.Conn, gone []netip.AddrPort) {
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
		r.must(<-left)
	}
	for to := range clients {
		if !slices.Contains(gone, to) && r.flows(lab.UDP, to) != 1 {
			r.Errorf("after %s, the healthy flow to %s is gone", when, to)
		}
	}
}

func TestPinnedClientsAreServedOnceALocalEndpointIsReady(t *testing.T) {
	r := newRig(t)
	r.start()
	s := service(1)
	s.ExternalLocal = true
	clients := pin(r.outside, r.frontends(s)[2:])

	s.Endpoints = append(absentEndpoints(1), r.a.Endpoint().In(lab.NotReady))
	r.apply(s)
	r.awaitMetric(1, "nftproxy_services")
	clients = append(clients, pin(r.outside, r.frontends(s)[2:])...)

	s.Endpoints[1].State = lab.Ready
	r.apply(s)
	for _, c := range clients {
		c.AwaitPod("a")
	}
}

// attempt starts TCP connections, and returns once the node has seen each SYN.
// The function that it returns expects them to reach a pod in the end.
func (r *rig) attempt(addrs []netip.AddrPort) (wantPod func(name string)) {
	r.Helper()
	r.ignoreSYNs(r.lab.Gateway) // or it would say that it has no route
	outcomes := make(chan lab.Outcome, len(addrs))
	for _, to := range addrs {
		known := r.flows(lab.TCP, to)
		go func() { outcomes <- connect(r.client, lab.TCP, to) }()
		r.awaitFlows(lab.TCP, to, known+1)
	}
	return func(name string) {
		r.Helper()
		for range addrs {
			r.must((<-outcomes).WantPod(name))
		}
	}
}

func (r *rig) ignoreSYNs(h *lab.Host) {
	r.Helper()
	h.Run(lab.Tool(r, "nft"), "table inet deaf { chain arrivals { type filter hook prerouting priority 0; tcp flags syn drop; }; }")
}

func TestARepeatedSYNConnects(t *testing.T) {
	t.Parallel()
	t.Run("when the Service appears", func(t *testing.T) {
		r := newRig(t)
		s := service(1, r.a)
		r.start()
		wantPod := r.attempt(both(s.ExternalIP, port))
		r.apply(s)
		wantPod("a")
	})
	t.Run("when the proxy first starts", func(t *testing.T) {
		r := newRig(t)
		s := service(1, r.a)
		r.trackConnections()
		r.apply(s)
		wantPod := r.attempt(both(s.ClusterIP, port))
		r.start()
		wantPod("a")
	})
	t.Run("when a flush is repaired", func(t *testing.T) {
		r := newRig(t)
		s := service(1, r.a)
		r.apply(s)
		r.start()
		var wantPod func(string)
		r.frozen(func() {
			r.nft("flush ruleset\n" + cniTable)
			wantPod = r.attempt(both(s.ClusterIP, port))
		})
		wantPod("a")
	})
	t.Run("when its pod has gone", func(t *testing.T) {
		r := newRig(t)
		s := service(1, r.a)
		r.apply(s)
		r.start()
		held := r.client.Hold(s.ClusterIP.At(lab.IPv4, port))
		r.ignoreSYNs(r.a.Host)
		wantPod := r.attempt(both(s.ClusterIP, port))
		s.Endpoints = lab.Endpoints(r.b)
		r.apply(s)
		wantPod("b")
		r.must(held.Ask().WantPod("a"))
	})
}

func TestOnlyStaleSCTPFlowsGo(t *testing.T) {
	r := newRig(t)
	moved, deleted, kept := service(1, r.a), service(2, r.a), service(3, r.a)
	r.apply(moved, deleted, kept)
	r.start()
	for _, state := range []string{"closed", "cookie_wait", "cookie_echoed"} {
		r.node.Sysctl("net.netfilter.nf_conntrack_sctp_timeout_"+state, "600")
	}
	stale, healthy := slices.Concat(r.frontends(moved), r.frontends(deleted)), append(r.frontends(kept), both(r.a.IP, lab.PodPort)...)
	for _, to := range slices.Concat(stale, healthy) {
		r.must(connect(r.client, lab.SCTP, to).WantPod("a"))
	}
	r.awaitFlows(lab.SCTP, stale[0], 1)

	moved.Endpoints = lab.Endpoints(r.b)
	r.apply(moved)
	r.store.Delete(deleted.Objects()...)
	for _, to := range stale {
		r.awaitFlows(lab.SCTP, to, 0)
	}
	for _, to := range healthy {
		r.awaitFlows(lab.SCTP, to, 1)
	}
}
