package deadnodes

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/mdlayher/socket"
	"golang.org/x/sys/unix"
)

// spacing separates the SYNs of one probe. A node nearby answers the first.
const spacing = 30 * time.Millisecond

// probePorts are the proxy's health port and the kubelet's. Nothing has to listen
// there, since a reset is an answer too. Either may be firewalled.
var probePorts = [...]uint16{10256, 10250}

// errSilent is the result of a probe that nothing answered. Any other error
// says nothing about the node.
var errSilent = errors.New("no answer")

// probe sends SYNs to a node's addresses in turn, until one is answered or window
// has passed. It tries each address and port, and at least syns times in all.
func probe(ctx context.Context, addrs []netip.Addr, syns int, window time.Duration) (time.Duration, error) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	type result struct {
		roundTrip time.Duration
		err       error
	}
	syns = max(syns, len(addrs)*len(probePorts))
	results := make(chan result, syns)
	// A ticker skips the ticks that are missed. So a process that was stalled
	// waits longer, instead of finding everybody silent.
	ticker := time.NewTicker(spacing)
	defer ticker.Stop()
	for step := range max(int(window/spacing), syns) {
		if step < syns {
			to := netip.AddrPortFrom(addrs[step%len(addrs)], probePorts[step/len(addrs)%len(probePorts)])
			attempts.Go(func() {
				began := time.Now()
				if err := connect(ctx, to); !errors.Is(err, errSilent) {
					results <- result{time.Since(began), err}
				}
			})
		}
		select {
		case r := <-results:
			return r.roundTrip, r.err
		case <-ctx.Done():
			return 0, ctx.Err()
		case <-ticker.C:
		}
	}
	return 0, errSilent
}

// connect returns nil if the host at to answers in any way.
func connect(ctx context.Context, to netip.AddrPort) error {
	domain, level, option := unix.AF_INET6, unix.SOL_IPV6, unix.IPV6_RECVERR
	var target unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if to.Addr().Is4() {
		domain, level, option = unix.AF_INET, unix.SOL_IP, unix.IP_RECVERR
		target = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	conn, err := socket.Socket(domain, unix.SOCK_STREAM, 0, "probe", nil)
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return errSilent // the node's other address decides
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetsockoptInt(level, option, 1); err != nil {
		return err
	}

	_, err = conn.Connect(ctx, target)
	switch {
	case err == nil, errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ECONNRESET):
		return nil
	case icmpSender(conn) == to.Addr():
		return nil
	}
	return errSilent
}

// icmpSender returns who sent the ICMP error that ended a connect, if one did.
// A node whose firewall rejects gives the same errno as a router that has lost it.
func icmpSender(conn *socket.Conn) (sender netip.Addr) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return sender
	}
	control, size := make([]byte, 128), 0
	_ = raw.Control(func(fd uintptr) { // an empty queue leaves the size at zero
		_, size, _, _, _ = unix.Recvmsg(int(fd), nil, control, unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
	})
	messages, _ := unix.ParseSocketControlMessage(control[:size])
	// A struct sock_extended_err is followed by the sender's sockaddr: see ip(7).
	const sockaddr, addr4, addr6 = 16, 4, 8
	for _, m := range messages {
		switch len(m.Data) - sockaddr {
		case unix.SizeofSockaddrInet4:
			sender = netip.AddrFrom4([4]byte(m.Data[sockaddr+addr4:]))
		case unix.SizeofSockaddrInet6:
			sender = netip.AddrFrom16([16]byte(m.Data[sockaddr+addr6:]))
		}
	}
	return sender
}
