package retry

import (
	"encoding/binary"
	"net/netip"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// promptOffset is how far before the SYN's sequence number a prompt acknowledges.
//
// The client answers a prompt with a reset that has the acknowledged number. That reset has no conntrack entry, so
// it leaves the node untranslated, and a router may answer it with an ICMP error. If the error quoted the SYN's own
// number, the client would give up connecting. The offset is large because the worker overestimates that number
// by the length of any data in the SYN (TCP Fast Open).
const promptOffset = 1 << 14

// sender makes the worker's segments. The rules tell the two kinds apart by their sockets' SO_PRIORITY.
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

// instruction is addressed to the chosen endpoint. Its sequence and acknowledgement numbers are the key of the choice.
func instruction(a attempt, c choice) segment.Segment {
	// The rules store this field as it is on the wire, and look it up by a hash in the host's byte order.
	hash := binary.BigEndian.Uint32(binary.NativeEndian.AppendUint32(nil, ruleset.FrontendHash(c.dialled)))
	return segment.Segment{From: c.dialled, To: c.endpoint, Sequence: a.sequence, Ack: hash}
}

// report tells the rules that the daemon is answering, so that they go on holding resets. An instruction does so too.
func (s *sender) report(family model.Family) {
	self := netip.AddrPortFrom(model.Localhost[family], 0)
	s.toRules.Send(segment.Segment{From: self, To: self})
}

// prompt makes a Linux client repeat its SYN at once.
func (s *sender) prompt(dialled netip.AddrPort, a attempt) {
	s.toClients.Send(segment.Segment{From: dialled, To: a.client, Ack: a.sequence - promptOffset, Flags: segment.ACK})
}

// refuse sends the client a reset in place of the one that the rules dropped.
func (s *sender) refuse(dialled netip.AddrPort, a attempt) {
	s.toClients.Send(segment.Segment{From: dialled, To: a.client, Ack: a.sequence + 1, Flags: segment.ACK | segment.RST})
}
