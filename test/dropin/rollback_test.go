//go:build e2e

package dropin

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// kube-proxy's iptables mode deletes nftproxy's tables as it starts, long before it has rules of its own.
func TestRollbackToIPTablesMode(t *testing.T) {
	api := cluster.Start(t)
	for _, c := range []struct {
		backend         lab.Backend
		closed, swapped bool
	}{
		{lab.IPTablesNFT, false, false},
		{lab.IPTablesNFT, true, true},
		{lab.IPTablesLegacy, false, true},
		{lab.IPTablesLegacy, true, false},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			t.Parallel()
			n := newNode(lab.NewRigOn(t, api.For(t), "--iptables-min-sync-period=0"), c.backend)
			if c.closed {
				n.Node.Restore(c.backend, lab.ClosedFirewall)
			}
			if c.swapped {
				n.StartProgram(lab.KubeProxy).Stop()
			}
			n.rollBack()
		})
	}
}

func (n *node) rollBack() {
	web, sticky, guarded := n.service(n.A, n.B), n.service(n.A, n.B), n.service(n.C)
	deleted, emptied, moved := n.service(n.A), n.service(n.A), n.service(n.A)
	sticky.AffinitySeconds = 600
	guarded.SourceRanges = n.Outside.IP.Prefixes().Strings()
	n.Apply(web, sticky, guarded, deleted, emptied, moved)
	n.Start()
	n.awaitNoKubeProxyRules()
	n.AwaitPod(n.Outside, n.Frontends(moved), "a")
	load := n.StartLoad(web)
	load.Add(n.Node.Host, lab.Loopback.At(lab.IPv4, web.NodePort()), lab.TCP, lab.UDP)
	for _, f := range lab.Families {
		load.Add(n.Client, sticky.ClusterIP.At(f, lab.ServicePort), lab.TCP)
		load.Add(n.Outside, guarded.LoadBalancerIP.At(f, lab.ServicePort), lab.TCP)
	}

	n.Proxy.Stop()
	emptied.Endpoints = nil
	moved.Endpoints = lab.Endpoints(n.B)
	n.Apply(emptied, moved)
	n.Delete(deleted)

	awaitHeld, release := n.holdBackRestore()
	kubeProxy := n.Launch(lab.KubeProxy)
	awaitHeld()
	if n.Exec("nft", "list", "tables").Has("ip kube-proxy") {
		n.Fatal("kube-proxy has not deleted the tables, so this test proves nothing")
	}
	load.Flow()
	n.WantNoPod(n.Client, guarded.LoadBalancerIP.Both(lab.ServicePort))
	release()
	kubeProxy.AwaitReady()
	load.Flow()

	n.AwaitPod(n.Client, n.Frontends(moved), "b")
	n.AwaitVerdict(n.Client, n.Frontends(emptied), lab.Rejected)
	n.WantNoPod(n.Client, n.Frontends(deleted))
	n.WantNoPod(n.Node.Host, n.Frontends(deleted))
	// Nor do the old source ranges outlive the rollback.
	guarded.SourceRanges = nil
	n.Apply(guarded)
	n.AwaitPod(n.Client, guarded.LoadBalancerIP.Both(lab.ServicePort), "c")
	load.WantNoLoss("rollback")
}

// holdBackRestore makes kube-proxy's iptables-restore wait for release, as it takes long in a large cluster.
func (n *node) holdBackRestore() (awaitHeld, release func()) {
	n.Helper()
	state := n.TempDir()
	for _, name := range []string{"iptables-restore", "ip6tables-restore"} {
		link := filepath.Join(n.tools, name)
		program, err := os.Readlink(link)
		n.Must(err)
		n.Must(os.Remove(link))
		n.Must(os.WriteFile(link, fmt.Appendf(nil, `#!/bin/sh
case "$*" in *--noflush*)
	touch '%[1]s/held'
	until [ -e '%[1]s/released' ] || [ ! -d '%[1]s' ]; do sleep 0.1; done
esac
exec '%[2]s' "$@"
`, state, program), 0o755))
	}
	awaitHeld = func() {
		n.Proxy.Await(2*lab.Patience, func() error {
			_, err := os.Stat(filepath.Join(state, "held"))
			return err
		})
	}
	return awaitHeld, func() { n.Must(os.WriteFile(filepath.Join(state, "released"), nil, 0o644)) }
}
