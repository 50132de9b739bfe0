package nft

import (
	"errors"
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// datagramSize exceeds the most that the kernel puts in one datagram of a dump.
const datagramSize = 64 << 10

// socket is a netfilter netlink socket, for one goroutine at a time. The kernel
// answers within the call that sends, so no read has to wait.
type socket struct {
	fd   int
	port uint32
	seq  uint32
	in   []byte
}

func openSocket(groups uint32) (*socket, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, fmt.Errorf("open a netfilter socket: %w", err)
	}
	// Errors would otherwise echo their whole message, and overflow the buffer.
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1),
		unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}))
	name, nameErr := unix.Getsockname(fd)
	if err = errors.Join(err, nameErr); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("set up a netfilter socket: %w", err)
	}
	return &socket{fd: fd, port: name.(*unix.SockaddrNetlink).Pid, in: make([]byte, datagramSize)}, nil
}

func (s *socket) close() error { return unix.Close(s.fd) }

// grow asks for a buffer size and returns what it got. A user namespace may not
// force one, and is held to the machine's limit.
func grow(fd, forced, plain, size int) int {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, plain, size) // the size is read back
	}
	got, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, plain)
	return got
}

// reserve returns the first of n fresh sequence numbers.
func (s *socket) reserve(n int) uint32 {
	if s.seq > math.MaxUint32-uint32(n) {
		s.seq = 0
	}
	s.seq += uint32(n)
	return s.seq - uint32(n) + 1
}

// exchange sends a datagram, and passes on every answer until none is left, so
// that none can be taken for the answer to a later one.
func (s *socket) exchange(request []byte, visit func(message)) error {
	if err := unix.Sendto(s.fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	var failure error
	for {
		n, err := unix.Read(s.fd, s.in)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return failure
		case errors.Is(err, unix.ENOBUFS):
			failure = err
		case err != nil:
			return err
		default:
			failure = errors.Join(failure, eachMessage(s.in[:n], visit))
		}
	}
}

// query is a request about our table.
type query struct {
	kind   int
	family model.Family
	dump   bool
	fill   func(*encoder) // adds attributes besides the table; may be nil
}

// errInterrupted means that the ruleset changed during a dump.
var errInterrupted = errors.New("the dump was interrupted")

// ask passes on the answers to q that are about our table.
func (s *socket) ask(q query, visit func(attributes)) error {
	var e encoder
	var flags uint16
	if q.dump {
		flags = unix.NLM_F_DUMP
	}
	seq := s.reserve(1)
	start := e.begin(messageType(q.kind), flags, seq, protoFamily[q.family], 0)
	e.string(attrTable, rule.TableName)
	if q.fill != nil {
		q.fill(&e)
	}
	e.end(start)

	var failure error
	done, interrupted := !q.dump, false
	err := s.exchange(e.buf, func(m message) {
		interrupted = interrupted || m.flags&unix.NLM_F_DUMP_INTR != 0
		switch {
		case m.seq != seq:
		case m.kind == unix.NLMSG_ERROR || m.kind == unix.NLMSG_DONE:
			done, failure = true, m.errno()
		case m.attributes().get(attrTable).string() == rule.TableName:
			visit(m.attributes())
		}
	})
	switch {
	case err != nil || failure != nil:
		return errors.Join(err, failure)
	case !done:
		return errTruncated
	case interrupted:
		return errInterrupted
	}
	return nil
}
