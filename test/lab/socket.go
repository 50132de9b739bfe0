package lab

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// socket is a client's end of one flow. It bypasses package net to read the
// kernel's error queue, the only place where a rejection differs from a reset.
type socket struct {
	fd       int
	errorFD  int // whose queue receives the flow's ICMP errors; fd, except for real SCTP
	local    netip.AddrPort
	mark     uint32
	priority uint32
	stream   bool
	sctp     bool   // errorFD is a raw socket, which sees other flows too
	ping     bool   // the answer has no text
	request  []byte // the first packet, unless connecting sends one
}

// sourcePort counts upwards. A port chosen at random could be that of a recent
// flow, and the probe would follow its conntrack entry instead of the rules.
func (h *Host) sourcePort() uint16 {
	const first, count = 33000, 32000
	return uint16(first + h.ports.Add(1)%count)
}

func (h *Host) open(p Probe) (c *socket, err error) {
	p.Protocol = cmp.Or(p.Protocol, TCP)
	p.From = cmp.Or(p.From, everywhere[FamilyOf(p.To.Addr())].Addr())
	for range 100 {
		local := netip.AddrPortFrom(p.From, cmp.Or(p.FromPort, h.sourcePort()))
		c = &socket{fd: -1, errorFD: -1, mark: p.Mark, priority: p.Priority, local: local}
		err = h.NS.Do(func() error { return c.connect(p) })
		if err == nil {
			return c, nil
		}
		c.close()
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	return nil, fmt.Errorf("%s from %s to %s: %w", p.Protocol, h.Name, p.To, err)
}

func (c *socket) connect(p Probe) (err error) {
	f := FamilyOf(p.To.Addr())
	switch p.Protocol {
	case TCP:
		c.stream = true
		err = c.dial(&c.fd, unix.SOCK_STREAM, unix.IPPROTO_TCP, p.To)
	case UDP:
		c.request = []byte("?")
		err = c.dial(&c.fd, unix.SOCK_DGRAM, unix.IPPROTO_UDP, p.To)
	case Ping:
		c.ping, c.request = true, []byte{[...]byte{8, 128}[f], 0, 0, 0, 0, 0, 0, 0} // echo request
		err = c.dial(&c.fd, unix.SOCK_DGRAM, [...]int{unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6}[f], p.To)
	case SCTP:
		c.sctp = true
		err = c.dial(&c.errorFD, unix.SOCK_RAW, unix.IPPROTO_SCTP, p.To)
		if err != nil {
			return err
		}
		c.stream = HasSCTP()
		if c.stream {
			return c.dial(&c.fd, unix.SOCK_STREAM, unix.IPPROTO_SCTP, p.To)
		}
		c.fd = c.errorFD
		c.request = sctpPacket{from: c.local.Port(), to: p.To.Port(), chunk: chunkInit, initTag: 1}.marshal()
	default:
		return errors.New("unknown protocol")
	}
	c.errorFD = c.fd
	return err
}

// dial opens *fd, starts to connect it, and learns the source address.
func (c *socket) dial(fd *int, kind, protocol int, to netip.AddrPort) (err error) {
	*fd, err = unix.Socket(domainOf(to.Addr()), kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return err
	}
	level, option := unix.SOL_IP, unix.IP_RECVERR
	if to.Addr().Is6() {
		level, option = unix.SOL_IPV6, unix.IPV6_RECVERR
	}
	if err := errors.Join(
		unix.SetsockoptInt(*fd, level, option, 1),
		unix.SetsockoptInt(*fd, unix.SOL_SOCKET, unix.SO_MARK, int(c.mark)),
		unix.SetsockoptInt(*fd, unix.SOL_SOCKET, unix.SO_PRIORITY, int(c.priority)),
		// Closing with a reset frees the port and the conntrack entry quickly.
		unix.SetsockoptLinger(*fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		unix.Bind(*fd, sockaddr(c.local)),
	); err != nil {
		return err
	}
	if err := unix.Connect(*fd, sockaddr(to)); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	name, err := unix.Getsockname(*fd)
	var source netip.Addr
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		source = netip.AddrFrom4(name.Addr)
	case *unix.SockaddrInet6:
		source = netip.AddrFrom16(name.Addr)
	}
	if !source.IsUnspecified() { // a socket forgets its source when it is refused
		c.local = netip.AddrPortFrom(source, c.local.Port())
	}
	return err
}

// send ignores errors: the sender's own firewall gives the same one for a drop
// and a rejection, and what comes back tells them apart.
func (c *socket) send(b []byte) { _ = unix.Send(c.fd, b, unix.MSG_NOSIGNAL) }

// receive waits for an answer or an error.
func (c *socket) receive(timeout time.Duration) Outcome {
	for deadline := time.Now().Add(timeout); ; {
		left := max(time.Until(deadline), 0)
		fds := []unix.PollFd{{Fd: int32(c.fd), Events: unix.POLLIN}, {Fd: int32(c.errorFD)}}
		limit := unix.NsecToTimespec(int64(left))
		n, err := unix.Ppoll(fds, &limit, nil)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return failed(err)
		case n == 0:
			return Outcome{Verdict: Dropped}
		}
		answer, answered := c.readAnswer()
		if answer.Verdict == Answered {
			return answer
		}
		if o, ok := c.readError(); ok {
			return o
		}
		if answered {
			return answer
		}
	}
}

func (c *socket) readAnswer() (Outcome, bool) {
	buf := make([]byte, 256)
	n, err := unix.Read(c.fd, buf)
	switch {
	case errors.Is(err, unix.EAGAIN), err != nil && !c.stream:
		return Outcome{}, false
	case errors.Is(err, unix.ECONNREFUSED):
		return Outcome{Verdict: Refused}, true
	case err != nil:
		return failed(err), true
	case n == 0:
		return failed(io.EOF), true
	case c.ping:
		return Outcome{Verdict: Answered}, true
	case c.sctp && !c.stream:
		packet := buf[:n]
		if c.local.Addr().Is4() {
			packet = packet[4*(packet[0]&0xf):] // only IPv4 raw sockets deliver the IP header
		}
		if p := parseSCTP(packet); p.chunk == chunkInitAck && p.to == c.local.Port() {
			return parseAnswer(p.cookie, c.local.Addr()), true
		}
		return Outcome{}, false
	}
	return parseAnswer(buf[:n], c.local.Addr()), true
}

// readError looks through the error queue for an ICMP error about this flow.
func (c *socket) readError() (Outcome, bool) {
	for {
		quoted, control := make([]byte, 64), make([]byte, 256)
		_, n, _, _, err := unix.Recvmsg(c.errorFD, quoted, control, unix.MSG_ERRQUEUE)
		if err != nil {
			return Outcome{}, false
		}
		if c.sctp && binary.BigEndian.Uint16(quoted) != c.local.Port() {
			continue
		}
		_, extendedErr, _, err := unix.ParseOneSocketControlMessage(control[:n])
		if err != nil {
			return failed(err), true
		}
		if errno := unix.Errno(binary.NativeEndian.Uint32(extendedErr)); errno != unix.ECONNREFUSED {
			return failed(errno), true
		}
		return Outcome{Verdict: Rejected}, true
	}
}

func (c *socket) close() {
	if c.fd >= 0 {
		unix.Close(c.fd)
	}
	if c.errorFD >= 0 && c.errorFD != c.fd {
		unix.Close(c.errorFD)
	}
}

func domainOf(ip netip.Addr) int { return [...]int{unix.AF_INET, unix.AF_INET6}[FamilyOf(ip)] }

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}
