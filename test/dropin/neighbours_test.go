package dropin

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/test/lab"
)

// neighbourCases imitate what well-known programs do to a node, as far as it meets a Service proxy.
var neighbourCases = []nodeCase{
	{name: "Calico", bothBackends: true, prepare: calico},
	{name: "AWS VPC CNI", bothBackends: true, prepare: awsVPC},
	{name: "NodeLocal DNSCache", bothBackends: true, allModes: true, prepare: nodeLocalDNS},
	{name: "Istio ambient", prepare: istioAmbient},
	{name: "Docker", bothBackends: true, prepare: docker},
	{name: "firewalld", allModes: true, prepare: firewalld},
	{name: "a firewall reload flushes iptables", bothBackends: true, prepare: flushingFirewall},
	{name: "MetalLB and kube-vip", allModes: true, prepare: announcedAddresses},
	{name: "k3s ServiceLB with no local endpoint", bothBackends: true, modeOnly: true, prepare: serviceLB},
	{name: "a transparent proxy", prepare: transparentProxy},
	{name: "a script jumps to KUBE-SERVICES", bothBackends: true, prepare: foreignJump},
}

// calico inserts its chains at the top, keeps its verdict in the upper bits of the mark, and accepts by that at
// the end of FORWARD. Its policy sees the endpoint's address, and denies pod b.
func calico(n *node) checks {
	allowed, denied, empty := n.service(n.A), n.service(n.B), n.service()
	n.Apply(allowed, denied, empty)
	internet := lab.ParseIPs("203.0.113.9", "2001:db8:9::9").Both(443)
	n.impersonate(internet)
	lostMark := n.countLeaving(`iifname "veth*" th dport 8080 meta mark & 0x10000 == 0`)
	return checks{
		neighbour: func() {
			n.restore(`*filter
:FORWARD DROP
:cali-FORWARD -
:cali-OUTPUT -
-I FORWARD -j cali-FORWARD
-A FORWARD -m mark --mark 0x10000/0x10000 -j ACCEPT
-I OUTPUT -j cali-OUTPUT
-A cali-OUTPUT -d $DENIED -j DROP
-A cali-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A cali-FORWARD -m conntrack --ctstate INVALID -j DROP
-A cali-FORWARD -d $DENIED -j DROP
COMMIT
*mangle
-I PREROUTING -j MARK --set-xmark 0x10000/0x10000
COMMIT
*nat
:cali-POSTROUTING -
-I POSTROUTING -j cali-POSTROUTING
-A cali-POSTROUTING -s $PODS ! -d $PODS -j MASQUERADE --random-fully
COMMIT
`, addresses("DENIED", n.B.IP))
		},
		expect: func() {
			// Calico moves its jump back to the top when it finds another there.
			n.restore("*filter\n-D FORWARD -j cali-FORWARD\n-I FORWARD -j cali-FORWARD\nCOMMIT\n")
			for _, from := range n.clients() {
				n.wantAnswer(from, n.Frontends(allowed), "a")
				n.WantNoPod(from, denied.ClusterIP.Both(lab.ServicePort))
				n.AwaitRejection(from, empty.ClusterIP.Both(lab.ServicePort))
			}
			n.wantAnswer(n.A.Host, n.Frontends(allowed), "a")
			n.wantSource(n.Client, allowed.ClusterIP.Both(lab.ServicePort), n.Client.IP)
			n.wantSource(n.Client, internet, n.Node.IP)
			if lost := lostMark(); lost > 0 {
				n.Errorf("%d packets lost Calico's mark", lost)
			}
		},
	}
}

// awsVPC appends rules that mark, and later SNAT, what a pod sends out of the VPC. The mark chooses the primary
// interface. A ClusterIP is outside the VPC, so only translation before those rules spares it.
func awsVPC(n *node) checks {
	s := n.service(n.Lab.AddNode("far").AddPod("remote"))
	n.Apply(s)
	internet := lab.ParseIPs("203.0.113.9", "2001:db8:9::9").Both(443)
	n.impersonate(internet)
	misrouted := n.countLeaving(fmt.Sprintf("th dport %d meta mark & 0x80 != 0", lab.PodPort))
	return checks{
		neighbour: func() {
			n.restore(`*nat
:AWS-CONNMARK-CHAIN-0 -
:AWS-SNAT-CHAIN-0 -
-A PREROUTING -i veth+ -j AWS-CONNMARK-CHAIN-0
-A PREROUTING -j CONNMARK --restore-mark --nfmask 0x80 --ctmask 0x80
-A AWS-CONNMARK-CHAIN-0 -d $PODS -j RETURN
-A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark 0x80/0x80
-A POSTROUTING -o eth0 -j AWS-SNAT-CHAIN-0
-A AWS-SNAT-CHAIN-0 -d $PODS -j RETURN
-A AWS-SNAT-CHAIN-0 -m addrtype ! --dst-type LOCAL -j SNAT --to-source $PRIMARY --random-fully
COMMIT
*mangle
-A PREROUTING -i veth+ -j CONNMARK --restore-mark --nfmask 0x80 --ctmask 0x80
COMMIT
`, addresses("PRIMARY", n.Node.IP))
		},
		expect: func() {
			for _, from := range n.clients() {
				n.wantAnswer(from, n.Frontends(s), "remote")
			}
			n.wantSource(n.Client, s.ClusterIP.Both(lab.ServicePort), n.Client.IP)
			n.wantSource(n.Client, internet, n.Node.IP)
			if packets := misrouted(); packets > 0 {
				n.Errorf("%d packets for the endpoint had the mark of the primary interface", packets)
			}
		},
	}
}

// nodeLocalDNS puts the DNS Service's ClusterIP on the node, and exempts its traffic from conntrack. The cache
// answers whether or not the Service has endpoints.
func nodeLocalDNS(n *node) checks {
	services := []lab.Service{n.service(n.A), n.service()}
	n.Apply(services...)
	return checks{
		neighbour: func() {
			for _, s := range services {
				for _, ip := range s.ClusterIP {
					n.Node.AddAddr(ip)
				}
				n.Node.Serve("cache", slices.Concat(s.ClusterIP.Both(lab.ServicePort), s.ClusterIP.Both(9253))...)
				for _, protocol := range []string{"tcp", "udp"} {
					n.restore(fmt.Sprintf(`*raw
-I PREROUTING -d $DNS -p %[1]s --dport 80 -j NOTRACK
-I OUTPUT -d $DNS -p %[1]s --dport 80 -j NOTRACK
-I OUTPUT -s $DNS -p %[1]s --sport 80 -j NOTRACK
COMMIT
`, protocol), addresses("DNS", s.ClusterIP))
				}
			}
		},
		expect: func() {
			for _, s := range services {
				n.wantAnswer(n.Client, s.ClusterIP.Both(lab.ServicePort), "cache")
				n.wantAnswer(n.Node.Host, s.ClusterIP.Both(lab.ServicePort), "cache")
				n.wantAnswer(n.Client, s.ClusterIP.Both(9253), "cache")
			}
		},
	}
}

// istioAmbient gives kubelet's probes a link-local source, which the mesh lets past its policy. What the node
// sends through a Service must not get that source.
func istioAmbient(n *node) checks {
	s := n.service(n.A)
	n.Apply(s)
	probeSource := lab.ParseIPs("169.254.7.127", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff")
	return checks{
		neighbour: func() {
			n.restore(`*nat
:ISTIO_POSTRT -
-A POSTROUTING -j ISTIO_POSTRT
-A ISTIO_POSTRT -p tcp -m owner --socket-exists -d $POD -j SNAT --to-source $PROBE
COMMIT
`, addresses("POD", n.A.IP), addresses("PROBE", probeSource))
		},
		expect: func() {
			n.wantSource(n.Node.Host, n.A.IP.Both(lab.PodPort), probeSource)
			router := lab.IPs{n.Node.PodCIDR[lab.IPv4].Addr(), n.Node.PodCIDR[lab.IPv6].Addr()}.Add(1)
			n.wantSource(n.Node.Host, n.Frontends(s), router)
		},
	}
}

// docker closes FORWARD, and publishes a container's ports, one of which is also a NodePort.
func docker(n *node) checks {
	s, local := n.service(n.A), n.service(n.A).WithHealthCheck()
	n.Apply(s, local)
	return checks{
		neighbour: func() {
			n.restore(fmt.Sprintf(`*filter
:FORWARD DROP
:DOCKER-USER -
:DOCKER -
-I FORWARD -j DOCKER
-I FORWARD -j DOCKER-USER
-A FORWARD -s $PODS -j ACCEPT
-A DOCKER-USER -j RETURN
-A DOCKER -d $CONTAINER -j ACCEPT
COMMIT
*nat
:DOCKER -
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A DOCKER -p tcp -m multiport --dports 8000,%d -j DNAT --to-destination $TARGET
COMMIT
`, s.NodePort()), addresses("CONTAINER", n.C.IP), podTarget("TARGET", n.C))
		},
		expect: func() {
			n.AwaitPod(n.Outside, n.Frontends(s), "a")
			n.wantAnswer(n.Client, n.Frontends(s), "a")
			n.WantPod(n.Outside, n.Node.IP.Both(8000), "c")
			n.WantNoPod(n.Outside, n.A.IP.Both(lab.PodPort))
		},
	}
}

// firewalld rejects in a table of its own, just after iptables' priorities, and lets in what was translated.
func firewalld(n *node) checks {
	s := n.service(n.A).WithHealthCheck()
	n.Apply(s)
	return checks{
		neighbour: func() {
			n.Node.NFT(fmt.Sprintf(`table inet firewalld {
	chain nat_PREROUTING {
		type nat hook prerouting priority dstnat + 10;
		tcp dport { 8000, %[1]d } dnat ip to %[2]s
		tcp dport { 8000, %[1]d } dnat ip6 to %[3]s
	}
	chain nat_POSTROUTING { type nat hook postrouting priority srcnat + 10; oifname eth0 masquerade; }
	chain zone {
		ct state established,related accept
		ct status dnat accept
		iifname lo accept
		ct state invalid drop
		tcp dport %[4]d accept
		reject with icmpx admin-prohibited
	}
	chain filter_INPUT { type filter hook input priority filter + 10; jump zone; }
	chain filter_FORWARD { type filter hook forward priority filter + 10; jump zone; }
}`, s.NodePort(), n.C.IP.At(lab.IPv4, lab.PodPort), n.C.IP.At(lab.IPv6, lab.PodPort), s.HealthCheckNodePort))
		},
		expect: func() {
			for _, from := range n.clients() {
				n.wantAnswer(from, n.Frontends(s), "a")
			}
			n.WantPod(n.Outside, n.Node.IP.Both(8000), "c")
			n.awaitHealthCheck(s)
		},
	}
}

func (n *node) awaitHealthCheck(s lab.Service) {
	n.Helper()
	for _, to := range n.Node.IP.Both(s.HealthCheckNodePort) {
		lab.Eventually(n, "the health check", func() error { return n.Outside.WantStatus("http://"+to.String(), http.StatusOK) })
	}
}

// flushingFirewall loads whole tables, as netfilter-persistent and ufw do, which deletes all chains of others.
func flushingFirewall(n *node) checks {
	s, local := n.service(n.A), n.service(n.A).WithHealthCheck()
	n.Apply(s, local)
	n.Flags = append(n.Flags, "--iptables-sync-period=2s") // kube-proxy looks for a flush that often
	return checks{expect: func() {
		const saved = lab.ClosedFirewall + "*nat\nCOMMIT\n*mangle\n:KUBE-IPTABLES-HINT -\nCOMMIT\n"
		for _, f := range lab.Families {
			n.Node.Feed(saved, lab.Tool(n, n.backend.Tool(f)+"-restore"), "--wait")
		}
		n.AwaitPod(n.Outside, n.Frontends(s), "a")
		n.awaitHealthCheck(local)
		n.WantNoPod(n.Outside, n.A.IP.Both(lab.PodPort))
	}}
}

// announcedAddresses has one address that MetalLB answers ARP for, and one that kube-vip adds to the node and
// shares with the API server.
func announcedAddresses(n *node) checks {
	announced, added := n.service(n.A).WithHealthCheck(), n.service(n.B).WithHealthCheck()
	n.Apply(announced, added)
	return checks{
		neighbour: func() {
			for _, ip := range added.LoadBalancerIP {
				n.Node.AddAddr(ip)
			}
			n.Node.Serve("apiserver", added.LoadBalancerIP.Both(6443)...)
		},
		expect: func() {
			for _, from := range append(n.clients(), n.A.Host, n.B.Host) {
				n.wantAnswer(from, announced.LoadBalancerIP.Both(lab.ServicePort), "a")
				n.wantAnswer(from, added.LoadBalancerIP.Both(lab.ServicePort), "b")
				n.wantAnswer(from, added.LoadBalancerIP.Both(6443), "apiserver")
			}
			n.wantSource(n.Outside, announced.LoadBalancerIP.Both(lab.ServicePort), n.Outside.IP)
			n.wantSource(n.Outside, added.LoadBalancerIP.Both(lab.ServicePort), n.Outside.IP)
			n.awaitHealthCheck(announced)
		},
	}
}

// serviceLB has hostPort pods on the ports of Services whose address is the node's. They get what the proxy
// has no endpoint for.
func serviceLB(n *node) checks {
	local, empty := n.onNodeAddress().WithHealthCheck(), n.onNodeAddress()
	local.Endpoints = lab.AbsentEndpoints(1)
	n.Apply(local, empty)
	return checks{
		neighbour: func() {
			n.mapHostPort(local.Ports[0].Port, n.C)
			n.restore(fmt.Sprintf("*nat\n-A CNI-HOSTPORT-DNAT -p tcp --dport %d -j DNAT --to-destination $POD\nCOMMIT\n",
				empty.Ports[0].Port), podTarget("POD", n.B))
		},
		expect: func() {
			n.wantAnswer(n.Outside, n.Node.IP.Both(local.Ports[0].Port), "c")
			n.WantPod(n.Outside, n.Node.IP.Both(empty.Ports[0].Port), "b")
		},
	}
}

// transparentProxy redirects what pods send to port 80, as an egress filter or a metadata agent does.
func transparentProxy(n *node) checks {
	s := n.service(n.A)
	n.Apply(s)
	return checks{
		neighbour: func() {
			n.Node.Serve("interceptor", netip.AddrPortFrom(netip.IPv4Unspecified(), 3128))
			n.restore("*nat\n-A PREROUTING -i veth+ -p tcp --dport 80 -j REDIRECT --to-ports 3128\nCOMMIT\n")
		},
		expect: func() {
			n.wantAnswer(n.Client, n.Frontends(s), "a")
			n.WantPod(n.Client, lab.ParseIPs("203.0.113.9", "2001:db8:9::9").Both(80), "interceptor")
		},
	}
}

// foreignJump keeps kube-proxy's chain from being deleted. Its rules must not serve after the swap.
func foreignJump(n *node) checks {
	s := n.service(n.A)
	n.Apply(s)
	return checks{
		neighbour: func() {
			chains := ":VPN -\n"
			if n.Proxy == nil || n.Proxy.Program != lab.KubeProxy {
				chains += ":KUBE-SERVICES -\n"
			}
			n.restore("*nat\n" + chains + "-A PREROUTING -j VPN\n-A VPN -j KUBE-SERVICES\nCOMMIT\n")
		},
		expect: func() {
			n.AwaitPod(n.Client, n.Frontends(s), "a")
			if n.Proxy.Program == lab.NFTProxy {
				s.Endpoints = nil
				n.Apply(s)
				n.AwaitRejection(n.Client, n.Frontends(s))
			}
		},
	}
}
