package retry

import (
	"encoding/binary"
	"net/netip"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// promptOffset puts a prompt's number before the SYN, even if that carried data (TCP Fast Open). The client
// answers with a reset of that number. Were it the SYN's own, an ICMP error about the reset would end the connect.
const promptOffset = 1 << 14

// sender has raw sockets. The rules know its segments by their priority.
type sender struct {
	toClients, toRules *segment.Sender
}

// Check says why this process cannot send the segments that retries take, or returns nil.
// It tries once, so that a shortage of sockets during a reload cannot turn retries off.
var Check = sync.OnceValue(func() error {
	s, err := segment.Open(ruleset.InstructionPriority)
	if err == nil {
		s.Close()
	}
	return err
})

// instruct has the rules send an attempt's next SYN to an endpoint.
func (s *sender) instruct(a attempt, c choice) { s.toRules.Send(instruction(a, c)) }

// revoke undoes instruct.
func (s *sender) revoke(a attempt, c choice) {
	revocation := instruction(a, c)
	revocation.Flags = segment.ACK | segment.RST
	s.toRules.Send(revocation)
}

func instruction(a attempt, c choice) segment.Segment {
	// The rules compare this field's bytes with a hash that is in the host's byte order.
	hash := binary.BigEndian.Uint32(binary.NativeEndian.AppendUint32(nil, ruleset.FrontendHash(c.dialled)))
	return segment.Segment{From: c.dialled, To: c.endpoint, Sequence: a.sequence, Ack: hash}
}

// report tells the rules that the daemon is there.
func (s *sender) report(family model.Family) {
	self := netip.AddrPortFrom(model.Localhost[family], 0)
	s.toRules.Send(segment.Segment{From: self, To: self})
}

func (s *sender) prompt(dialled netip.AddrPort, a attempt) {
	s.toClients.Send(segment.Segment{From: dialled, To: a.client, Ack: a.sequence - promptOffset, Flags: segment.ACK})
}

func (s *sender) refuse(dialled netip.AddrPort, a attempt) {
	s.toClients.Send(segment.Segment{From: dialled, To: a.client, Ack: a.sequence + 1, Flags: segment.ACK | segment.RST})
}
