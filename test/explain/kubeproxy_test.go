//go:build e2e

package explain

import (
	"net/http"
	"testing"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// TestBesideKubeProxy is the look before a swap: the objects come from a cluster, and kube-proxy holds the ports.
func TestBesideKubeProxy(t *testing.T) {
	r := newRig(t)
	c := cluster.Start(t)
	s := r.service(1, "web")
	s.ExternalLocal, s.HealthCheckNodePort, s.AffinitySeconds = true, 31000, 60
	c.Apply(append(s.Objects(), r.node.Object())...)
	r.flags[0] = c.Flag()
	for _, mode := range []string{"--proxy-mode=nftables", "--proxy-mode=iptables"} {
		p := r.node.StartProxy(lab.KubeProxy, append(r.flags, mode)...)
		p.Await(lab.Patience, func() error { return r.node.WantStatus("http://192.168.0.11:31000/", http.StatusOK) })
		r.doctor(mode).want(0, "another Service proxy is running", "OK features", "OK ports", "default/web: affinity records")
		r.client.AwaitPod(lab.TCP, s.ClusterIP.At(lab.IPv4, 80), "a")
		p.Stop()
	}
	r.offline("explain", "default/web").want(0, "OK default/web", "10.244.1.2:8080 yes")
	r.offline("render").want(0, "10.96.1.1 . tcp . 80 . 0 : 10.244.1.2 . 8080")
}
