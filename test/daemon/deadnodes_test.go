package daemon

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	asideMetric, checksMetric = "nftproxy_node_set_aside", "nftproxy_node_checks_total"
	asideLog, backLog         = "Setting aside a node", "A node is back in use"
)

// threeNodes has the proxy on the rig's node, and a Service with a pod on each of three.
type threeNodes struct {
	*lab.Rig
	victim, bystander *lab.Pod
	web               lab.Service
}

func newThreeNodes(r *lab.Rig) *threeNodes {
	r.Helper()
	n := &threeNodes{Rig: r}
	n.victim = r.Lab.AddNode(r.Node.Name + "-victim").AddPod("victim")
	n.bystander = r.Lab.AddNode(r.Node.Name + "-bystander").AddPod("bystander")
	r.Store.Apply(n.victim.Node.Object(), n.bystander.Node.Object())
	n.web = n.newService(r.A, n.victim, n.bystander)
	r.Apply(n.web)
	return n
}

// start waits until the proxy would notice the death of either other node.
func (n *threeNodes) start(flags ...string) {
	n.Helper()
	n.Start(flags...)
	n.AwaitKnownNodes(2)
}

func (*threeNodes) newService(pods ...*lab.Pod) lab.Service {
	return lab.NewService(lab.UniqueID(), pods...)
}

func clusterIP4(s lab.Service) netip.AddrPort { return s.ClusterIP.At(lab.IPv4, lab.ServicePort) }

// patientTraffic makes connections that fail only if they never find a pod.
func patientTraffic(from *lab.Host, to netip.AddrPort, perSecond int) *lab.Traffic {
	return from.StartTraffic(lab.Probe{To: to, Timeout: lab.Patience}, perSecond, 60*perSecond)
}

// wantAvoided expects that no new connection or flow goes to the victim.
func (n *threeNodes) wantAvoided(services ...lab.Service) {
	n.Helper()
	for _, s := range services {
		for _, to := range n.Frontends(s) {
			for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP, lab.UDP, lab.UDP, lab.SCTP} {
				if err := n.Outside.Connect(protocol, to).WantPod("a", "bystander"); err != nil {
					n.Fatalf("%s to %s of %s: %v", protocol, to, s.Name, err)
				}
			}
		}
	}
}

func TestADeadNodeIsSetAsideUntilItReturns(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t))
	hashed, sticky := n.newService(n.A, n.victim, n.bystander), n.newService(n.victim)
	hinted, lonely := n.newService(n.victim, n.bystander), n.newService(n.victim)
	hashed.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
	sticky.AffinitySeconds = 600
	hinted.Endpoints[0].ForZone, hinted.Endpoints[1].ForZone = n.Node.Zone, "elsewhere"
	n.Apply(hashed, sticky, hinted, lonely)
	n.start()

	n.Choices(sticky) // all stick to the victim
	sticky.Endpoints = lab.Endpoints(n.victim, n.bystander)
	n.Apply(sticky)
	n.AwaitCommand(n.bystander.IP[lab.IPv4].String(), "explain", "default/"+sticky.Name)
	held := n.Client.Hold(clusterIP4(hinted))
	n.Must(held.First.WantPod("victim"))
	streams := []*lab.Traffic{
		patientTraffic(n.Client, clusterIP4(n.web), 25),
		patientTraffic(n.Node.Host, hinted.ClusterIP.At(lab.IPv6, lab.ServicePort), 10),
		patientTraffic(n.Outside, sticky.LoadBalancerIP.At(lab.IPv4, lab.ServicePort), 10),
	}

	plugIn := n.Lab.Unplug(n.victim.Node.Host)
	n.WantLoggedOnce(asideLog)
	for _, traffic := range streams {
		traffic.AwaitMore(t, 5)
		if report := traffic.Stop(); report.Lost > 0 {
			t.Errorf("while the node was dead: %v", report)
		}
	}
	for _, to := range sticky.ClusterIP.Both(lab.ServicePort) { // each address of the pod must leave a sticky client waiting
		n.Must(n.Outside.Connect(lab.TCP, to).WantPod("bystander"))
	}
	n.wantAvoided(n.web, hashed, sticky, hinted)
	n.Must(n.Client.Probe(lab.TCP, clusterIP4(lonely)).Want(lab.Dropped)) // an empty pool would reject
	n.AwaitMetric(1, asideMetric, `peer="`+n.victim.Node.Name+`"`)
	n.Command("status").Want(0, "set aside", n.victim.Node.Name, "did not answer")
	n.Command("explain", "default/"+n.web.Name).Want(0, "set aside")

	plugIn()
	n.WantLoggedOnce(backLog)
	n.AwaitPod(n.Client, n.web.ClusterIP.Both(lab.ServicePort), "victim")
	n.Must(held.AskWithin(lab.Patience).WantPod("victim"))
	n.AwaitMetric(0, asideMetric)
	n.WantQuietLog()
}

func TestNoNodeStaysAsideWhileMostLookDead(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t))
	n.start()
	n.Client.StartTraffic(lab.Probe{To: clusterIP4(n.web), Timeout: deniedTimeout}, 30, 3000)
	victim := `peer="` + n.victim.Node.Name + `"`
	n.Lab.Unplug(n.victim.Node.Host)
	n.AwaitMetric(1, asideMetric, victim)

	plugIn := n.Lab.Unplug(n.bystander.Node.Host)
	n.Proxy.AwaitLog("most nodes look dead")
	n.AwaitMetric(0, asideMetric)
	plugIn()
	n.AwaitMetric(1, asideMetric, victim)
}

// dnsService has only UDP port 53.
func (n *threeNodes) dnsService(pods ...*lab.Pod) (lab.Service, netip.AddrPort) {
	s := n.newService(pods...)
	s.Ports = []lab.Port{{Protocol: lab.UDP, Port: 53}}
	return s, s.ClusterIP.At(lab.IPv4, 53)
}

func TestARepeatedDNSQueryFindsADeadNode(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t))
	dns, addr := n.dnsService(n.victim, n.bystander)
	dns.Endpoints[0].ForZone, dns.Endpoints[1].ForZone = n.Node.Zone, "elsewhere"
	n.Apply(dns)
	n.start()
	n.Lab.Unplug(n.victim.Node.Host)
	n.Client.Pin(addr).AwaitPod("bystander") // on the same source port
	n.WantLoggedOnce(asideLog)
}

func TestAvoidingDeadNodesCanBeTurnedOff(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t, "--avoid-dead-nodes=false", "--retry-refused=false", "--reset-gone=false"))
	probes := n.countProbes()
	n.Start()
	n.Lab.Unplug(n.victim.Node.Host)
	traffic := n.Client.StartTraffic(lab.Probe{To: clusterIP4(n.web), Timeout: deniedTimeout}, 20, 1000)
	traffic.AwaitMore(t, 60)
	if report := traffic.Stop(); report.Lost == 0 || strings.Contains(n.Proxy.Log(), asideLog) {
		t.Errorf("the node was avoided: %v", report)
	}
	if sent := probes(); sent > 0 {
		t.Errorf("%d probes", sent)
	}
	for _, text := range []string{"log group", "limit rate", "@sampled", "@reported", "@answered", "@asked"} {
		if strings.Contains(n.Node.NFT("list ruleset"), text) {
			t.Errorf("a rule still has %q", text)
		}
	}
}

func TestANodeWithoutAnObjectIsNeverProbed(t *testing.T) {
	n := newThreeNodes(lab.NewRig(t))
	n.Store.Delete(n.victim.Node.Object())
	probes := n.countProbes()
	n.deny(n.victim)
	n.Start()
	n.provoke(`result="unknown"`)
	if got := probes(); got > 0 {
		t.Errorf("%d probes", got)
	}
}

// countProbes returns a function that tells how many SYNs and pings the victim's node itself has been sent.
func (n *threeNodes) countProbes() func() (count int) {
	node := n.victim.Node
	node.NFT(`table inet probes { counter probes {}; chain arriving { type filter hook input priority -10
		tcp flags == syn counter name probes; icmp type echo-request counter name probes; icmpv6 type echo-request counter name probes; }; }`)
	return func() (count int) {
		n.Helper()
		_, text, _ := strings.Cut(node.Run(lab.Tool(n, "nft"), "list counter inet probes probes"), "packets")
		_, err := fmt.Sscan(text, &count)
		n.Must(err)
		return count
	}
}
