package conntrack

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	statusSeenReply = 1 << 1 // IPS_SEEN_REPLY
	tcpSynSent      = 1      // TCP_CONNTRACK_SYN_SENT
)

var errMalformed = errors.New("malformed conntrack entry")

// flow is a conntrack entry.
type flow struct {
	protocol    model.Protocol
	destination netip.AddrPort // where the client sends
	target      netip.AddrPort // where the packets go: the source of replies
	unanswered  bool           // a TCP attempt that has had no reply

	// The kernel's own name for the entry. The tuple points into the message,
	// and includes a zone that applies to one direction only.
	tuple []byte
	zone  uint16
	id    uint32
}

// clone returns a flow that does not keep its message's buffer alive.
func (f flow) clone() flow {
	f.tuple = bytes.Clone(f.tuple)
	return f
}

// decodeFlow reads a ctnetlink message, from its nfgenmsg on, without
// allocating. A protocol that has no ports gets port zero.
func decodeFlow(msg []byte) (flow, error) {
	var top [nl.CTA_ZONE + 1][]byte
	if len(msg) < nl.SizeofNfgenmsg || !index(msg[nl.SizeofNfgenmsg:], top[:]) {
		return flow{}, errMalformed
	}
	original, originalOK := decodeTuple(top[nl.CTA_TUPLE_ORIG])
	reply, replyOK := decodeTuple(top[nl.CTA_TUPLE_REPLY])
	if !originalOK || !replyOK || len(top[nl.CTA_STATUS]) != 4 || len(top[nl.CTA_ID]) != 4 {
		return flow{}, errMalformed
	}
	// An established connection that conntrack picked up midway has had no
	// reply either, but is in another state.
	replied := binary.BigEndian.Uint32(top[nl.CTA_STATUS])&statusSeenReply != 0
	return flow{
		protocol:    original.protocol,
		destination: original.destination,
		target:      reply.source,
		unanswered:  !replied && synSent(top[nl.CTA_PROTOINFO]),
		tuple:       top[nl.CTA_TUPLE_ORIG],
		zone:        uint16OrZero(top[nl.CTA_ZONE]),
		id:          binary.BigEndian.Uint32(top[nl.CTA_ID]),
	}, nil
}

type tuple struct {
	protocol            model.Protocol
	source, destination netip.AddrPort
}

func decodeTuple(b []byte) (tuple, bool) {
	var (
		parts [nl.CTA_TUPLE_PROTO + 1][]byte
		ip    [nl.CTA_IP_V6_DST + 1][]byte
		proto [nl.CTA_PROTO_DST_PORT + 1][]byte
	)
	if !index(b, parts[:]) || !index(parts[nl.CTA_TUPLE_IP], ip[:]) ||
		!index(parts[nl.CTA_TUPLE_PROTO], proto[:]) || len(proto[nl.CTA_PROTO_NUM]) != 1 {
		return tuple{}, false
	}
	src, dst := ip[nl.CTA_IP_V4_SRC], ip[nl.CTA_IP_V4_DST]
	if src == nil {
		src, dst = ip[nl.CTA_IP_V6_SRC], ip[nl.CTA_IP_V6_DST]
	}
	source, sourceOK := netip.AddrFromSlice(src)
	destination, destinationOK := netip.AddrFromSlice(dst)
	return tuple{
		protocol:    model.Protocol(proto[nl.CTA_PROTO_NUM][0]),
		source:      netip.AddrPortFrom(source, uint16OrZero(proto[nl.CTA_PROTO_SRC_PORT])),
		destination: netip.AddrPortFrom(destination, uint16OrZero(proto[nl.CTA_PROTO_DST_PORT])),
	}, sourceOK && destinationOK
}

func synSent(protoinfo []byte) bool {
	var (
		info [nl.CTA_PROTOINFO_TCP + 1][]byte
		tcp  [nl.CTA_PROTOINFO_TCP_STATE + 1][]byte
	)
	return index(protoinfo, info[:]) && index(info[nl.CTA_PROTOINFO_TCP], tcp[:]) &&
		bytes.Equal(tcp[nl.CTA_PROTOINFO_TCP_STATE], []byte{tcpSynSent})
}

// index puts the payload of each netlink attribute in b at byType[its type], if
// there is such a place. It reports whether b is well formed.
func index(b []byte, byType [][]byte) bool {
	for len(b) >= unix.NLA_HDRLEN {
		length := int(binary.NativeEndian.Uint16(b))
		if length < unix.NLA_HDRLEN || length > len(b) {
			return false
		}
		if kind := int(binary.NativeEndian.Uint16(b[2:]) & nl.NLA_TYPE_MASK); kind < len(byType) {
			byType[kind] = b[unix.NLA_HDRLEN:length]
		}
		padded := (length + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
		b = b[min(padded, len(b)):]
	}
	return len(b) == 0
}

func uint16OrZero(b []byte) uint16 {
	if len(b) != 2 {
		return 0
	}
	return binary.BigEndian.Uint16(b)
}
