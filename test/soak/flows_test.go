//go:build soak

package soak

import (
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

const deletedFlows = "kubeproxy_conntrack_reconciler_deleted_entries_total"

// flood opens n UDP flows through the node, with one empty datagram each.
func (s *site) flood(from *lab.Host, to netip.AddrPort, n int) {
	const portsEach = 50_000
	s.node.KeepUDPFlows()
	for first := 0; first < n; first += portsEach {
		source := from.IP.Add(10 + first/portsEach)[lab.IPv4]
		from.AddAddr(source)
		from.Flood(netip.AddrPortFrom(source, 10_000), to, min(portsEach, n-first))
	}
	if got := s.flows(to); got != n {
		s.Fatalf("%d flows were opened, want %d (nf_conntrack_max is %s)", got, n, conntrackMax())
	}
}

func conntrackMax() string {
	text, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_max") // only for a message
	return strings.TrimSpace(string(text))
}

func (s *site) flows(to netip.AddrPort) int {
	return strings.Count(s.node.Run(lab.Tool(s, "conntrack"), "--dump", "--proto", "udp",
		"--orig-dst", to.Addr().String(), "--orig-port-dst", strconv.Itoa(int(to.Port()))), "\n")
}

func (s *site) udpService() lab.Service {
	return lab.Service{
		Name: "dns", ClusterIP: lab.ClusterIP(1).Only(lab.IPv4), ExternalIP: s.node.IP.Only(lab.IPv4),
		Ports: []lab.Port{{Protocol: lab.UDP, Port: 53}}, Endpoints: lab.Endpoints(s.a),
	}
}

func TestUnrelatedFlowsStayAndTakeNoMemory(t *testing.T) {
	const n, slack = 200_000, 8 * mib
	s := newSite(t)
	dns, outside := s.udpService(), s.lab.AddClient("outside", s.node)
	s.files.Apply(dns.Objects()...)
	proxy := startProxy(s.node, s.flags...)
	pinned, unrelated := outside.Pin(s.node.IP.At(lab.IPv4, 53)), s.node.IP.At(lab.IPv4, 5353)
	s.flood(outside, unrelated, n)

	before := peakMemory(t, proxy)
	for _, pod := range []*lab.Pod{s.b, s.a, s.b} {
		dns.Endpoints = lab.Endpoints(pod)
		s.files.Apply(dns.Slices()...)
		pinned.AwaitPod(pod.Name)
	}
	s.files.Delete(dns.Objects()...)
	pinned.AwaitVerdict(lab.Rejected)

	after := peakMemory(t, proxy)
	t.Logf("beside %d flows, peak memory went from %.1f to %.1f MiB", n, float64(before)/mib, float64(after)/mib)
	if after > before+slack {
		t.Error("that is too much")
	}
	if left := s.flows(unrelated); left != n {
		t.Errorf("%d unrelated flows are left, want %d", left, n)
	}
}

func TestStaleFlowsDelayNoChange(t *testing.T) {
	const n, tries, slack = 50_000, 3, 50 * time.Millisecond
	s := newSite(t)
	dns, outside := s.udpService(), s.lab.AddClient("outside", s.node)
	dns.Ports[0].TargetPort, dns.ExternalLocal = 9, true // nobody answers, and nothing is masqueraded
	dns.Endpoints = lab.Endpoints(s.a)
	s.files.Apply(dns.Objects()...)
	proxy := startProxy(s.node, s.flags...)
	to := s.node.IP.At(lab.IPv4, 53)

	// Other work on the machine can slow any try, but a blocked loop slows all.
	idle, busy, deletion := time.Hour, time.Hour, time.Hour
	for try := range tries {
		s.flood(outside, to, n)
		idle = min(idle, s.change())

		dns.Endpoints = lab.Endpoints([]*lab.Pod{s.b, s.a}[try%2])
		began := time.Now()
		s.files.Apply(dns.Slices()...)
		lab.Eventually(t, "the deletion to begin", func() error {
			if deleted := proxy.Metrics().Sum(deletedFlows); deleted <= float64(try*n) {
				return fmt.Errorf("%v flows are deleted", deleted)
			}
			return nil
		})
		busy = min(busy, s.change())
		awaitMetric(t, proxy, deletedFlows, (try+1)*n)
		deletion = min(deletion, time.Since(began))
	}
	t.Logf("a change took %v on an idle node, and %v during the %v in which %d flows were deleted",
		idle.Round(time.Millisecond), busy.Round(time.Millisecond), deletion.Round(time.Millisecond), n)
	if busy > idle+slack {
		t.Error("that is too long")
	}
}
