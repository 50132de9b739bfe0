//go:build e2e

package daemon

import (
	"errors"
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
		n.Start()
		report, plugIn := n.cutOff(func() { n.timeLog(asideLog) })
		if report.Lost > 0 {
			n.Error(report)
		}
		plugIn()
		n.timeLog(backLog)
		n.awaitNodeEvent(c, deadnodes.ReasonSetAside, n.victim.Node.IP[lab.IPv4].String())
		n.awaitNodeEvent(c, deadnodes.ReasonBackInUse, "answers again")
	})
	run("nftproxy, when the API server goes too", func(n *threeNodes) {
		n.Start("--v=3")
		n.Proxy.AwaitLog("Knows the addresses of all nodes")
		n.Node.SetControlLink(false)
		if report, _ := n.cutOff(func() { n.timeLog(asideLog) }); report.Lost > 0 {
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

func (n *threeNodes) timeLog(text string) {
	n.Helper()
	began := time.Now()
	n.Proxy.AwaitLog(text)
	n.Logf("%q after %v", text, time.Since(began).Round(10*time.Millisecond))
}

func (n *threeNodes) awaitNodeEvent(c *cluster.Cluster, reason, text string) {
	n.Helper()
	lab.Eventually(n, "the event "+reason, func() error {
		var events v1.EventList
		c.For(n).Read("/api/v1/events", &events)
		if !slices.ContainsFunc(events.Items, func(e v1.Event) bool {
			return e.InvolvedObject.Name == n.victim.Node.Name && e.Reason == reason && strings.Contains(e.Message, text)
		}) {
			return errors.New("there is none")
		}
		return nil
	})
}
