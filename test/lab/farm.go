package lab

import (
	"net"
	"net/netip"
	"time"
)

// FarmPorts are the TCP ports on which a farm answers.
var FarmPorts = [...]uint16{9000, 9001}

// Crowd is a range of client addresses: see [Node.RouteCrowd].
var Crowd = Prefixes{netip.MustParsePrefix("172.16.0.0/16"), netip.MustParsePrefix("fd01::/64")}

// AddFarm makes all [AbsentEndpoints] answer, each with its address as its name.
func (n *Node) AddFarm() {
	n.t.Helper()
	farm := n.AddPod("farm")
	n.routeAll(Prefixes{netip.MustParsePrefix("10.128.0.0/10"), netip.MustParsePrefix("fd00:128::/64")}, farm.Host)
	for _, port := range FarmPorts {
		l := farm.Listen(netip.AddrPortFrom(netip.IPv6Unspecified(), port).String())
		n.check(l.(*net.TCPListener).SetDeadline(time.Time{}))
		go func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				local, peer := conn.LocalAddr().(*net.TCPAddr).AddrPort(), conn.RemoteAddr().(*net.TCPAddr).AddrPort()
				s := Server{name: local.Addr().Unmap().String()}
				_, _ = conn.Write(s.answer(peer.Addr(), port)) // the client reports a lost answer
				conn.Close()
			}
		}()
	}
}

// RouteCrowd lets a host next to the node send from any address of [Crowd].
func (n *Node) RouteCrowd(h *Host) {
	n.t.Helper()
	h.Sysctl("net.ipv6.ip_nonlocal_bind", "1")
	n.routeAll(Crowd, h)
}

// CrowdClient returns the nth address of [Crowd].
func CrowdClient(f Family, n int) netip.Addr {
	return IPs{Crowd[IPv4].Addr(), Crowd[IPv6].Addr()}.Add(1 + n)[f]
}

func (n *Node) routeAll(prefixes Prefixes, to *Host) {
	n.t.Helper()
	for f, prefix := range prefixes {
		to.Run(Tool(n.t, "ip"), "route", "add", "local", prefix.String(), "dev", "lo")
		n.Run(Tool(n.t, "ip"), "route", "add", prefix.String(), "via", to.IP[f].String())
	}
}
