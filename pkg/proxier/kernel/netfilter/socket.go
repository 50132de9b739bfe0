// Package netfilter is the one way in which the proxy talks to netfilter over
// netlink: nftables, iptables-nft, conntrack and NFLOG all use its socket, its
// encoder and its decoder.
//
// mdlayher/netlink owns the socket. Messages are encoded and decoded here, in
// buffers that are reused, which is 8 times faster for a large load.
package netfilter

import (
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"syscall"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Offsets in struct nlmsghdr.
const flagsOffset, seqOffset, portOffset = 6, 8, 12

// datagramSize exceeds the most that the kernel puts in one datagram of a dump.
const datagramSize = 36 << 10

// ErrInterrupted means that a dump ran to its end, but may have repeated or
// missed objects because they changed meanwhile.
var ErrInterrupted = errors.New("the kernel's state changed during a dump")

// IgnoreInterruption returns err unless that is [ErrInterrupted]. It is for callers that can use an incomplete dump.
func IgnoreInterruption(err error) error {
	if errors.Is(err, ErrInterrupted) {
		return nil
	}
	return err
}

// Socket is a netfilter netlink socket. The zero value is ready: it opens on first use, in the network namespace
// of the calling thread. Requests from several goroutines take turns, so a user that must not wait needs its own
// socket. Keep it between uses, since the kernel makes a close wait for any nftables commit that is under way.
// See nft_rcv_nl_event in https://github.com/torvalds/linux/blob/master/net/netfilter/nf_tables_api.c.
type Socket struct {
	mu     sync.Mutex
	conn   *netlink.Conn // nil until it is open
	raw    syscall.RawConn
	closed bool
	seq    uint32
	in     []byte // made by the first request
}

// Open opens the socket now, unless it is open.
func (s *Socket) Open() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return net.ErrClosed
	case s.conn != nil:
		return nil
	}
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return fmt.Errorf("open a netfilter socket: %w", err)
	}
	raw, err := conn.SyscallConn()
	if err == nil {
		// Errors would otherwise echo their whole message, and overflow the buffer.
		err = conn.SetOption(netlink.CapAcknowledge, true)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("set up a netfilter socket: %w", err), conn.Close())
	}
	s.conn, s.raw = conn, raw
	return nil
}

// Close makes later requests fail.
func (s *Socket) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	if s.conn != nil {
		s.conn.Close()
	}
}

// Do sends one request, whose attributes fill adds, and passes on the answers.
// Either function may be nil; visit must not use the socket. An error from the
// kernel is a [unix.Errno].
func (s *Socket) Do(h Header, fill func(*Encoder), visit func(Message)) error {
	if err := s.Open(); err != nil {
		return err
	}
	var e Encoder
	start := e.begin(h)
	if fill != nil {
		fill(&e)
	}
	e.end(start)

	s.mu.Lock()
	defer s.mu.Unlock()
	seq := s.reserve(1)
	native.PutUint32(e.Buf[seqOffset:], seq)

	var failure error
	done := h.Flags&unix.NLM_F_DUMP != unix.NLM_F_DUMP
	interrupted := false
	err := s.exchange(e.Buf, func(m Message) {
		interrupted = interrupted || m.flags&unix.NLM_F_DUMP_INTR != 0
		switch {
		case m.seq != seq:
		case m.Type == unix.NLMSG_ERROR || m.Type == unix.NLMSG_DONE:
			done, failure = true, m.errno()
		case visit != nil:
			visit(m)
		}
	})
	switch {
	case err != nil:
		return err
	case failure != nil:
		return failure
	case !done:
		return errTruncated
	case interrupted:
		return ErrInterrupted
	}
	return nil
}

// reserve returns the first of n fresh sequence numbers.
func (s *Socket) reserve(n int) uint32 {
	if s.seq > math.MaxUint32-uint32(n) {
		s.seq = 0
	}
	s.seq += uint32(n)
	return s.seq - uint32(n) + 1
}

// exchange sends a datagram, and passes every answer to visit. It reads until the socket is empty, so that no
// answer is left to be mistaken for that of a later request. The kernel queues its answer during the send, and
// each further part of a dump during the previous read, so an empty socket means the end.
func (s *Socket) exchange(request []byte, visit func(Message)) error {
	if s.in == nil {
		s.in = make([]byte, datagramSize)
	}
	return s.control(func(fd int) error {
		if err := unix.Sendto(fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
			return err
		}
		var failure error
		for {
			n, err := unix.Read(fd, s.in)
			switch {
			case errors.Is(err, unix.EAGAIN):
				return failure
			case errors.Is(err, unix.ENOBUFS):
				failure = err
			case err != nil:
				return err
			default:
				failure = errors.Join(failure, Split(s.in[:n], visit))
			}
		}
	})
}

func (s *Socket) control(use func(fd int) error) (err error) {
	if closed := s.raw.Control(func(fd uintptr) { err = use(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

// Repeat runs step, and runs it again while it fails with cause, up to attempts times in all. It returns the last
// result. cause is an error that another program's write brings about, such as [ErrInterrupted].
func Repeat(attempts int, cause error, step func() error) error {
	err := cause
	for i := 0; i < attempts && errors.Is(err, cause); i++ {
		err = step()
	}
	return err
}
