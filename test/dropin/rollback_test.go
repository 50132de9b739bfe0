//go:build e2e

package dropin

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// However nftproxy ends, its rules serve until kube-proxy's first sync, and no longer.
func TestRollbackToIPTablesMode(t *testing.T) {
	api := cluster.Start(t)
	for _, c := range []struct {
		backend                 lab.Backend
		closed, swapped, killed bool
	}{
		{lab.IPTablesNFT, false, false, true},
		{lab.IPTablesNFT, true, true, false},
		{lab.IPTablesLegacy, false, true, true},
		{lab.IPTablesLegacy, true, false, false},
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
			n.rollBack(c.killed)
		})
	}
}

func (n *node) rollBack(killed bool) {
	web, guarded := n.service(n.A, n.B), n.service(n.C)
	deleted, emptied, filled, moved, freed := n.service(n.A), n.service(n.A), n.service(), n.service(n.A), n.service()
	opened := n.service(n.C)
	guarded.SourceRanges, opened.SourceRanges = n.Outside.IP.Prefixes().Strings(), []string{"11.0.0.0/8", "fc00::/16"}
	n.Apply(web, guarded, deleted, emptied, filled, moved, freed, opened)
	n.Start()
	n.awaitNoKubeProxyRules()
	n.AwaitPod(n.Outside, n.Frontends(moved), "a")
	// No ClusterIP is used meanwhile, as on a node that has only outside traffic.
	load := n.NewLoad()
	load.Add(n.Node.Host, lab.Loopback.At(lab.IPv4, web.NodePort()), lab.TCP, lab.UDP)
	for _, f := range lab.Families {
		load.Add(n.Outside, n.Node.IP.At(f, web.NodePort()), lab.TCP, lab.UDP)
		load.Add(n.Outside, guarded.LoadBalancerIP.At(f, lab.ServicePort), lab.TCP, lab.UDP)
	}

	if killed {
		n.Proxy.Kill()
	} else {
		n.Proxy.Stop()
	}
	emptied.Endpoints, filled.Endpoints, moved.Endpoints, opened.SourceRanges = nil, lab.Endpoints(n.B), lab.Endpoints(n.B), nil
	n.Apply(emptied, filled, moved, opened)
	n.Delete(deleted, freed)
	n.Node.Serve("host", n.Node.IP.Both(freed.NodePort())...)

	awaitHeld, release := n.holdBackRestore()
	kubeProxy := n.Launch(lab.KubeProxy)
	awaitHeld()
	load.Flow()
	n.WantPod(n.Outside, n.Node.IP.Both(moved.NodePort()), "a")
	n.WantNoPod(n.Client, guarded.LoadBalancerIP.Both(lab.ServicePort))
	release()
	kubeProxy.AwaitReady()

	// The very first connections must find nothing of ours at work.
	tagged := n.countLeaving("ct mark != 0")
	n.WantNoPod(n.Outside, n.Node.IP.Both(deleted.NodePort()))
	n.WantPod(n.Outside, slices.Concat(n.Node.IP.Both(moved.NodePort()), n.Node.IP.Both(filled.NodePort())), "b")
	n.WantPod(n.Outside, opened.LoadBalancerIP.Both(lab.ServicePort), "c")
	n.WantPod(n.Node.Host, n.Node.IP.Both(freed.NodePort()), "host")
	n.WantPod(n.Client, n.Frontends(moved), "b")
	n.AwaitVerdict(n.Client, n.Frontends(emptied), lab.Rejected)
	n.WantNoPod(n.Client, n.Frontends(deleted))
	n.WantNoPod(n.Node.Host, n.Frontends(deleted))
	load.WantNoLoss("rollback")
	if packets := tagged(); packets > 0 {
		n.Errorf("%d packets left with a tag", packets)
	}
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
