package dropin

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// orderCases are programs that expect the rules of Services to come before their own.
var orderCases = []nodeCase{
	{name: "a hostPort on a load balancer's port", bothBackends: true, prepare: func(n *node) checks {
		s := n.onNodeAddress(n.A)
		n.Apply(s)
		port := s.Ports[0].Port
		return checks{
			neighbour: func() { n.mapHostPort(port, n.C) },
			expect: func() {
				for _, from := range n.clients() {
					n.wantAnswer(from, n.Node.IP.Both(port), "a")
					n.wantAnswer(from, n.Node.SecondIP.Both(port), "c")
				}
			},
		}
	}},
	{name: "a plugin masquerades, and pods are behind VXLAN", bothBackends: true, prepare: func(n *node) checks {
		far := n.Lab.AddNode("far")
		s := n.service(far.AddPod("remote"))
		n.Apply(s)
		n.tunnel(n.Node, far)
		n.tunnel(far, n.Node)
		tunnelled := n.countLeaving("udp dport 8472")
		marked := n.countLeaving("meta mark & 0x4000 != 0")
		masqueraded := n.countLeaving("udp dport 8472 ct status snat")
		return checks{
			neighbour: func() {
				n.restore("*nat\n-A POSTROUTING ! -s $PODS -d $PODS -j MASQUERADE --random-fully\nCOMMIT\n")
			},
			expect: func() {
				for _, from := range n.clients() {
					n.wantAnswer(from, n.Frontends(s), "remote")
				}
				if tunnelled() == 0 || marked() > 0 || masqueraded() > 0 {
					n.Errorf("of %d tunnel packets, %d were masqueraded; %d packets left with the mark",
						tunnelled(), masqueraded(), marked())
				}
			},
		}
	}},
}

// onNodeAddress returns a Service whose load balancer address is the node's, as k3s makes them.
// Its port is unique, since the nodes of all tests have the same address.
func (n *node) onNodeAddress(pods ...*lab.Pod) lab.Service {
	s := n.service(pods...)
	s.LoadBalancerIP = n.Node.IP
	for i := range s.Ports {
		s.Ports[i].Port = s.NodePort() - 10000
	}
	return s
}

// mapHostPort appends what the portmap plugin appends for a pod.
func (n *node) mapHostPort(port uint16, pod *lab.Pod) {
	n.Helper()
	n.restore(fmt.Sprintf(`*nat
:CNI-HOSTPORT-DNAT -
-A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-A OUTPUT -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-A CNI-HOSTPORT-DNAT -p tcp --dport %[1]d -j DNAT --to-destination $POD
-A CNI-HOSTPORT-DNAT -p udp --dport %[1]d -j DNAT --to-destination $POD
COMMIT
`, port), podTarget("POD", pod))
}

// tunnel routes from one node to another's pods over VXLAN, as flannel does.
func (n *node) tunnel(from, to *lab.Node) {
	n.Helper()
	mac := func(node *lab.Node) string { return fmt.Sprintf("02:ff:00:00:00:%02x", node.IP[lab.IPv4].As4()[3]) }
	end := func(node *lab.Node) lab.IPs {
		return lab.IPs{node.PodCIDR[lab.IPv4].Addr(), node.PodCIDR[lab.IPv6].Addr()}.Add(200)
	}
	n.ip(from.Host, "link add name flannel.1 address %s up type vxlan id 1 dstport 8472 local %s remote %s",
		mac(from), from.IP[lab.IPv4], to.IP[lab.IPv4])
	for _, f := range lab.Families {
		n.ip(from.Host, "address add %s dev flannel.1", end(from)[f])
		n.ip(from.Host, "neighbour add %s lladdr %s dev flannel.1", end(to)[f], mac(to))
		n.ip(from.Host, "route add %s dev flannel.1", end(to)[f])
		n.ip(from.Host, "route replace %s via %s dev flannel.1", to.PodCIDR[f], end(to)[f])
	}
}

// passCases are traffic that kube-proxy's nftables mode stops.
var passCases = []nodeCase{
	{name: "a routed host inside the ServiceCIDR", prepare: func(n *node) checks {
		host := lab.ParseIPs("10.99.200.5", "fd00:96::c:5").Both(443)
		n.impersonate(host)
		return checks{expect: func() {
			n.wantAnswer(n.Client, host, "gateway")
			n.wantAnswer(n.Node.Host, host, "gateway")
		}}
	}},
	{name: "a real balancer for a Service with no endpoints", modeOnly: true, prepare: func(n *node) checks {
		s := n.service()
		n.Apply(s)
		outside := slices.Concat(s.LoadBalancerIP.Both(lab.ServicePort), s.ExternalIP.Both(lab.ServicePort))
		n.impersonate(outside)
		return checks{expect: func() {
			n.wantAnswer(n.Node.Host, outside, "gateway")
			n.AwaitRejection(n.Client, outside)
			n.AwaitRejection(n.Node.Host, s.ClusterIP.Both(lab.ServicePort))
		}}
	}},
	{name: "another port of a ClusterIP is routed", modeOnly: true, prepare: func(n *node) checks {
		s := n.service(n.A)
		n.Apply(s)
		other := s.ClusterIP.Both(443)
		n.impersonate(other)
		return checks{expect: func() {
			for _, from := range []*lab.Host{n.Client, n.Node.Host} {
				n.wantAnswer(from, other, "gateway")
				for _, to := range other {
					n.Must(from.Connect(lab.Ping, to).Want(lab.Answered))
				}
			}
		}}
	}},
}

func (n *node) impersonate(addrs []netip.AddrPort) {
	n.Helper()
	for _, addr := range addrs {
		n.Lab.Impersonate(addr)
	}
}

// localhostCases need NodePorts on 127.0.0.0/8 to be the kernel's work.
var localhostCases = []nodeCase{
	{name: "localhost while no proxy runs", modeOnly: true, prepare: func(n *node) checks {
		s := n.service(n.A)
		n.Apply(s)
		return checks{expect: func() {
			registry := lab.Loopback.At(lab.IPv4, s.NodePort())
			n.Node.AwaitPod(lab.TCP, registry, "a")
			pull := n.Node.Hold(registry)
			n.Proxy.Stop()
			n.wantAnswer(n.Node.Host, []netip.AddrPort{registry}, "a")
			n.Proxy.Restart()
			n.Must(pull.AskWithin(lab.Patience).WantPod("a"))
		}}
	}},
	{name: "all of localhost, in every protocol", modeOnly: true, prepare: func(n *node) checks {
		s, empty := n.service(n.A), n.service()
		n.Apply(s, empty)
		n.Node.Sysctl("net.ipv4.conf.all.rp_filter", "1")
		return checks{expect: func() {
			for _, ip := range []string{"127.0.0.1", "127.0.1.1"} {
				to := netip.AddrPortFrom(netip.MustParseAddr(ip), s.NodePort())
				n.Node.AwaitPod(lab.TCP, to, "a")
				n.wantAnswer(n.Node.Host, []netip.AddrPort{to}, "a")
				n.Must(n.Node.Connect(lab.TCP, netip.AddrPortFrom(to.Addr(), empty.NodePort())).Want(n.Proxy.Program.Rejection(lab.TCP)))
			}
			n.Must(n.Node.Connect(lab.TCP, lab.Loopback.At(lab.IPv6, s.NodePort())).Want(lab.Refused))
		}}
	}},
	{name: "a host-network pod binds its own NodePort", modeOnly: true, prepare: func(n *node) checks {
		s := n.service()
		s.Ports = []lab.Port{{NodePort: s.NodePort(), TargetPort: s.NodePort()}}
		s.Endpoints = []lab.Endpoint{{IP: n.Node.IP, Node: n.Node.Name}}
		n.Apply(s)
		return checks{
			neighbour: func() { n.Node.Serve("host", netip.AddrPortFrom(netip.IPv4Unspecified(), s.NodePort())) },
			expect: func() {
				for _, from := range n.clients() {
					n.WantPod(from, n.Frontends(s), "host")
				}
				n.Node.AwaitPod(lab.TCP, lab.Loopback.At(lab.IPv4, s.NodePort()), "host")
			},
		}
	}},
}

// everyModeCases hold in nftables mode too.
var everyModeCases = []nodeCase{
	{name: "a ClusterIP on the node is its own endpoint", allModes: true, prepare: func(n *node) checks {
		s := n.service()
		s.Ports = []lab.Port{{Name: "tcp", Port: 53, TargetPort: 53}, {Name: "udp", Protocol: lab.UDP, Port: 53, TargetPort: 53}}
		s.Endpoints = []lab.Endpoint{{IP: s.ClusterIP, Node: n.Node.Name}}
		n.Apply(s)
		for _, ip := range s.ClusterIP {
			n.Node.AddAddr(ip)
		}
		n.Node.Serve("resolver", s.ClusterIP.Both(53)...)
		return checks{expect: func() {
			n.wantAnswer(n.Node.Host, s.ClusterIP.Both(53), "resolver")
			n.wantAnswer(n.Client, s.ClusterIP.Both(53), "resolver")
		}}
	}},
	{name: "hairpin when the proxy has another name than its Node", allModes: true, prepare: func(n *node) checks {
		s := n.service(n.A)
		s.Endpoints[0].Node = "the-real-name"
		n.Apply(s)
		return checks{expect: func() { n.wantAnswer(n.A.Host, n.Frontends(s), "a") }}
	}},
	{name: "another node's pod dials a Local NodePort", allModes: true, kubeProxyFails: true, prepare: func(n *node) checks {
		far := n.Lab.AddNode("far")
		caller := far.AddPod("caller")
		s := n.service(n.A, far.AddPod("remote")).WithHealthCheck()
		n.Apply(s)
		return checks{expect: func() {
			for range 15 {
				n.wantAnswer(caller.Host, n.Node.IP.Both(s.NodePort()), "a", "remote")
			}
		}}
	}},
}

// A node may have had forwarding only because kube-proxy's ipvs mode turns it on.
func TestIPVSModeTurnsOnForwarding(t *testing.T) {
	r := lab.NewRig(t, lab.IPVSMode)
	r.Node.Sysctl("net.ipv4.ip_forward", "0")
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	r.AwaitPod(r.Outside, r.Frontends(s), "a")
}
