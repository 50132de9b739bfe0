package traffic

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/test/lab"
)

func inBothModes(t *testing.T, test func(r *lab.Rig)) {
	t.Parallel()
	for _, mode := range []string{lab.IPTablesMode, lab.NFTablesMode} {
		t.Run(mode, func(t *testing.T) { test(lab.NewRig(t, mode)) })
	}
}

func crashed(p *lab.Pod) *lab.Pod {
	p.Crash()
	return p
}

func refusals(r *lab.Rig, outcome string) float64 {
	return r.Proxy.Metric("nftproxy_endpoint_refusals_total", fmt.Sprintf("outcome=%q", outcome))
}

// answers makes connections that must all be answered, and counts by whom.
func answers(r *lab.Rig, from *lab.Host, to netip.AddrPort, n int) map[string]int {
	r.Helper()
	byPod := map[string]int{}
	for range n {
		got := from.Connect(lab.TCP, to)
		if got.Verdict != lab.Answered {
			r.Fatalf("from %s to %s: %v", from.Name, to, got)
		}
		byPod[got.Pod]++
	}
	return byPod
}

func TestARefusedConnectionGoesToAnotherPod(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		var services []lab.Service
		for i, pod := range []*lab.Pod{r.B, r.Lab.AddNode("far").AddPod("far"), r.Node.AddHostPod("host")} {
			services = append(services, lab.NewService(i+1, r.A, crashed(pod)))
		}
		r.Apply(services...)
		r.Start()
		for _, s := range services {
			for _, from := range []*lab.Host{r.Client, r.Node.Host, r.Outside, r.A.Host} {
				for _, to := range r.Frontends(s) {
					answers(r, from, to, 8)
				}
			}
		}
		if refusals(r, "retried") == 0 || refusals(r, "refused") > 0 {
			r.Errorf("%v were retried, and %v refused", refusals(r, "retried"), refusals(r, "refused"))
		}
		r.WantQuietLog()
	})
}

// Such a client's first SYN passes both the output and the input hook, and must not be taken for a repeat.
func TestTheNodesOwnClientIsRetriedAfterAHostNetworkPod(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		s := lab.NewService(1, r.A, crashed(r.Node.AddHostPod("host")))
		r.Apply(s)
		r.Start("--cluster-cidr=") // so that the client is not masqueraded
		for _, to := range s.ClusterIP.Both(lab.ServicePort) {
			answers(r, r.Node.Host, to, 30)
		}
	})
}

func TestRetriesReachBridgedAndLocalhostClients(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{lab.IPTablesMode, lab.IPVSMode} {
		t.Run(mode, func(t *testing.T) {
			r := lab.NewRig(t, mode)
			client := r.Node.AddBridgedPod("bridged").Host
			s := lab.NewService(1, r.Node.AddBridgedPod("live"), crashed(r.Node.AddBridgedPod("crashed")))
			r.Apply(s)
			r.Start("--masquerade-all")
			for _, from := range []*lab.Host{client, r.Node.Host} {
				for _, to := range r.Frontends(s) {
					answers(r, from, to, 8)
				}
			}
			if mode == lab.IPTablesMode {
				answers(r, r.Node.Host, netip.AddrPortFrom(model.Localhost[model.IPv4], s.NodePort()), 20)
			}
		})
	}
}

// The rules must not take a daemon that has had nothing to do for one that has stopped answering.
func TestTheFirstRefusalAfterAQuietSpellIsRetried(t *testing.T) {
	r := lab.NewRig(t, lab.IPTablesMode)
	s := lab.NewService(1, r.A, crashed(r.B))
	r.Apply(s)
	r.Start()
	for range 2 {
		lab.Eventually(t, "the rules to forget the daemon's last answer", func() error {
			sets := r.Node.NFT("list set ip nftproxy retry-grace") + r.Node.NFT("list set ip nftproxy retry-owed")
			if strings.Contains(sets, "elements") {
				return errors.New(sets)
			}
			return nil
		})
		answers(r, r.Client, s.ClusterIP.At(lab.IPv4, lab.ServicePort), 20)
	}
}

func TestARetryPassesNoNetworkPolicy(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		r.Node.NFT(fmt.Sprintf("table ip cni { chain pods { type filter hook forward priority 0; ip saddr %s ip daddr %s drop; }; }",
			r.Client.IP[lab.IPv4], r.A.IP[lab.IPv4]))
		s := lab.NewService(1, r.A, crashed(r.B))
		r.Apply(s)
		r.Start()
		to := s.ClusterIP.At(lab.IPv4, lab.ServicePort)
		lab.Eventually(r, "a few retries", func() error {
			r.WantNoPod(r.Client, []netip.AddrPort{to})
			if retried := refusals(r, "retried"); retried < 3 {
				return fmt.Errorf("%v so far", retried)
			}
			return nil
		})
		answers(r, r.Outside, to, 10)
	})
}

func TestRefusalsOfWhatOtherProgramsTranslatePass(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		const hostPort = 9000
		r.Node.NFT(fmt.Sprintf("table ip hostports { chain arriving { type nat hook prerouting priority -110; tcp dport %d dnat to %s; }; }",
			hostPort, crashed(r.B).IP.At(lab.IPv4, lab.PodPort)))
		r.Apply(lab.NewService(1, r.A, r.B))
		r.Start()
		r.Outside.NFT(tallySYNs)
		r.Must(r.Outside.Connect(lab.TCP, r.Node.IP.At(lab.IPv4, hostPort)).Want(lab.Refused))
		if syns := counted(r, r.Outside); syns != 1 {
			r.Errorf("refused after %d SYNs", syns)
		}
	})
}

// twinFrontends returns two Services, of one port each, whose IPv4 frontends have the same hash.
func twinFrontends() (twins [2]lab.Service) {
	seen := map[uint32]lab.Service{}
	for n := 1; ; n++ {
		for port := uint16(1); port < 30000; port++ {
			s := lab.Service{Name: fmt.Sprint("twin-", n), ClusterIP: lab.ClusterIP(n), Ports: []lab.Port{{Port: port}}}
			hash := ruleset.FrontendHash(s.ClusterIP.At(lab.IPv4, port))
			if other, found := seen[hash]; found && other.Name != s.Name {
				return [2]lab.Service{other, s}
			}
			seen[hash] = s
		}
	}
}

// One cluster in a hundred with 10,000 frontends has such a pair.
func TestARetryStaysInItsServiceWhenTwoFrontendsHaveOneHash(t *testing.T) {
	r := lab.NewRig(t)
	twins := twinFrontends()
	r.Start()
	// The second is made after the daemon has learnt the hash of the first.
	for i, pod := range []*lab.Pod{r.A, r.B} {
		twins[i].Endpoints = lab.Endpoints(pod, crashed(r.Node.AddPod(fmt.Sprint("crashed-", i))))
		r.Apply(twins[i])
		to := twins[i].ClusterIP.At(lab.IPv4, twins[i].Ports[0].Port)
		r.Client.AwaitPod(lab.TCP, to, pod.Name)
		for range 30 {
			r.WantPod(r.Client, []netip.AddrPort{to}, pod.Name)
		}
	}
	for range 30 {
		r.WantPod(r.Client, []netip.AddrPort{twins[0].ClusterIP.At(lab.IPv4, twins[0].Ports[0].Port)}, "a")
	}
}

func TestStickyAndHashedClientsAreRetriedOnOnePod(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		pods := map[string]*lab.Pod{"a": r.A, "b": r.B, "c": r.C}
		for i := range 3 {
			name := fmt.Sprint("pod-", i)
			pods[name] = r.Node.AddPod(name)
		}
		sticky, hashed := lab.NewService(1, r.A, r.B, r.C), lab.NewService(2, pods["pod-0"], pods["pod-1"], pods["pod-2"])
		sticky.AffinitySeconds = 600
		hashed.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
		r.Apply(sticky, hashed)
		r.Start()
		for family, s := range []lab.Service{sticky, hashed} {
			to := s.LoadBalancerIP.At(lab.Families[family], lab.ServicePort)
			pods[r.Outside.Connect(lab.TCP, to).Pod].Crash()
			if byPod := answers(r, r.Outside, to, 20); len(byPod) != 1 {
				r.Errorf("%s: answered by %v", s.Name, byPod)
			}
		}
		if retried := refusals(r, "retried"); retried != 1+20 {
			r.Errorf("%v retries, want one of the sticky client and all of the hashed one", retried)
		}
	})
}

// A probe gives up before the client's own timer would repeat the SYN.
func TestThePromptPassesFirewallsThatDropInvalidPackets(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		const firewall = `table inet firewall {
	chain arriving { type filter hook input priority 0; ct state invalid drop; }
	chain leaving { type filter hook output priority -5; ct state invalid drop; }
}`
		r.Node.NFT(firewall)
		r.Client.NFT(firewall)
		hashed := lab.NewService(1, r.A, r.B, r.C)
		hashed.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
		r.Apply(hashed)
		r.Start()
		pods := map[string]*lab.Pod{"a": r.A, "b": r.B, "c": r.C}
		var first []*lab.Pod
		for _, to := range hashed.ClusterIP.Both(lab.ServicePort) {
			first = append(first, pods[r.Client.Connect(lab.TCP, to).Pod])
		}
		for _, pod := range first {
			pod.Crash()
		}
		r.AwaitVerdict(r.Client, hashed.ClusterIP.Both(lab.ServicePort), lab.Answered)
		for _, pod := range pods {
			pod.Crash()
		}
		r.AwaitVerdict(r.Client, hashed.ClusterIP.Both(lab.ServicePort), lab.Refused)
	})
}

// deafen has a host ignore prompts, as other systems do.
func deafen(h *lab.Host) {
	h.NFT("table inet deaf { chain arriving { type filter hook input priority 0; tcp flags == ack tcp window 0 drop; }; }")
}

func TestAChoiceIsTakenBackWhenItsEndpointLeaves(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, crashed(r.A))
	s.AffinitySeconds = 600
	r.Apply(s)
	r.Start()
	to := s.ClusterIP.At(lab.IPv4, lab.ServicePort)
	r.Must(r.Client.Connect(lab.TCP, to).Want(lab.Refused)) // the client now sticks to a
	deafen(r.Client)
	r.B.NFT("table inet gone { chain arriving { type filter hook input priority 0; meta l4proto tcp drop; }; }")
	s.Endpoints = lab.Endpoints(r.A, r.B)
	r.Apply(s)
	r.AwaitCommand(r.B.IP[lab.IPv4].String(), "explain", "default/"+s.Name)

	outcome := make(chan lab.Outcome)
	go func() { outcome <- r.Client.Connect(lab.TCP, to) }()
	lab.Eventually(t, "the retry", func() error {
		if refusals(r, "retried") == 0 {
			return errors.New("none is counted")
		}
		return nil
	})
	s.Endpoints = lab.Endpoints(r.C)
	r.Apply(s)
	r.Must((<-outcome).WantPod("c"))
}

// Linux ignores the prompt once it has repeated its SYN, and would wait ever longer.
func TestTheRefusalOfARepeatedSYNIsNotHeld(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, crashed(r.A), crashed(r.B))
	for _, pod := range []*lab.Pod{r.A, r.B} {
		pod.NFT("table inet busy { chain arriving { type filter hook input priority 0; tcp flags syn numgen inc mod 2 == 0 drop; }; }")
	}
	r.Apply(s)
	r.Start("--avoid-dead-nodes=false")
	r.Must(r.Client.Connect(lab.TCP, s.ClusterIP.At(lab.IPv4, lab.ServicePort)).Want(lab.Refused))
	if retried := refusals(r, "retried"); retried > 0 {
		t.Errorf("%v retries", retried)
	}
}

func TestRetriesSpreadEvenly(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A, r.B, crashed(r.C))
	s.Annotations = map[string]string{model.MetricsAnnotation: "true"}
	r.Apply(s)
	r.Start()
	// If one pod had all the retries, it would answer 400.
	if byPod := answers(r, r.Client, s.ClusterIP.At(lab.IPv4, lab.ServicePort), 600); max(byPod["a"], byPod["b"]) > 360 {
		t.Errorf("answered by %v", byPod)
	}
	counted := r.Proxy.Metric("nftproxy_service_endpoint_refusals_total", `service="service-1"`, `port="tcp"`, `outcome="retried"`)
	if counted < 100 || counted > 300 {
		t.Errorf("%v of 600 are counted as retried", counted)
	}
	r.Command("status").Want(0, "refusing", r.C.IP.At(lab.IPv4, lab.PodPort).String()+" of default/"+s.Name)
	explained := r.Command("explain", "default/"+s.Name)
	explained.Want(0, "LIMITED", "retries may hide that "+r.C.IP.At(lab.IPv4, lab.PodPort).String())
}

func TestARetryKeepsLocalPoliciesAndTheClientsAddress(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		far := r.Lab.AddNode("far").AddPod("far")
		s, lonely := lab.NewService(1, r.A, crashed(r.B), far), lab.NewService(2, r.B, far)
		s.ExternalLocal, s.InternalLocal, lonely.ExternalLocal, lonely.InternalLocal = true, true, true, true
		r.Apply(s, lonely)
		r.Start()
		for range 10 {
			r.WantPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "a")
			for _, to := range append(s.LoadBalancerIP.Both(lab.ServicePort), r.Node.IP.Both(s.NodePort())...) {
				if got := r.Outside.Connect(lab.TCP, to); got.WantPod("a") != nil || got.Masqueraded {
					r.Fatalf("to %s: %v", to, got)
				}
			}
		}
		for _, family := range lab.Families {
			r.Must(r.Client.Connect(lab.TCP, lonely.ClusterIP.At(family, lab.ServicePort)).Want(lab.Refused))
			r.Must(r.Outside.Connect(lab.TCP, lonely.LoadBalancerIP.At(family, lab.ServicePort)).Want(lab.Refused))
			answers(r, r.Client, lonely.LoadBalancerIP.At(family, lab.ServicePort), 10)
		}
	})
}

func TestAClientIsRefusedIfAllPodsRefuse(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		one, all := lab.NewService(1, crashed(r.A)), lab.NewService(2, r.A, crashed(r.B), crashed(r.C))
		r.Apply(one, all)
		r.Start()
		made := 0.0
		for _, from := range []*lab.Host{r.Client, r.Node.Host, r.Outside} {
			for _, to := range append(r.Frontends(all), r.Frontends(one)...) {
				r.Must(from.Connect(lab.TCP, to).Want(lab.Refused))
				made++
			}
			// This is no connection to a Service.
			r.Must(from.Connect(lab.TCP, r.A.IP.At(lab.IPv4, lab.PodPort)).Want(lab.Refused))
		}
		lab.Eventually(r, "each to be counted, after one retry at most", func() error {
			if refused, retried := refusals(r, "refused"), refusals(r, "retried"); refused < made || retried == 0 || retried > made {
				return fmt.Errorf("of %v, %v were refused and %v retried", made, refused, retried)
			}
			return nil
		})
		for _, from := range []*lab.Host{r.Client, r.Node.Host, r.Outside} {
			for _, to := range append(r.Frontends(all), r.Frontends(one)...) {
				// A busy machine may be late now and then, but the client's own timer would be late every time.
				lab.Eventually(r, "a refusal within 0.2 s", func() error {
					return from.Send(lab.Probe{To: to, Timeout: 200 * time.Millisecond}).Want(lab.Refused)
				})
			}
		}
	})
}

func TestWithNoDaemonRefusalsPass(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		dead, half := lab.NewService(1, crashed(r.A)), lab.NewService(2, r.A, r.B)
		r.Apply(dead, half)
		r.Start().Kill()
		r.Client.NFT(tallySYNs)
		for _, to := range dead.ClusterIP.Both(lab.ServicePort) {
			before := counted(r, r.Client)
			r.Must(r.Client.Connect(lab.TCP, to).Want(lab.Refused))
			if syns := counted(r, r.Client) - before; syns > 2 {
				r.Errorf("refused after %d SYNs", syns)
			}
			r.Client.AwaitVerdict(lab.TCP, to, lab.Refused)
		}
		r.Start()
		for _, to := range half.ClusterIP.Both(lab.ServicePort) {
			answers(r, r.Client, to, 20)
		}
	})
}

func TestRetriesCanBeOff(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A, crashed(r.B))
	r.Apply(s)
	r.Start("--retry-refused=false")
	r.AwaitVerdict(r.Client, r.Frontends(s), lab.Refused)
	if strings.Contains(r.Node.NFT("list ruleset"), fmt.Sprint("log group ", ruleset.HeldLogGroup)) {
		t.Error("the rules still hold refusals")
	}
	r.Proxy.Stop()

	r.StartUnder([]string{lab.Tool(t, "setpriv"), "--bounding-set=-net_raw", "--inh-caps=-net_raw"})
	r.AwaitVerdict(r.Client, r.Frontends(s), lab.Refused)
	r.Command("status").Want(0, "no retries", "CAP_NET_RAW")
	r.Command("doctor").Want(0, "refused connections are not retried", "CAP_NET_RAW")
}

// In an upgrade, the old process has the NFLOG groups until it exits.
func TestRetriesBeginWhenTheLogGroupIsFree(t *testing.T) {
	r := lab.NewRig(t)
	var other netfilter.Socket
	r.Must(r.Node.NS.Do(func() error { return other.BindLog(ruleset.HeldLogGroup, ruleset.RefusalSnapLen) }))
	dead, half := lab.NewService(1, crashed(r.A)), lab.NewService(2, r.A, r.B)
	r.Apply(dead, half)
	r.Start()
	r.AwaitCommand("no other listener", "status")
	r.Must(r.Client.Connect(lab.TCP, dead.ClusterIP.At(lab.IPv4, lab.ServicePort)).Want(lab.Refused))

	other.Close()
	lab.Eventually(t, "status to drop its warning", func() error {
		if got := r.Command("status"); got.Has("no retries") {
			return fmt.Errorf("%v", got)
		}
		return nil
	})
	answers(r, r.Client, half.ClusterIP.At(lab.IPv4, lab.ServicePort), 20)
}

func TestAClientThatIgnoresPromptsIsRetriedOnItsOwnTimer(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		// Without the daemon's choice, the hash would lead the second SYN to the same pod.
		s := lab.NewService(1, r.A, r.B)
		s.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
		r.Apply(s)
		r.Start()
		to := s.ClusterIP.At(lab.IPv6, lab.ServicePort)
		map[string]*lab.Pod{"a": r.A, "b": r.B}[r.Client.Connect(lab.TCP, to).Pod].Crash()
		deafen(r.Client)
		answers(r, r.Client, to, 2)
		r.AwaitMetric(2, "nftproxy_endpoint_refusals_total", `outcome="retried"`)
	})
}

func TestAClientThatOnePodDeniesMovesNobodyElse(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		s := lab.NewService(1, r.A, r.B)
		s.AffinitySeconds = 600
		r.Apply(s)
		r.Start()
		to := s.ClusterIP.At(lab.IPv4, lab.ServicePort)
		home := r.WantSticky(r.Node.Host, to)
		plain := lab.NewService(2, r.A, r.B)
		r.Apply(plain)
		plainTo := plain.ClusterIP.At(lab.IPv4, lab.ServicePort)
		r.Client.AwaitVerdict(lab.TCP, plainTo, lab.Answered)
		filter(map[string]*lab.Pod{"a": r.A, "b": r.B}[home], "ip saddr "+r.Client.IP[lab.IPv4].String()+" reject with tcp reset")

		for _, to := range []netip.AddrPort{to, plainTo} {
			if byPod := answers(r, r.Client, to, 30); byPod[home] > 0 {
				r.Errorf("the denied client is answered by %v", byPod)
			}
		}
		if byPod := answers(r, r.Node.Host, to, 10); byPod[home] != 10 {
			r.Errorf("the client of %s is answered by %v", home, byPod)
		}
		if byPod := answers(r, r.Node.Host, plainTo, 40); len(byPod) != 2 {
			r.Errorf("another client is answered by %v", byPod)
		}
	})
}

func TestResetsOfOpenConnectionsPass(t *testing.T) {
	inBothModes(t, func(r *lab.Rig) {
		s := lab.NewService(1, r.A)
		r.Apply(s)
		r.Start()
		var held []*lab.Conn
		for _, from := range []*lab.Host{r.Client, r.Node.Host, r.Outside} {
			for _, to := range r.Frontends(s) {
				held = append(held, from.Hold(to))
			}
		}
		filter(r.A, "meta l4proto tcp reject with tcp reset")
		for _, c := range held {
			r.Must(wantReset(c.AskWithin(lab.Patience)))
		}
		if seen := refusals(r, "retried") + refusals(r, "refused"); seen > 0 {
			r.Errorf("%v resets were taken for refusals", seen)
		}
	})
}

const tallySYNs = "table inet tally { chain leaving { type filter hook output priority 0; tcp flags == syn counter; }; }"

// counted reads the one counter of a host's table "tally".
func counted(r *lab.Rig, h *lab.Host) (packets int) {
	r.Helper()
	_, rest, _ := strings.Cut(h.NFT("list table inet tally"), "counter packets ")
	_, err := fmt.Sscan(rest, &packets)
	r.Must(err)
	return packets
}

func TestARefusalTakesTwoSYNsAtMost(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, crashed(r.A), crashed(r.B), crashed(r.C))
	r.Apply(s)
	r.Start()
	r.Client.NFT(tallySYNs)
	for range 10 {
		before := counted(r, r.Client)
		r.Must(r.Client.Connect(lab.TCP, s.ClusterIP.At(lab.IPv4, lab.ServicePort)).Want(lab.Refused))
		if syns := counted(r, r.Client) - before; syns > 2 {
			r.Errorf("refused after %d SYNs", syns)
		}
	}
}

// The refusal of a SYN with data acknowledges the data too, so the daemon mistakes the SYN's sequence number.
func TestAFastOpenClientIsAnsweredOrRefusedAfterTwoSYNsAtMost(t *testing.T) {
	r := lab.NewRig(t)
	dead, half := lab.NewService(1, crashed(r.A)), lab.NewService(2, r.A, r.B)
	r.Apply(dead, half)
	r.Start()
	r.Client.Sysctl("net.ipv4.tcp_fastopen", "5") // data in the SYN, even without a cookie
	r.Client.NFT(tallySYNs)
	fastOpen := net.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		var err error
		controlErr := c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, 1) })
		return errors.Join(controlErr, err)
	}}
	ask := func(s lab.Service) (syns int, err error) {
		before := counted(r, r.Client)
		conn := dial(r, fastOpen, s.ClusterIP.At(lab.IPv4, lab.ServicePort))
		_, err = conn.Write([]byte("?"))
		if err == nil {
			_, err = conn.Read(make([]byte, 64))
		}
		syns = counted(r, r.Client) - before
		if syns > 2 || err != nil && !errors.Is(err, syscall.ECONNREFUSED) {
			t.Fatalf("%s: after %d SYNs: %v", s.Name, syns, err)
		}
		return syns, err
	}
	if _, err := ask(dead); err == nil {
		t.Error("a crashed pod has answered")
	}
	lab.Eventually(t, "an answer to a second SYN", func() error {
		syns, err := ask(half)
		if syns == 1 {
			return errors.New("the first went to the live pod")
		}
		return err
	})
}

func TestTheDaemonHearsOnlySoMuchOfAFloodOfRefusals(t *testing.T) {
	const flood, perSecond, burst = 30_000, 5000, 1000
	r := lab.NewRig(t)
	s := lab.NewService(1, crashed(r.A), crashed(r.B))
	r.Apply(s)
	r.Start()
	r.Client.NFT("table inet tally { chain arriving { type filter hook input priority 0; tcp flags & rst != 0 counter; }; }")
	r.Node.NFT("table inet tally { chain arriving { type filter hook prerouting priority raw; tcp flags & rst != 0 counter; }; }")
	var sender *segment.Sender
	r.Must(r.Client.NS.Do(func() (err error) {
		sender, err = segment.Open(0)
		return err
	}))
	defer sender.Close()

	began := time.Now()
	for i := range uint16(flood) {
		from := netip.AddrPortFrom(r.Client.IP[lab.IPv4], 1024+i)
		sender.Send(segment.Segment{From: from, To: s.ClusterIP.At(lab.IPv4, lab.ServicePort), Sequence: uint32(i), Flags: segment.SYN})
	}
	allowed := burst + int(perSecond*time.Since(began).Seconds())
	r.AwaitMetricAbove(0, "nftproxy_endpoint_refusals_total")
	if heard := int(refusals(r, "retried") + refusals(r, "refused")); heard > allowed {
		r.Errorf("the daemon has heard of %d refusals, and %d are allowed", heard, allowed)
	}
	// A busy machine loses some of the SYNs in the sender, so the pods' resets are counted.
	refused := counted(r, r.Node.Host)
	if passed := counted(r, r.Client); passed < refused-allowed {
		r.Errorf("%d refusals reached the client, though only %d of %d may be held", passed, allowed, refused)
	}
}

func TestRefusalsPassWhileTheRulesCanRememberNoMore(t *testing.T) {
	r := lab.NewRig(t, lab.IPTablesMode)
	// The daemon takes over a set that exists, so this one is full from the start.
	r.Node.NFT("table ip nftproxy { set tried { typeof numgen random mod 1; size 1; flags dynamic,timeout; elements = { 1 }; }; }")
	s := lab.NewService(1, r.A, crashed(r.B))
	r.Apply(s)
	r.Start()
	r.Client.AwaitVerdict(lab.TCP, s.ClusterIP.At(lab.IPv4, lab.ServicePort), lab.Refused)
	r.AwaitMetricAbove(0, "nftproxy_endpoint_refusals_total", `outcome="refused"`)
	if retried := refusals(r, "retried"); retried > 0 {
		t.Errorf("%v retries", retried)
	}
}
