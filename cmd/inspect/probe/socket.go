package probe

import (
	"context"
	"errors"
	"net/netip"
	"os"

	"github.com/mdlayher/socket"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// conn is a socket with IP_RECVERR set, so that the kernel queues the ICMP errors that it gets. Package net would give
// only an errno, which is ECONNREFUSED both for a closed port and for a firewall's default rejection.
type conn struct {
	*socket.Conn
	to       netip.AddrPort
	protocol model.Protocol
}

func open(to netip.AddrPort, protocol model.Protocol) (*conn, error) {
	domain, level, keepErrors := unix.AF_INET, unix.IPPROTO_IP, unix.IP_RECVERR
	if to.Addr().Is6() {
		domain, level, keepErrors = unix.AF_INET6, unix.IPPROTO_IPV6, unix.IPV6_RECVERR
	}
	kind := unix.SOCK_DGRAM
	if protocol == model.TCP {
		kind = unix.SOCK_STREAM
	}
	s, err := socket.Socket(domain, kind, 0, "probe", nil)
	if err != nil {
		return nil, err
	}
	if err := s.SetsockoptInt(level, keepErrors, 1); err != nil {
		s.Close()
		return nil, err
	}
	return &conn{s, to, protocol}, nil
}

func (c *conn) connect(ctx context.Context) error {
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: c.to.Addr().As16(), Port: int(c.to.Port())}
	if c.to.Addr().Is4() {
		address = &unix.SockaddrInet4{Addr: c.to.Addr().As4(), Port: int(c.to.Port())}
	}
	_, err := c.Connect(ctx, address)
	return err
}

// control runs system calls on the raw descriptor. It is for calls that package socket lacks, or in which it would
// block.
func (c *conn) control(calls func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var callsErr error
	err = raw.Control(func(fd uintptr) { callsErr = calls(int(fd)) })
	return errors.Join(err, callsErr)
}

// failure turns an error of the socket into a result. The result is zero if the error says nothing about the network or
// the endpoint, as when the probe was cancelled.
func (c *conn) failure(err error) Result {
	if sender, code, ok := c.icmpError(); ok {
		r := Result{Probe: Judge(c.protocol, c.to.Addr(), sender, code)}
		if r.Probe != Refused {
			r.By = sender
		}
		return r
	}
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return Result{Probe: Refused}
	case errors.Is(err, unix.EHOSTUNREACH), errors.Is(err, unix.ENETUNREACH):
		return Result{Probe: Unreachable}
	// Sending a datagram fails with EPERM if a rule on this node drops it. A TCP client would see a timeout instead.
	case isTimeout(err), errors.Is(err, unix.EPERM):
		return Result{Probe: Silent}
	}
	return Result{}
}

func isTimeout(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
}

// icmpError returns the first "destination unreachable" that the socket got.
func (c *conn) icmpError() (sender netip.Addr, code uint8, ok bool) {
	// These are offsets in the control message. It holds a struct sock_extended_err of 16 bytes, and then the sender's
	// sockaddr: https://github.com/torvalds/linux/blob/master/include/uapi/linux/errqueue.h.
	const origin, kind, codeAt, address4, address6 = 4, 5, 6, 16 + 4, 16 + 8
	const unreachable4, unreachable6 = 3, 1
	var messages []unix.SocketControlMessage
	_ = c.control(func(fd int) error { // it fails if no ICMP error is queued
		buffer := make([]byte, 512)
		_, length, _, _, err := unix.Recvmsg(fd, make([]byte, 1), buffer, unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
		if err == nil {
			messages, err = unix.ParseSocketControlMessage(buffer[:length])
		}
		return err
	})
	for _, m := range messages {
		switch e := m.Data; {
		case len(e) >= address4+4 && e[origin] == unix.SO_EE_ORIGIN_ICMP && e[kind] == unreachable4:
			return netip.AddrFrom4([4]byte(e[address4:])), e[codeAt], true
		case len(e) >= address6+16 && e[origin] == unix.SO_EE_ORIGIN_ICMP6 && e[kind] == unreachable6:
			return netip.AddrFrom16([16]byte(e[address6:])), e[codeAt], true
		}
	}
	return netip.Addr{}, 0, false
}

// Judge says what the code of an ICMP "destination unreachable" about an endpoint means.
func Judge(protocol model.Protocol, endpoint, sender netip.Addr, code uint8) Outcome {
	// The codes are those of RFC 1812, section 5.2.7.1, and of RFC 4443, section 3.1.
	closedPort, prohibited := code == 3, code == 9 || code == 10 || code == 13
	if endpoint.Is6() {
		closedPort, prohibited = code == 4, code == 1 || code == 5 || code == 6
	}
	switch {
	case closedPort && protocol == model.UDP && sender == endpoint:
		return Refused
	// Any other "port unreachable" is a firewall's: a closed TCP port sends a reset, and only the endpoint itself can
	// know that its UDP port is closed.
	case closedPort, prohibited:
		return Rejected
	}
	return Unreachable
}
