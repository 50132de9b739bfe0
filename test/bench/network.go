package main

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net/netip"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	// Over veth a connection is made within connect(2), so a glance is enough
	// to see it. Before anything is called unserved, it gets a long look.
	glance   = 250 * time.Microsecond
	longLook = 100 * time.Millisecond
)

// network is a node with two pods: a client, and one that has the address of
// every endpoint. One thread plays both ends of a connection, so that no
// wake-up adds to what is measured.
type network struct {
	t      lab.TB
	node   *lab.Node
	client *lab.Pod
	// The endpoints' sockets, for both families.
	listener, datagrams int
}

func newNetwork(t lab.TB) *network {
	n := &network{t: t, node: lab.New(t).AddNode(nodeName)}
	n.node.Zone = "zone-0"
	n.client = n.node.AddPod("client")
	farm := n.node.AddPod("farm")
	for f, prefix := range endpointRange {
		n.node.Run("ip", "route", "add", prefix.String(), "via", farm.IP[f].String())
		farm.Run("ip", "route", "add", "local", prefix.String(), "dev", "lo")
	}
	check(t, farm.NS.Do(func() error {
		n.listener, n.datagrams = n.bind(unix.SOCK_STREAM), n.bind(unix.SOCK_DGRAM)
		return errors.Join(unix.Listen(n.listener, unix.SOMAXCONN), unix.SetsockoptInt(n.datagrams, unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1))
	}))
	return n
}

func (n *network) bind(kind int) int {
	fd, err := unix.Socket(unix.AF_INET6, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	check(n.t, err)
	n.t.Cleanup(func() { unix.Close(fd) })
	check(n.t, unix.Bind(fd, &unix.SockaddrInet6{Port: endpointPort}))
	return fd
}

// asClient runs f, which may call reaches, in the client's namespace.
func (n *network) asClient(f func()) {
	check(n.t, n.client.NS.Do(func() error {
		f()
		return nil
	}))
}

// reaches makes one new connection, and reports whether it arrived in the pool.
func (n *network) reaches(t target, wait time.Duration) bool {
	kind, server, take := unix.SOCK_STREAM, n.listener, n.accept
	if t.protocol == lab.UDP {
		kind, server, take = unix.SOCK_DGRAM, n.datagrams, n.receive
	}
	defer unix.Close(n.dial(kind, t.to))
	if !readable(server, wait) {
		return false
	}
	// An earlier connection may have arrived late, ahead of this one.
	for !t.holds(take()) {
		if !readable(server, 0) {
			return false
		}
	}
	return true
}

func (n *network) dial(kind int, to netip.AddrPort) int {
	domain, addr := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())})
	if to.Addr().Is4() {
		domain, addr = unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	fd, err := unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	check(n.t, err)
	if err := unix.Connect(fd, addr); !errors.Is(err, unix.EINPROGRESS) {
		check(n.t, err)
	}
	if kind == unix.SOCK_DGRAM {
		check(n.t, unix.Send(fd, []byte("?"), 0))
	}
	return fd
}

// accept returns the address at which a connection arrived, and resets it so
// that it holds no port.
func (n *network) accept() netip.Addr {
	fd, _, err := unix.Accept4(n.listener, unix.SOCK_CLOEXEC)
	check(n.t, err)
	defer unix.Close(fd)
	name, err := unix.Getsockname(fd)
	check(n.t, cmp.Or(err, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})))
	return netip.AddrFrom16(name.(*unix.SockaddrInet6).Addr).Unmap()
}

// receive returns the address at which a datagram arrived.
func (n *network) receive() netip.Addr {
	control := make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	_, _, _, _, err := unix.Recvmsg(n.datagrams, make([]byte, 1), control, 0)
	check(n.t, err)
	return netip.AddrFrom16([16]byte(control[unix.CmsgLen(0):])).Unmap()
}

func readable(fd int, wait time.Duration) bool {
	for {
		n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, new(unix.NsecToTimespec(int64(wait))), nil)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// await connects until t is served, or with served false until it is not. It
// returns the time since start, or false after limit. Its pauses are 1% of that
// time, so that it takes little CPU from the proxy and adds little to a result.
func (n *network) await(t target, served bool, start time.Time, limit time.Duration) (took time.Duration, ok bool) {
	n.asClient(func() {
		for took <= limit {
			reached := n.reaches(t, glance)
			took = time.Since(start)
			if ok = reached == served && (served || !n.reaches(t, longLook)); ok {
				return
			}
			// time.Sleep would round up to a millisecond. An early end does no harm.
			_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(max(took/100, glance/2)))), nil)
		}
	})
	return took, ok
}

// firstUnserved returns the targets from the first that is not served onwards.
func (n *network) firstUnserved(targets []target) []target {
	n.asClient(func() {
		for len(targets) > 0 && n.reaches(targets[0], longLook) {
			targets = targets[1:]
		}
	})
	return targets
}

// rate returns how many connections one thread opens and closes in a second.
func (n *network) rate(targets []target) float64 {
	const connections = 10_000
	n.forgetFlows()
	start := time.Now()
	n.asClient(func() {
		for i := range connections {
			if t := targets[i%len(targets)]; !n.reaches(t, time.Second) {
				n.t.Fatalf("a connection to %s was lost", t.to)
			}
		}
	})
	return connections / time.Since(start).Seconds()
}

// forgetFlows empties the node's conntrack table, so that no proxy pays for the
// benchmark's earlier connections.
func (n *network) forgetFlows() {
	const ctDelete = 2
	n.netfilter(unix.NFNL_SUBSYS_CTNETLINK<<8|ctDelete, netlink.Acknowledge)
}

// generation counts the commits to the node's nftables, iptables-nft's included.
func (n *network) generation() uint32 {
	const valueAt = 8 // after the netfilter header and the attribute's
	return binary.BigEndian.Uint32(n.netfilter(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0)[valueAt:])
}

func (n *network) netfilter(kind netlink.HeaderType, flags netlink.HeaderFlags) []byte {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: n.node.NS.Fd()})
	check(n.t, err)
	defer conn.Close()
	replies, err := conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: make([]byte, 4)})
	check(n.t, err)
	return replies[0].Data
}
