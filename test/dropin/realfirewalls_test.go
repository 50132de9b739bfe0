//go:build e2e

package dropin

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// Whatever a real firewall lets in or keeps out under kube-proxy, it must under nftproxy, and after a rollback.
func TestBesideRealFirewalls(t *testing.T) {
	api := cluster.Start(t)
	for _, c := range []struct {
		name    string
		start   startFirewall
		backend lab.Backend
		mode    string
	}{
		{"firewalld with nftables", startFirewalld("nftables"), lab.IPTablesNFT, "iptables"},
		{"firewalld with nftables", startFirewalld("nftables"), lab.IPTablesNFT, "nftables"},
		{"firewalld with iptables", startFirewalld("iptables"), lab.IPTablesNFT, "iptables"},
		{"firewalld with iptables", startFirewalld("iptables"), lab.IPTablesLegacy, "iptables"},
		{"ufw", startUFW, lab.IPTablesNFT, "iptables"},
		{"ufw", startUFW, lab.IPTablesLegacy, "iptables"},
	} {
		t.Run(fmt.Sprintf("%s/%s mode/%s", c.name, c.mode, c.backend), func(t *testing.T) {
			t.Parallel()
			n := newNode(lab.NewRigOn(t, api.For(t), "--proxy-mode="+c.mode), c.backend)
			web, paths := n.firewallPaths()
			reload := c.start(n)
			n.StartProgram(lab.KubeProxy)
			n.wantFirewalled(web)
			want := paths.settled()

			load := n.StartLoad(web)
			n.Proxy.Stop()
			n.Start()
			n.awaitNoKubeProxyRules()
			n.awaitVerdicts("after the swap", paths, want)
			load.WantNoLoss("the swap")

			reload()
			n.awaitVerdicts("after a reload", paths, want)
			n.Proxy.Restart()
			n.awaitVerdicts("after a restart", paths, want)
			n.WantQuietLog()

			load = n.StartLoad(web)
			n.Proxy.Stop()
			n.StartProgram(lab.KubeProxy)
			n.awaitVerdicts("after the rollback", paths, want)
			load.WantNoLoss("the rollback")
		})
	}
}

// firewallPaths applies Services whose packets meet each of a firewall's chains. It returns a plain
// one, and the ways from every client to all of them and to the node's own ports.
func (n *node) firewallPaths() (lab.Service, paths) {
	host := n.Node.AddHostPod("host")
	web, empty, local := n.service(n.A), n.service(), n.service(n.A).WithHealthCheck()
	guarded, onOpenPort, onClosedPort := n.service(n.A), n.service(host), n.service(host)
	guarded.SourceRanges = n.Client.IP.Prefixes().Strings()
	for i := range onClosedPort.Ports {
		onClosedPort.Ports[i].TargetPort = closedPort
	}

	targets := map[string][]netip.AddrPort{
		"an open port": n.Node.IP.Both(openPort), "a closed port": n.Node.IP.Both(closedPort),
		"a pod": n.A.IP.Both(lab.PodPort),
	}
	for name, s := range map[string]lab.Service{
		"web": web, "empty": empty, "local": local, "guarded": guarded, "on an open port": onOpenPort, "on a closed port": onClosedPort,
	} {
		n.Apply(s)
		targets["Service "+name] = n.Frontends(s)
	}
	targets["a health check port"] = n.Node.IP.Both(local.HealthCheckNodePort)

	var all paths
	for _, from := range n.clients() {
		for name, addrs := range targets {
			for _, to := range addrs {
				all = append(all, path{from, name, lab.TCP, to}, path{from, name, lab.UDP, to})
			}
		}
	}
	return web, all
}

// wantFirewalled makes sure that there is something to compare: the firewall keeps some clients out, but not all.
func (n *node) wantFirewalled(web lab.Service) {
	n.Helper()
	n.AwaitPod(n.Client, web.ClusterIP.Both(lab.ServicePort), "a")
	n.AwaitPod(n.Outside, n.Node.IP.Both(web.NodePort()), "a")
	n.WantPod(n.Outside, n.Node.IP.Both(openPort), "host")
	n.WantPod(n.Node.Host, n.Node.IP.Both(closedPort), "host")
	n.WantNoPod(n.Outside, n.Node.IP.Both(closedPort))
}

// path is one way to make a connection.
type path struct {
	from     *lab.Host
	target   string
	protocol lab.Protocol
	to       netip.AddrPort
}

type (
	paths    []path
	verdicts map[path]string
)

// try makes all connections at once, since each one that is dropped takes a while.
func (all paths) try(timeout time.Duration) verdicts {
	outcomes := make([]lab.Outcome, len(all))
	var probes sync.WaitGroup
	for i, p := range all {
		probes.Go(func() { outcomes[i] = p.from.Send(lab.Probe{Protocol: p.protocol, To: p.to, Timeout: timeout}) })
	}
	probes.Wait()
	got := verdicts{}
	for i, p := range all {
		if p.target == "Service empty" && outcomes[i].Verdict == lab.Refused {
			outcomes[i].Verdict = lab.Rejected // nftproxy sends a reset where kube-proxy sends ICMP
		}
		got[p] = outcomes[i].String()
	}
	return got
}

// settled tries again what seems to be dropped, as on a busy machine an answer may just be late.
func (all paths) settled() verdicts {
	got := all.try(lab.DefaultTimeout)
	for _, timeout := range []time.Duration{lab.DefaultTimeout, 2 * lab.DefaultTimeout, 4 * lab.DefaultTimeout} {
		maps.Copy(got, slices.DeleteFunc(slices.Clone(all), func(p path) bool { return got[p] != string(lab.Dropped) }).try(timeout))
	}
	return got
}

func (n *node) awaitVerdicts(when string, all paths, want verdicts) {
	n.Helper()
	// Only those that differ are tried again, since a busy machine is late with some of any 300.
	left := all
	lab.Eventually(n, "kube-proxy's verdicts "+when, func() error {
		var wrong []string
		outcomes := left.try(lab.DefaultTimeout)
		left = nil
		for p, got := range outcomes {
			if got != want[p] {
				left = append(left, p)
				wrong = append(wrong, fmt.Sprintf("%s from %s to %s at %s: %s, want %s", p.protocol, p.from.Name, p.target, p.to, got, want[p]))
			}
		}
		if len(wrong) > 0 {
			slices.Sort(wrong)
			return fmt.Errorf("%d of %d differ:\n%s", len(wrong), len(all), strings.Join(wrong, "\n"))
		}
		return nil
	})
}
