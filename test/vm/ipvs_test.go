//go:build vm

package vm

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestTakeoverFromIPVSMode(t *testing.T) {
	l, api := lab.New(t), cluster.Start(t)
	node := l.AddNode("node")
	old, next, client := node.AddPod("old"), node.AddPod("next"), l.AddClient("client", node)
	web := lab.Service{
		Name: "web", ClusterIP: lab.ClusterIP(1), ExternalIP: node.SecondIP, LoadBalancerIP: lab.LoadBalancerIP(1),
		Ports: []lab.Port{
			{Name: "tcp", NodePort: 30080},
			{Name: "udp", Protocol: lab.UDP, NodePort: 30081},
			{Name: "sctp", Protocol: lab.SCTP, NodePort: 30082},
		},
		SourceRanges: []string{"192.168.0.0/24", "fd00::/64"}, Endpoints: lab.Endpoints(old),
	}
	local := lab.Service{
		Name: "local", ClusterIP: lab.ClusterIP(2), LoadBalancerIP: lab.LoadBalancerIP(2), Ports: []lab.Port{{NodePort: 30090}},
		ExternalLocal: true, HealthCheckNodePort: 31000, AffinitySeconds: 100, Endpoints: lab.Endpoints(old),
	}
	api.Apply(append(append(web.Objects(), local.Objects()...), node.Object())...)
	awaitPod := func(name string) {
		for _, f := range lab.Families {
			for _, to := range []netip.AddrPort{web.ClusterIP.At(f, 80), web.ExternalIP.At(f, 80), web.LoadBalancerIP.At(f, 80), node.IP.At(f, 30080)} {
				client.AwaitPod(lab.TCP, to, name)
			}
		}
	}
	args := []string{api.Flag(), "--proxy-mode=ipvs", "--cluster-cidr=" + lab.ClusterCIDR.String()}
	for _, tool := range []string{"iptables", "ip6tables"} {
		node.Run(tool, "-P", "FORWARD", "DROP")
		// This also loads conntrack, without which kube-proxy does not start.
		node.Run(tool, "-A", "FORWARD", "-m", "conntrack", "--ctstate", "INVALID", "-j", "DROP")
	}

	kubeProxy := node.StartProxy(lab.KubeProxy, args...)
	awaitPod("old")
	proxy := node.LaunchProxy(lab.NFTProxy, args...)
	proxy.AwaitLog("kube-proxy is running")

	// Someone else's service, on an address that has kube-proxy's too. kube-proxy
	// would delete it, so it comes when that has made its last sync.
	others := node.IP.At(lab.IPv4, 6443).String()
	kubeProxy.Signal(syscall.SIGSTOP)
	node.Run("ipvsadm", "-A", "-t", others, "-s", "rr")
	kubeProxy.Kill()

	proxy.AwaitReady()
	lab.Eventually(t, "kube-proxy's leftovers to go", func() error {
		if got, want := node.Run("ipvsadm", "--save", "-n"), "-A -t "+others+" -s rr\n"; got != want {
			return fmt.Errorf("IPVS has\n%swant\n%s", got, want)
		}
		rest := node.Run("ipset", "list", "-name") + node.Run("ip", "link") + node.Run("iptables-save") + node.Run("ip6tables-save")
		for line := range strings.Lines(rest) {
			stays := strings.Contains(line, "KUBE-FIREWALL") || strings.Contains(line, "KUBE-FORWARD")
			if strings.Contains(strings.ToUpper(line), "KUBE-") && !stays {
				return fmt.Errorf("left: %s", line)
			}
		}
		return nil
	})

	web.Endpoints = lab.Endpoints(next)
	api.Apply(web.Slices()...)
	awaitPod("next")
}
