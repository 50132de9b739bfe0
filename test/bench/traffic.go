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

// The size of one round. Short rounds in turn cancel the drift of the machine's speed.
const roundConnections, roundTrips = 2000, 2000

// connect compares the node with one that has no rules, where connections go straight to pods.
func (tr *trial) connect(targets []target, connections, trips figure) {
	pods := tr.load.sample()
	for i, t := range pods {
		pods[i].to = t.pool[0].IP.At(tr.load.family, endpointPort)
	}
	tr.compare(targets, newNetwork(tr.t), pods, connections, trips)
}

// weighOptions measures the data path on a second node, whose nftproxy has other flags.
func (tr *trial) weighOptions(other *trial) {
	targets := tr.load.sample()
	restartWith := func(flag string) {
		other.wipe()
		other.proxy = launch(other.net, tr.peer, tr.api.Flag(), flag)
		if _, ok := other.proxy.serveAll(other.net, targets, other.proxy.launched, tr.limit); !ok {
			tr.t.Fatalf("nftproxy did not start with %s", flag)
		}
	}
	restartWith("--avoid-dead-nodes=false")
	tr.compare(targets, other.net, targets, deadNodesRate, deadNodesTrips)
	restartWith("--proxy-mode=nftables")
	other.connect(targets, modeRate, modeTrips)
	other.wipe()
}

// compare records the node's rates of connections and of round trips, as shares of those of base.
func (tr *trial) compare(targets []target, base *network, baseTargets []target, connections, trips figure) {
	awaitCalm(tr.t, tr.calm)
	tr.repeat(rounds, func() {
		rate := tr.net.connectionRate(targets)
		tr.note(connections, rate/base.connectionRate(baseTargets))
		if connections == rateShare {
			tr.note(connectionRate, rate)
		}
		if targets[0].protocol == lab.TCP {
			tr.note(trips, tr.net.tripRate(targets[0])/base.tripRate(baseTargets[0]))
		}
	})
	tr.net.forgetFlows()
	base.forgetFlows()
}

// connectionRate returns how many connections one thread opens and closes in a second.
func (n *network) connectionRate(targets []target) float64 {
	n.forgetFlows()
	start := time.Now()
	n.asClient(func() {
		for i := range roundConnections {
			if t := targets[i%len(targets)]; !n.reaches(t, time.Second) {
				n.t.Fatalf("a connection to %s was lost", t.to)
			}
		}
	})
	return roundConnections / time.Since(start).Seconds()
}

// tripRate returns how often in a second a byte goes there and back on an open TCP connection.
func (n *network) tripRate(t target) float64 {
	var client int
	n.asClient(func() { client = n.dial(unix.SOCK_STREAM, t.to) })
	defer unix.Close(client)
	if !readable(n.listener, time.Second) {
		n.t.Fatalf("a connection to %s was lost", t.to)
	}
	server, _, err := unix.Accept4(n.listener, unix.SOCK_CLOEXEC)
	lab.Must(n.t, err)
	defer unix.Close(server)
	lab.Must(n.t, unix.SetNonblock(client, false))

	ends, message, start := [2]int{client, server}, make([]byte, 1), time.Now()
	for i := range 2 * roundTrips {
		_, writeErr := unix.Write(ends[i%2], message)
		_, readErr := unix.Read(ends[1-i%2], message)
		lab.Must(n.t, cmp.Or(writeErr, readErr))
	}
	return roundTrips / time.Since(start).Seconds()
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
