//go:build e2e

package inspect

import (
	"net/http"
	"testing"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// TestBesideKubeProxy is the look before a swap: the objects come from a cluster, and kube-proxy holds the ports.
func TestBesideKubeProxy(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	c := cluster.Start(t)
	s := webService(r, 1, "web")
	s.ExternalLocal, s.HealthCheckNodePort, s.AffinitySeconds = true, 31000, 60
	c.Apply(append(s.Objects(), r.Node.Object())...)
	r.Store = c
	for _, mode := range []string{"--proxy-mode=nftables", "--proxy-mode=iptables"} {
		p := r.StartProgram(lab.KubeProxy, mode)
		p.Await(lab.Patience, func() error { return r.Node.WantStatus("http://192.168.0.11:31000/", http.StatusOK) })
		runDoctor(r, mode).Want(0, "kube-proxy is running in this network namespace", "OK features", "OK ports", "OK node")
		r.Client.AwaitPod(lab.TCP, s.ClusterIP.At(lab.IPv4, 80), "a")
		waiting := r.Launch(lab.NFTProxy, mode)
		r.AwaitCommand("WARN proxy nftproxy serves nothing and waits: kube-proxy is running", "doctor")
		waiting.Stop()
		p.Stop()
	}
	offline(r, "explain", "default/web").Want(0, "OK default/web", "10.244.1.2:8080 a node1 zone1 yes")
	offline(r, "render").Want(0, "10.96.1.1 . tcp . 80 : a000:", " . tcp . 0 : 10.244.1.2 . 8080")
}
