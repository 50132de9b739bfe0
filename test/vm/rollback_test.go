//go:build vm

package vm

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// The node has no default route, and an externalIP that only ARP leads to. Both proxies must serve those.
func TestRollbackToIPVSModeAndForwardAgain(t *testing.T) {
	r := lab.NewRig(t, lab.IPVSMode)
	r.Node.Feed("route del 0.0.0.0/0\nroute del ::/0\n", "ip", "-batch", "-")
	web, moved, filled := lab.NewService(1, r.A), lab.NewService(2, r.A), lab.NewService(3)
	web.Ports, moved.Ports, filled.Ports = web.Ports[:1], moved.Ports[:1], filled.Ports[:1]
	web.ExternalIP = lab.IPs{netip.MustParseAddr("192.168.0.77")}
	r.Apply(web, moved, filled)
	r.Node.Serve("private", netip.AddrPortFrom(netip.IPv4Unspecified(), 2222))
	r.Start()
	wantARP := func() {
		t.Helper()
		r.Outside.Run("ip", "neighbour", "flush", "192.168.0.77")
		r.WantPod(r.Outside, web.ExternalIP.Both(lab.ServicePort), "a")
		r.WantNoPod(r.Outside, web.ExternalIP.Both(2222))
	}
	wantARP()
	r.AwaitPod(r.Outside, r.Frontends(moved), "a")
	load := r.NewLoad()
	load.Add(r.Client, web.ClusterIP.At(lab.IPv4, lab.ServicePort), lab.TCP)
	load.Add(r.Node.Host, web.ClusterIP.At(lab.IPv6, lab.ServicePort), lab.TCP)
	load.Add(r.Outside, r.Node.IP.At(lab.IPv4, web.NodePort()), lab.TCP)
	load.Flow()

	r.Proxy.Kill()
	moved.Endpoints, filled.Endpoints = lab.Endpoints(r.B), lab.Endpoints(r.B)
	r.Apply(moved, filled)
	api := serveFixedAPI(r, append(lab.ObjectsOf(web, moved, filled), r.Node.Object()))
	kubeProxy := r.Node.StartProxy(lab.KubeProxy, api, lab.IPVSMode)
	r.WantPod(r.Outside, slices.Concat(r.Frontends(moved), r.Frontends(filled)), "b")
	wantARP()
	load.Flow()
	t.Log("kube-proxy serves") // the guest is slow, so show progress

	kubeProxy.Kill()
	r.Start()
	lab.Eventually(t, "kube-proxy's idle addresses to go", func() error {
		return lacks(r.Node.Run("ip", "address"), moved.ExternalIP[lab.IPv4].String())
	})
	wantARP()
	r.WantPod(r.Node.Host, moved.ExternalIP.Both(lab.ServicePort), "b")
	load.WantNoLoss("rollback")
}
