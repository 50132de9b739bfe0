package daemon

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/lab"
)

// These tests give the proxy reasons to suspect a healthy node, which it must never set aside.

// deniedTimeout lets a client repeat its SYN twice.
const deniedTimeout = 3100 * time.Millisecond

const foundAlive, notJudged = `result="alive"`, `result="unknown"`

// deny is a NetworkPolicy that keeps the rig's client pod, and the probes of its node, from a pod.
func (n *threeNodes) deny(pod *lab.Pod) {
	pod.Node.NFT(fmt.Sprintf(`table inet netpol { chain forward { type filter hook forward priority 0;
		ip saddr { %s, %s } ip daddr %s drop; }; }`, n.Client.IP[lab.IPv4], n.Node.IP[lab.IPv4], pod.IP[lab.IPv4]))
}

// firewall applies a rule to what is sent to the victim's node itself.
func (n *threeNodes) firewall(rule string) {
	n.victim.Node.NFT("table inet firewall { chain input { type filter hook input priority 0; " + rule + "; }; }")
}

// provoke keeps the client connecting until the victim has been checked a few
// times with the given result, and expects that it stayed in use.
func (n *threeNodes) provoke(result string) {
	n.Helper()
	traffic := n.Client.StartTraffic(lab.Probe{To: clusterIP4(n.web), Timeout: deniedTimeout}, 30, 3000)
	n.AwaitMetricAbove(1, checksMetric, result)
	wantNoneAside(n.Rig)
	n.Logf("%d connections", traffic.Made())
}

func TestAHealthyNodeIsNotSetAside(t *testing.T) {
	for name, c := range map[string]struct {
		trouble func(*threeNodes)
		result  string
	}{
		"a policy denies the client": {func(n *threeNodes) { n.deny(n.victim) }, foundAlive},
		"the pod is overloaded":      {(*threeNodes).overload, foundAlive},
		"the health port is firewalled too": {func(n *threeNodes) {
			n.deny(n.victim)
			n.firewall("meta l4proto { icmp, icmpv6 } drop; tcp dport 10256 drop")
		}, foundAlive},
		"the node rejects everything too": {func(n *threeNodes) {
			n.deny(n.victim)
			n.firewall("meta nfproto ipv6 drop; reject with icmp type host-prohibited")
		}, notJudged},
		"this node's firewall lets no probe out": {func(n *threeNodes) {
			n.deny(n.victim)
			n.Node.NFT("table inet firewall { chain leaving { type filter hook output priority 0; oifname eth0 drop; }; }")
		}, notJudged},
		"the link is lossy too": {func(n *threeNodes) {
			n.deny(n.victim)
			n.victim.Node.LosePackets(25)
		}, foundAlive},
		"the node is far away too": {func(n *threeNodes) {
			n.deny(n.victim)
			n.victim.Node.Delay(300 * time.Millisecond)
		}, foundAlive},
		"the node is suddenly over a second away": {func(n *threeNodes) {
			// The test's own process holds the packets, and may be late. A quarter
			// of a second more would make the delay a pause.
			n.victim.Node.Delay(1050 * time.Millisecond)
		}, foundAlive},
		"this node is cut off": {func(n *threeNodes) { n.Lab.Unplug(n.Node.Host) }, `result="isolated"`},
	} {
		t.Run(name, func(t *testing.T) {
			n := newThreeNodes(lab.NewRig(t))
			n.start()
			c.trouble(n)
			n.provoke(c.result)
		})
	}
}

// overload moves the Service to a port of the victim whose accept queue fills at once.
func (n *threeNodes) overload() {
	const port = 9000
	n.Must(n.victim.NS.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		n.Cleanup(func() { unix.Close(fd) })
		if err := unix.Bind(fd, &unix.SockaddrInet4{Port: port}); err != nil {
			return err
		}
		return unix.Listen(fd, 0)
	}))
	n.web.Ports[0].TargetPort = port
	n.Apply(n.web)
}

// With a round trip of over a second, every SYN is repeated.
func TestAVeryDistantNodeIsNotSetAside(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t))
	n.victim.Node.Delay(1200 * time.Millisecond)
	n.Start()
	traffic := patientTraffic(n.Client, clusterIP4(n.web), 30)
	traffic.AwaitMore(t, 90)
	if report := traffic.Stop(); report.Lost > 0 || report.ByPod["victim"] == 0 {
		t.Error(report)
	}
	n.AwaitMetricAbove(0, checksMetric)
	wantNoneAside(n.Rig)
}

// So long a delay passes for death at first, but not for good and not again.
func TestANodeThatIsSuddenlySecondsAwayIsTakenBack(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t))
	n.deny(n.victim)
	open := n.victim.Node.AddPod("open") // which answers probes, and has no client
	n.Apply(n.newService(open))
	n.start()
	n.victim.Node.Delay(4 * time.Second)
	n.Client.StartTraffic(lab.Probe{To: clusterIP4(n.web), Timeout: deniedTimeout}, 30, 3000)
	n.Proxy.AwaitLog(asideLog)
	timeLog(n.Rig, backLog)
	n.AwaitMetricAbove(2, checksMetric, notJudged)
	n.WantLoggedOnce(asideLog)
}

// The kernel limits the rate of ICMP errors, so the next probe might get none.
func TestANodeThatOnlyRejectsIsNeverKnown(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t))
	n.firewall("icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept; reject with icmpx type admin-prohibited")
	n.bystander.Node.NFT("table inet firewall { chain arriving { type filter hook input priority 0; icmp type echo-request reject; icmpv6 type echo-request reject; }; }")
	n.deny(n.victim)
	n.Start()
	n.provoke(notJudged)
	n.AwaitKnownNodes(1) // the bystander, at a port
}

func TestAFloodOfSYNsCausesFewProbes(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t))
	// Many endpoints of the node, none of which answers.
	flooded := n.newService()
	for i := range 100 {
		flooded.Endpoints = append(flooded.Endpoints, lab.Endpoint{IP: n.victim.IP.Add(10 + i), Node: n.victim.Node.Name})
	}
	n.Apply(flooded)
	n.victim.Node.NFT("table inet absent { chain forward { type filter hook forward priority 0; policy drop; }; }")
	n.start()
	probes := n.countProbes()

	began := time.Now()
	for range 4 {
		n.Client.StartTraffic(lab.Probe{To: clusterIP4(flooded), Timeout: 1100 * time.Millisecond}, 200, 2000)
	}
	n.AwaitMetricAbove(2, checksMetric, foundAlive)
	checks := n.Proxy.Metric(checksMetric)
	if limit := time.Since(began).Seconds() + 1; checks > limit {
		t.Errorf("%v checks, want at most %.0f", checks, limit)
	}
	t.Logf("%v checks sent %d probes", checks, probes())
	wantNoneAside(n.Rig)
}

// On a busy machine an answer may really be late, and then a check is right. Such a run shows nothing,
// and is repeated with a new process. The test passes only after a whole run without a check.
func TestNoNodeIsCheckedWhileAllIsWell(t *testing.T) {
	// The proxy waits 0.2 s for an answer, by the kernel's clock, whose steps may be 10 ms.
	const exchanges, late = 75, 190 * time.Millisecond
	n := newThreeNodes(lab.NewRig(t))
	dns, addr := n.dnsService(n.victim)
	n.Apply(dns)
	n.victim.Node.Delay(5 * time.Millisecond)
	n.start("--v=2")
	pace := time.NewTicker(20 * time.Millisecond)
	defer pace.Stop()
	lab.Eventually(t, "a run without a check", func() error {
		var slowest time.Duration
		for range exchanges {
			<-pace.C
			began := time.Now()
			// Like a resolver, ask for both kinds of address before the first answer is in.
			resolver := n.Client.DialUDP(addr)
			resolver.AskWithin(time.Nanosecond)
			n.Must(resolver.AskWithin(lab.Patience).WantPod("victim"))
			n.Must(n.Client.Connect(lab.TCP, clusterIP4(n.web)).Want(lab.Answered))
			slowest = max(slowest, time.Since(began))
		}
		checks := n.Proxy.Metric(checksMetric)
		if checks == 0 {
			return nil
		}
		err := fmt.Errorf("%v checks, and the slowest answer took %v", checks, slowest)
		if slowest < late {
			t.Fatal(err)
		}
		t.Log(err)
		n.Proxy.Restart()
		n.AwaitKnownNodes(2)
		return err
	})
}
