// Package lab builds a small dual-stack cluster network out of namespaces,
// runs a Service proxy in it, and reports what happens to real packets.
//
//	gateway .1     client .201     node .11 (and .111)     node .12 ...
//	    └──────────────┴───────────────┴──── 192.168.0.0/24, fd00::/64
//	                                   └─ pods 10.244.1.0/24, fd00:244:1::/64
//
// Labs share no namespace, so any number can run at once with the same
// addresses. The process must be in a sandbox: see package sandbox.
package lab

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// Lab is one network. Build it from one goroutine; probe it from any number.
type Lab struct {
	// Gateway is every node's default route. It forwards nothing, so a packet
	// that no rule translated vanishes there, unless [Lab.Impersonate] was called.
	Gateway *Host
	Nodes   []*Node

	t       TB
	bridge  netlink.Link
	members []*Host // the hosts on the bridge
	clients int
}

// New makes a lab with no nodes. It is taken down when t ends.
func New(t TB) *Lab {
	t.Helper()
	l := &Lab{t: t, Gateway: newHost(t, "gateway", lanIP(1))}
	l.bridge = l.Gateway.addBridge(Uplink, l.Gateway.IP)
	l.Gateway.addAddrs(l.bridge, l.Gateway.IP, lanBits)
	l.members = []*Host{l.Gateway}
	return l
}

// AddClient adds a host outside the cluster, whose default route is via.
func (l *Lab) AddClient(name string, via *Node) *Host {
	l.t.Helper()
	l.clients++
	h := newHost(l.t, name, lanIP(200+l.clients))
	l.join(h)
	h.addRoutes(h.link(Uplink), everywhere, via.IP)
	h.awaitLink(via.IP)
	return h
}

// Impersonate makes the gateway answer at addr, under the name "gateway". That
// tells a packet that the proxy left alone from one that it dropped.
func (l *Lab) Impersonate(addr netip.AddrPort) {
	l.t.Helper()
	l.Gateway.AddAddr(addr.Addr())
	l.Gateway.Serve(l.Gateway.Name, addr)
}

// join plugs h into the bridge.
func (l *Lab) join(h *Host) {
	l.t.Helper()
	port := l.Gateway.addVeth(fmt.Sprint("port", len(l.members)), IPs{}, h, Uplink)
	l.Gateway.check(l.Gateway.Netlink.LinkSetMaster(port, l.bridge))
	link := h.link(Uplink)
	h.addAddrs(link, h.IP, lanBits)
	for _, other := range l.members {
		h.addNeighbour(link, other.IP)
		other.addNeighbour(other.link(Uplink), h.IP)
	}
	l.members = append(l.members, h)
}
