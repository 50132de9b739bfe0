package main

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/lab"
)

// The size of one turn. What comes first is not timed, and fills the processor's caches.
const warmUp, perTurn = 30, 100

// timeTurn returns the mean time of a call, less those calls that something else must have interrupted.
func timeTurn(call func(i int)) time.Duration {
	times := make([]time.Duration, warmUp+perTurn)
	for i := range times {
		start := time.Now()
		call(i)
		times[i] = time.Since(start)
	}
	times = times[warmUp:]
	slices.Sort(times)
	undisturbed, _ := slices.BinarySearch(times, 2*times[len(times)/2]+1)
	var sum time.Duration
	for _, took := range times[:undisturbed] {
		sum += took
	}
	return sum / time.Duration(undisturbed)
}

// timeConnections returns how long one thread takes to open and close a connection.
func (n *network) timeConnections(targets []target) (took time.Duration, err error) {
	n.asClient(func() {
		took = timeTurn(func(i int) {
			if t := targets[i%len(targets)]; err == nil && !n.reaches(t, lab.Patience) {
				err = lost(t)
			}
		})
	})
	return took, err
}

func lost(t target) error { return fmt.Errorf("a connection to %s was lost", t.to) }

// timeRoundTrips returns how long a byte takes there and back on an open TCP connection to the first target.
func (n *network) timeRoundTrips(targets []target) (time.Duration, error) {
	var client int
	n.asClient(func() { client = n.dial(unix.SOCK_STREAM, targets[0].to) })
	defer unix.Close(client)
	if !readable(n.listener, lab.Patience) {
		return 0, lost(targets[0])
	}
	server, _, err := unix.Accept4(n.listener, unix.SOCK_CLOEXEC)
	lab.Must(n.t, err)
	defer unix.Close(server)
	// In TIME_WAIT it would turn away a later connection from the same port.
	lab.Must(n.t, unix.SetsockoptLinger(server, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	lab.Must(n.t, unix.SetNonblock(client, false))

	message := make([]byte, 1)
	pass := func(from, to int) {
		_, writeErr := unix.Write(from, message)
		_, readErr := unix.Read(to, message)
		lab.Must(n.t, cmp.Or(writeErr, readErr))
	}
	return timeTurn(func(int) {
		pass(client, server)
		pass(server, client)
	}), nil
}

// openFlows leaves count entries in the node's conntrack table, spread over the UDP targets.
func (n *network) openFlows(targets []target, count int) {
	n.node.KeepUDPFlows()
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
