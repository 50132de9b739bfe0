package proxier

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/test/lab"
)

// node is a rig in a lab, with two pods and an outside client.
type node struct {
	*rig
	t      testing.TB
	host   *lab.Node
	client *lab.Host
	a, b   lab.Endpoint
}

func newNode(t *testing.T) *node {
	t.Parallel()
	return nodeFor(t)
}

func nodeFor(t testing.TB) *node {
	l := lab.New(t)
	n := l.AddNode("here")
	r := newRig(t, n.NS, defaultOptions())
	r.listed()
	return &node{r, t, n, l.AddClient("client", n), n.AddPod("a").Endpoint(), n.AddPod("b").Endpoint()}
}

func balancer(n int, endpoints ...lab.Endpoint) lab.Service {
	return lab.Service{
		Name: fmt.Sprint("s", n), Endpoints: endpoints, ClusterIP: lab.ClusterIP(n).Only(lab.IPv4), LoadBalancerIP: lab.LoadBalancerIP(n).Only(lab.IPv4),
	}
}

func (n *node) put(services ...lab.Service) {
	for _, s := range services {
		n.Tracker.OnServiceUpdate(convert.Service(s.Object()))
		slice, _ := convert.EndpointSlice(s.Slice(lab.IPv4))
		n.Tracker.OnEndpointSliceUpdate(slice)
	}
}

func (n *node) apply(services ...lab.Service) {
	n.t.Helper()
	n.put(services...)
	n.mustSync(n.t)
}

// want checks who answers at an address; "" means nobody.
func (n *node) want(to lab.IPs, pod string) {
	n.t.Helper()
	probe := lab.Probe{To: to.At(lab.IPv4, 80), Timeout: lab.Patience}
	if pod == "" {
		probe.Timeout = 200 * time.Millisecond
	}
	if o := n.client.Send(probe); o.Pod != pod {
		n.t.Errorf("%v: %v, want an answer from %q", probe.To, o, pod)
	}
}

// wantProblem checks that s is the only Service with a problem, and that an event and the metric name it.
func (n *node) wantProblem(s lab.Service, reason, text string) {
	n.t.Helper()
	all := n.View.Summary().Problems
	own := all[model.Name{Namespace: "default", Name: s.Name}]
	if len(all) != 1 || len(own) != 1 || own[0].Reason != reason || !strings.Contains(own[0].Message, text) {
		n.t.Fatalf("problems %v, want only %s of %s with %q", all, reason, s.Name, text)
	}
	if series := n.problemSeries(); series != 1 || n.events[len(n.events)-1] != own[0] {
		n.t.Errorf("%d series, and events %v", series, n.events)
	}
}

func (n *node) problemSeries() int {
	families, err := n.registry.Gather()
	if err != nil {
		n.t.Fatal(err)
	}
	for _, family := range families {
		if family.GetName() == "nftproxy_service_problems" {
			return len(family.GetMetric())
		}
	}
	return 0
}

func TestAKernelWithoutHashingChoosesAtRandom(t *testing.T) {
	n := newNode(t)
	n.kernel.lacks = "jhash"
	s := balancer(1, n.a)
	s.Annotations = map[string]string{model.BalanceAnnotation: "source-hash"}
	n.apply(s)
	n.want(s.ClusterIP, "a")
	n.wantProblem(s, plan.ReasonNoHash, "nft_hash")
}

func TestAKernelThatLacksAModuleOfOneFamilyServesTheOther(t *testing.T) {
	n := newNode(t)
	n.kernel.lacks = "dnat ip6"
	const kubeProxys = "table ip6 kube-proxy { chain services { }; }"
	n.host.NFT(kubeProxys)
	s := balancer(1, n.a)
	n.apply(s)
	n.want(s.ClusterIP, "a")
	if families := n.View.Host().Families; families != (model.PerFamily[bool]{true, false}) || !n.health.Snapshot().Ready {
		t.Errorf("families %v, and health %+v", families, n.health.Snapshot())
	}

	s.ClusterIP = lab.ClusterIP(1)
	n.apply(s)
	if health := n.health.Snapshot(); health.Ready || !health.Live || !strings.Contains(n.History().Unserved, "IPv6 is not served") {
		t.Errorf("with an IPv6 Service, the health is %+v, and the history %+v", health, n.History())
	}
	n.host.NFT("list chain ip6 kube-proxy services")
}

func TestAKernelThatLacksAModuleForRetriesServesWithoutThem(t *testing.T) {
	for _, statement := range []string{"log group", "limit rate", "jhash"} {
		t.Run(statement, func(t *testing.T) {
			n := newNode(t)
			n.kernel.lacks = statement
			o := defaultOptions()
			o.RetryRefused = true
			n.Configure(o, AnyHost)
			crashed := n.host.AddPod("crashed")
			crashed.Crash()
			serving, refusing := balancer(1, n.a), balancer(2, crashed.Endpoint())
			n.apply(serving, refusing)

			n.want(serving.ClusterIP, "a")
			lab.Must(t, n.client.Connect(lab.TCP, refusing.ClusterIP.At(lab.IPv4, 80)).Want(lab.Refused))
			if n.View.Host().Retry || !n.health.Snapshot().Ready {
				t.Errorf("retries are %t, and the health is %+v", n.View.Host().Retry, n.health.Snapshot())
			}
		})
	}
}

func TestAKernelWithoutFIBGoesByTheDaemonsAddresses(t *testing.T) {
	n := newNode(t)
	n.kernel.lacks = "fib "
	s := balancer(1, n.a)
	s.ClusterIP, s.Ports = lab.ClusterIP(1), []lab.Port{{NodePort: 30080}}
	o := defaultOptions()
	o.NodePorts.CIDRs = append(o.NodePorts.CIDRs, netip.MustParsePrefix("::/0"))
	n.Configure(o, AnyHost)
	slice, _ := convert.EndpointSlice(s.Slice(lab.IPv6))
	n.Tracker.OnEndpointSliceUpdate(slice)
	for _, step := range [][2]lab.IPs{{n.host.IP, n.host.SecondIP}, {n.host.SecondIP, n.host.IP}} {
		listed, unlisted := step[0], step[1]
		n.SetAddresses(listed[:])
		n.apply(s)
		for _, f := range lab.Families {
			lab.Must(t, n.client.Connect(lab.TCP, listed.At(f, 30080)).WantPod("a"))
			lab.Must(t, n.client.Connect(lab.TCP, unlisted.At(f, 30080)).Want(lab.Refused))
		}
	}
	if !n.health.Snapshot().Ready {
		t.Errorf("health %+v", n.health.Snapshot())
	}
}

// The runner would rest after a sync that fails, and so delay every change.
func TestAFailedCleanUpFailsNoSync(t *testing.T) {
	n := newNode(t)
	n.kernel.fault = failsCleanup
	s := balancer(1, n.a)
	n.apply(s)
	n.loop.cleanUpAt = n.loop.cleanUpAt.Add(time.Hour) // however slow the machine is
	n.apply(s)
	if n.kernel.cleanUps != 1 || n.loop.cleanUpAt.IsZero() {
		t.Errorf("%d clean-ups were tried, and the next is due at %v", n.kernel.cleanUps, n.loop.cleanUpAt)
	}
	n.kernel.fault, n.loop.cleanUpAt = noFault, time.Now()
	n.apply(s)
	if n.kernel.cleanUps != 2 || !n.loop.cleanUpAt.IsZero() {
		t.Errorf("%d clean-ups were tried, and another is due at %v", n.kernel.cleanUps, n.loop.cleanUpAt)
	}
}

// The health port listens in the test's own namespace, where the rig runs.
func TestHealthPortWaitsForTheRules(t *testing.T) {
	n := newNode(t)
	s := balancer(1)
	s.ExternalLocal, s.HealthCheckNodePort = true, 31999
	wantStatus := func(want int) {
		t.Helper()
		response, err := http.Get("http://127.0.0.1:31999/")
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		if response.StatusCode != want {
			t.Errorf("status %d, want %d", response.StatusCode, want)
		}
	}
	n.apply(s)
	wantStatus(http.StatusServiceUnavailable)

	n.kernel.fault, s.Endpoints = failsOutright, []lab.Endpoint{n.a}
	n.put(s)
	if n.sync(context.Background()) == nil || n.History().LastError == "" {
		t.Fatal("the sync did not fail")
	}
	wantStatus(http.StatusServiceUnavailable)

	n.kernel.fault = noFault
	n.mustSync(t)
	wantStatus(http.StatusOK)
	n.want(s.LoadBalancerIP, "a")
}

func TestNothingIsWrittenFromAnIncompletePicture(t *testing.T) {
	n := newNode(t)
	s := balancer(1, n.a)
	n.apply(s)
	name := model.Name{Namespace: "default", Name: s.Name}

	n.Tracker.Batch(func() {
		n.Tracker.OnServiceDelete(name)
		n.mustSync(t)
		n.want(s.ClusterIP, "a")
		n.put(s)
	})
	n.Tracker.Reset()
	n.Tracker.OnSynced(model.Services)
	n.Tracker.OnSynced(model.Nodes)
	n.mustSync(t)
	n.want(s.ClusterIP, "a")

	n.Tracker.OnSynced(model.EndpointSlices)
	n.mustSync(t)
	n.want(s.ClusterIP, "")
}
