//go:build e2e

package faults

import (
	"fmt"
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
	run := func(name string, play func(*rig, *cluster.Cluster)) {
		t.Run(name, func(t *testing.T) {
			r := newNetwork(t)
			r.store = c.For(t)
			r.store.Apply(r.node.Object())
			defer r.store.Delete(r.node.Object()) // its pod CIDR cannot be changed
			play(r, c.For(t))
		})
	}
	run("a kill and a slow server lose no connection", killWithSlowServer)
	run("an expired watch ends like a fresh start", expiredWatch)
	run("a silent connection is noticed", silentConnection)
	run("the Node comes, changes and is recreated", nodeChanges)
	run("problems become events", problemEvents)

	// Only c's own test may start and stop the server.
	r := newNetwork(t)
	r.store = c
	outages(r, c)
}

// steadyTraffic uses UDP, since TCP would hide a short gap by trying again.
func (r *rig) steadyTraffic(s lab.Service) *lab.Traffic {
	return r.client.StartTraffic(lab.Probe{Protocol: lab.UDP, To: s.ClusterIP.At(lab.IPv4, port), Timeout: lab.Patience}, 200, 30_000)
}

func (r *rig) wantNoLoss(traffic *lab.Traffic) {
	r.Helper()
	traffic.AwaitMore(r, 20)
	if report := traffic.Stop(); report.Lost > 0 {
		r.Errorf("%v", report)
	}
}

// awaitFreshStart expects the rules that a new node of the same name gets.
func (r *rig) awaitFreshStart(flags ...string) {
	r.Helper()
	fresh := lab.New(r).AddNode(r.node.Name)
	defer fresh.StartProxy(lab.NFTProxy, r.args(flags...)...).Kill()
	lab.Eventually(r, "the rules of a fresh start", func() error { return r.node.Ruleset().Want(fresh.Ruleset()) })
}

func killWithSlowServer(r *rig, c *cluster.Cluster) {
	plain, sticky := service(1, r.a, r.b), service(2, r.a, r.b)
	sticky.AffinitySeconds = 600
	r.apply(plain, sticky)
	f := r.newFront(c)
	r.proxy = r.node.StartProxy(lab.NFTProxy, "--master="+f.url)
	r.awaitMetric(3, "nftproxy_services") // one is the API server's own
	chosen, traffic := r.choices(sticky), r.steadyTraffic(plain)

	for _, late := range []string{"endpointslices", "services", "nodes"} {
		traffic.AwaitMore(r, 20)
		r.proxy.Kill()
		intact := r.node.Ruleset()
		arrived, release := f.hold(late)
		r.proxy.Relaunch()
		r.await(arrived)
		r.proxy.Await(lab.Patience, func() error { return r.health(ok, unavailable, ok) })
		r.awaitMetricAbove(0, staleness, `resource="`+late+`"`)
		r.must(r.node.Ruleset().Want(intact))
		r.wantChoices("while "+late+" are late", chosen, []lab.Service{sticky})
		release()
		r.proxy.AwaitReady()
	}
	r.wantNoLoss(traffic)
	r.wantChoices("in the end", chosen, []lab.Service{sticky})
}

func expiredWatch(r *rig, c *cluster.Cluster) {
	deleted, emptied, changed := service(11, r.a), service(12, r.a), service(13, r.a)
	r.apply(deleted, emptied, changed)
	f := r.newFront(c)
	r.proxy = r.node.StartProxy(lab.NFTProxy, "--master="+f.url, "--cluster-cidr="+lab.ClusterCIDR.String())
	for _, s := range []lab.Service{deleted, emptied, changed} {
		r.awaitPod(r.client, r.frontends(s), "a")
	}

	servicesHeld, releaseServices := f.hold("services")
	slicesHeld, releaseSlices := f.hold("endpointslices")
	r.await(servicesHeld)
	r.await(slicesHeld)
	changed.Endpoints = lab.Endpoints(r.b)
	r.store.Delete(append(emptied.Slices(), deleted.Object())...)
	r.apply(changed)
	r.wantPod(r.client, r.frontends(changed), "a")
	releaseServices()
	releaseSlices()

	r.awaitPod(r.client, r.frontends(changed), "b")
	r.client.AwaitVerdict(lab.TCP, emptied.ClusterIP.At(lab.IPv4, port), lab.Rejected)
	r.awaitFreshStart()
	if r.proxy.Metric("rest_client_requests_total", `code="410"`) != 2 {
		r.Error("the watches did not both expire")
	}
}

func silentConnection(r *rig, _ *cluster.Cluster) {
	s := service(21, r.a)
	r.apply(s)
	r.start()
	r.awaitPod(r.client, r.frontends(s), "a")

	r.node.SetControlLink(false)
	s.Endpoints = lab.Endpoints(r.b)
	r.apply(s)
	r.awaitMetricAbove(0, staleness, `resource="endpointslices"`)
	r.must(r.health(ok, ok, ok))
	r.wantPod(r.client, r.frontends(s), "a")

	r.node.SetControlLink(true)
	r.awaitPod(r.client, r.frontends(s), "b")
	r.awaitMetric(0, staleness)
}

func nodeChanges(r *rig, _ *cluster.Cluster) {
	s := service(31, r.a)
	r.apply(s)
	r.store.Delete(r.node.Object())
	r.start(nftablesMode, "--detect-local-mode=NodeCIDR")
	r.awaitPod(r.client, both(s.ClusterIP, port), "a")
	r.must(r.health(ok, ok, unavailable))

	await := func(when string, serving, closed lab.IPs, podIsLocal bool) {
		r.Helper()
		for _, f := range lab.Families {
			r.outside.AwaitPod(lab.TCP, serving.At(f, nodePort(31)), "a")
			r.outside.AwaitVerdict(lab.TCP, closed.At(f, nodePort(31)), lab.Refused)
			lab.Eventually(r, "masquerading "+when, func() error {
				if o := r.client.Probe(lab.TCP, s.ClusterIP.At(f, port)); o.Pod != "a" || o.Masqueraded == podIsLocal {
					return fmt.Errorf("%v", o)
				}
				return nil
			})
		}
		lab.Eventually(r, "health "+when, func() error { return r.health(ok, ok, ok) })
	}
	r.store.Apply(r.node.Object())
	await("once the Node exists", r.node.IP, r.node.SecondIP, true)

	moved := r.nodeWith(r.node.SecondIP)
	r.store.Apply(moved)
	await("with new addresses", r.node.SecondIP, r.node.IP, true)

	r.store.Delete(moved)
	lab.Eventually(r, "health without the Node", func() error { return r.health(ok, ok, unavailable) })
	r.wantPod(r.outside, both(r.node.SecondIP, nodePort(31)), "a")

	r.node.PodCIDR = lab.Prefixes{netip.MustParsePrefix("10.244.99.0/24"), netip.MustParsePrefix("fd00:244:99::/64")}
	r.store.Apply(r.node.Object())
	await("with another pod CIDR", r.node.IP, r.node.SecondIP, false)
}

func problemEvents(r *rig, c *cluster.Cluster) {
	owner, loser, thief, halfClosed := service(41, r.a), service(42, r.b), service(43, r.b), service(44, r.a)
	loser.ExternalIP, thief.ExternalIP = owner.LoadBalancerIP, owner.ClusterIP
	halfClosed.SourceRanges = r.outside.IP.Prefixes().Strings()[:1]
	r.apply(owner, loser, thief, halfClosed)
	r.start()

	for service, want := range map[string][2]string{
		loser.Name:      {"AddressContested", owner.Name},
		thief.Name:      {"UnusableAddress", owner.Name},
		halfClosed.Name: {"SourceRangesCloseFamily", "no IPv6 range"},
	} {
		lab.Eventually(r, "a warning for "+service, func() error {
			var events v1.EventList
			c.Read("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name="+service, &events)
			if !slices.ContainsFunc(events.Items, func(e v1.Event) bool {
				return e.Type == v1.EventTypeWarning && e.Reason == want[0] && strings.Contains(e.Message, want[1])
			}) {
				return fmt.Errorf("none of %d events has %q", len(events.Items), want)
			}
			return nil
		})
	}
}

// outages has the API server come back without streaming lists, and then with them.
func outages(r *rig, c *cluster.Cluster) {
	s := service(51, r.a)
	r.store.Apply(append(s.Objects(), r.node.Object())...)
	r.start()
	r.awaitPod(r.client, r.frontends(s), "a")
	traffic := r.steadyTraffic(s)

	for i, lists := range []string{cluster.NoStreamingLists, cluster.StreamingLists} {
		intact := r.node.Ruleset()
		c.StopAPIServer()
		r.awaitMetricAbove(0, staleness, `resource="services"`)
		r.must(r.health(ok, ok, ok))
		r.must(r.node.Ruleset().Want(intact))

		c.StartAPIServer(lists)
		added := service(52+i, r.b)
		r.apply(added)
		r.awaitPod(r.client, r.frontends(added), "b")
		r.awaitMetric(0, staleness)
		r.awaitFreshStart()
	}
	r.wantNoLoss(traffic)
}
