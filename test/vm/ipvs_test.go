//go:build vm

package vm

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// lasting matches what stays of kube-proxy's chains in ipvs mode.
var lasting = regexp.MustCompile(`KUBE-(FORWARD|NODEPORTS|MARK-MASQ|SERVICES|POSTROUTING|PROXY-FIREWALL)`)

// ipvsMode serves Services through IPVS, and returns a function that ends it and leaves its state.
type ipvsMode func(*lab.Rig, ...lab.Service) (stop func())

func TestTakeoverFromIPVSMode(t *testing.T) { takeOverFrom(t, realIPVSMode) }

// kube-proxy runs hundreds of programs for one sync, which takes the guest minutes.
func TestTakeoverFromImitatedIPVS(t *testing.T) { takeOverFrom(t, imitatedIPVSMode) }

func realIPVSMode(r *lab.Rig, services ...lab.Service) (stop func()) {
	api := serveFixedAPI(r, append(lab.ObjectsOf(services...), r.Node.Object()))
	return r.Node.StartProxy(lab.KubeProxy, api, lab.IPVSMode).Kill
}

func imitatedIPVSMode(r *lab.Rig, services ...lab.Service) (stop func()) {
	var addresses, sets, virtual strings.Builder
	addresses.WriteString("link add kube-ipvs0 type dummy\n")
	for _, f := range lab.Families {
		set := [...]string{"KUBE-EXTERNAL-IP", "KUBE-6-EXTERNAL-IP"}[f]
		fmt.Fprintf(&sets, "create %s hash:ip,port family %s\n", set, [...]string{"inet", "inet6"}[f])
		for _, s := range services {
			fmt.Fprintf(&addresses, "addr add %s dev kube-ipvs0\naddr add %s dev kube-ipvs0\n", s.ClusterIP[f], s.LoadBalancerIP[f])
			for _, to := range r.Frontends(s) {
				if lab.FamilyOf(to.Addr()) != f {
					continue
				}
				for _, protocol := range []string{"tcp", "udp"} {
					fmt.Fprintf(&sets, "add %s %s,%s:%d\n", set, to.Addr(), protocol, to.Port())
					fmt.Fprintf(&virtual, "-A -%c %s -s rr\n-a -%[1]c %[2]s -r %s -m\n", protocol[0], to, r.A.IP.At(f, lab.PodPort))
				}
			}
		}
	}
	r.Node.Feed(addresses.String(), "ip", "-batch", "-")
	r.Node.Feed(sets.String(), "ipset", "restore")
	r.Node.Feed(virtual.String(), "ipvsadm", "--restore")
	r.Node.Sysctl("net.ipv4.vs.conntrack", "1")
	r.Node.Sysctl("net.ipv4.vs.expire_nodest_conn", "1")
	for _, f := range lab.Families {
		r.Node.Restore(lab.IPTablesNFT, fmt.Sprintf(`*nat
:KUBE-POSTROUTING -
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-POSTROUTING -m ipvs --vdir ORIGINAL --vmethod MASQ -j MASQUERADE
COMMIT
*filter
:KUBE-IPVS-FILTER -
-A INPUT -j KUBE-IPVS-FILTER
-A KUBE-IPVS-FILTER -d %s -p tcp ! --dport 80 -m conntrack --ctstate NEW -j REJECT
COMMIT
`, services[0].LoadBalancerIP[f]), f)
	}
	return func() {}
}

func takeOverFrom(t *testing.T, start ipvsMode) {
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

	stop := start(r, web, idle)
	r.AwaitPod(r.Outside, r.Frontends(web), "a")
	var held, datagrams []*lab.Conn
	for _, from := range []*lab.Host{r.Outside, r.Client, r.Node.Host} {
		for _, to := range r.Frontends(web) {
			held = append(held, from.Hold(to))
		}
		for _, to := range web.LoadBalancerIP.Both(lab.ServicePort) {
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
	stop()

	// Someone else's service, on an address that has kube-proxy's too.
	others := r.Node.IP.At(lab.IPv4, 6443).String()
	r.Node.Run("ipvsadm", "-A", "-t", others, "-s", "rr")

	// With no cluster CIDR, nothing else masquerades the node's connections to a ClusterIP.
	proxy := r.Node.StartProxy(lab.NFTProxy, r.Store.Flag(), lab.IPVSMode)
	r.Proxy = proxy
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
	var own []*lab.Conn // their source is the address, which is still bound
	for _, to := range web.ClusterIP.Both(lab.ServicePort) {
		own = append(own, r.Node.Hold(to))
	}
	proxy.Restart()
	proxy.AwaitLog(draining)
	wantAnswers("after a restart", held)

	// IPVS forgets a connection that falls silent for its timeout, which each packet starts anew.
	r.Node.Run("ipvsadm", "--set", "1", "1", "1")
	wantAnswers("for the last time", held)
	lab.Eventually(t, "kube-proxy's IPVS services to go", func() error {
		if got, want := r.Node.Run("ipvsadm", "--save", "-n"), "-A -t "+others+" -s rr\n"; got != want {
			return fmt.Errorf("IPVS has\n%swant\n%s", got, want)
		}
		return nil
	})
	closeAll(slices.Concat(held, datagrams))
	lab.Eventually(t, "an address with no connection to go", func() error {
		return lacks(r.Node.Run("ip", "address"), web.LoadBalancerIP[lab.IPv4].String())
	})
	for _, c := range own {
		lab.Must(t, c.AskWithin(lab.Patience/10).WantPod("remote"))
	}
	closeAll(own)
	lab.Eventually(t, "kube-proxy's other leftovers to go", func() error {
		chains := slices.DeleteFunc(r.Node.IPTables(lab.IPTablesNFT), lasting.MatchString)
		rest := r.Node.Run("ipset", "list", "-name") + r.Node.Run("ip", "link") + strings.Join(chains, "\n")
		return lacks(strings.ToUpper(rest), "KUBE-")
	})
	r.WantPod(r.Node.Host, r.Frontends(web), "remote")
	r.WantQuietLog()
}

func closeAll(conns []*lab.Conn) {
	for _, c := range conns {
		c.Close()
	}
}

func lacks(listing, text string) error {
	if strings.Contains(listing, text) {
		return fmt.Errorf("%s is in\n%s", text, listing)
	}
	return nil
}
