package conntrack

import (
	"bytes"
	"errors"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink/nl"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// From linux/netfilter/nf_conntrack_common.h and nf_conntrack_tcp.h.
const (
	statusSeenReply    = 1 << 1
	statusConfirmed    = 1 << 3
	statusDNAT         = 1 << 5
	statusFixedTimeout = 1 << 10
	statusOffloaded    = 1 << 14

	tcpUnacknowledged = 0x10 // IP_CT_TCP_FLAG_DATA_UNACKNOWLEDGED

	tcpSynSent, tcpSynReceived, tcpEstablished = 1, 2, 3
	tcpLastAck, tcpTimeWait, tcpClose          = 6, 7, 8
)

var errMalformed = errors.New("malformed conntrack entry")

// State is how far a flow has come. There is no state for a refused TCP attempt, because conntrack deletes the entry
// when it sees the reset. See nf_conntrack_tcp_packet in
// https://github.com/torvalds/linux/blob/master/net/netfilter/nf_conntrack_proto_tcp.c.
type State uint8

// The states of a flow.
const (
	// Open flows have had a reply, or are TCP connections picked up midway.
	Open State = iota
	// Unanswered flows have had no reply.
	Unanswered
	// HalfOpen is a TCP attempt whose reply the client has not acknowledged.
	HalfOpen
	// Closed is a TCP connection that has ended.
	Closed
)

// Flow is a conntrack entry. A protocol that has no ports gets port zero.
type Flow struct {
	Protocol model.Protocol
	State    State
	// Source and Destination are as the client sent them.
	Source, Destination netip.AddrPort
	// Target is where the packets go: Destination after DNAT.
	Target netip.AddrPort
	// ReplyTo is where replies go: Source after SNAT.
	ReplyTo netip.AddrPort
	// Timeout is how long the entry lasts without another packet, in whole seconds.
	Timeout time.Duration
	// ID tells the flow from an earlier or later one with the same addresses.
	ID uint32
	// Unacknowledged says that the client has sent TCP data or a FIN to which no ACK has come.
	// ReplyUnacknowledged says the same of the server.
	Unacknowledged, ReplyUnacknowledged bool
	// Offloaded flows are forwarded by a flowtable, past conntrack and all rules.
	Offloaded bool
	// Expiring flows have a fixed timeout, which packets do not extend. [Table.KeepReplies] makes such entries.
	Expiring bool

	// tuple and zone identify the entry in a request to the kernel. tuple is the original direction's, and points
	// into the received message. A zone that applies to that direction only is inside tuple, and not in zone.
	tuple netfilter.Attributes
	zone  uint16

	mark     uint32
	tcpState uint8
}

// Clone returns a flow that stays valid after the call that it was passed to.
func (f Flow) Clone() Flow {
	f.tuple = bytes.Clone(f.tuple)
	return f
}

// Zoned reports whether another program's rules have put the flow in a conntrack zone.
func (f Flow) Zoned() bool { return f.zone != 0 || f.tuple.Get(ctaTupleZone) != nil }

// decodeFlow does not allocate.
func decodeFlow(attributes netfilter.Attributes) (Flow, error) {
	var f Flow
	var status, id netfilter.Attributes
	for kind, value := range attributes.All() {
		switch kind {
		case nl.CTA_TUPLE_ORIG:
			f.tuple = value
			f.Protocol, f.Source, f.Destination = decodeTuple(value)
		case nl.CTA_TUPLE_REPLY:
			_, f.Target, f.ReplyTo = decodeTuple(value)
		case nl.CTA_STATUS:
			status = value
		case nl.CTA_ID:
			id = value
		case nl.CTA_PROTOINFO:
			f.decodeTCP(value.Get(nl.CTA_PROTOINFO_TCP))
		case nl.CTA_TIMEOUT:
			f.Timeout = time.Duration(value.Number()) * time.Second
		case nl.CTA_MARK:
			f.mark = uint32(value.Number())
		case nl.CTA_ZONE:
			f.zone = uint16(value.Number())
		}
	}
	if !f.Source.IsValid() || !f.Destination.IsValid() || !f.Target.IsValid() || len(status) != 4 || len(id) != 4 {
		return Flow{}, errMalformed
	}
	f.ID, f.Offloaded = uint32(id.Number()), status.Number()&statusOffloaded != 0
	f.Expiring = status.Number()&statusFixedTimeout != 0
	f.State = stateOf(f.Protocol, status.Number()&statusSeenReply != 0, f.tcpState)
	return f, nil
}

func (f *Flow) decodeTCP(info netfilter.Attributes) {
	for kind, value := range info.All() {
		switch {
		case len(value) == 0:
		case kind == nl.CTA_PROTOINFO_TCP_STATE:
			f.tcpState = value[0]
		case kind == nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL:
			f.Unacknowledged = value[0]&tcpUnacknowledged != 0
		case kind == nl.CTA_PROTOINFO_TCP_FLAGS_REPLY:
			f.ReplyUnacknowledged = value[0]&tcpUnacknowledged != 0
		}
	}
}

func stateOf(protocol model.Protocol, replied bool, tcpState uint8) State {
	switch {
	case !replied && (protocol != model.TCP || tcpState == tcpSynSent):
		return Unanswered
	case tcpState == tcpSynSent || tcpState == tcpSynReceived:
		return HalfOpen
	case tcpState == tcpLastAck || tcpState == tcpTimeWait || tcpState == tcpClose:
		return Closed
	}
	return Open
}

func decodeTuple(tuple netfilter.Attributes) (protocol model.Protocol, source, destination netip.AddrPort) {
	var from, to netip.Addr
	for kind, value := range tuple.Get(nl.CTA_TUPLE_IP).All() {
		switch kind {
		case nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC:
			from = value.Addr()
		case nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST:
			to = value.Addr()
		}
	}
	var fromPort, toPort uint16
	for kind, value := range tuple.Get(nl.CTA_TUPLE_PROTO).All() {
		switch kind {
		case nl.CTA_PROTO_NUM:
			protocol = model.Protocol(value.Number())
		case nl.CTA_PROTO_SRC_PORT:
			fromPort = uint16(value.Number())
		case nl.CTA_PROTO_DST_PORT:
			toPort = uint16(value.Number())
		}
	}
	return protocol, netip.AddrPortFrom(from, fromPort), netip.AddrPortFrom(to, toPort)
}
