//go:build e2e

package dropin

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// twoProxies is a node on which nftproxy and the real kube-proxy both run.
type twoProxies struct {
	*lab.Rig
	steady, moving lab.Service
}

func TestTwoProxies(t *testing.T) {
	c := cluster.Start(t)
	run := func(name string, play func(*twoProxies)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := &twoProxies{Rig: lab.NewRigOn(t, c.For(t), "--iptables-min-sync-period=0")}
			p.steady = lab.NewService(lab.UniqueID(), p.A, p.B).WithHealthCheck()
			p.moving = lab.NewService(lab.UniqueID(), p.A)
			p.Apply(p.steady, p.moving)
			play(p)
		})
	}
	run("second in nftables mode", func(p *twoProxies) { p.kubeProxySecond(lab.NFTablesMode, lab.IPTablesNFT) })
	run("second in iptables mode", func(p *twoProxies) { p.kubeProxySecond(lab.IPTablesMode, lab.IPTablesNFT) })
	run("second with legacy iptables", func(p *twoProxies) { p.kubeProxySecond(lab.IPTablesMode, lab.IPTablesLegacy) })
	run("second and slow, while nftproxy is killed", (*twoProxies).killedWhileWaiting)
	run("first, and restarting", (*twoProxies).kubeProxyFirst)
}

func (p *twoProxies) launchKubeProxy(flags ...string) *lab.Proxy {
	p.Helper()
	return p.Node.LaunchProxy(lab.KubeProxy, slices.Concat([]string{p.Store.Flag(), "--cluster-cidr=" + lab.ClusterCIDR.String()}, p.Flags, flags)...)
}

func (p *twoProxies) kubeProxySecond(mode string, backend lab.Backend) {
	p.Node.UseIPTables(backend)
	nftproxy := p.Start(mode)
	load := p.StartLoad(p.steady)
	kubeProxy := p.launchKubeProxy(mode, "--iptables-sync-period=5s")

	nftproxy.AwaitLog("Giving way to kube-proxy")
	p.AwaitCommand("kube-proxy is running in this network namespace", "status")
	p.Command("status").Want(2, "NOT READY")
	p.awaitOnlyKubeProxy(kubeProxy)
	p.WantQuietLog()

	nftproxy.Kill()
	p.wantMoves()
	load.WantNoLoss("giving way")
}

// killedWhileWaiting has a kube-proxy whose first lists take many seconds.
func (p *twoProxies) killedWhileWaiting() {
	nftproxy := p.Start()
	load := p.StartLoad(p.steady)
	kubeProxy := p.launchKubeProxy("--kube-api-qps=0.25", "--kube-api-burst=1")
	nftproxy.AwaitLog("Giving way to kube-proxy")
	nftproxy.Kill()
	p.Logf("kube-proxy, as nftproxy was killed: %v", kubeProxy.Ready())

	kubeProxy.AwaitReady()
	p.wantMoves()
	load.WantNoLoss("kube-proxy's slow start")
}

// kubeProxyFirst also has a table of an earlier nftproxy in place.
func (p *twoProxies) kubeProxyFirst() {
	p.Node.UseIPTables(lab.IPTablesLegacy)
	p.Start().Kill()
	kubeProxy := p.launchKubeProxy("--iptables-sync-period=5s")
	kubeProxy.AwaitReady()
	load := p.StartLoad(p.steady)

	nftproxy := p.Launch(lab.NFTProxy)
	p.AwaitCommand("kube-proxy is running in this network namespace (in iptables mode", "status")
	p.Command("status").Want(2, "NOT READY")
	p.awaitOnlyKubeProxy(kubeProxy)

	// kubelet restarts a container that keeps failing only after a back-off.
	kubeProxy.Kill()
	killed := time.Now()
	nftproxy.AwaitReady()
	p.Logf("nftproxy was ready %v after kube-proxy's end", time.Since(killed))
	p.wantMoves()
	kubeProxy.Relaunch()
	p.awaitOnlyKubeProxy(kubeProxy)

	nftproxy.Stop()
	p.awaitOnlyKubeProxy(kubeProxy)
	load.WantNoLoss("kube-proxy's restart")
}

// ourObjects matches the names of nftproxy's tables, chains and sets.
var ourObjects = regexp.MustCompile(`table \S+ nftproxy\S*|(chain|set|map) [a-z0-9-]+\.\d+ `)

// awaitOnlyKubeProxy waits until kube-proxy has all ports, and nothing of nftproxy's is in the kernel.
func (p *twoProxies) awaitOnlyKubeProxy(kubeProxy *lab.Proxy) {
	p.Helper()
	kubeProxy.Await(3*lab.Patience, func() error {
		if name := ourObjects.FindString(p.Node.NFTListing()); name != "" {
			return fmt.Errorf("%s is left", name)
		}
		return p.Node.WantStatus(lab.HealthURL+"/readyz", http.StatusNotFound)
	})
	kubeProxy.AwaitReady()
	p.wantMoves() // with the sync, kube-proxy tries the Service's health port again
	serviceHealth := p.Node.IP.At(lab.IPv4, p.steady.HealthCheckNodePort)
	kubeProxy.Await(lab.Patience, func() error {
		return p.Outside.WantStatus("http://"+serviceHealth.String(), http.StatusOK)
	})
}

// wantMoves replaces a Service's pod, and waits for its traffic to follow.
func (p *twoProxies) wantMoves() {
	p.Helper()
	next := map[string]*lab.Pod{"a": p.B, "b": p.C, "c": p.A}[p.moving.Endpoints[0].Pod]
	p.moving.Endpoints = lab.Endpoints(next)
	p.Apply(p.moving)
	p.AwaitPod(p.Client, p.moving.ClusterIP.Both(lab.ServicePort), next.Name)
}

// Rules that were saved under kube-proxy and are loaded again look like a kube-proxy that starts.
func TestSavedKubeProxyRulesDoNotStopTheProxy(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	r.Proxy.Await(lab.Patience, func() error { // the first time, they may go as leftovers
		r.Node.Restore(lab.IPTablesNFT, "*mangle\n:KUBE-PROXY-CANARY -\nCOMMIT\n")
		if !strings.Contains(r.Proxy.Log(), "freeing the metrics port") {
			return errors.New("the rules have not been noticed")
		}
		return nil
	})

	s.Endpoints = lab.Endpoints(r.B)
	r.Apply(s)
	r.AwaitPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "b")
	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))
	r.Proxy.AwaitLog("No kube-proxy took the metrics port")
	r.Proxy.Await(lab.Patience, func() error { return r.Node.WantStatus(lab.MetricsURL+"/metrics", http.StatusOK) })
}
