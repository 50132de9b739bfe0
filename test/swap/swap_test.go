//go:build e2e

package swap

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// TestCluster holds all that needs an API server, so that one is enough.
func TestCluster(t *testing.T) {
	c := cluster.Start(t)
	for _, mode := range []string{"nftables", "iptables"} {
		for _, policy := range []string{"accept", "drop"} {
			t.Run(fmt.Sprintf("swap in %s mode with policy %s", mode, policy), func(t *testing.T) {
				t.Parallel()
				newSwap(t, c.For(t), mode, policy == "drop").play()
			})
		}
	}
	t.Run("reload with another kubeconfig", func(t *testing.T) {
		t.Parallel()
		changeKubeconfig(newSite(t), c.For(t))
	})
}

// neighbours are rules of kubelet, Docker and a network plugin. Some have names much like kube-proxy's.
const neighbours = `*filter
:KUBE-KUBELET-CANARY -
:KUBE-ROUTER-FORWARD -
-A FORWARD -j KUBE-ROUTER-FORWARD
-A KUBE-ROUTER-FORWARD -p tcp --dport 25 -j DROP
COMMIT
*nat
:DOCKER -
:KUBE-KUBELET-CANARY -
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A DOCKER -i docker0 -j RETURN
COMMIT
`

// ownAccepts is what a closed firewall needs under nftables mode, which adds no accept rules.
const ownAccepts = `*filter
-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT
-A INPUT -p tcp --dport 30000:32767 -j ACCEPT
COMMIT
`

// swap is a node that goes from kube-proxy to nftproxy, back, and forward again.
type swap struct {
	*site
	cluster *cluster.Cluster
	mode    string
	closed  bool // the FORWARD and INPUT policies are drop

	web, sticky, guarded, local, moving lab.Service

	vault    *lab.Pod // behind guarded
	stranger *lab.Host
	foreign  []string // the iptables rules that are no proxy's
}

func newSwap(t *testing.T, c *cluster.Cluster, mode string, closed bool) *swap {
	s := &swap{site: newSite(t), cluster: c, mode: mode, closed: closed}
	s.vault, s.stranger = s.node.AddPod("vault"), s.lab.AddClient("stranger", s.node)

	s.web, s.sticky = newService(s.a, s.b, s.c), newService(s.a, s.b, s.c)
	s.guarded, s.local, s.moving = newService(s.vault), newService(s.a), newService(s.a)
	s.sticky.AffinitySeconds = 600
	s.guarded.SourceRanges = s.outside.IP.Prefixes().Strings()
	s.local.ExternalLocal, s.local.HealthCheckNodePort = true, nodePort(s.local)+1
	c.Apply(append(objectsOf(s.web, s.sticky, s.guarded, s.local, s.moving), s.node.Object())...)

	s.node.Run(lab.Tool(t, "nft"), "add table inet calico; add chain inet calico filter-forward")
	s.restore(neighbours)
	if closed {
		s.restore(closedFirewall)
		if mode == "nftables" {
			s.restore(ownAccepts)
		}
	}
	s.foreign = s.iptables()
	return s
}

func (s *swap) play() {
	kubeProxy := s.launch(lab.KubeProxy)
	kubeProxy.AwaitReady()
	s.wantServing(kubeProxy)
	denied := s.startDenied()

	l := s.startSwapLoad()
	nftproxy := s.replace(kubeProxy, l)
	s.wantTakenOver(nftproxy)
	l.wantNoLoss("takeover")

	kubeProxy = s.rollBack(nftproxy)

	l = s.startSwapLoad()
	nftproxy = s.relieve(kubeProxy, l)
	s.wantTakenOver(nftproxy)
	l.wantNoLoss("second takeover")

	s.wantNoneLetIn(denied)
}

// launch gives both programs the same arguments, as a changed image would.
func (s *swap) launch(program lab.Program) *lab.Proxy {
	return s.node.LaunchProxy(program, s.cluster.Flag(), "--proxy-mode="+s.mode,
		"--cluster-cidr="+lab.ClusterCIDR.String(), "--iptables-min-sync-period=0")
}

func (s *swap) startSwapLoad() *load {
	l := s.startLoad(s.web)
	for _, f := range lab.Families {
		l.add(s.pod, s.sticky.ClusterIP.At(f, servicePort), lab.TCP, lab.UDP)
		l.add(s.outside, s.guarded.LoadBalancerIP.At(f, servicePort), lab.TCP)
	}
	l.flow()
	return l
}

// replace stops kube-proxy and then starts nftproxy, as a rolling update does.
func (s *swap) replace(kubeProxy *lab.Proxy, l *load) *lab.Proxy {
	s.addLocalhost(l)
	kubeProxy.Stop()
	before := s.ruleset()

	s.node.SetControlLink(false) // holds back the first sync
	p := s.launch(lab.NFTProxy)
	if status := s.firstHealthAnswer(); status != http.StatusOK {
		s.Errorf("/healthz first answered %d, while kube-proxy's rules were serving", status)
	}
	l.flow()
	s.must(s.node.WantStatus(lab.HealthURL+"/readyz", http.StatusServiceUnavailable))
	s.wantRuleset(before, "before its first sync")
	s.node.SetControlLink(true)
	return p
}

// addLocalhost adds what iptables mode serves through route_localnet, and
// nftproxy through its relay. The held connection is kube-proxy's.
func (s *swap) addLocalhost(l *load) {
	if s.mode == "iptables" {
		l.add(s.node.Host, lab.Loopback.At(lab.IPv4, nodePort(s.web)), lab.TCP)
		l.flow()
	}
}

// relieve starts nftproxy while kube-proxy still runs, as two DaemonSets can.
func (s *swap) relieve(kubeProxy *lab.Proxy, l *load) *lab.Proxy {
	s.addLocalhost(l)
	s.node.Sysctl(establishedTimeout, "7777")
	p := s.launch(lab.NFTProxy)
	p.AwaitLog("kube-proxy is running in this network namespace")
	s.wantFollowed()

	if ours := ourChains.FindString(s.baseChains()); ours != "" || s.sysctl(establishedTimeout) != "7777" {
		s.Errorf("beside kube-proxy, nftproxy wrote rules (%q) or a sysctl", ours)
	}
	listeners := s.node.Run(lab.Tool(s, "ss"), "--listening", "--tcp", "--udp", "--numeric", "--processes")
	owns := func(p *lab.Proxy) bool { return strings.Contains(listeners, fmt.Sprintf("pid=%d,", p.Pid())) }
	if owns(p) || !owns(kubeProxy) {
		s.Errorf("only kube-proxy should listen:\n%s", listeners)
	}
	if r := s.run("--cleanup"); r.status == 0 {
		s.Errorf("--cleanup ran beside kube-proxy: %+v", r)
	}
	s.wantNoSyncFailures(kubeProxy)
	kubeProxy.Stop()
	return p
}

// rollBack starts kube-proxy on what nftproxy left.
func (s *swap) rollBack(nftproxy *lab.Proxy) *lab.Proxy {
	// With these, kube-proxy finds every kind of object that nftproxy writes.
	gone := newService(s.a, s.b)
	gone.Annotations = map[string]string{"nftproxy/balance": "source-hash", "nftproxy/metrics": "true"}
	s.cluster.Apply(gone.Objects()...)
	s.awaitPod(gone, "a", "b")
	var l *load
	if s.mode == "nftables" { // iptables mode deletes the tables before it has rules of its own
		l = s.startSwapLoad()
	}
	if state := nftproxy.Stop(); !state.Success() {
		s.Errorf("nftproxy ended with %v", state)
	}
	// Only nftproxy's rules know of this Service, so an answer is their doing.
	s.cluster.Delete(gone.Objects()...)
	s.awaitPod(gone, "a", "b")

	p := s.launch(lab.KubeProxy)
	p.AwaitReady()
	s.wantServing(p)
	for _, f := range lab.Families {
		s.must(s.outside.Probe(lab.TCP, s.node.IP.At(f, nodePort(gone))).Want(s.closedPort()))
	}
	if ours := ourChains.FindString(s.baseChains()); ours != "" {
		s.Errorf("a base chain still has %q", ours)
	}
	if i := slices.IndexFunc(s.iptables(), func(line string) bool { return strings.Contains(line, "nftproxy") }); i >= 0 {
		s.Errorf("iptables still has %s", s.iptables()[i])
	}
	s.wantNoSyncFailures(p)
	if l != nil {
		l.wantNoLoss("rollback")
	}
	return p
}

// closedPort is what a client gets at a port of the node that nothing serves.
func (s *swap) closedPort() lab.Verdict {
	if s.closed && s.mode == "iptables" {
		return lab.Dropped
	}
	return lab.Refused
}

// ourChains matches a jump to a chain of nftproxy, whose names end in a generation.
var ourChains = regexp.MustCompile(`(jump|goto) [a-z-]+\.\d+`)

// baseChains lists the chains that packets enter by.
func (s *swap) baseChains() string {
	chains := strings.Split(s.ruleset(), "\tchain ")
	return strings.Join(slices.DeleteFunc(chains, func(chain string) bool { return !strings.Contains(chain, " hook ") }), "")
}

func (s *swap) wantRuleset(want, when string) {
	s.Helper()
	if got := s.ruleset(); got != want {
		s.Errorf("nftproxy changed the ruleset %s:\n%s", when, difference(strings.Split(got, "\n"), strings.Split(want, "\n")))
	}
}

func (s *swap) wantNoSyncFailures(p *lab.Proxy) {
	s.Helper()
	for series, n := range p.Metrics() {
		if strings.HasPrefix(series, "kubeproxy_sync_") && strings.Contains(series, "_failures_total") && n > 0 {
			s.Errorf("%s has %s %v", p.Program, series, n)
		}
	}
}

// wantServing checks what the steady load does not.
func (s *swap) wantServing(p *lab.Proxy) {
	s.Helper()
	s.wantFollowed()
	for _, f := range lab.Families {
		s.wantSticky(s.outside, lab.Probe{To: s.sticky.LoadBalancerIP.At(f, servicePort)})
		url := "http://" + s.node.IP.At(f, s.local.HealthCheckNodePort).String()
		p.Await(lab.Patience, func() error { return s.outside.WantStatus(url, http.StatusOK) })
	}
	s.must(s.node.WantStatus(lab.HealthURL+"/healthz", http.StatusOK))
}

// wantFollowed moves a Service to another pod, and waits for its traffic to move.
func (s *swap) wantFollowed() {
	s.Helper()
	next := map[string]*lab.Pod{"a": s.b, "b": s.c, "c": s.a}[s.moving.Endpoints[0].Pod]
	s.moving.Endpoints = lab.Endpoints(next)
	s.cluster.Apply(s.moving.Slices()...)
	s.awaitPod(s.moving, next.Name)
}

// kubeProxyObjects matches names that only kube-proxy's nftables mode has.
var kubeProxyObjects = regexp.MustCompile(`(chain|set|map) (service-|endpoint-|affinity-[A-Z0-9]{8}-|mark-for-masquerade|firewall-)\S*`)

func (s *swap) wantTakenOver(p *lab.Proxy) {
	s.Helper()
	p.AwaitReady()
	p.Await(lab.Patience, s.checkLeftovers)
	s.wantServing(p)
	if !ourChains.MatchString(s.baseChains()) {
		s.Errorf("no base chain leads to nftproxy's rules:\n%s", s.baseChains())
	}
	if !strings.Contains(s.ruleset(), "table inet calico") {
		s.Error("another program's table has gone")
	}
	if repairs := p.Metrics().Sum("nftproxy_repairs_total"); repairs > 0 {
		s.Errorf("%v repairs", repairs)
	}
	s.wantNoSyncFailures(p)
	if line := regexp.MustCompile(`(?m)^E\d{4} .*`).FindString(p.Log()); line != "" {
		s.Errorf("nftproxy logged %s", line)
	}
}

// checkLeftovers wants all of kube-proxy's rules gone, and everyone else's there.
func (s *swap) checkLeftovers() error {
	if name := kubeProxyObjects.FindString(s.ruleset()); name != "" {
		return fmt.Errorf("%s is left", name)
	}
	accepts := s.closed && s.mode == "iptables"
	gates := regexp.MustCompile(`filter (:|-A (FORWARD|INPUT) .*-j )KUBE-(FORWARD|NODEPORTS)( -)?$|"nftproxy: `)
	got := slices.DeleteFunc(s.iptables(), func(line string) bool {
		// KUBE-FIREWALL guards route_localnet, and kubelet has it too.
		return strings.Contains(line, "KUBE-FIREWALL") || accepts && gates.MatchString(line)
	})
	if !slices.Equal(got, s.foreign) {
		return errors.New("iptables:\n" + difference(got, s.foreign))
	}
	return nil
}

func difference(got, want []string) string {
	var out strings.Builder
	note := func(what string, these, others []string) {
		for _, line := range these {
			if !slices.Contains(others, line) {
				fmt.Fprintln(&out, what, line)
			}
		}
	}
	note("extra:", got, want)
	note("missing:", want, got)
	return out.String()
}

// startDenied sends datagrams from outside the source ranges. The pod counts
// any that arrive, so the sender need not wait.
func (s *swap) startDenied() (senders []*lab.Traffic) {
	for _, ip := range s.guarded.LoadBalancerIP {
		probe := lab.Probe{Protocol: lab.UDP, To: netip.AddrPortFrom(ip, servicePort), Timeout: time.Nanosecond}
		senders = append(senders, s.stranger.StartSerialTraffic(probe, 100, 50_000))
	}
	return senders
}

func (s *swap) wantNoneLetIn(senders []*lab.Traffic) {
	s.Helper()
	sent := 0
	for _, sender := range senders {
		sender.AwaitMore(s, 5)
		sent += sender.Stop().Made
	}
	for _, f := range lab.Families {
		s.must(s.outside.Send(lab.Probe{Protocol: lab.UDP, To: s.guarded.LoadBalancerIP.At(f, servicePort), Timeout: answerTimeout}).WantPod("vault"))
	}
	if n := int(s.vault.Datagrams()) - len(lab.Families); n != 0 {
		s.Errorf("%d of %d datagrams from a denied client were let in", n, sent)
	}
	s.Logf("a denied client sent %d datagrams", sent)
}
