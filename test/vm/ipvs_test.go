//go:build vm

package vm

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// lasting matches what stays of kube-proxy's chains in ipvs mode.
var lasting = regexp.MustCompile(`KUBE-(FORWARD|NODEPORTS|MARK-MASQ)`)

func TestTakeoverFromIPVSMode(t *testing.T) {
	r := lab.NewRig(t)
	remote := r.Lab.AddNode("node2").AddPod("remote")
	web, idle := lab.NewService(1, r.A), lab.NewService(2, r.A)
	web.ExternalIP = r.Node.SecondIP
	idle = idle.WithHealthCheck()
	idle.AffinitySeconds, idle.SourceRanges = 100, []string{"192.168.0.0/24", "fd00::/64"}
	r.Apply(web, idle)
	r.Node.Serve("private", netip.AddrPortFrom(netip.IPv4Unspecified(), 2222))
	// This also loads conntrack, without which kube-proxy does not start.
	r.Node.Restore(lab.IPTablesNFT, `*filter
:FORWARD DROP
-A FORWARD -m conntrack --ctstate INVALID -j DROP
-A FORWARD -i veth+ -j ACCEPT
COMMIT
`)

	// With no cluster CIDR, nothing else masquerades the node's connections to a ClusterIP.
	api := serveFixedAPI(r, append(lab.ObjectsOf(web, idle), r.Node.Object()))
	kubeProxy := r.Node.StartProxy(lab.KubeProxy, api, lab.IPVSMode)
	r.AwaitPod(r.Outside, r.Frontends(web), "a")
	var held, datagrams []*lab.Conn
	for _, from := range []*lab.Host{r.Outside, r.Client, r.Node.Host} {
		for _, to := range r.Frontends(web) {
			held = append(held, from.Hold(to))
		}
		for _, to := range web.ClusterIP.Both(lab.ServicePort) {
			datagrams = append(datagrams, from.DialUDP(to))
		}
	}
	wantAnswers := func(when string, conns []*lab.Conn) {
		t.Helper()
		t.Log("Asking", when) // the guest is slow, so show progress
		for i, c := range conns {
			if err := c.AskWithin(lab.Patience / 10).WantPod("a"); err != nil {
				t.Fatalf("%s, connection %d: %v", when, i, err)
			}
		}
	}
	wantAnswers("under kube-proxy", datagrams)
	proxy := r.Node.LaunchProxy(lab.NFTProxy, r.Store.Flag(), lab.IPVSMode)
	r.Proxy = proxy
	proxy.AwaitLog("kube-proxy is running")

	// Someone else's service, on an address that has kube-proxy's too. kube-proxy
	// would delete it, so it comes when that has made its last sync.
	others := r.Node.IP.At(lab.IPv4, 6443).String()
	kubeProxy.Signal(syscall.SIGSTOP)
	r.Node.Run("ipvsadm", "-A", "-t", others, "-s", "rr")
	kubeProxy.Kill()

	const draining = "until their connections end"
	proxy.AwaitLog(draining)
	lab.Eventually(t, "the idle Service's address to go", func() error {
		return lacks(r.Node.Run("ip", "address")+r.Node.Run("ipvsadm", "--save", "-n"), idle.ClusterIP[lab.IPv4].String())
	})
	wantAnswers("after the swap", held)
	for _, c := range datagrams {
		lab.Eventually(t, "a UDP flow to carry on", func() error { return c.Ask().WantPod("a") })
	}
	r.AwaitPod(r.Outside, idle.LoadBalancerIP.Both(lab.ServicePort), "a")
	r.WantNoPod(r.Outside, []netip.AddrPort{web.LoadBalancerIP.At(lab.IPv4, 2222)})

	// New connections follow the Service, while IPVS still knows only the old pod.
	web.Endpoints = lab.Endpoints(remote)
	r.Apply(web)
	r.AwaitPod(r.Outside, r.Node.IP.Both(web.NodePort()), "remote")
	r.AwaitPod(r.Node.Host, web.ClusterIP.Both(lab.ServicePort), "remote")
	proxy.Restart()
	proxy.AwaitLog(draining)
	wantAnswers("after a restart", held)

	// IPVS forgets a connection that falls silent for its timeout, which each packet starts anew.
	r.Node.Run("ipvsadm", "--set", "1", "1", "1")
	wantAnswers("for the last time", held)
	lab.Eventually(t, "kube-proxy's leftovers to go", func() error {
		if got, want := r.Node.Run("ipvsadm", "--save", "-n"), "-A -t "+others+" -s rr\n"; got != want {
			return fmt.Errorf("IPVS has\n%swant\n%s", got, want)
		}
		chains := slices.DeleteFunc(r.Node.IPTables(lab.IPTablesNFT), lasting.MatchString)
		rest := r.Node.Run("ipset", "list", "-name") + r.Node.Run("ip", "link") + strings.Join(chains, "\n")
		return lacks(strings.ToUpper(rest), "KUBE-")
	})
	r.WantPod(r.Node.Host, r.Frontends(web), "remote")
	r.WantQuietLog()
}

func lacks(listing, text string) error {
	if strings.Contains(listing, text) {
		return fmt.Errorf("%s is in\n%s", text, listing)
	}
	return nil
}
