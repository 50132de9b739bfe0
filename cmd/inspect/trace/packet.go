package trace

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/foreign"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	icmpUnreachable4, icmpUnreachable6 = 3, 1

	loopbackIndex = 1
)

// header is what the kernel reports of a packet.
type header struct {
	protocol            model.Protocol
	source, destination netip.AddrPort
	tag                 tag
	// flags and ack are from the TCP header, and size is the length of the TCP payload.
	flags uint8
	ack   uint32
	size  int
	// isError is set for an ICMP error. about is then the tag's label of the packet that caused the error.
	isError  bool
	about    uint32
	icmpCode uint8
}

// tag recognises a packet by header fields that NAT does not change. It is needed because the id in trace events is not
// stable. The kernel hashes it from the packet's buffer, flow hash and input interface, so it changes when a packet
// leaves a bridge or passes the loopback interface. See nft_trace_init in
// https://github.com/torvalds/linux/blob/master/net/netfilter/nf_tables_trace.c.
type tag struct {
	protocol model.Protocol
	label    uint32 // IPv4's identification, or IPv6's flow label
	sequence uint32 // TCP's
}

func labelOf(ip netfilter.Attributes) uint32 {
	if ip[0]>>4 == 4 {
		return uint32(ip[4:6].Number())
	}
	return uint32(ip[1:4].Number()) & 0xfffff
}

// decodeHeader reads the headers of a trace event. ip is the IP header, and rest is up to 20 bytes of what follows it.
func decodeHeader(ip, rest netfilter.Attributes) (h header, ok bool) {
	var from, to netip.Addr
	var length int // of what follows the IP header
	switch {
	case len(rest) < 8:
		return h, false
	case len(ip) >= 20 && ip[0]>>4 == 4:
		h.protocol, from, to = model.Protocol(ip[9]), ip[12:16].Addr(), ip[16:20].Addr()
		length = int(ip[2:4].Number()) - 4*int(ip[0]&0xf)
	case len(ip) >= 40:
		h.protocol, from, to = model.Protocol(ip[6]), ip[8:24].Addr(), ip[24:40].Addr()
		length = int(ip[4:6].Number())
	default:
		return h, false
	}
	h.tag = tag{protocol: h.protocol, label: labelOf(ip)}
	h.source = netip.AddrPortFrom(from, uint16(rest[0:2].Number()))
	h.destination = netip.AddrPortFrom(to, uint16(rest[2:4].Number()))
	switch {
	case len(rest) <= tcpFlagsOffset:
	case h.protocol == model.TCP:
		h.tag.sequence, h.ack = uint32(rest[4:8].Number()), uint32(rest[8:12].Number())
		h.flags, h.size = rest[tcpFlagsOffset], max(0, length-4*int(rest[12]>>4))
	case h.protocol == unix.IPPROTO_ICMP || h.protocol == unix.IPPROTO_ICMPV6:
		h.isError, h.about, h.icmpCode = true, labelOf(rest[8:]), rest[1]
	}
	return h, true
}

// step is a rule that matched a packet, or the end of a base chain.
type step struct {
	chain   foreign.Chain
	handle  uint64 // zero for a policy
	verdict int32
}

// packet is one packet's way through the node.
type packet struct {
	// first and last are its headers when it was first and last seen, that is, before and after NAT.
	first, last header
	// entered and reached are the first and the last checkpoint.
	entered, reached checkpoint
	// steps holds the rules that it matched, and the policies that it met, in tables other than trace tables.
	steps []step
	// translator is the step after which the destination changed, if there was one.
	translator step
	sincePoint int // the number of steps at the last checkpoint
	// inputIndex is that of the interface on which it came in.
	inputIndex int
	// invalid is set if conntrack found it invalid.
	invalid bool
}

func (p *packet) cameIn() string {
	if link, err := net.InterfaceByIndex(p.inputIndex); err == nil {
		return link.Name
	}
	return "INTERFACE"
}

// arrived reports whether the packet has left the node, or reached its sockets.
func (p *packet) arrived() bool { return p.reached == inputEnd || p.reached == postroutingEnd }

// recorder puts the kernel's trace events together into packets. The kernel sends every event to every listener, so the
// recorder also gets those of packets that another trace, or "nft monitor trace", has chosen. It ignores a packet that
// did not enter through its own table.
type recorder struct {
	table   string
	packets []*packet
	byID    map[uint64]*packet
	byTag   map[tag]*packet
	streams streams
}

func newRecorder(table string) *recorder {
	return &recorder{table: table, byID: map[uint64]*packet{}, byTag: map[tag]*packet{}, streams: streams{}}
}

func (r *recorder) record(m netfilter.Message) {
	event := m.Attributes()
	id := event.Get(unix.NFTA_TRACE_ID).Number()
	s := step{
		chain: foreign.Chain{
			Table: foreign.Table{Table: netfilter.Table{Proto: m.Proto(), Name: event.Get(unix.NFTA_TRACE_TABLE).String()}},
			Name:  event.Get(unix.NFTA_TRACE_CHAIN).String(),
		},
		handle:  event.Get(unix.NFTA_TRACE_RULE_HANDLE).Number(),
		verdict: int32(event.Get(unix.NFTA_TRACE_VERDICT, unix.NFTA_VERDICT_CODE).Number()),
	}
	isPolicy := event.Get(unix.NFTA_TRACE_TYPE).Number() == unix.NFT_TRACETYPE_POLICY
	if isPolicy {
		s.verdict = int32(event.Get(unix.NFTA_TRACE_POLICY).Number())
	}
	own, point := s.chain.Table.Name == r.table, checkpoint(s.chain.Name)

	// Only a packet's first event in each base chain has the headers. See packet_dumped in nft_trace_notify, in the
	// file that the comment on tag links to.
	h, hasHeader := decodeHeader(event.Get(unix.NFTA_TRACE_NETWORK_HEADER), event.Get(unix.NFTA_TRACE_TRANSPORT_HEADER))
	inputIndex := int(event.Get(unix.NFTA_TRACE_IIF).Number())
	if point == segmentChain {
		// A segment that comes in by the loopback interface was already reported at the output hook. Counting it again
		// would look like a retransmission.
		if own && hasHeader && inputIndex != loopbackIndex {
			r.streams.add(h, time.Now())
		}
		return
	}
	if hasHeader {
		enters := own && slices.Contains([]checkpoint{prerouting, output, requestsChain, clientsChain, sampleChain, invalidChain}, point)
		r.identify(id, h, enters, inputIndex == loopbackIndex)
	}
	p := r.byID[id]
	if p == nil {
		return
	}
	p.inputIndex = cmp.Or(p.inputIndex, inputIndex)
	p.invalid = p.invalid || own && point == invalidChain
	switch {
	case own && isPolicy:
		p.entered = cmp.Or(p.entered, point)
		p.reached, p.sincePoint = point, len(p.steps)
	case s.handle == 0 && !isPolicy: // the end of a regular chain
	case !strings.HasPrefix(s.chain.Table.Name, tablePrefix):
		p.steps = append(p.steps, s)
	}
}

// continues reports whether h can be the next header of p, which may be nil. DNAT and SNAT happen in different chains,
// so from one event to the next either the source or the destination stays the same.
func (p *packet) continues(h header) bool {
	return p != nil && !p.arrived() && p.last.tag == h.tag && (p.last.source == h.source || p.last.destination == h.destination)
}

// identify decides which packet an event with header h belongs to, and files that packet under the event's id. enters
// says that the event is from a chain in which our table starts to trace packets. looped says that the packet came in
// by the loopback interface.
//
// Neither the id nor the tag is enough alone: the kernel reuses ids, and datagrams of different flows can have the same
// tag. So the addresses must fit too.
func (r *recorder) identify(id uint64, h header, enters, looped bool) {
	var p *packet
	switch known, tagged := r.byID[id], r.byTag[h.tag]; {
	case enters && looped && tagged != nil && tagged.last == h:
		p = tagged
		p.reached = prerouting // the node sent it to itself, so it has not arrived yet
	case enters:
		p = &packet{first: h, last: h}
		r.packets = append(r.packets, p)
		r.byTag[h.tag] = p
	case known.continues(h):
		p = known
	case tagged.continues(h):
		p = tagged
	}
	if p == nil {
		delete(r.byID, id)
		return
	}
	if h.destination != p.last.destination && len(p.steps) > p.sincePoint {
		p.translator = p.steps[len(p.steps)-1]
	}
	r.byID[id], p.last = p, h
}

// ends are the addresses of one direction of a connection.
type ends struct {
	protocol model.Protocol
	from, to netip.AddrPort
}

func (h header) ends() ends { return ends{h.protocol, h.source, h.destination} }

func (e ends) reversed() ends { return ends{e.protocol, e.to, e.from} }

// connection is a request, and the first answer to it if there was one.
type connection struct {
	request, reply *packet
	// repeated is set if a SYN was sent again.
	repeated bool
}

// connections pairs each request with its first reply, or with an ICMP error about it. If a request was sent several
// times, the first copy stands for the connection.
func connections(packets []*packet, isRequest func(header) bool) (list []*connection) {
	asked, awaited := map[ends]*connection{}, map[ends]*connection{}
	for _, p := range packets {
		h := p.first
		key := h.ends()
		c := awaited[key]
		if h.isError {
			c = causeOf(h, list)
		}
		switch {
		case c != nil && c.reply == nil:
			c.reply = p
		case c != nil || p.invalid || !isRequest(h):
		case asked[key] != nil:
			earlier := asked[key]
			sameSYN := h.protocol == model.TCP && h.tag.sequence == earlier.request.first.tag.sequence
			earlier.repeated = earlier.repeated || sameSYN
		default:
			c = &connection{request: p}
			asked[key], awaited[p.last.ends().reversed()] = c, c
			list = append(list, c)
		}
	}
	return list
}

// causeOf returns the connection that an ICMP error is about, or nil.
func causeOf(h header, list []*connection) *connection {
	for _, c := range slices.Backward(list) {
		first, last := c.request.first, c.request.last
		toClient := h.destination.Addr() == first.source.Addr() || h.destination.Addr() == last.source.Addr()
		if c.reply == nil && toClient && first.tag.label == h.about {
			return c
		}
	}
	return nil
}
