//go:build e2e

package dropin

import (
	"fmt"
	"net/netip"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestAfterASwap(t *testing.T) {
	api := cluster.Start(t)
	for _, c := range nodeCases() {
		for _, backend := range c.backends() {
			t.Run(fmt.Sprintf("%s/%s", c.name, backend), func(t *testing.T) {
				t.Parallel()
				n := newNode(lab.NewRigOn(t, api.For(t), "--iptables-min-sync-period=0"), backend)
				checks := c.prepare(n)
				n.StartProgram(lab.KubeProxy)
				checks.startNeighbour()
				if !c.kubeProxyFails {
					checks.expect()
				}
				n.Proxy.Stop()
				n.Start()
				n.awaitNoKubeProxyRules()
				checks.expect()
				n.WantQuietLog()
			})
		}
	}
}

// awaitNoKubeProxyRules waits until kube-proxy's rules can no longer answer in nftproxy's place.
func (n *node) awaitNoKubeProxyRules() {
	n.Helper()
	lab.Eventually(n, "kube-proxy's rules to go", func() error {
		return lab.Ruleset(n.Node.IPTables(n.backend)).Matching(":KUBE-SEP-").Want(nil)
	})
}

// The test has an API server of its own, since every proxy would see its ServiceCIDR.
func TestAServiceCIDRCannotCutOffTheAPIServer(t *testing.T) {
	api := cluster.Start(t)
	covering := lab.ServiceCIDRObject()
	covering.Name = "covering"
	covering.Spec = networkingv1.ServiceCIDRSpec{CIDRs: []string{netip.PrefixFrom(api.Addr.Addr(), 24).Masked().String()}}
	api.Apply(covering)
	for _, mode := range []string{lab.IPTablesMode, lab.IPVSMode, lab.NFTablesMode} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r := lab.NewRigOn(t, api.For(t), mode)
			s := lab.NewService(lab.UniqueID(), r.A)
			r.Apply(s)
			r.Start()
			r.AwaitPod(r.Client, r.Frontends(s), "a")
			r.Proxy.Restart()
			s.Endpoints = lab.Endpoints(r.B)
			r.Apply(s)
			r.AwaitPod(r.Client, r.Frontends(s), "b")
		})
	}
}
