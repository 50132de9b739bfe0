// Package liveness looks for signs of life from a node or a pod: it probes, and has the rules note replies to clients.
package liveness

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/mdlayher/socket"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Ping, as the port of a target, asks for an ICMP echo request. Any other port gets a SYN, to which a reset is an answer too.
const Ping = 0

// ErrSilent is the result of a probe that nothing answered. Any other error
// says nothing about the host.
var ErrSilent = errors.New("no answer")

// Answer is the first answer that any target of a probe gave.
type Answer struct {
	From      netip.AddrPort
	RoundTrip time.Duration
	// Rejected says that the answer was an ICMP error. That counts as a sign of life, but the next probe may get none,
	// since the kernel limits their rate: see icmpv4_xrlim_allow in https://github.com/torvalds/linux/blob/master/net/ipv4/icmp.c.
	Rejected bool
}

// Probe asks targets in turn, spacing apart, until one answers. It gives up once it has asked them all and window
// has passed. The error is then [ErrSilent], unless this host failed to send a probe to the first target. A failure
// to send to another target is ignored, since that may be in an IP family that this host cannot reach.
func Probe(ctx context.Context, targets []netip.AddrPort, spacing, window time.Duration) (Answer, error) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	// The context must not have a deadline. With one, socket.Conn waits for the deadline and ignores cancellation:
	// see rwT in https://github.com/mdlayher/socket/blob/v0.6.0/conn.go.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	answers, failures := make(chan Answer, len(targets)), make(chan error, len(targets))
	// The window is counted in ticks, and a ticker drops those that are missed. So a process that was
	// stalled waits longer, instead of waking up past the deadline and finding every host silent.
	ticker := time.NewTicker(spacing)
	defer ticker.Stop()
	for step := range max(int(window/spacing), len(targets)) {
		if step < len(targets) {
			attempts.Go(func() {
				to, began := targets[step], time.Now()
				switch rejected, err := ask(ctx, to); {
				case err == nil:
					answers <- Answer{From: to, RoundTrip: time.Since(began), Rejected: rejected}
				case to == targets[0] && !errors.Is(err, ErrSilent):
					failures <- fmt.Errorf("probe %s: %w", to.Addr(), err)
				}
			})
		}
		select {
		case a := <-answers:
			return a, nil
		case <-ctx.Done():
			return Answer{}, ctx.Err()
		case <-ticker.C:
		}
	}
	select {
	case err := <-failures:
		return Answer{}, err
	default:
		return Answer{}, ErrSilent
	}
}

// familyNumbers is what sockets need to know of an IP family.
type familyNumbers struct {
	domain, level, recvErr, icmp int
	// echo is an echo request's type, code and checksum. The kernel makes IPv6's checksum.
	echo      []byte
	echoReply byte
}

var numbers = model.PerFamily[familyNumbers]{
	{unix.AF_INET, unix.SOL_IP, unix.IP_RECVERR, unix.IPPROTO_ICMP, []byte{8, 0, 0xf7, 0xff}, 0},
	{unix.AF_INET6, unix.SOL_IPV6, unix.IPV6_RECVERR, unix.IPPROTO_ICMPV6, []byte{128, 0, 0, 0}, 129},
}

// ask returns no error if the host at to answers in any way, and [ErrSilent]
// only if the probe was sent.
func ask(ctx context.Context, to netip.AddrPort) (rejected bool, err error) {
	family := numbers[model.FamilyOf(to.Addr())]
	kind, protocol := unix.SOCK_STREAM, 0
	if to.Port() == Ping {
		kind, protocol = unix.SOCK_RAW, family.icmp
	}
	conn, err := socket.Socket(family.domain, kind, protocol, "probe", nil)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	// The priority keeps our own rules from translating the probe if its target is a Service's externalIP or NodePort.
	// IP_RECVERR makes the kernel queue ICMP errors with their sender, for [icmpSender].
	if err := errors.Join(
		conn.SetsockoptInt(unix.SOL_SOCKET, unix.SO_PRIORITY, model.DaemonPriority),
		conn.SetsockoptInt(family.level, family.recvErr, 1),
	); err != nil {
		return false, err
	}

	_, err = conn.Connect(ctx, sockaddr(to))
	if err == nil && to.Port() == Ping {
		err = echo(ctx, conn, family)
	}
	if err == nil {
		return false, nil
	}
	switch sender := icmpSender(conn); {
	case sender == to.Addr():
		return true, nil
	case to.Port() != Ping && (errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ECONNRESET)):
		// Without an ICMP sender, the host has sent a reset. With one, a firewall on the way has rejected the
		// probe. That counts as an answer too, since it does not show that the host is dead.
		return sender.IsValid(), nil
	case sender.IsValid(), ctx.Err() != nil, errors.Is(err, unix.ETIMEDOUT):
		return false, ErrSilent // an ICMP error from anybody else, such as a router's host-unreachable, is silence too
	}
	return false, err // this host could not send: it has no route, port or buffer, or its own firewall drops the probe
}

func sockaddr(to netip.AddrPort) unix.Sockaddr {
	if to.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	return &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
}

// echo pings the host that a raw socket is connected to.
func echo(ctx context.Context, conn *socket.Conn, family familyNumbers) error {
	// The id and sequence number are random, so that a pod cannot forge the reply. The data is their bitwise
	// complement, which cancels them in the Internet checksum. So every request has the same, fixed checksum.
	token := make([]byte, 4, 8)
	rand.Read(token)
	for _, b := range token {
		token = append(token, ^b)
	}
	request := slices.Concat(family.echo, token)
	if _, err := conn.WriteContext(ctx, request); err != nil {
		return err
	}
	for buf := make([]byte, 128); ; {
		n, err := conn.ReadContext(ctx, buf)
		if err != nil {
			return err
		}
		// IPv4 sockets deliver the IP header too.
		reply := buf[max(n-len(request), 0):n]
		if bytes.HasSuffix(reply, token) && reply[0] == family.echoReply {
			return nil
		}
	}
}

// icmpSender returns who sent the ICMP error that ended a connect, if one did.
// The errno is not enough: a live node whose firewall rejects gives the same one as a router that cannot reach a dead node.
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
