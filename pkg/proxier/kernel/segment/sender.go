package segment

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Sender sends segments from any address.
type Sender struct{ sockets model.PerFamily[int] }

// Open returns a sender whose packets have an SO_PRIORITY, by which our rules recognise them. It skips a family that
// the kernel lacks.
func Open(priority int) (*Sender, error) {
	s := &Sender{model.PerFamily[int]{-1, -1}}
	for family, domain := range [...]int{model.IPv4: unix.AF_INET, model.IPv6: unix.AF_INET6} {
		// With IPPROTO_RAW the caller writes the IP header, and nothing is received.
		fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		if err == nil {
			s.sockets[family] = fd
			err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PRIORITY, priority)
		}
		if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
			s.Close()
			return nil, fmt.Errorf("open a raw socket, which needs CAP_NET_RAW: %w", err)
		}
	}
	return s, nil
}

// Close releases the sockets.
func (s *Sender) Close() {
	for _, fd := range s.sockets {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

// Send sends one segment. It ignores errors. The retry worker sends segments that our own output rule reads and drops,
// and the kernel reports that drop as an error. Callers must allow for lost segments anyway.
func (s *Sender) Send(segment Segment) {
	addr := segment.To.Addr()
	var to unix.Sockaddr = &unix.SockaddrInet6{Addr: addr.As16()}
	if addr.Is4() {
		to = &unix.SockaddrInet4{Addr: addr.As4()}
	}
	_ = unix.Sendto(s.sockets[model.FamilyOf(addr)], segment.packet(), 0, to)
}
