package trace

import (
	"cmp"
	"time"
)

const (
	// maxSegments bounds what is remembered of one direction of a connection.
	maxSegments = 64
	// stuckAfter is how often a segment must have been sent in vain.
	stuckAfter = 3
	// A sender repeats its last segment sooner than this only as a tail loss probe (RFC 8985),
	// which a delayed acknowledgement brings about as well as a loss.
	probeTime = 100 * time.Millisecond
)

// streams holds what was seen of TCP connections after their handshakes.
type streams map[ends]*stream

// stream is one direction of a connection.
type stream struct {
	// sent has the first segments with data, by their sequence numbers.
	sent map[uint32]segment
	// acked is the highest acknowledgement, and next the sequence number after the highest data.
	acked, next uint32
	bytes       int
}

type segment struct {
	// size is that of the latest copy, which is smaller once the sender has learnt the MTU.
	size, copies int
	first        time.Time
	// lost is set if a copy was sent that only a loss explains.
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
	// A keep-alive may have one byte, and is always a repeat.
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

// progress takes the stream that has the acknowledgements. Either may be nil.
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
	// waiting is set if the client's data drew none in return, or some of that is missing.
	waiting bool
}

func (all streams) exchange(c *connection) exchange {
	there, back := all[c.request.first.ends()], all[c.request.last.ends().reversed()]
	e := exchange{ways: [2]progress{there.progress(back), back.progress(there)}}
	e.waiting = there != nil && there.bytes > 0 && (back == nil || back.bytes == 0)
	if back != nil {
		const synAndFIN = 2 // each takes a sequence number
		e.waiting = e.waiting || int(back.next-c.reply.first.tag.sequence) > back.bytes+synAndFIN
	}
	return e
}
