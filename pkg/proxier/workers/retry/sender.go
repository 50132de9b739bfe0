package retry

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// promptOffset puts a prompt's number before the SYN, even if that carried data (TCP Fast Open). The client
// answers with a reset of that number. Were it the SYN's own, an ICMP error about the reset would end the connect.
const promptOffset = 1 << 14

// sender has raw sockets. The rules know its segments by their priority.
type sender struct {
	toClients, toRules model.PerFamily[int]
}

// Check says why this process cannot send the segments that retries take, or returns nil.
func Check() error {
	var s sender
	err := s.open()
	if err == nil {
		s.close()
	}
	return err
}

func (s *sender) open() (err error) {
	for family, domain := range [...]int{model.IPv4: unix.AF_INET, model.IPv6: unix.AF_INET6} {
		for priority, fd := range map[int]*int{ruleset.PromptPriority: &s.toClients[family], ruleset.InstructionPriority: &s.toRules[family]} {
			var openErr error
			// With IPPROTO_RAW the caller writes the IP header, and nothing is received.
			*fd, openErr = unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
			if openErr == nil {
				openErr = unix.SetsockoptInt(*fd, unix.SOL_SOCKET, unix.SO_PRIORITY, priority)
			}
			if openErr != nil && !errors.Is(openErr, unix.EAFNOSUPPORT) {
				err = fmt.Errorf("open a raw socket, which needs CAP_NET_RAW: %w", openErr)
			}
		}
	}
	if err != nil {
		s.close()
	}
	return err
}

func (s *sender) close() {
	for _, fd := range append(s.toClients[:], s.toRules[:]...) {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

// instruct has the rules send an attempt's next SYN to an endpoint.
func (s *sender) instruct(a attempt, c choice) { send(s.toRules, instruction(a, c)) }

// revoke undoes instruct.
func (s *sender) revoke(a attempt, c choice) {
	revocation := instruction(a, c)
	revocation.flags = flagACK | flagRST
	send(s.toRules, revocation)
}

func instruction(a attempt, c choice) segment {
	// The rules compare this field's bytes with a hash that is in the host's byte order.
	hash := big.Uint32(binary.NativeEndian.AppendUint32(nil, ruleset.FrontendHash(c.dialled)))
	return segment{from: c.dialled, to: c.endpoint, sequence: a.sequence, ack: hash}
}

// report tells the rules that the daemon is there.
func (s *sender) report(family model.Family) {
	self := netip.AddrPortFrom(model.Localhost[family], 0)
	send(s.toRules, segment{from: self, to: self})
}

func (s *sender) prompt(dialled netip.AddrPort, a attempt) {
	send(s.toClients, segment{from: dialled, to: a.client, ack: a.sequence - promptOffset, flags: flagACK})
}

func (s *sender) refuse(dialled netip.AddrPort, a attempt) {
	send(s.toClients, segment{from: dialled, to: a.client, ack: a.sequence + 1, flags: flagACK | flagRST})
}

// send ignores errors. The rules drop every instruction, which the kernel reports as one.
func send(sockets model.PerFamily[int], s segment) {
	addr := s.to.Addr()
	var to unix.Sockaddr = &unix.SockaddrInet6{Addr: addr.As16()}
	if addr.Is4() {
		to = &unix.SockaddrInet4{Addr: addr.As4()}
	}
	_ = unix.Sendto(sockets[model.FamilyOf(addr)], s.packet(), 0, to)
}
