package dropin

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// A nodeCase is something that works on a real node under kube-proxy's iptables mode. Each is played after a
// boot, in either order of the proxy and its neighbour, and after a swap, where kube-proxy must pass it first.
type nodeCase struct {
	name string
	// prepare applies the Services and changes the host. It runs before any proxy.
	prepare func(n *node) checks
	// bothBackends also plays the case with legacy iptables.
	bothBackends bool
	// allModes also plays the case in nftables mode.
	allModes bool
	// modeOnly leaves out ipvs mode, in which kube-proxy lacks the behaviour.
	modeOnly bool
	// kubeProxyFails marks a case that only nftproxy gets right.
	kubeProxyFails bool
}

type checks struct {
	// neighbour is another program's start. It may be nil.
	neighbour func()
	// expect runs under each proxy in turn.
	expect func()
}

func nodeCases() []nodeCase {
	return slices.Concat(orderCases, gateCases, passCases, localhostCases, everyModeCases, neighbourCases)
}

// node is a rig with an iptables back end.
type node struct {
	*lab.Rig
	backend lab.Backend
	tools   string // the folder of kube-proxy's iptables programs
}

func newNode(r *lab.Rig, backend lab.Backend) *node {
	return &node{r, backend, r.Node.UseIPTables(backend)}
}

func (c nodeCase) backends() []lab.Backend {
	if c.bothBackends {
		return lab.Backends
	}
	return []lab.Backend{lab.IPTablesNFT}
}

func (c checks) startNeighbour() {
	if c.neighbour != nil {
		c.neighbour()
	}
}

func TestAfterABoot(t *testing.T) {
	t.Parallel()
	for _, c := range nodeCases() {
		boot := func(backend lab.Backend, mode string, proxyFirst bool) {
			order := map[bool]string{true: "proxy first", false: "proxy last"}[proxyFirst]
			t.Run(fmt.Sprintf("%s/%s mode/%s/%s", c.name, mode, backend, order), func(t *testing.T) {
				n := newNode(lab.NewRig(t, "--proxy-mode="+mode), backend)
				checks := c.prepare(n)
				if proxyFirst {
					n.Start()
					checks.startNeighbour()
				} else {
					checks.startNeighbour()
					n.Start()
				}
				checks.expect()
				n.WantQuietLog()
			})
		}
		for _, backend := range c.backends() {
			boot(backend, "iptables", true)
			boot(backend, "iptables", false)
		}
		if !c.modeOnly {
			boot(lab.IPTablesNFT, "ipvs", true)
		}
		if c.allModes {
			boot(lab.IPTablesNFT, "nftables", true)
		}
	}
}

// service returns a Service that no other test on the same API server has.
func (n *node) service(pods ...*lab.Pod) lab.Service { return lab.NewService(lab.UniqueID(), pods...) }

// restore adds iptables rules to both families. Each value replaces $NAME in the text by what it is in the family.
func (n *node) restore(rules string, values ...familyValue) {
	n.Helper()
	for _, f := range lab.Families {
		var pairs []string
		for _, v := range append(values, familyValue{"PODS", lab.ClusterCIDR.Strings()}) {
			pairs = append(pairs, "$"+v.name, v.texts[f])
		}
		n.Node.Restore(n.backend, strings.NewReplacer(pairs...).Replace(rules), f)
	}
}

type familyValue struct {
	name  string
	texts []string // by family
}

func addresses(name string, ips lab.IPs) familyValue { return familyValue{name, ips.Strings()} }

// podTarget is where a DNAT rule sends connections for a pod.
func podTarget(name string, pod *lab.Pod) familyValue {
	v := familyValue{name: name}
	for _, to := range pod.IP.Both(lab.PodPort) {
		v.texts = append(v.texts, to.String())
	}
	return v
}

// ip runs a command of iproute2 on a host.
func (n *node) ip(h *lab.Host, format string, args ...any) {
	n.Helper()
	h.Run(lab.Tool(n, "ip"), strings.Fields(fmt.Sprintf(format, args...))...)
}

// clients returns a pod, the node itself and an outside client.
func (n *node) clients() []*lab.Host { return []*lab.Host{n.Client, n.Node.Host, n.Outside} }

// wantAnswer expects TCP and UDP to each address to be answered by one of the named servers.
func (n *node) wantAnswer(from *lab.Host, addrs []netip.AddrPort, names ...string) {
	n.Helper()
	for _, to := range addrs {
		for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP} {
			if err := from.Connect(protocol, to).WantPod(names...); err != nil {
				n.Fatalf("under %s, %s from %s to %s: %v", n.Proxy.Program, protocol, from.Name, to, err)
			}
		}
	}
}

// wantSource expects that the server at each address sees a TCP connection come from source.
func (n *node) wantSource(from *lab.Host, addrs []netip.AddrPort, source lab.IPs) {
	n.Helper()
	for _, to := range addrs {
		want := source[lab.FamilyOf(to.Addr())]
		if o := from.Connect(lab.TCP, to); o.Source != want {
			n.Fatalf("under %s, from %s to %s: %v, want the source %s", n.Proxy.Program, from.Name, to, o, want)
		}
	}
}

// countLeaving starts to count the packets that match an nft expression as they leave the node, after all NAT.
func (n *node) countLeaving(match string) (packets func() int) {
	n.Helper()
	table := fmt.Sprint("inet watch", lab.UniqueID())
	n.Node.NFT(fmt.Sprintf("table %s { chain leaving { type filter hook postrouting priority 300; %s counter; }; }",
		table, match))
	return func() (count int) {
		n.Helper()
		_, rest, _ := strings.Cut(n.Node.NFT("list table "+table), "counter packets")
		_, err := fmt.Sscan(rest, &count)
		n.Must(err)
		return count
	}
}
