//go:build e2e

package dropin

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

// TestSwap shares one API server among its parts.
func TestSwap(t *testing.T) {
	c := cluster.Start(t)
	for _, mode := range []string{"nftables", "iptables"} {
		for _, policy := range []string{"accept", "drop"} {
			t.Run(fmt.Sprintf("swap in %s mode with policy %s", mode, policy), func(t *testing.T) {
				t.Parallel()
				newSwap(t, c.For(t), mode, policy == "drop").play()
			})
		}
	}
}

const establishedTimeout = "net.netfilter.nf_conntrack_tcp_timeout_established"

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
	*lab.Rig
	mode   string
	closed bool // the FORWARD and INPUT policies are drop

	web, sticky, guarded, local, moving lab.Service

	vault    *lab.Pod // behind guarded
	stranger *lab.Host
	foreign  []string // the iptables rules that are no proxy's
}

func newSwap(t *testing.T, c *cluster.Cluster, mode string, closed bool) *swap {
	s := &swap{Rig: lab.NewRigOn(t, c), mode: mode, closed: closed}
	s.vault, s.stranger = s.Node.AddPod("vault"), s.Lab.AddClient("stranger", s.Node)

	s.web = lab.NewService(lab.UniqueID(), s.A, s.B, s.C)
	s.sticky = lab.NewService(lab.UniqueID(), s.A, s.B, s.C)
	s.guarded = lab.NewService(lab.UniqueID(), s.vault)
	s.local = lab.NewService(lab.UniqueID(), s.A)
	s.moving = lab.NewService(lab.UniqueID(), s.A)
	s.sticky.AffinitySeconds = 600
	s.guarded.SourceRanges = s.Outside.IP.Prefixes().Strings()
	s.local = s.local.WithHealthCheck()
	s.Apply(s.web, s.sticky, s.guarded, s.local, s.moving)

	s.Node.Run(lab.Tool(t, "nft"), "add table inet calico; add chain inet calico filter-forward")
	s.Node.Restore(lab.IPTablesNFT, neighbours)
	if closed {
		s.Node.Restore(lab.IPTablesNFT, lab.ClosedFirewall)
		if mode == "nftables" {
			s.Node.Restore(lab.IPTablesNFT, ownAccepts)
		}
	}
	s.foreign = s.Node.IPTables(lab.IPTablesNFT)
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
	l.WantNoLoss("takeover")

	kubeProxy = s.rollBack(nftproxy)

	l = s.startSwapLoad()
	nftproxy = s.relieve(kubeProxy, l)
	s.wantTakenOver(nftproxy)
	l.WantNoLoss("second takeover")

	s.wantNoneLetIn(denied)
}

// launch gives both programs the same arguments, as a changed image would.
func (s *swap) launch(program lab.Program) *lab.Proxy {
	return s.Launch(program, "--proxy-mode="+s.mode, "--iptables-min-sync-period=0")
}

func (s *swap) startSwapLoad() *lab.Load {
	l := s.StartLoad(s.web)
	for _, f := range lab.Families {
		l.Add(s.Client, s.sticky.ClusterIP.At(f, lab.ServicePort), lab.TCP, lab.UDP)
		l.Add(s.Outside, s.guarded.LoadBalancerIP.At(f, lab.ServicePort), lab.TCP)
	}
	l.Flow()
	return l
}

// replace stops kube-proxy and then starts nftproxy, as a rolling update does.
func (s *swap) replace(kubeProxy *lab.Proxy, l *lab.Load) *lab.Proxy {
	s.addLocalhost(l)
	kubeProxy.Stop()
	before := s.Node.NFTListing()

	s.Node.SetControlLink(false) // holds back the first sync
	p := s.launch(lab.NFTProxy)
	if status := s.FirstHealthAnswer(); status != http.StatusOK {
		s.Errorf("/healthz first answered %d, while kube-proxy's rules were serving", status)
	}
	l.Flow()
	s.Must(s.Node.WantStatus(lab.HealthURL+"/readyz", http.StatusServiceUnavailable))
	s.wantRuleset(before, "before its first sync")
	s.Node.SetControlLink(true)
	return p
}

// addLocalhost adds what iptables mode serves through route_localnet, and
// nftproxy through its relay. The held connection is kube-proxy's.
func (s *swap) addLocalhost(l *lab.Load) {
	if s.mode == "iptables" {
		l.Add(s.Node.Host, lab.Loopback.At(lab.IPv4, s.web.NodePort()), lab.TCP)
		l.Flow()
	}
}

// relieve starts nftproxy while kube-proxy still runs, as two DaemonSets can.
func (s *swap) relieve(kubeProxy *lab.Proxy, l *lab.Load) *lab.Proxy {
	s.addLocalhost(l)
	s.Node.Sysctl(establishedTimeout, "7777")
	p := s.launch(lab.NFTProxy)
	p.AwaitLog("kube-proxy is running in this network namespace")
	if s.mode == "iptables" {
		p.AwaitLog(`no rule of nftproxy's is left" family="IPv6"`)
	}
	s.wantFollowed()

	if ours := ourChains.FindString(s.baseChains()); ours != "" || s.Node.ReadSysctl(establishedTimeout) != "7777" {
		s.Errorf("beside kube-proxy, nftproxy wrote rules (%q) or a sysctl", ours)
	}
	listeners := s.Node.Run(lab.Tool(s, "ss"), "--listening", "--tcp", "--udp", "--numeric", "--processes")
	owns := func(p *lab.Proxy) bool { return strings.Contains(listeners, fmt.Sprintf("pid=%d,", p.Pid())) }
	if owns(p) || !owns(kubeProxy) {
		s.Errorf("only kube-proxy should listen:\n%s", listeners)
	}
	if r := s.RunDaemon(nil, "--cleanup"); r.Status == 0 {
		s.Errorf("--cleanup ran beside kube-proxy: %+v", r)
	}
	s.wantNoSyncFailures(kubeProxy)
	kubeProxy.Stop()
	return p
}

// rollBack starts kube-proxy on what nftproxy left.
func (s *swap) rollBack(nftproxy *lab.Proxy) *lab.Proxy {
	// With these, kube-proxy finds every kind of object that nftproxy writes.
	gone := lab.NewService(lab.UniqueID(), s.A, s.B)
	gone.Annotations = map[string]string{"nftproxy/balance": "source-hash", "nftproxy/metrics": "true"}
	s.Store.Apply(gone.Objects()...)
	s.AwaitPod(s.Client, gone.ClusterIP.Both(lab.ServicePort), "a", "b")
	l := s.startSwapLoad()
	if state := nftproxy.Stop(); !state.Success() {
		s.Errorf("nftproxy ended with %v", state)
	}
	// Only nftproxy's rules know of this Service, so an answer is their doing.
	s.Store.Delete(gone.Objects()...)
	s.AwaitPod(s.Client, gone.ClusterIP.Both(lab.ServicePort), "a", "b")

	p := s.launch(lab.KubeProxy)
	p.AwaitReady()
	s.wantServing(p)
	for _, f := range lab.Families {
		s.Must(s.Outside.Probe(lab.TCP, s.Node.IP.At(f, gone.NodePort())).Want(s.closedPort()))
	}
	if ours := ourChains.FindString(s.baseChains()); ours != "" && s.mode == "nftables" {
		s.Errorf("a base chain still has %q", ours)
	}
	if i := slices.IndexFunc(s.Node.IPTables(lab.IPTablesNFT), func(line string) bool { return strings.Contains(line, "nftproxy") }); i >= 0 {
		s.Errorf("iptables still has %s", s.Node.IPTables(lab.IPTablesNFT)[i])
	}
	s.wantNoSyncFailures(p)
	l.WantNoLoss("rollback")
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
	chains := strings.Split(s.Node.NFTListing(), "\tchain ")
	return strings.Join(slices.DeleteFunc(chains, func(chain string) bool { return !strings.Contains(chain, " hook ") }), "")
}

func (s *swap) wantRuleset(want, when string) {
	s.Helper()
	if got := s.Node.NFTListing(); got != want {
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
		s.WantSticky(s.Outside, s.sticky.LoadBalancerIP.At(f, lab.ServicePort))
		url := "http://" + s.Node.IP.At(f, s.local.HealthCheckNodePort).String()
		p.Await(lab.Patience, func() error { return s.Outside.WantStatus(url, http.StatusOK) })
	}
	s.Must(s.Node.WantStatus(lab.HealthURL+"/healthz", http.StatusOK))
}

// wantFollowed moves a Service to another pod, and waits for its traffic to move.
func (s *swap) wantFollowed() {
	s.Helper()
	next := map[string]*lab.Pod{"a": s.B, "b": s.C, "c": s.A}[s.moving.Endpoints[0].Pod]
	s.moving.Endpoints = lab.Endpoints(next)
	s.Store.Apply(s.moving.Slices()...)
	s.AwaitPod(s.Client, s.moving.ClusterIP.Both(lab.ServicePort), next.Name)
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
	if !strings.Contains(s.Node.NFTListing(), "table inet calico") {
		s.Error("another program's table has gone")
	}
	if repairs := p.Metrics().Sum("nftproxy_repairs_total"); repairs > 0 {
		s.Errorf("%v repairs", repairs)
	}
	s.wantNoSyncFailures(p)
	for _, line := range regexp.MustCompile(`(?m)^E\d{4} .*`).FindAllString(p.Log(), -1) {
		// The link to the API server was cut on purpose, perhaps for long enough to be noticed.
		if !strings.Contains(line, "dial tcp") {
			s.Errorf("nftproxy logged %s", line)
		}
	}
}

// checkLeftovers wants all of kube-proxy's rules gone, and everyone else's there.
func (s *swap) checkLeftovers() error {
	if name := kubeProxyObjects.FindString(s.Node.NFTListing()); name != "" {
		return fmt.Errorf("%s is left", name)
	}
	accepts := s.mode == "iptables"
	gates := regexp.MustCompile(`filter .*KUBE-(FORWARD|NODEPORTS|PROXY-FIREWALL)|nat .*KUBE-(MARK-MASQ|SERVICES|POSTROUTING)`)
	got := slices.DeleteFunc(s.Node.IPTables(lab.IPTablesNFT), func(line string) bool {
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
		probe := lab.Probe{Protocol: lab.UDP, To: netip.AddrPortFrom(ip, lab.ServicePort), Timeout: time.Nanosecond}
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
		s.Must(s.Outside.Send(lab.Probe{Protocol: lab.UDP, To: s.guarded.LoadBalancerIP.At(f, lab.ServicePort), Timeout: lab.Patience}).WantPod("vault"))
	}
	if n := int(s.vault.Datagrams()) - len(lab.Families); n != 0 {
		s.Errorf("%d of %d datagrams from a denied client were let in", n, sent)
	}
	s.Logf("a denied client sent %d datagrams", sent)
}
