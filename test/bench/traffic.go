package main

import (
	"cmp"
	"net/netip"
	"strconv"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/lab"
)

// The size of one turn, which ends before the scheduler is likely to interrupt it.
// What comes first is not timed, and fills the processor's caches.
const warmUp, turnConnections, turnTrips = 50, 100, 200

// timeConnections returns how long one thread takes to open and close a turn's connections.
func (n *network) timeConnections(targets []target) (took time.Duration) {
	n.asClient(func() {
		var start time.Time
		for i := range warmUp + turnConnections {
			if i == warmUp {
				start = time.Now()
			}
			if t := targets[i%len(targets)]; !n.reaches(t, lab.Patience) {
				n.t.Fatalf("a connection to %s was lost", t.to)
			}
		}
		took = time.Since(start)
	})
	return took
}

// timeRoundTrips returns how long a byte takes for a turn's round trips on an open TCP connection.
func (n *network) timeRoundTrips(t target) time.Duration {
	var client int
	n.asClient(func() { client = n.dial(unix.SOCK_STREAM, t.to) })
	defer unix.Close(client)
	if !readable(n.listener, lab.Patience) {
		n.t.Fatalf("a connection to %s was lost", t.to)
	}
	server, _, err := unix.Accept4(n.listener, unix.SOCK_CLOEXEC)
	lab.Must(n.t, err)
	defer unix.Close(server)
	lab.Must(n.t, unix.SetNonblock(client, false))

	ends, message, start := [2]int{client, server}, make([]byte, 1), time.Now()
	for i := range 2 * (warmUp + turnTrips) {
		if i == 2*warmUp {
			start = time.Now()
		}
		_, writeErr := unix.Write(ends[i%2], message)
		_, readErr := unix.Read(ends[1-i%2], message)
		lab.Must(n.t, cmp.Or(writeErr, readErr))
	}
	return time.Since(start)
}

// openFlows leaves count entries in the node's conntrack table, spread over the UDP targets.
func (n *network) openFlows(targets []target, count int) {
	// This timeout is the namespace's own.
	n.node.Sysctl("net.netfilter.nf_conntrack_udp_timeout", "3600")
	n.asClient(func() {
		// These ports are below those of later connections, which therefore are new flows.
		for port, sent := uint16(1024), 0; sent < count; port++ {
			domain, source := sockaddr(netip.AddrPortFrom(n.client.IP[lab.FamilyOf(targets[0].to.Addr())], port))
			fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
			lab.Must(n.t, cmp.Or(err, unix.Bind(fd, source)))
			for _, t := range targets {
				if t.protocol == lab.UDP && sent < count {
					_, to := sockaddr(t.to)
					lab.Must(n.t, unix.Sendto(fd, []byte("?"), 0, to))
					sent++
				}
			}
			unix.Close(fd)
		}
	})
	for readable(n.datagrams, glance) {
		n.receive()
	}
	held, err := strconv.Atoi(n.node.ReadSysctl("net.netfilter.nf_conntrack_count"))
	lab.Must(n.t, err)
	if held < count {
		n.t.Fatalf("conntrack holds %d flows of %d: choose fewer than nf_conntrack_max", held, count)
	}
}

// forgetFlows empties the node's conntrack table, so that no proxy pays for the
// benchmark's earlier connections.
func (n *network) forgetFlows() {
	lab.Must(n.t, n.node.NS.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
}
