//go:build vm

package vm

import (
	"net/netip"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestSCTPSockets(t *testing.T) {
	if !lab.HasSCTP() {
		t.Fatal("this kernel has no SCTP sockets: use make test-oldkernel")
	}
	const nodePort = 30080
	l := lab.New(t)
	node := l.AddNode("node")
	a, b, client := node.AddPod("a"), node.AddPod("b"), l.AddClient("client", node)
	svc := lab.Service{
		Name: "signalling", ClusterIP: lab.ClusterIP(1), LoadBalancerIP: lab.LoadBalancerIP(1),
		Ports: []lab.Port{{Protocol: lab.SCTP, NodePort: nodePort}}, Endpoints: lab.Endpoints(a),
	}
	files := lab.NewFiles(t, append(svc.Objects(), node.Object())...)
	node.StartProxy(lab.NFTProxy, files.Flag(), "--proxy-mode=nftables", "--cluster-cidr="+lab.ClusterCIDR.String())

	for _, f := range lab.Families {
		for _, c := range []struct {
			name        string
			from        *lab.Host
			to          netip.AddrPort
			masqueraded bool
		}{
			{"pod to ClusterIP", b.Host, svc.ClusterIP.At(f, 80), false},
			{"hairpin", a.Host, svc.ClusterIP.At(f, 80), true},
			{"outside to NodePort", client, node.IP.At(f, nodePort), true},
			{"outside to load balancer", client, svc.LoadBalancerIP.At(f, 80), true},
		} {
			got := c.from.Send(lab.Probe{Protocol: lab.SCTP, To: c.to, Timeout: lab.Patience / 10})
			if got.WantPod("a") != nil || got.Masqueraded != c.masqueraded {
				t.Errorf("%s, %s: %s; want pod a, masqueraded: %v", f, c.name, got, c.masqueraded)
			}
		}
	}

	svc.Endpoints = lab.Endpoints(b)
	files.Apply(svc.Slices()...)
	for _, f := range lab.Families {
		node.AwaitPod(lab.SCTP, svc.ClusterIP.At(f, 80), "b")
	}
}
