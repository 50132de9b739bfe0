package services

import (
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

const connections = "nftproxy_service_connections_total"

// counts maps "service port outcome" to a number of connections.
type counts map[string]float64

func (s *site) wantCounts(what string, want counts) {
	s.t.Helper()
	series := lab.Metrics{}
	for key, n := range want {
		var service, port, outcome string
		if _, err := fmt.Sscan(key, &service, &port, &outcome); err != nil {
			s.t.Fatal(err)
		}
		series[fmt.Sprintf(`%s{namespace="default",outcome=%q,port=%q,service=%q}`, connections, outcome, port, service)] = n
	}
	if got := s.proxy.Metrics().Select(connections); !maps.Equal(got, series) {
		s.t.Fatalf("%s:\n got %v\nwant %v", what, got, series)
	}
}

// connect makes n connections in each family, which must all get the verdict.
func (s *site) connect(n int, from *lab.Host, protocol lab.Protocol, to lab.IPs, port uint16, want lab.Verdict) {
	s.t.Helper()
	timeout := lab.Patience
	if want == lab.Dropped {
		timeout = 50 * time.Millisecond
	}
	for _, f := range lab.Families {
		for range n {
			if err := from.Send(lab.Probe{Protocol: protocol, To: to.At(f, port), Timeout: timeout}).Want(want); err != nil {
				s.t.Fatalf("%s to %v: %v", from.Name, to.At(f, port), err)
			}
		}
	}
}

func TestEachOutcomeIsCountedExactly(t *testing.T) {
	sites, pool := twoSites(t)
	s, here, there := sites[0], pool[0], pool[1]
	pod := s.AddPod("caller").Host
	svc := lab.Service{
		Name: "web", Annotations: map[string]string{model.MetricsAnnotation: "true"},
		ClusterIP: lab.ClusterIP(1), LoadBalancerIP: lab.LoadBalancerIP(1), ExternalLocal: true, SourceRanges: s.client.IP.Prefixes().Strings(),
		Ports:     []lab.Port{{Name: "http", NodePort: 30080}, {Name: "dns", Protocol: lab.UDP, Port: 53, NodePort: 30053}},
		Endpoints: []lab.Endpoint{here},
	}
	uncounted := lab.Service{Name: "quiet", ClusterIP: lab.ClusterIP(2), Endpoints: pool}
	s.start(nil, svc, uncounted)
	want := counts{}
	for _, port := range []string{"http", "dns"} {
		for _, outcome := range []string{"forwarded", "rejected", "dropped", "denied"} {
			want["web "+port+" "+outcome] = 0
		}
	}
	s.wantCounts("at the start", want)

	s.connect(1, pod, lab.TCP, uncounted.ClusterIP, 80, lab.Answered)
	s.connect(1, pod, lab.TCP, svc.ClusterIP, 80, lab.Answered)
	s.connect(2, s.Host, lab.TCP, s.IP, 30080, lab.Answered)
	s.connect(4, s.client, lab.TCP, svc.LoadBalancerIP, 80, lab.Answered)
	s.connect(3, pod, lab.TCP, svc.LoadBalancerIP, 80, lab.Dropped)
	flow := s.client.DialUDP(netip.AddrPortFrom(s.IP[lab.IPv4], 30053))
	for range 5 {
		if err := flow.Ask().Want(lab.Answered); err != nil {
			t.Fatal(err)
		}
	}
	want["web http forwarded"], want["web http denied"], want["web dns forwarded"] = 14, 6, 1
	s.wantCounts("with a local endpoint", want)

	svc.Endpoints = []lab.Endpoint{there}
	s.apply(svc)
	s.connect(1, pod, lab.TCP, s.IP, 30080, lab.Answered)
	s.connect(2, s.client, lab.TCP, s.IP, 30080, lab.Dropped)
	s.connect(1, s.client, lab.UDP, svc.LoadBalancerIP, 53, lab.Dropped)
	svc.InternalLocal = true
	s.apply(svc)
	s.connect(1, pod, lab.TCP, svc.ClusterIP, 80, lab.Dropped)
	want["web http forwarded"], want["web http dropped"], want["web dns dropped"] = 16, 6, 2
	s.wantCounts("with a remote endpoint", want)

	svc.Endpoints = nil
	s.apply(svc)
	s.connect(1, pod, lab.UDP, svc.ClusterIP, 53, lab.Rejected)
	s.connect(2, s.client, lab.UDP, s.IP, 30053, lab.Rejected)
	want["web dns rejected"] = 6
	s.wantCounts("with no endpoint", want)

	// No scrape comes between these connections and the repair.
	s.connect(1, pod, lab.UDP, svc.ClusterIP, 53, lab.Rejected)
	s.Run("nft", "add chain ip kube-proxy stray")
	s.proxy.Await(lab.Patience, func() error {
		if loads := strings.Count(s.proxy.Log(), "Loaded all rules"); loads != 2 {
			return fmt.Errorf("%d loads", loads)
		}
		return nil
	})
	svc.LoadBalancerIP = lab.LoadBalancerIP(2)
	s.apply(svc)
	s.connect(1, pod, lab.UDP, svc.ClusterIP, 53, lab.Rejected)
	want["web dns rejected"] = 10
	s.wantCounts("after a repair and a new address", want)

	s.change(func() { s.files.Delete(svc.Objects()...) })
	s.wantCounts("after deletion", counts{})
}

func TestServiceMetricsCountsEveryService(t *testing.T) {
	sites, pool := twoSites(t)
	s := sites[0]
	svc := lab.Service{Name: "web", ClusterIP: lab.ClusterIP(1), Annotations: sourceHash, AffinitySeconds: 60, Endpoints: pool}
	s.start([]string{"--service-metrics"}, svc)
	s.connect(3, s.client, lab.TCP, svc.ClusterIP, 80, lab.Answered)
	s.wantCounts("an unnamed port", counts{"web 80 forwarded": 6, "web 80 rejected": 0})
}
