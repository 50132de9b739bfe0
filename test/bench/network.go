package main

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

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
	lab.Must(t, farm.NS.Do(func() error {
		n.listener, n.datagrams = n.bind(unix.SOCK_STREAM), n.bind(unix.SOCK_DGRAM)
		return errors.Join(
			unix.Listen(n.listener, unix.SOMAXCONN),
			unix.SetsockoptInt(n.datagrams, unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1))
	}))
	return n
}

func (n *network) bind(kind int) int {
	fd, err := unix.Socket(unix.AF_INET6, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	lab.Must(n.t, err)
	n.t.Cleanup(func() { unix.Close(fd) })
	lab.Must(n.t, unix.Bind(fd, &unix.SockaddrInet6{Port: endpointPort}))
	return fd
}

// asClient runs f, which may call reaches, in the client's namespace.
func (n *network) asClient(f func()) {
	lab.Must(n.t, n.client.NS.Do(func() error {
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

func sockaddr(to netip.AddrPort) (domain int, addr unix.Sockaddr) {
	if to.Addr().Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
}

func (n *network) dial(kind int, to netip.AddrPort) int {
	domain, addr := sockaddr(to)
	fd, err := unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	lab.Must(n.t, err)
	if err := unix.Connect(fd, addr); !errors.Is(err, unix.EINPROGRESS) {
		lab.Must(n.t, err)
	}
	if kind == unix.SOCK_DGRAM {
		lab.Must(n.t, unix.Send(fd, []byte("?"), 0))
	}
	return fd
}

// accept returns the address at which a connection arrived, and resets it so
// that it holds no port.
func (n *network) accept() netip.Addr {
	fd, _, err := unix.Accept4(n.listener, unix.SOCK_CLOEXEC)
	lab.Must(n.t, err)
	defer unix.Close(fd)
	name, err := unix.Getsockname(fd)
	lab.Must(n.t, cmp.Or(err, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})))
	return netip.AddrFrom16(name.(*unix.SockaddrInet6).Addr).Unmap()
}

// receive returns the address at which a datagram arrived.
func (n *network) receive() netip.Addr {
	control := make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	_, _, _, _, err := unix.Recvmsg(n.datagrams, make([]byte, 1), control, 0)
	lab.Must(n.t, err)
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

// shows reports whether one new connection does what t asks.
func (n *network) shows(t target, wait time.Duration) bool {
	if t.closed {
		return !n.reaches(t, glance)
	}
	return n.reaches(t, wait)
}

// await connects until a connection does what t asks. It returns the time since start,
// or false after limit. Its pauses are 1% of that time, so that it takes little CPU
// from the proxy and adds little to a result.
func (n *network) await(t target, start time.Time, limit time.Duration) (took time.Duration, ok bool) {
	n.asClient(func() {
		for took <= limit {
			ok = n.shows(t, glance)
			took = time.Since(start)
			if ok {
				return
			}
			// time.Sleep would round up to a millisecond. An early end does no harm.
			_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(max(took/100, glance/2)))), nil)
		}
	})
	return took, ok
}

// remaining returns the targets from the first that a connection contradicts onwards.
func (n *network) remaining(targets []target) []target {
	n.asClient(func() {
		for len(targets) > 0 && n.shows(targets[0], longLook) {
			targets = targets[1:]
		}
	})
	return targets
}
