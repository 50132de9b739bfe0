package daemon

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/test/lab"
)

// These tests have nodes that drop packets without a word, as stopped machines in a cloud do.
// They log how long the proxy takes: run them with -v on an idle machine.

// fleetRig has the proxy on the rig's node, and a Service with a pod on each member of a fleet.
type fleetRig struct {
	*lab.Rig
	*lab.Fleet
	victim lab.Member
	web    lab.Service
}

func newFleetRig(r *lab.Rig, size int) *fleetRig {
	r.Helper()
	f := &fleetRig{Rig: r, Fleet: r.Lab.AddFleet(size, 3)}
	f.victim, f.web = f.Members[0], lab.FleetService(f.Members...)
	r.Store.Apply(f.Objects()...)
	r.Apply(f.web)
	return f
}

func (f *fleetRig) start() {
	f.Helper()
	f.Start()
	f.AwaitKnownNodes(len(f.Members))
}

func (f *fleetRig) connect(from *lab.Host, to lab.Service, timeout time.Duration, perSecond int) *lab.Traffic {
	return from.StartTraffic(lab.Probe{To: clusterIP4(to), Timeout: timeout}, perSecond, 60*perSecond)
}

func (f *fleetRig) kill(members ...lab.Member) (revive func()) {
	return f.Inject(lab.Silent, lab.Addrs(members...)...)
}

// wantAvoided waits until the victim's pod is out of a Service's rules, and expects that no connection goes there.
func (f *fleetRig) wantAvoided(s lab.Service) {
	f.Helper()
	f.AwaitCommand("set aside", "explain", "default/"+s.Name)
	for range 20 {
		f.Must(f.Client.Send(lab.Probe{To: clusterIP4(s), Timeout: 5 * time.Second}).Want(lab.Answered))
	}
}

func timeLog(r *lab.Rig, text string) {
	r.Helper()
	began := time.Now()
	r.Proxy.AwaitLog(text)
	r.Logf("%q after %v", text, time.Since(began).Round(10*time.Millisecond))
}

// wantNoticedInTime has the victim die, and expects that it is set aside within 2 s of the first client. A busy
// machine can only make that take longer, so the victim is revived and dies again until the proxy has once been in time.
func (f *fleetRig) wantNoticedInTime(death lab.Fault, timeout time.Duration) {
	f.Helper()
	limit := lab.Patience / 15 // 2 s, and more on an emulated CPU
	lab.Eventually(f, "a death that is noticed in time", func() error {
		f.AwaitKnownNodes(len(f.Members))
		revive := f.Inject(death, lab.Addrs(f.victim)...)
		began := time.Now()
		traffic := f.connect(f.Node.Host, f.web, timeout, 60) // these are masqueraded, and a pod's are not
		f.AwaitMetric(1, asideMetric)
		status := lab.Decode[query.Status](f.Command("status", "-o", "json"))
		took := status.SetAside[0].Since.Sub(began).Round(10 * time.Millisecond)
		f.Logf("set aside after %v", took)
		if took <= limit {
			return nil
		}
		revive()
		traffic.Stop()
		f.AwaitMetric(0, asideMetric)
		return fmt.Errorf("the last one took %v", took)
	})
}

func wantNoneAside(r *lab.Rig) {
	r.Helper()
	if strings.Contains(r.Proxy.Log(), asideLog) || r.Proxy.Metric(checksMetric, `result="dead"`) > 0 {
		r.Error("a healthy node was found dead")
	}
}

func TestADeadNodeIsNoticed(t *testing.T) {
	for name, c := range map[string]struct {
		death   lab.Fault
		timeout time.Duration
	}{
		"by clients that wait":                {lab.Silent, deniedTimeout},
		"by clients that repeat no SYN":       {lab.Silent, 500 * time.Millisecond},
		"when a router says host-unreachable": {lab.Unreachable, deniedTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleetRig(lab.NewRig(t), 3)
			f.start()
			f.wantNoticedInTime(c.death, c.timeout)
			f.wantAvoided(f.web)

			if state := f.Proxy.Stop(); !state.Success() { // which must not wait for a probe
				t.Errorf("after SIGTERM: %v", state)
			}
		})
	}
}

func TestAnEndpointAtANodesAddressNeedsNoNodeName(t *testing.T) {
	f := newFleetRig(lab.NewRig(t), 3)
	f.Delete(f.web) // so no endpoint names these nodes
	api := lab.FleetService()
	api.Name = "kubernetes"
	for _, m := range f.Members {
		f.Serve(m.Name, netip.AddrPortFrom(m.IP, lab.PodPort))
		api.Endpoints = append(api.Endpoints, lab.Endpoint{IP: lab.IPs{m.IP}})
	}
	f.Apply(api)
	f.start()
	f.connect(f.Client, api, deniedTimeout, 30)
	f.kill(f.victim)
	timeLog(f.Rig, asideLog)
	f.wantAvoided(api)
}

// TCP's own back-off would leave 31 s between the probes of a node that has been away for this long.
func TestANodeIsBackSoonAfterALongAbsence(t *testing.T) {
	const absence, late = 40 * time.Second, 10 * time.Second
	f := newFleetRig(lab.NewRig(t), 5)
	away := f.Members[:2]
	f.start()
	traffic := f.connect(f.Client, f.web, deniedTimeout, 30)
	revive := f.kill(away...)
	f.AwaitMetric(2, asideMetric)
	traffic.Stop()
	// Each comes back with only one port open, and with a pod that no probe reaches.
	for i, port := range []lab.Fault{lab.No10250, lab.No10256} {
		f.Inject(port, away[i].IP)
		f.Inject(lab.NoPing, away[i].IP)
		f.Deny(away[i], f.Node.Host)
	}
	time.Sleep(absence)
	revive()
	began := time.Now()
	f.AwaitMetric(0, asideMetric)
	t.Logf("back after %v", time.Since(began))
	if time.Since(began) > late {
		t.Error("the nodes were not being probed")
	}
}

func TestAReplacedMachineIsUsed(t *testing.T) {
	f := newFleetRig(lab.NewRig(t), 3)
	f.start()
	traffic := f.connect(f.Client, f.web, deniedTimeout, 30)
	f.kill(f.victim)
	f.Proxy.AwaitLog(asideLog)

	fresh := f.Add(f.victim.Name, f.victim.Zone)
	f.Deny(fresh, f.Node.Host) // so only the Node tells
	f.web.Endpoints[0].IP = lab.IPs{fresh.PodIP}
	f.Store.Apply(append(f.web.Objects(), fresh.Object())...)
	timeLog(f.Rig, "its Node has other addresses now")
	f.Client.AwaitPod(lab.TCP, clusterIP4(f.web), fresh.Name)

	f.AwaitKnownNodes(3)
	f.kill(fresh)
	f.AwaitMetric(1, asideMetric)
	traffic.Stop()
}

// The kubelet reports a new address only with its next status update, after the proxy has first fetched the Node.
func TestANodeIsKnownAgainAtANewAddress(t *testing.T) {
	f := newFleetRig(lab.NewRig(t), 3)
	f.Deny(f.victim, f.Client) // which makes the proxy check the node
	f.start()
	f.Inject(lab.Silent, f.victim.IP)
	denied := f.connect(f.Client, f.web, deniedTimeout, 30)
	f.AwaitMetric(2, "nftproxy_nodes_known")
	denied.Stop()

	time.Sleep(10 * time.Second) // the period of the kubelet's updates
	f.victim.IP = f.Add(f.victim.Name, f.victim.Zone).IP
	f.Store.Apply(f.victim.Object())
	f.AwaitKnownNodes(3)
	wantNoneAside(f.Rig)
}

// Only one process can listen to the NFLOG group that announces samples, and the old one goes on running.
func TestADeadNodeIsNoticedAfterAnUpgrade(t *testing.T) {
	f := newFleetRig(lab.NewRig(t), 3)
	f.start()
	successor := startContainer(f.Rig, f.Args()...)
	f.Proxy.AwaitLog("Handed over")
	f.AwaitKnownNodes(3)
	f.connect(f.Client, f.web, deniedTimeout, 30)
	f.kill(f.victim)
	successor.AwaitLog(asideLog)
	f.wantAvoided(f.web)
}

// sessions has a UDP session and a sticky client with the victim's pod, in Services that have another pod too.
type sessions struct {
	*fleetRig
	other         lab.Member
	plain, sticky lab.Service
	udp           *lab.Conn
}

func newSessions(t *testing.T) *sessions {
	f := newFleetRig(lab.NewRig(t), 3)
	s := &sessions{fleetRig: f, other: f.Members[1], plain: lab.FleetService(f.victim), sticky: lab.FleetService(f.victim)}
	s.sticky.AffinitySeconds = 600
	f.Apply(s.plain, s.sticky)
	f.start()
	s.udp = f.Client.DialUDP(clusterIP4(s.plain))
	s.wantWith(f.victim)
	return s
}

func (s *sessions) addOtherPod() {
	s.plain.Endpoints = lab.FleetService(s.victim, s.other).Endpoints
	s.sticky.Endpoints = s.plain.Endpoints
	s.Apply(s.plain, s.sticky)
	s.AwaitCommand(s.other.PodIP.String(), "explain", "default/"+s.sticky.Name)
}

func (s *sessions) wantWith(m lab.Member) {
	s.Helper()
	s.Must(s.udp.AskWithin(lab.Patience).WantPod(m.Name))
	s.Must(s.Client.Connect(lab.TCP, clusterIP4(s.sticky)).WantPod(m.Name))
}

func TestBusySessionsOutlastAPause(t *testing.T) {
	const pause = 2500 * time.Millisecond
	s := newSessions(t)
	s.addOtherPod()
	s.connect(s.Client, s.web, deniedTimeout, 30)
	// On a busy machine, a pause may be over before the proxy has found the node dead.
	lab.Eventually(t, "a pause that sets the node aside", func() error {
		s.AwaitKnownNodes(3)
		s.InjectFor(pause, lab.Silent, lab.Addrs(s.victim)...)
		waiting := s.Client.StartTraffic(lab.Probe{To: clusterIP4(s.sticky), Timeout: lab.Patience}, 5, 5)
		lab.Eventually(t, "an answer", func() error { return s.udp.AskWithin(100 * time.Millisecond).Want(lab.Answered) })
		waiting.AwaitMore(t, 5-waiting.Made())
		if report := waiting.Stop(); report.ByPod[s.victim.Name] != report.Made {
			t.Errorf("the sticky client, during the pause: %v", report)
		}
		s.wantWith(s.victim)
		if !strings.Contains(s.Proxy.Log(), backLog) {
			return errors.New("none has")
		}
		return nil
	})
	s.wantWith(s.victim)
}

func TestSessionsLeaveADeadNodeAfterNewClientsDo(t *testing.T) {
	s := newSessions(t)
	resolver := s.Client.Pin(s.plain.ClusterIP.At(lab.IPv4, 53))
	s.addOtherPod()
	s.connect(s.Client, s.web, deniedTimeout, 30)

	died := time.Now()
	s.kill(s.victim)
	resolver.AwaitPod(s.other.Name)
	for _, newcomer := range []*lab.Host{s.A.Host, s.B.Host, s.C.Host, s.Outside, s.Node.Host} {
		s.Must(newcomer.Connect(lab.TCP, clusterIP4(s.sticky)).WantPod(s.other.Name))
	}
	lab.Eventually(t, "the session to move", func() error { return s.udp.AskWithin(100 * time.Millisecond).WantPod(s.other.Name) })
	if took := time.Since(died); took < 5*time.Second {
		t.Errorf("the session moved after only %v", took)
	}
	t.Logf("the session moved after %v", time.Since(died))
	s.wantWith(s.other)
}

// One change closes the node, and has its pod deny probes and one client. Until another client comes, that looks like death.
func TestIdleSessionsOutlastAChangeThatPassesForDeath(t *testing.T) {
	s := newSessions(t)
	s.addOtherPod()
	s.Inject(lab.Closed, s.victim.IP)
	s.Deny(s.victim, s.C.Host, s.Node.Host)
	s.connect(s.C.Host, s.web, deniedTimeout, 30)
	s.Proxy.AwaitLog(asideLog)
	time.Sleep(7 * time.Second) // past the time at which waiting sessions would move
	s.wantWith(s.victim)
	s.Proxy.AwaitLog("its endpoints answer again")
}

// The victim's pod denies one client and our probes, which casts suspicion on its node.
func TestAFirewallIsNotTakenForDeath(t *testing.T) {
	closeNode := func(f *fleetRig) { f.Inject(lab.Silent, f.victim.IP) }
	for name, c := range map[string]struct {
		before, after func(*fleetRig)
		result        string
	}{
		"it was always there": {before: closeNode, result: "unknown"},
		"it is new, and closes all, and no other client comes": {result: "unknown", after: closeNode},
		"it is new, and closes both ports": {result: "alive", after: func(f *fleetRig) {
			f.Inject(lab.No10250, f.victim.IP)
			f.Inject(lab.No10256, f.victim.IP)
		}},
		"it is new, and closes all, but another pod answers probes": {result: "vetoed", after: func(f *fleetRig) {
			open := lab.FleetService(f.victim)
			open.Endpoints[0].IP = lab.IPs{f.victim.PodIP}.Add(100)
			f.Apply(open)
			f.AwaitCommand(open.Endpoints[0].IP[lab.IPv4].String(), "explain", "default/"+open.Name)
			closeNode(f)
		}},
		"it is new, and closes all, but an old session gets replies": {result: "vetoed", after: func(f *fleetRig) {
			solo := lab.FleetService(f.victim)
			f.Apply(solo)
			f.A.AwaitPod(lab.TCP, clusterIP4(solo), f.victim.Name)
			f.A.StartFlow(lab.TCP, clusterIP4(solo), 50, 3000).AwaitMore(f, 1)
			closeNode(f)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleetRig(lab.NewRig(t), 3)
			f.Deny(f.victim, f.Client, f.Node.Host)
			if c.before != nil {
				c.before(f)
				f.Start()
				f.AwaitKnownNodes(2)
			} else {
				f.start()
				c.after(f)
			}
			f.connect(f.Client, f.web, deniedTimeout, 30)
			f.AwaitMetricAbove(0, checksMetric, `result="`+c.result+`"`)
			f.AwaitMetricAbove(1, checksMetric)
			wantNoneAside(f.Rig)
		})
	}
}

// The pod denies probes. It answers a client late, and before the check for that client has its turn.
func TestALateAnswerIsNoSilence(t *testing.T) {
	f := newFleetRig(lab.NewRig(t), 3)
	solo := lab.FleetService(f.victim)
	f.Apply(solo)
	f.Deny(f.victim, f.C.Host, f.Node.Host)
	f.start()
	lookup := lab.Probe{Protocol: lab.UDP, To: solo.ClusterIP.At(lab.IPv4, 53), Timeout: lab.Patience}
	regular := f.Client.StartTraffic(lookup, 10, 100)
	regular.AwaitMore(t, 10)
	regular.Stop()

	f.Inject(lab.Delayed, f.victim.PodIP)
	provokeCheck := func() {
		checks, denied := f.Proxy.Metric(checksMetric), f.connect(f.C.Host, solo, 10*time.Millisecond, 2)
		defer denied.Stop()
		f.AwaitMetricAbove(checks, checksMetric)
	}
	provokeCheck()
	f.Inject(lab.Closed, f.victim.IP)
	f.Must(f.Client.Send(lookup).WantPod(f.victim.Name))
	provokeCheck()
	wantNoneAside(f.Rig)
}

// No pod answers probes, so only clients that used to get answers can tell.
func TestADeadNodeIsNoticedUnderDefaultDeny(t *testing.T) {
	f := newFleetRig(lab.NewRig(t), 3)
	for _, m := range f.Members {
		f.Deny(m, f.Node.Host)
	}
	f.start()
	f.connect(f.Client, f.web, deniedTimeout, 30).AwaitMore(t, 60)
	f.kill(f.victim)
	timeLog(f.Rig, asideLog)
	f.wantAvoided(f.web)
}

// The pods of most nodes answer probes, and so those nodes cease to be known one by one.
// The last to be suspected has a pod that answered probes too, until a policy came with the firewall.
func TestAFirewallAroundAllNodesSetsNoneAside(t *testing.T) {
	const size = 8
	f := newFleetRig(lab.NewRig(t), size)
	others, last := lab.FleetService(f.Members[1:]...), lab.FleetService(f.victim)
	f.Apply(others, last)
	f.start()
	for _, m := range f.Members {
		f.Inject(lab.Closed, m.IP)
		f.Deny(m, f.Client)
	}
	denied := f.connect(f.Client, others, deniedTimeout, 30)
	f.AwaitKnownNodes(1)
	denied.Stop()

	f.Deny(f.victim, f.Node.Host)
	f.connect(f.Client, last, deniedTimeout, 10)
	f.AwaitMetricAbove(0, checksMetric, `result="isolated"`)
	wantNoneAside(f.Rig)
}

// The tenant has the node's only pod, which answers probes at first. It then takes the node's ports with a Service,
// and closes the pod with a NetworkPolicy. Both nodes run the proxy, since the probed node's rules translate the probes.
func TestATenantCannotSilenceANode(t *testing.T) {
	for _, pings := range []string{"accept", "drop"} {
		t.Run("pings: "+pings, func(t *testing.T) {
			r := lab.NewRig(t)
			peer := r.Peer(r.Store)
			peer.Node.NFT("table inet firewall { chain arriving { type filter hook input priority 0; meta l4proto { icmp, icmpv6 } " + pings + "; }; }")
			peer.Start()
			r.Start()
			bait := lab.NewService(1, peer.A)
			r.Apply(bait)
			r.AwaitKnownNodes(1)

			trap := lab.Service{
				Name: "trap", ClusterIP: lab.ClusterIP(2), ExternalIP: peer.Node.IP, Endpoints: bait.Endpoints,
				Ports: []lab.Port{{Name: "kubelet", Port: 10250}, {Name: "health", Port: 10256}},
			}
			r.Apply(trap)
			peer.Node.NFT("table inet netpol { chain forward { type filter hook forward priority 0; policy drop; }; }")
			r.AwaitVerdict(r.Outside, peer.Node.IP.Only(lab.IPv4).Both(10256), lab.Dropped)
			r.Client.StartTraffic(lab.Probe{To: clusterIP4(bait), Timeout: deniedTimeout}, 10, 600)
			r.AwaitMetricAbove(2, checksMetric)
			wantNoneAside(r)
		})
	}
}

func TestANodeWhosePodsAreMarkedUnreadyIsLeftToTheControlPlane(t *testing.T) {
	f := newFleetRig(lab.NewRig(t), 3)
	f.start()
	f.connect(f.Client, f.web, deniedTimeout, 30)
	f.kill(f.victim)
	f.Proxy.AwaitLog(asideLog)
	f.web.Endpoints[0].State = lab.NotReady
	f.Apply(f.web)
	f.Proxy.AwaitLog("it has no endpoint in service any more")
	hearing := func() error { return f.Node.Ruleset().Matching("@answered").Want(nil) }
	if hearing() == nil {
		t.Error("no rule hears replies")
	}
	lab.Eventually(t, "the rules that hear replies to go", hearing)
}
