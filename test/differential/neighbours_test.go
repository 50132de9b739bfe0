//go:build e2e

package differential

import (
	"fmt"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/test/lab"
)

// A shape is the iptables rules of another program. $ADD is -A or -I, $PODS the cluster CIDR, $EXTERNAL the
// externalIPs and load balancer addresses, and $CAPTOR a pod's address and port.
type shape struct {
	name, table, rules string
}

var natShapes = []shape{
	{"hostPorts", "nat", `:HOSTPORTS -
$ADD PREROUTING -m addrtype --dst-type LOCAL -j HOSTPORTS
-A HOSTPORTS -p tcp --dport 30000:32767 -j DNAT --to-destination $CAPTOR
-A HOSTPORTS -p udp --dport 30000:32767 -j DNAT --to-destination $CAPTOR`},
	{"interception", "nat", `:INTERCEPT -
$ADD PREROUTING -j INTERCEPT
$ADD OUTPUT -j INTERCEPT
-A INTERCEPT -d $EXTERNAL -p tcp -j DNAT --to-destination $CAPTOR`},
	{"masquerading of pods", "nat", `$ADD POSTROUTING -s $PODS ! -d $PODS -j MASQUERADE`},
	{"masquerading to pods", "nat", `$ADD POSTROUTING ! -s $PODS -d $PODS -j MASQUERADE`},
	{"marks", "mangle", `$ADD PREROUTING -j MARK --set-xmark 0x10080/0x10080
$ADD OUTPUT -j MARK --set-xmark 0x10080/0x10080`},
}

// zone is a chain that every firewall has. It lets in answers, IPv6 neighbour discovery and the API server.
const zone = `:ZONE -
$ADD INPUT -j ZONE
$ADD FORWARD -j ZONE
-A ZONE -m conntrack --ctstate RELATED,ESTABLISHED,UNTRACKED -j ACCEPT
-A ZONE -i lo -j ACCEPT
-A ZONE -i control -j ACCEPT
`

var firewallShapes = []shape{
	{"a drop policy", "filter", ":INPUT DROP\n:FORWARD DROP\n" + zone},
	{"a drop policy that lets pods out", "filter", ":FORWARD DROP\n" + zone + "-A ZONE -s $PODS -j ACCEPT"},
	{"a chain that ends in a drop", "filter", zone + "-A ZONE -i veth+ -j RETURN\n-A ZONE -j DROP"},
	{"a rejection of new connections", "filter", zone + "-A ZONE -i eth0 -m conntrack --ctstate NEW -j REJECT"},
}

type neighbour struct {
	shape
	inserts bool // or appends
	late    bool // it starts after the proxy
}

func (n neighbour) String() string {
	return fmt.Sprintf("{%s, inserted %v, late %v}", n.name, n.inserts, n.late)
}

// neighbours are the other programs of a node, which share a back end.
type neighbours struct {
	backend lab.Backend
	list    []neighbour
}

func (g generator) neighbours() neighbours {
	ns := neighbours{backend: pick(g, lab.Backends...)}
	shapes := slices.DeleteFunc(slices.Clone(natShapes), func(shape) bool { return g.oneIn(2) })
	if !g.oneIn(4) {
		shapes = append(shapes, pick(g, firewallShapes...))
	}
	for _, s := range shapes {
		ns.list = append(ns.list, neighbour{s, g.oneIn(2), g.oneIn(2)})
	}
	return ns
}

func (ns neighbours) String() string { return fmt.Sprint(ns.backend, ns.list) }

func (ns neighbours) hasFirewall() bool {
	return slices.ContainsFunc(ns.list, func(n neighbour) bool { return n.table == "filter" })
}

func (ns neighbours) startBefore(net *network) {
	if ns.backend != "" {
		net.node.UseIPTables(ns.backend)
	}
	ns.start(net, false)
}

func (ns neighbours) startAfter(net *network) { ns.start(net, true) }

func (ns neighbours) start(net *network, late bool) {
	for _, n := range ns.list {
		if n.late != late {
			continue
		}
		for _, f := range lab.Families {
			rules := strings.NewReplacer(
				"$ADD", map[bool]string{true: "-I", false: "-A"}[n.inserts],
				"$PODS", lab.ClusterCIDR[f].String(),
				"$EXTERNAL", [...]string{"172.16.0.0/12", "2001:db8::/32"}[f],
				"$CAPTOR", net.captor.IP.At(f, lab.PodPort).String(),
			).Replace(n.rules)
			net.node.Restore(ns.backend, "*"+n.table+"\n"+rules+"\nCOMMIT\n", f)
		}
	}
}
