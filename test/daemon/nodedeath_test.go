//go:build e2e

package daemon

import (
	"errors"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/pkg/proxier/workers/deadnodes"
	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// TestNodeDeath gives the figures of the README: run it with -v on an idle
// machine. Both proxies have the rights of system:node-proxier.
func TestNodeDeath(t *testing.T) {
	c := cluster.Start(t)
	run := func(name string, play func(*threeNodes)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			play(newThreeNodes(lab.NewRigOn(t, c.For(t))))
		})
	}
	run("kube-proxy", func(n *threeNodes) {
		n.StartProgram(lab.KubeProxy)
		report, _ := n.cutOff(func() {})
		if report.Lost == 0 {
			n.Error("a dead node cost kube-proxy nothing, so the comparison shows nothing")
		}
	})
	run("nftproxy", func(n *threeNodes) {
		n.start()
		report, plugIn := n.cutOff(func() { timeLog(n.Rig, asideLog) })
		if report.Lost > 0 {
			n.Error(report)
		}
		plugIn()
		timeLog(n.Rig, backLog)
		n.awaitNodeEvent(c, deadnodes.ReasonSetAside, regexp.QuoteMeta(n.victim.Node.IP[lab.IPv4].String()))
		n.awaitNodeEvent(c, deadnodes.ReasonBackInUse, "it answers again|its endpoints answer again") // either may be the first
	})
	run("nftproxy, when the API server goes too", func(n *threeNodes) {
		n.start()
		n.Node.SetControlLink(false)
		if report, _ := n.cutOff(func() { timeLog(n.Rig, asideLog) }); report.Lost > 0 {
			n.Error(report)
		}
	})
}

// cutOff unplugs the victim under 100 connections a second from clients that wait 5 s.
func (n *threeNodes) cutOff(meanwhile func()) (report lab.Report, plugIn func()) {
	n.Helper()
	const connections = 600
	n.AwaitPod(n.Client, n.web.ClusterIP.Both(lab.ServicePort), "victim")
	plugIn = n.Lab.Unplug(n.victim.Node.Host)
	traffic := n.Client.StartTraffic(lab.Probe{To: clusterIP4(n.web), Timeout: 5 * time.Second}, 100, connections)
	meanwhile()
	traffic.AwaitMore(n, connections-traffic.Made()-1)
	report = traffic.Stop()
	n.Logf("%d of %d connections failed", report.Lost, report.Made)
	return report, plugIn
}

func (n *threeNodes) awaitNodeEvent(c *cluster.Cluster, reason, pattern string) {
	n.Helper()
	text := regexp.MustCompile(pattern)
	lab.Eventually(n, "the event "+reason, func() error {
		var events v1.EventList
		c.For(n).Read("/api/v1/events", &events)
		if !slices.ContainsFunc(events.Items, func(e v1.Event) bool {
			return e.InvolvedObject.Name == n.victim.Node.Name && e.Reason == reason && text.MatchString(e.Message)
		}) {
			return errors.New("there is none")
		}
		return nil
	})
}

// The proxy has the default limit of 5 API requests a second.
func TestALargeCluster(t *testing.T) {
	t.Parallel()
	const size = 300
	f := newFleetRig(lab.NewRigOn(t, cluster.Start(t)), size)
	var nodes, pods []netip.Addr
	var zone []lab.Member
	for _, m := range f.Members {
		nodes, pods = append(nodes, m.IP), append(pods, m.PodIP)
		if m.Zone == f.victim.Zone {
			zone = append(zone, m)
		}
	}
	// A policy denies a client on a fifth of the nodes, and on every other one of those the probes too.
	some := lab.FleetService(f.Members[:size/5]...)
	f.Apply(some)
	var mends []func()
	for i, m := range f.Members[:size/5] {
		mends = append(mends, f.Deny(m, []*lab.Host{f.Client, f.Node.Host}[:1+i%2]...))
	}
	f.start()

	t.Log("a new firewall closes those nodes, of which some have pods that answer")
	mends = append(mends, f.Inject(lab.Closed, nodes[:size/5]...))
	denied := f.connect(f.Client, some, 1100*time.Millisecond, 100)
	f.AwaitMetricAbove(size/10-1, checksMetric, `result="vetoed"`)
	f.AwaitMetricAbove(size/2, checksMetric, `result="unknown"`)
	denied.Stop()
	wantNoneAside(f.Rig)
	for _, mend := range mends {
		mend()
	}
	f.Proxy.Restart()
	f.AwaitKnownNodes(size)

	t.Log("a new firewall drops all probes between nodes, and a policy denies a client")
	mends = []func(){f.Inject(lab.Silent, nodes...), f.Inject(lab.Silent, pods...)}
	denied = f.connect(f.Client, f.web, 1100*time.Millisecond, 100)
	f.AwaitMetricAbove(size/2, checksMetric, `result="isolated"`)
	denied.Stop()
	wantNoneAside(f.Rig)
	for _, mend := range mends {
		mend()
	}
	f.Proxy.Restart() // which forgets the Nodes that it still wants to fetch
	f.AwaitKnownNodes(size)

	t.Log("a zone dies")
	requests := func() float64 { return f.Proxy.Metric("rest_client_requests_total", `method="GET"`) }
	before, began := requests(), time.Now()
	f.kill(zone...)
	traffic := f.connect(f.Client, f.web, lab.Patience, 100)
	f.AwaitMetric(float64(len(zone)), asideMetric)
	took, sent := time.Since(began), requests()-before
	report := traffic.Stop()
	t.Logf("%d nodes were set aside after %v and %v GET requests; %d of %d connections failed", len(zone), took, sent, report.Lost, report.Made)
	if report.Lost > 0 || sent > 1+2*took.Seconds() {
		t.Errorf("connections failed, or there were too many requests: %v", report)
	}
	if swept := strings.Count(f.Proxy.Log(), "other nodes of its zone are dead"); swept == 0 {
		t.Error("each node was found only by a client")
	}
}
