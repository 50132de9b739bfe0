package lab

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"

	"github.com/nftproxy/nftproxy/test/sandbox"
)

// Names and ports that every lab uses.
const (
	PodInterfacePrefix = "veth" // starts the names of a node's links to its routed pods
	PodBridge          = "cbr0" // holds a node's bridged pods

	PodPort      = 8080 // pods answer here
	OtherPodPort = 8081 // and here
)

// Node is a host that forwards packets and has pods.
type Node struct {
	*Host
	// SecondIP is on the uplink but not in the Node object. Masquerading never
	// picks it, so a probe sent from it shows whether it was masqueraded.
	SecondIP IPs
	PodCIDR  Prefixes
	Zone     string // the zone label that Object gives

	index, pods int
	bridge      netlink.Link
	iptablesDir string       // kube-proxy's iptables programs, if not the machine's
	control     netlink.Link // the far end of the link to the control plane
}

// Pod answers TCP, UDP and SCTP on PodPort and OtherPodPort. The Host of a
// host-network pod is its node's.
type Pod struct {
	*Host
	*Server
	Name string
	Node *Node
}

// AddNode adds a node, with routes to and from the other nodes' pods.
func (l *Lab) AddNode(name string) *Node {
	l.t.Helper()
	i := len(l.Nodes) + 1
	n := &Node{
		Host:     newHost(l.t, name, lanIP(10+i)),
		SecondIP: lanIP(110 + i),
		PodCIDR:  podIP(i, 0).prefixes(lanBits),
		index:    i,
	}
	n.Sysctl("net.ipv4.ip_forward", "1")
	n.Sysctl("net.ipv6.conf.all.forwarding", "1")
	l.join(n.Host)
	uplink := n.link(Uplink)
	n.addRoutes(uplink, everywhere, l.Gateway.IP)
	l.Gateway.addRoutes(l.bridge, n.PodCIDR, n.IP)
	for _, other := range l.Nodes {
		n.addRoutes(uplink, other.PodCIDR, other.IP)
		other.addRoutes(other.link(Uplink), n.PodCIDR, n.IP)
	}
	for _, ip := range n.SecondIP {
		n.AddAddr(ip)
	}
	n.joinControlPlane()
	n.awaitLink(l.Gateway.IP)
	l.Nodes = append(l.Nodes, n)
	return n
}

// AddPod adds a pod on a routed link of its own.
func (n *Node) AddPod(name string) *Pod {
	n.t.Helper()
	h, router := n.newPodHost(name), podIP(n.index, 1)
	link := n.addVeth(fmt.Sprint(PodInterfacePrefix, n.pods), router, h, Uplink)
	n.addAddrs(link, router, hostBits)
	return n.routePod(h, link, router)
}

// AddBridgedPod adds a pod on PodBridge.
func (n *Node) AddBridgedPod(name string) *Pod {
	n.t.Helper()
	h, router := n.newPodHost(name), podIP(n.index, 254)
	if n.bridge == nil {
		n.bridge = n.addBridge(PodBridge, router)
		n.addAddrs(n.bridge, router, hostBits)
	}
	port := n.addVeth(fmt.Sprint("port", n.pods), IPs{}, h, Uplink)
	n.check(n.Netlink.LinkSetMaster(port, n.bridge))
	n.check(n.Netlink.LinkSetHairpin(port, true))
	return n.routePod(h, n.bridge, router)
}

// AddHostPod adds a host-network pod. A node has room for one.
func (n *Node) AddHostPod(name string) *Pod {
	n.t.Helper()
	return n.startPod(name, n.Host)
}

func (n *Node) newPodHost(name string) *Host {
	n.t.Helper()
	n.pods++
	return newHost(n.t, name, podIP(n.index, 1+n.pods))
}

// routePod routes between the node's link, which has the router addresses, and h.
func (n *Node) routePod(h *Host, link netlink.Link, router IPs) *Pod {
	n.t.Helper()
	n.addNeighbour(link, h.IP)
	n.addRoutes(link, h.IP.Prefixes(), IPs{})
	uplink := h.link(Uplink)
	h.addAddrs(uplink, h.IP, hostBits)
	h.addNeighbour(uplink, router)
	h.addRoutes(uplink, router.Prefixes(), IPs{})
	h.addRoutes(uplink, everywhere, router)
	n.awaitLink(h.IP)
	return n.startPod(h.Name, h)
}

func (n *Node) startPod(name string, h *Host) *Pod {
	n.t.Helper()
	var addrs []netip.AddrPort
	for _, f := range Families {
		addrs = append(addrs, h.IP.At(f, PodPort), h.IP.At(f, OtherPodPort))
	}
	return &Pod{Host: h, Server: h.Serve(name, addrs...), Name: name, Node: n}
}

// The control plane is a bridge in the sandbox's own namespace. Every node of
// every lab has a link to it, so that labs can share an API server.
var (
	controlIP     = IPs{netip.MustParseAddr("198.18.0.1")}
	controlBits   = [2]int{16}
	controlOnce   sync.Once
	controlBridge netlink.Link
	controlLinks  atomic.Int32
)

// ControlPlaneIP returns an address of the sandbox's own namespace that every node can reach.
func ControlPlaneIP(t TB) netip.Addr {
	t.Helper()
	controlOnce.Do(func() {
		h := controlHost(t)
		controlBridge = h.addBridge("control", controlIP)
		h.addAddrs(controlBridge, controlIP, controlBits)
	})
	return controlIP[IPv4]
}

func controlHost(t TB) *Host {
	t.Helper()
	if err := sandbox.Check(); err != nil {
		t.Fatalf("%v", err)
	}
	return &Host{Name: "control plane", Netlink: &netlink.Handle{}, t: t}
}

func (n *Node) joinControlPlane() {
	n.t.Helper()
	ControlPlaneIP(n.t)
	i, far := int(controlLinks.Add(1)), controlHost(n.t)
	near := &Host{Name: n.Name, IP: controlIP.Add(i), NS: n.NS, Netlink: n.Netlink, t: n.t}
	n.control = far.addVeth(fmt.Sprint("control", i), IPs{}, near, "control")
	n.addAddrs(n.link("control"), near.IP, controlBits)
	n.SetControlLink(true)
}

// SetControlLink connects the node to the control plane, or makes packets
// between them vanish, with no reset and no change to the node's own links.
func (n *Node) SetControlLink(connected bool) {
	n.t.Helper()
	if connected {
		n.check(netlink.LinkSetMaster(n.control, controlBridge))
	} else {
		n.check(netlink.LinkSetNoMaster(n.control))
	}
}
