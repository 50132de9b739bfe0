package dropin

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"sync"

	"github.com/nftproxy/nftproxy/test/lab"
)

// gateCases are programs that mean to come before kube-proxy, or to be left alone by it.
var gateCases = []nodeCase{
	{name: "NAT chains ahead of iptables", bothBackends: true, prepare: earlierChains},
	{name: "rules in front of the fixed chains", bothBackends: true, prepare: rulesInFront},
	{name: "a policy engine in the other back end", bothBackends: true, prepare: policyInOtherBackend},
	{name: "older NAT rules in the other back end", bothBackends: true, prepare: natInOtherBackend},
	{name: "a NAT rule in front overwrites the connection mark", prepare: markOverwritten},
	{name: "others' packet and connection marks", bothBackends: true, prepare: othersMarks},
	{name: "Calico looks for the table kube-proxy", prepare: func(n *node) checks {
		s := n.service(n.A)
		n.Apply(s)
		// Felix 3.32 would change its data plane, and delete its accept rules. Even a moment is enough.
		monitor := n.Node.Start("nft monitor", exec.Command(lab.Tool(n, "nft"), "monitor", "new", "tables"))
		return checks{expect: func() {
			n.wantAnswer(n.Client, n.Frontends(s), "a")
			if seen := monitor.Log() + proxyTables(n.Rig); strings.Contains(seen, "kube-proxy") {
				n.Errorf("there was such a table:\n%s", seen)
			}
		}}
	}},
}

// earlierChains hook in where kube-vip and Antrea do.
func earlierChains(n *node) checks {
	taken := map[int]lab.Service{-105: n.service(n.A), -101: n.service(n.A)}
	n.Apply(taken[-105], taken[-101])
	return checks{
		neighbour: func() {
			for priority, s := range taken {
				for _, hook := range []string{"prerouting", "output"} {
					n.Node.NFT(fmt.Sprintf(`table inet early {
	chain %[1]s%[2]d {
		type nat hook %[1]s priority %[2]d;
		ip daddr %[3]s meta l4proto { tcp, udp } dnat ip to %[4]s
		ip6 daddr %[5]s meta l4proto { tcp, udp } dnat ip6 to %[6]s
	}
}`, hook, priority, s.LoadBalancerIP[lab.IPv4], n.C.IP.At(lab.IPv4, lab.PodPort), s.LoadBalancerIP[lab.IPv6], n.C.IP.At(lab.IPv6, lab.PodPort)))
				}
			}
		},
		expect: func() {
			for _, from := range n.clients() {
				for _, s := range taken {
					n.wantAnswer(from, s.LoadBalancerIP.Both(lab.ServicePort), "c")
					n.wantAnswer(from, s.ClusterIP.Both(lab.ServicePort), "a")
				}
			}
		},
	}
}

// rulesInFront keep one Service each from being translated, masqueraded and rejected. They are
// inserted once the first proxy runs, as Kube-OVN and Cilium see to.
func rulesInFront(n *node) checks {
	taken, spared, bare, empty := n.service(n.A), n.service(n.A), n.service(n.B), n.service()
	n.Apply(taken, spared, bare, empty)
	untouched := slices.Concat(spared.ClusterIP.Both(lab.ServicePort), empty.ClusterIP.Both(lab.ServicePort))
	n.impersonate(untouched)
	insert := sync.OnceFunc(func() {
		n.restore(`*nat
:FRONT -
-I PREROUTING -j FRONT
-I OUTPUT -j FRONT
-A FRONT -d $TAKEN -p tcp -j DNAT --to-destination $POD
-A FRONT -d $TAKEN -p udp -j DNAT --to-destination $POD
-A FRONT -d $SPARED -j ACCEPT
-I POSTROUTING -d $BARE -j ACCEPT
COMMIT
*filter
-I FORWARD -d $EMPTY -j ACCEPT
-I OUTPUT -d $EMPTY -j ACCEPT
COMMIT
`, addresses("TAKEN", taken.ClusterIP), addresses("SPARED", spared.ClusterIP), addresses("BARE", n.B.IP),
			addresses("EMPTY", empty.ClusterIP), podTarget("POD", n.C))
	})
	return checks{expect: func() {
		insert()
		for _, from := range []*lab.Host{n.Client, n.Node.Host} {
			n.wantAnswer(from, taken.ClusterIP.Both(lab.ServicePort), "c")
			n.wantAnswer(from, taken.LoadBalancerIP.Both(lab.ServicePort), "a")
			n.wantAnswer(from, untouched, "gateway")
		}
		n.wantSource(n.Outside, n.Node.IP.Both(bare.NodePort()), n.Outside.IP)
		n.AwaitRejection(n.Outside, n.Node.IP.Both(empty.NodePort()))
	}}
}

// policyInOtherBackend denies pod b to all. kube-proxy has no accept rule there that could let clients past it.
func policyInOtherBackend(n *node) checks {
	allowed, denied := n.service(n.A), n.service(n.B)
	n.Apply(allowed, denied)
	return checks{
		neighbour: func() {
			other := *n
			other.backend = lab.Backends[1-slices.Index(lab.Backends, n.backend)]
			other.restore("*filter\n:POLICY -\n-I FORWARD -j POLICY\n-A POLICY -d $POD -j DROP\nCOMMIT\n", addresses("POD", n.B.IP))
		},
		expect: func() {
			n.wantAnswer(n.Outside, n.Frontends(allowed), "a")
			n.WantNoPod(n.Outside, n.Frontends(denied))
		},
	}
}

// natInOtherBackend is an ingress controller's hostPort, which catches that port at every address.
func natInOtherBackend(n *node) checks {
	s := n.service(n.A)
	n.Apply(s)
	other := *n
	other.backend = lab.Backends[1-slices.Index(lab.Backends, n.backend)]
	other.restore(`*nat
-A PREROUTING -p tcp --dport 80 -j DNAT --to-destination $POD
-A PREROUTING -p udp --dport 80 -j DNAT --to-destination $POD
COMMIT
`, podTarget("POD", n.C))
	n.Node.Restore(n.backend, kubeletHint)
	return checks{expect: func() {
		n.wantAnswer(n.Outside, s.LoadBalancerIP.Both(lab.ServicePort), "a")
		n.wantAnswer(n.Outside, n.Node.IP.Both(lab.ServicePort), "c")
	}}
}

// markOverwritten is policy routing for a host with two uplinks.
func markOverwritten(n *node) checks {
	guarded := n.service(n.A)
	guarded.SourceRanges = n.Outside.IP.Prefixes().Strings()
	n.Apply(guarded)
	insert := sync.OnceFunc(func() { n.restore("*nat\n-I PREROUTING -j CONNMARK --set-mark 2\nCOMMIT\n") })
	return checks{expect: func() {
		insert()
		n.wantAnswer(n.Outside, guarded.LoadBalancerIP.Both(lab.ServicePort), "a")
		n.WantNoPod(n.Client, guarded.LoadBalancerIP.Both(lab.ServicePort))
	}}
}

// othersMarks sets every bit that it may. The top byte of the connection mark is where our tags go, so
// for one client that is taken too.
func othersMarks(n *node) checks {
	s, empty, guarded := n.onNodeAddress(n.A), n.service(), n.service(n.A)
	guarded.SourceRanges = n.Outside.IP.Prefixes().Strings()
	n.Apply(s, empty, guarded)
	const leaving = `th dport 8080 ct direction original `
	kept := n.countLeaving(leaving + "meta mark 0xffffbfff ct mark { 0xffffff, 0xffffffff }")
	changed := []func() int{n.countLeaving(leaving + "meta mark != 0xffffbfff"), n.countLeaving(leaving + "ct mark != { 0xffffff, 0xffffffff }")}
	const hostPort = 8888
	return checks{
		neighbour: func() {
			n.restore(`*mangle
-A PREROUTING -j MARK --set-xmark 0xffffbfff/0xffffbfff
-A PREROUTING -m conntrack --ctstate NEW -j CONNMARK --set-xmark 0xffffff/0xffffff
-A PREROUTING -s $CLIENT -m conntrack --ctstate NEW -j CONNMARK --set-mark 0xffffffff
COMMIT
`, addresses("CLIENT", n.Client.IP))
			n.mapHostPort(hostPort, n.C)
		},
		expect: func() {
			for _, from := range []*lab.Host{n.Outside, n.Client} {
				n.wantAnswer(from, slices.Concat(s.ClusterIP.Both(s.Ports[0].Port), n.Node.IP.Both(s.NodePort())), "a")
				n.wantAnswer(from, n.Node.IP.Both(hostPort), "c")
				n.AwaitRejection(from, n.Frontends(empty))
			}
			n.wantAnswer(n.Outside, guarded.LoadBalancerIP.Both(lab.ServicePort), "a")
			n.WantNoPod(n.Client, guarded.LoadBalancerIP.Both(lab.ServicePort))
			if kept() == 0 || changed[0]()+changed[1]() > 0 {
				n.Errorf("%d packets kept their marks; %d left with another mark, and %d with another connection mark",
					kept(), changed[0](), changed[1]())
			}
		},
	}
}
