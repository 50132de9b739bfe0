//go:build e2e

package dropin

import (
	"net/netip"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// TestSwapOnEitherBackEnd shares one API server among its parts.
func TestSwapOnEitherBackEnd(t *testing.T) {
	c := cluster.Start(t)
	run := func(name string, backend lab.Backend, test func(*iptablesNode)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := lab.NewRigOn(t, c.For(t), "--iptables-min-sync-period=0")
			r.Node.UseIPTables(backend)
			test(newIPTablesNode(r, backend, lab.UniqueID(), lab.UniqueID()))
		})
	}
	for _, backend := range lab.Backends {
		for shape := range firewallShapes {
			run(string(backend)+" with "+shape, backend, func(n *iptablesNode) { n.swapBehindFirewall(shape) })
		}
		run(string(backend)+" with plugins", backend, (*iptablesNode).swapBesidePlugins)
		run(string(backend)+" with affinity", backend, func(n *iptablesNode) { n.swapWithAffinity(lab.IPTablesMode) })
	}
	run("kube-proxy in another back end than kubelet", lab.IPTablesLegacy, func(n *iptablesNode) {
		n.Node.Restore(n.backend, "*mangle\n-X KUBE-IPTABLES-HINT\nCOMMIT\n")
		n.Node.Restore(n.otherBackend(), kubeletHint)
		n.swapBehindFirewall("a drop policy")
	})
	run("nftables with affinity", lab.IPTablesNFT, func(n *iptablesNode) { n.swapWithAffinity(lab.NFTablesMode) })
}

func (n *iptablesNode) awaitNoLeftovers() {
	n.Helper()
	for _, text := range []string{"filter :KUBE-SERVICES", "KUBE-SEP-", "KUBE-PROXY-CANARY"} {
		n.awaitRules(n.backend, text, nil)
	}
}

var builtinRule = regexp.MustCompile(`-A (PREROUTING|INPUT|FORWARD|OUTPUT|POSTROUTING) `)

func (n *iptablesNode) builtinRules() lab.Ruleset {
	return slices.DeleteFunc(n.Node.IPTables(n.backend), func(line string) bool { return !builtinRule.MatchString(line) })
}

func (n *iptablesNode) swapBehindFirewall(shape string) {
	n.closeFirewall(n.backend, shape)
	n.StartProgram(lab.KubeProxy)
	n.wantOnlyServicesOpen()
	jumps := n.builtinRules()
	load := n.NewLoad()
	for _, to := range n.Node.IP.Both(n.web.NodePort()) {
		load.Add(n.Outside, to, lab.TCP, lab.UDP)
	}
	load.Add(n.Node.Host, lab.Loopback.At(lab.IPv4, n.web.NodePort()), lab.TCP, lab.UDP)
	load.Flow()

	n.Proxy.Stop()
	n.startBare()
	n.awaitNoLeftovers()
	n.wantOnlyServicesOpen()
	n.WantQuietLog()
	n.Proxy.Restart()
	load.WantNoLoss("swap")

	// kube-proxy takes the jumps for its own again.
	n.Proxy.Stop()
	n.StartProgram(lab.KubeProxy)
	n.Must(n.builtinRules().Want(jumps))
	n.wantOnlyServicesOpen()
}

func (n *iptablesNode) swapBesidePlugins() {
	n.StartProgram(lab.KubeProxy)
	n.AwaitPod(n.Client, n.Frontends(n.web), "a")
	n.Proxy.Stop()
	n.startBare()
	n.awaitNoLeftovers()
	n.wantHostPortHairpin()
	n.wantExceptionToInvalidDrop(n.backend)

	n.web.Endpoints = nil
	n.Apply(n.web)
	n.AwaitRejection(n.Client, n.web.ClusterIP.Both(lab.ServicePort))
}

func (n *iptablesNode) swapWithAffinity(mode string) {
	sticky := lab.NewService(lab.UniqueID(), n.A, n.B, n.C)
	sticky.AffinitySeconds = 600
	unnamed := lab.NewService(lab.UniqueID(), n.A, n.B, n.C)
	unnamed.AffinitySeconds, unnamed.Ports = 600, unnamed.Ports[:1]
	unnamed.Ports[0].Name = ""
	n.Apply(sticky, unnamed)
	n.StartProgram(lab.KubeProxy, mode)
	n.AwaitPod(n.Client, slices.Concat(n.Frontends(sticky), n.Frontends(unnamed)), "a", "b", "c")
	began := time.Now()
	chosen := n.Choices(sticky, unnamed)
	ended := time.Now()
	n.Proxy.Stop()

	// A record that came back younger would outlast its timeout, and an older one would end early.
	time.Sleep(time.Second)
	least := time.Since(ended)
	var records migrate.Affinity
	n.Must(n.Node.NS.Do(func() (err error) {
		records, err = migrate.ReadAffinity()
		return err
	}))
	const tolerance = 50 * time.Millisecond // the kernel's clock is coarse
	pods := map[string]*lab.Pod{"a": n.A, "b": n.B, "c": n.C}
	for _, s := range []lab.Service{sticky, unnamed} {
		for _, f := range lab.Families {
			pod := pods[chosen[lab.Choice{From: n.Client.Name, Protocol: lab.TCP, To: s.LoadBalancerIP.At(f, lab.ServicePort)}]]
			name := model.Name{Namespace: s.Object().Namespace, Name: s.Name}
			age := records.Clients(name, s.Ports[0].Name, model.TCP, netip.AddrPortFrom(pod.IP[f], lab.PodPort))[n.Client.IP[f]]
			if most := time.Since(began); age < least-tolerance || age > most+tolerance {
				n.Errorf("the %s record of %s is %v old, want %v to %v", f, name, age, least, most)
			}
		}
	}

	n.startBare(mode)
	n.awaitNoLeftovers()
	n.WantChoices("after the swap", chosen, sticky, unnamed)
	n.WantQuietLog()
}
