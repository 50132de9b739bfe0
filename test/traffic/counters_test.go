package traffic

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

func wantCounts(r *lab.Rig, what string, want counts) {
	r.Helper()
	series := lab.Metrics{}
	for key, n := range want {
		var service, port, outcome string
		if _, err := fmt.Sscan(key, &service, &port, &outcome); err != nil {
			r.Fatal(err)
		}
		series[fmt.Sprintf(`%s{namespace="default",outcome=%q,port=%q,service=%q}`, connections, outcome, port, service)] = n
	}
	if got := r.Proxy.Metrics().Select(connections); !maps.Equal(got, series) {
		r.Fatalf("%s:\n got %v\nwant %v", what, got, series)
	}
}

// connectEach makes n connections in each family, which must all get the verdict.
func connectEach(r *lab.Rig, n int, from *lab.Host, protocol lab.Protocol, to lab.IPs, port uint16, want lab.Verdict) {
	r.Helper()
	timeout := lab.Patience
	if want == lab.Dropped {
		timeout = 50 * time.Millisecond
	}
	for _, f := range lab.Families {
		for range n {
			if err := from.Send(lab.Probe{Protocol: protocol, To: to.At(f, port), Timeout: timeout}).Want(want); err != nil {
				r.Fatalf("%s to %v: %v", from.Name, to.At(f, port), err)
			}
		}
	}
}

func TestEachOutcomeIsCountedExactly(t *testing.T) {
	rigs, pool := twoNodes(t)
	r, here, there := rigs[0], pool[0], pool[1]
	pod := r.Client
	svc := lab.Service{
		Name: "web", Annotations: map[string]string{model.MetricsAnnotation: "true"},
		ClusterIP: lab.ClusterIP(1), LoadBalancerIP: lab.LoadBalancerIP(1), ExternalLocal: true, SourceRanges: r.Outside.IP.Prefixes().Strings(),
		Ports:     []lab.Port{{Name: "http", NodePort: 30080}, {Name: "dns", Protocol: lab.UDP, Port: 53, NodePort: 30053}},
		Endpoints: []lab.Endpoint{here},
	}
	uncounted := lab.Service{Name: "quiet", ClusterIP: lab.ClusterIP(2), Endpoints: pool}
	r.Apply(svc, uncounted)
	r.Start()
	want := counts{}
	for _, port := range []string{"http", "dns"} {
		for _, outcome := range []string{"forwarded", "rejected", "dropped", "denied"} {
			want["web "+port+" "+outcome] = 0
		}
	}
	wantCounts(r, "at the start", want)

	connectEach(r, 1, pod, lab.TCP, uncounted.ClusterIP, 80, lab.Answered)
	connectEach(r, 1, pod, lab.TCP, svc.ClusterIP, 80, lab.Answered)
	connectEach(r, 2, r.Node.Host, lab.TCP, r.Node.IP, 30080, lab.Answered)
	connectEach(r, 4, r.Outside, lab.TCP, svc.LoadBalancerIP, 80, lab.Answered)
	connectEach(r, 3, pod, lab.TCP, svc.LoadBalancerIP, 80, lab.Dropped)
	flow := r.Outside.DialUDP(netip.AddrPortFrom(r.Node.IP[lab.IPv4], 30053))
	for range 5 {
		if err := flow.Ask().Want(lab.Answered); err != nil {
			t.Fatal(err)
		}
	}
	want["web http forwarded"], want["web http denied"], want["web dns forwarded"] = 14, 6, 1
	wantCounts(r, "with a local endpoint", want)

	svc.Endpoints = []lab.Endpoint{there}
	applyAndSync(r, svc)
	connectEach(r, 1, pod, lab.TCP, r.Node.IP, 30080, lab.Answered)
	connectEach(r, 2, r.Outside, lab.TCP, r.Node.IP, 30080, lab.Dropped)
	connectEach(r, 1, r.Outside, lab.UDP, svc.LoadBalancerIP, 53, lab.Dropped)
	svc.InternalLocal = true
	applyAndSync(r, svc)
	connectEach(r, 1, pod, lab.TCP, svc.ClusterIP, 80, lab.Dropped)
	want["web http forwarded"], want["web http dropped"], want["web dns dropped"] = 16, 6, 2
	wantCounts(r, "with a remote endpoint", want)

	svc.Endpoints = nil
	applyAndSync(r, svc)
	connectEach(r, 1, pod, lab.UDP, svc.ClusterIP, 53, lab.Rejected)
	connectEach(r, 2, r.Outside, lab.UDP, r.Node.IP, 30053, lab.Rejected)
	want["web dns rejected"] = 6
	wantCounts(r, "with no endpoint", want)

	// No scrape comes between these connections and the repair.
	connectEach(r, 1, pod, lab.UDP, svc.ClusterIP, 53, lab.Rejected)
	r.Node.NFT("add chain ip nftproxy stray")
	r.Proxy.Await(lab.Patience, func() error {
		if loads := strings.Count(r.Proxy.Log(), "Loaded all rules"); loads != 2 {
			return fmt.Errorf("%d loads", loads)
		}
		return nil
	})
	svc.LoadBalancerIP = lab.LoadBalancerIP(2)
	applyAndSync(r, svc)
	connectEach(r, 1, pod, lab.UDP, svc.ClusterIP, 53, lab.Rejected)
	want["web dns rejected"] = 10
	wantCounts(r, "after a repair and a new address", want)

	syncAfter(r, func() { r.Store.Delete(svc.Objects()...) })
	wantCounts(r, "after deletion", counts{})
}

func TestServiceMetricsCountsEveryService(t *testing.T) {
	rigs, pool := twoNodes(t)
	r := rigs[0]
	svc := lab.Service{Name: "web", ClusterIP: lab.ClusterIP(1), Annotations: sourceHash, AffinitySeconds: 60, Endpoints: pool}
	r.Apply(svc)
	r.Start("--service-metrics")
	connectEach(r, 3, r.Outside, lab.TCP, svc.ClusterIP, 80, lab.Answered)
	wantCounts(r, "an unnamed port", counts{"web 80 forwarded": 6, "web 80 rejected": 0})
}
