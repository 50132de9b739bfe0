package trace

import (
	"cmp"
	"time"
)

const (
	// maxSegments bounds what is remembered of one direction of a connection.
	maxSegments = 64
	// stuckAfter is how often a segment must have been sent, and not acknowledged, to count as stuck.
	stuckAfter = 3
	// A sender that repeats its last segment within probeTime is taken to send a tail loss probe (RFC 8985). A delayed
	// acknowledgement causes such a probe too, so it is no proof of a loss.
	probeTime = 100 * time.Millisecond
)

// streams holds what was seen of the traced TCP connections after their handshakes. It shows the faults that a
// handshake does not: retransmissions, and segments that are too large for some link. Each direction is filed under the
// addresses with which its packets entered the node, before NAT.
type streams map[ends]*stream

// stream is one direction of a connection.
type stream struct {
	// sent holds the first maxSegments segments that carry data, by sequence number.
	sent map[uint32]segment
	// acked is the highest acknowledgement that this direction has sent, which is about the other direction's data.
	// next is the sequence number after the highest data sent.
	acked, next uint32
	// bytes counts the data seen. A retransmission of a segment in sent does not add to it.
	bytes int
}

type segment struct {
	// size is that of the latest copy. A sender that has learnt a lower path MTU sends a smaller one.
	size, copies int
	first        time.Time
	// lost is set if the segment was retransmitted, and neither a tail loss probe nor a lower MTU explains that.
	lost bool
}

// after compares sequence numbers, which wrap.
func after(a, b uint32) bool { return int32(a-b) > 0 }

func (all streams) add(h header, now time.Time) {
	end := h.tag.sequence + uint32(h.size)
	s := all[h.ends()]
	if s == nil {
		s = &stream{sent: map[uint32]segment{}, acked: h.ack, next: end}
		all[h.ends()] = s
	}
	if after(h.ack, s.acked) {
		s.acked = h.ack
	}
	if after(end, s.next) {
		s.next = end
	}
	known, seen := s.sent[h.tag.sequence]
	if !seen {
		s.bytes += h.size
		known.first = now
	}
	// A TCP keep-alive may carry one old byte. It would look like a retransmission, so one-byte segments are left out.
	if h.size > 1 && (seen || len(s.sent) < maxSegments) {
		mayBeProbe := end == s.next && now.Sub(known.first) < probeTime
		lost := seen && h.size == known.size && !mayBeProbe
		s.sent[h.tag.sequence] = segment{size: h.size, copies: known.copies + 1, first: known.first, lost: known.lost || lost}
	}
}

// progress is how the data of one direction fared.
type progress struct {
	repeated bool
	// stuck is the size of the smallest segment that was never acknowledged in spite of repeats, or zero.
	stuck int
	// largest is the size of the largest that was acknowledged.
	largest int
}

// progress sums up the data of s. back is the opposite direction, which has the acknowledgements. Either may be nil.
func (s *stream) progress(back *stream) (p progress) {
	if s == nil {
		return p
	}
	for sequence, segment := range s.sent {
		p.repeated = p.repeated || segment.lost
		switch {
		case back != nil && after(back.acked, sequence):
			p.largest = max(p.largest, segment.size)
		case segment.copies >= stuckAfter:
			p.stuck = min(cmp.Or(p.stuck, segment.size), segment.size)
		}
	}
	return p
}

// exchange is how an answered connection went on.
type exchange struct {
	// ways has the client's data, and then the endpoint's.
	ways [2]progress
	// waiting is set if the client sent data and the endpoint sent none, or if the endpoint's data has a gap.
	waiting bool
}

func (all streams) exchange(c *connection) exchange {
	there, back := all[c.request.first.ends()], all[c.request.last.ends().reversed()]
	e := exchange{ways: [2]progress{there.progress(back), back.progress(there)}}
	e.waiting = there != nil && there.bytes > 0 && (back == nil || back.bytes == 0)
	if back != nil {
		// There is a gap if the endpoint's sequence numbers have advanced by more than the data that was seen.
		const synAndFIN = 2 // each takes a sequence number
		e.waiting = e.waiting || int(back.next-c.reply.first.tag.sequence) > back.bytes+synAndFIN
	}
	return e
}
