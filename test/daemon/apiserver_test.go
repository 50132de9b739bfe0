//go:build e2e

package daemon

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

const staleness = "nftproxy_watch_stale_seconds"

// TestAPIServerFaults shares one control plane, so its parts run in turn, and
// each uses Service numbers of its own.
func TestAPIServerFaults(t *testing.T) {
	c := cluster.New(t)
	c.StartAPIServer(cluster.StreamingLists)
	run := func(name string, play func(*lab.Rig, *cluster.Cluster)) {
		t.Run(name, func(t *testing.T) {
			play(lab.NewRigOn(t, c.For(t)), c.For(t))
		})
	}
	run("a kill and a slow server lose no connection", killWithSlowServer)
	run("an expired watch ends like a fresh start", expiredWatch)
	run("a silent connection is noticed", silentConnection)
	run("the Node comes, changes and is recreated", nodeChanges)
	run("problems become events", problemEvents)
	run("a pod that keeps refusing becomes an event", refusalEvent)
	run("a reload changes the kubeconfig", changeKubeconfig)

	// Only c's own test may start and stop the server.
	outages(lab.NewRigOn(t, c), c)
}

// steadyTraffic uses UDP, since TCP would hide a short gap by trying again.
func steadyTraffic(r *lab.Rig, s lab.Service) *lab.Traffic {
	return r.Client.StartTraffic(lab.Probe{Protocol: lab.UDP, To: s.ClusterIP.At(lab.IPv4, lab.ServicePort), Timeout: lab.Patience}, 200, 30_000)
}

func wantNoLoss(r *lab.Rig, traffic *lab.Traffic) {
	r.Helper()
	traffic.AwaitMore(r, 20)
	if report := traffic.Stop(); report.Lost > 0 {
		r.Errorf("%v", report)
	}
}

// awaitFreshStart expects the rules that a new node of the same name gets.
func awaitFreshStart(r *lab.Rig, flags ...string) {
	r.Helper()
	fresh := lab.New(r).AddNode(r.Node.Name)
	defer fresh.StartProxy(lab.NFTProxy, r.Args(flags...)...).Kill()
	lab.Eventually(r, "the rules of a fresh start", func() error {
		return r.Node.Ruleset().WithoutHistory().Want(fresh.Ruleset().WithoutHistory())
	})
}

func killWithSlowServer(r *lab.Rig, c *cluster.Cluster) {
	plain, sticky := lab.NewService(1, r.A, r.B), lab.NewService(2, r.A, r.B)
	sticky.AffinitySeconds = 600
	r.Apply(plain, sticky)
	f := newFront(r, c)
	r.Proxy = r.Node.StartProxy(lab.NFTProxy, "--master="+f.url)
	r.AwaitMetric(3, "nftproxy_services") // one is the API server's own
	chosen, traffic := r.Choices(sticky), steadyTraffic(r, plain)

	for _, late := range []string{"endpointslices", "services", "nodes"} {
		traffic.AwaitMore(r, 20)
		r.Proxy.Kill()
		intact := r.Node.Ruleset()
		arrived, release := f.hold(late)
		r.Proxy.Relaunch()
		awaitRequest(r, arrived)
		r.Proxy.Await(lab.Patience, func() error { return r.Health(http.StatusOK, http.StatusServiceUnavailable, http.StatusOK) })
		r.AwaitMetricAbove(0, staleness, `resource="`+late+`"`)
		r.Must(r.Node.Ruleset().Want(intact))
		r.WantChoices("while "+late+" are late", chosen, sticky)
		release()
		r.Proxy.AwaitReady()
	}
	wantNoLoss(r, traffic)
	r.WantChoices("in the end", chosen, sticky)
}

func expiredWatch(r *lab.Rig, c *cluster.Cluster) {
	deleted, emptied, changed := lab.NewService(11, r.A), lab.NewService(12, r.A), lab.NewService(13, r.A)
	f := newFront(r, c)
	r.Proxy = r.Node.StartProxy(lab.NFTProxy, "--master="+f.url, "--cluster-cidr="+lab.ClusterCIDR.String())
	r.Apply(deleted, emptied, changed) // a new watch that ends with no event would be followed by a list
	for _, s := range []lab.Service{deleted, emptied, changed} {
		r.AwaitPod(r.Client, r.Frontends(s), "a")
	}

	servicesHeld, releaseServices := f.hold("services")
	slicesHeld, releaseSlices := f.hold("endpointslices")
	awaitRequest(r, servicesHeld)
	awaitRequest(r, slicesHeld)
	changed.Endpoints = lab.Endpoints(r.B)
	r.Store.Delete(append(emptied.Slices(), deleted.Object())...)
	r.Apply(changed)
	r.WantPod(r.Client, r.Frontends(changed), "a")
	releaseServices()
	releaseSlices()

	r.AwaitPod(r.Client, r.Frontends(changed), "b")
	r.Client.AwaitVerdict(lab.TCP, emptied.ClusterIP.At(lab.IPv4, lab.ServicePort), lab.Refused)
	awaitFreshStart(r)
	if r.Proxy.Metric("rest_client_requests_total", `code="410"`) != 2 {
		r.Error("the watches did not both expire")
	}
}

func silentConnection(r *lab.Rig, _ *cluster.Cluster) {
	s := lab.NewService(21, r.A)
	r.Apply(s)
	r.Start()
	r.AwaitPod(r.Client, r.Frontends(s), "a")

	r.Node.SetControlLink(false)
	s.Endpoints = lab.Endpoints(r.B)
	r.Apply(s)
	r.AwaitMetricAbove(0, staleness, `resource="endpointslices"`)
	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))
	r.WantPod(r.Client, r.Frontends(s), "a")

	r.Node.SetControlLink(true)
	r.AwaitPod(r.Client, r.Frontends(s), "b")
	r.AwaitMetric(0, staleness)
}

func nodeChanges(r *lab.Rig, _ *cluster.Cluster) {
	s := lab.NewService(31, r.A)
	r.Apply(s)
	r.Store.Delete(r.Node.Object())
	r.Start(lab.NFTablesMode, "--detect-local-mode=NodeCIDR")
	r.AwaitPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "a")
	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusServiceUnavailable))

	await := func(when string, serving, closed lab.IPs, podIsLocal bool) {
		r.Helper()
		for _, f := range lab.Families {
			r.Outside.AwaitPod(lab.TCP, serving.At(f, lab.NodePort(31)), "a")
			r.Outside.AwaitVerdict(lab.TCP, closed.At(f, lab.NodePort(31)), lab.Refused)
			lab.Eventually(r, "masquerading "+when, func() error {
				if o := r.Client.Probe(lab.TCP, s.ClusterIP.At(f, lab.ServicePort)); o.Pod != "a" || o.Masqueraded == podIsLocal {
					return fmt.Errorf("%v", o)
				}
				return nil
			})
		}
		lab.Eventually(r, "health "+when, func() error { return r.Health(http.StatusOK, http.StatusOK, http.StatusOK) })
	}
	r.Store.Apply(r.Node.Object())
	await("once the Node exists", r.Node.IP, r.Node.SecondIP, true)

	moved := nodeWith(r, r.Node.SecondIP)
	r.Store.Apply(moved)
	await("with new addresses", r.Node.SecondIP, r.Node.IP, true)

	r.Store.Delete(moved)
	lab.Eventually(r, "health without the Node", func() error { return r.Health(http.StatusOK, http.StatusOK, http.StatusServiceUnavailable) })
	r.WantPod(r.Outside, r.Node.SecondIP.Both(lab.NodePort(31)), "a")

	r.Node.PodCIDR = lab.Prefixes{netip.MustParsePrefix("10.244.99.0/24"), netip.MustParsePrefix("fd00:244:99::/64")}
	r.Store.Apply(r.Node.Object())
	await("with another pod CIDR", r.Node.IP, r.Node.SecondIP, false)
}

func problemEvents(r *lab.Rig, c *cluster.Cluster) {
	owner, loser, thief, halfClosed := lab.NewService(41, r.A), lab.NewService(42, r.B), lab.NewService(43, r.B), lab.NewService(44, r.A)
	loser.ExternalIP, thief.ExternalIP = owner.LoadBalancerIP, owner.ClusterIP
	halfClosed.SourceRanges = r.Outside.IP.Prefixes().Strings()[:1]
	r.Apply(owner, loser, thief, halfClosed)
	r.Start()

	for service, want := range map[string][2]string{
		loser.Name:      {"AddressContested", owner.Name},
		thief.Name:      {"UnusableAddress", owner.Name},
		halfClosed.Name: {"SourceRangesCloseFamily", "no IPv6 range"},
	} {
		awaitWarning(r, c, service, want[0], want[1])
	}
}

func awaitWarning(r *lab.Rig, c *cluster.Cluster, service, reason, text string) {
	r.Helper()
	lab.Eventually(r, "a warning for "+service, func() error {
		var events v1.EventList
		c.Read("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name="+service, &events)
		if !slices.ContainsFunc(events.Items, func(e v1.Event) bool {
			return e.Type == v1.EventTypeWarning && e.Reason == reason && strings.Contains(e.Message, text)
		}) {
			return fmt.Errorf("none of %d events is %s with %q", len(events.Items), reason, text)
		}
		return nil
	})
}

func refusalEvent(r *lab.Rig, c *cluster.Cluster) {
	s := lab.NewService(45, r.A, r.B)
	r.B.Crash()
	r.Apply(s)
	r.Start()
	traffic := r.Client.StartSerialTraffic(lab.Probe{To: s.ClusterIP.At(lab.IPv4, lab.ServicePort), Timeout: lab.Patience}, 20, 1000)
	awaitWarning(r, c, s.Name, "EndpointRefusing", r.B.IP.At(lab.IPv4, lab.PodPort).String())
	wantNoLoss(r, traffic)
	r.WantLoggedOnce("EndpointRefusing")
}

// outages has the API server come back without streaming lists, and then with them.
func outages(r *lab.Rig, c *cluster.Cluster) {
	s := lab.NewService(51, r.A)
	r.Apply(s)
	r.Start()
	r.AwaitPod(r.Client, r.Frontends(s), "a")
	traffic := steadyTraffic(r, s)

	for i, lists := range []string{cluster.NoStreamingLists, cluster.StreamingLists} {
		intact := r.Node.Ruleset()
		c.StopAPIServer()
		r.AwaitMetricAbove(0, staleness, `resource="services"`)
		r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))
		r.Must(r.Node.Ruleset().Want(intact))

		c.StartAPIServer(lists)
		added := lab.NewService(52+i, r.B)
		r.Apply(added)
		r.AwaitPod(r.Client, r.Frontends(added), "b")
		r.AwaitMetric(0, staleness)
		awaitFreshStart(r)
	}
	wantNoLoss(r, traffic)
}
