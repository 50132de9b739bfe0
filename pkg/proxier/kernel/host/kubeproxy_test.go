//go:build e2e

package host

import (
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/xtables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// standIn does as nftproxy would for one NodePort, so that this test is of the
// iptables side alone.
const standIn = `table ip kube-proxy {
	chain nat-prerouting {
		type nat hook prerouting priority -100;
		tcp dport 30080 meta mark set meta mark | 0x4000 dnat to POD
	}
	chain nat-postrouting {
		type nat hook postrouting priority 100;
		meta mark & 0x4000 != 0 masquerade
	}
}`

func TestRealKubeProxyAndBack(t *testing.T) {
	const nodePort, healthPort = 30080, 31000
	l, api := lab.New(t), cluster.Start(t)
	node := l.AddNode("node")
	pod, client := node.AddPod("pod"), l.AddClient("client", node)
	web := lab.Service{Name: "web", ClusterIP: lab.ClusterIP(1), Ports: []lab.Port{{NodePort: nodePort}}, Endpoints: lab.Endpoints(pod)}
	local := lab.Service{
		Name: "local", ClusterIP: lab.ClusterIP(2), LoadBalancerIP: lab.LoadBalancerIP(2), Endpoints: lab.Endpoints(pod),
		ExternalLocal: true, HealthCheckNodePort: healthPort, AffinitySeconds: 100, SourceRanges: []string{"192.168.0.0/24"},
	}
	api.Apply(append(append(web.Objects(), local.Objects()...), node.Object())...)
	node.Run("iptables-nft", "-P", "FORWARD", "DROP")
	node.Run("ip6tables-nft", "-P", "FORWARD", "DROP")
	rules := func() string { return node.Run("iptables-nft-save") + node.Run("ip6tables-nft-save") }
	start := func(mode string) *lab.Proxy { return node.StartProxy(lab.KubeProxy, api.Flag(), "--proxy-mode="+mode) }
	takeOver := func() {
		node.Run("nft", strings.ReplaceAll(standIn, "POD", pod.IP.At(lab.IPv4, lab.PodPort).String()))
		a := xtables.NewAcceptor()
		a.Set(xtables.Accept{Families: model.PerFamily[bool]{true, true}, Mark: 0x4000})
		check(t, node.NS.Do(func() error {
			check(t, a.Sync())
			_, err := RemoveLeftovers(t.Context())
			wantLeftovers(t, "[]")
			return err
		}))
		for line := range strings.Lines(rules()) {
			if strings.Contains(line, "KUBE-") && !strings.Contains(line, "KUBE-FIREWALL") && !strings.Contains(line, "KUBE-FORWARD") {
				t.Errorf("left: %s", line)
			}
		}
	}

	start("iptables").Stop()
	to := node.IP.At(lab.IPv4, nodePort)
	held := []*lab.Conn{client.Hold(to), node.Hold(lab.Loopback.At(lab.IPv4, nodePort))}
	traffic := client.StartTraffic(lab.Probe{To: to}, 500, 50000)
	traffic.AwaitMore(t, 50)
	takeOver()
	traffic.AwaitMore(t, 50)
	if report := traffic.Stop(); report.Lost > 0 {
		t.Errorf("during the takeover: %s", report)
	}
	for _, conn := range held {
		check(t, conn.Ask().WantPod("pod"))
	}

	// Either mode takes our accept rules for its own.
	start("iptables").Stop()
	if got := rules(); strings.Contains(got, "nftproxy") || strings.Count(got, "-j KUBE-FORWARD") != 2 {
		t.Errorf("back in iptables mode, want one jump for each family and no rule of ours:\n%s", got)
	}
	takeOver()
	start("nftables").Stop()
	if got := rules(); strings.Contains(got, "KUBE-FORWARD") {
		t.Errorf("back in nftables mode, want no accept rules:\n%s", got)
	}
}
