package gone

import (
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

const (
	// fatalSilence is how long an endpoint must have answered nobody.
	fatalSilence = 10 * time.Second
	// roundTrip is more than any client or pod takes to answer a segment.
	roundTrip = 2 * time.Second
	// silentRounds of probes all fail twice in a million times, if a quarter of all packets is lost each way.
	silentRounds = 2
	// longestGap between two looks at [ruleset.Answered] lets no reply expire unseen.
	longestGap = ruleset.AnsweredTimeout / 2
)

// isWaiting reports whether what the client sent last may call for an answer. Its ACKs, window updates and resets do not.
func isWaiting(f conntrack.Flow, timeouts *conntrack.Timeouts) bool {
	// Keepalives and probes of a closed window carry no data. Conntrack shortens the timeout when they repeat,
	// as it does for the pod's own unacknowledged data.
	repeating := timeouts.Repeating(f) && !f.ReplyUnacknowledged
	return f.State == conntrack.Open && (f.Unacknowledged || repeating)
}

// silence is what is known of an endpoint that clients are waiting for.
type silence struct {
	// Nothing was heard from it between since and until.
	since, until time.Time
	// probedAt is when the round of probes that is under way began.
	probedAt     time.Time
	silentRounds int
}

func newSilence(now time.Time) *silence { return &silence{since: now, until: now} }

// note takes the result of a look for replies.
func (s *silence) note(replied bool, now time.Time) {
	if replied || now.Sub(s.until) > longestGap {
		s.since, s.silentRounds = now, 0
	}
	s.until = now
}

// beginProbes reports whether a round is due. An endpoint that answers its clients gets none.
func (s *silence) beginProbes(now time.Time) bool {
	due := s.probedAt.IsZero() && now.Sub(s.since) >= roundTrip/2
	if due {
		s.probedAt = now
	}
	return due
}

func (s *silence) endProbes(silent bool, now time.Time) {
	switch {
	case !silent:
		s.since, s.silentRounds = now, 0
	case s.probedAt.After(s.since):
		s.silentRounds++
	}
	s.probedAt = time.Time{}
}

// condemns reports whether a flow is to be ended. s may be nil.
func (s *silence) condemns(f *watched) bool {
	return s != nil && s.until.Sub(s.since) >= fatalSilence && s.silentRounds >= silentRounds &&
		f.waiting && f.sentAt.After(s.since) && s.until.Sub(f.sentAt) >= roundTrip
}

// watched is a flow to an endpoint that has left.
//
// To be waiting is not enough to end it. A client whose pod is merely slow to read backs off to two minutes
// between segments, and gets an answer to each. So the client must be seen to send during the silence.
type watched struct {
	conntrack.Flow
	waiting bool
	readAt  time.Time
	// expiresBy is the latest time at which the entry expires if no packet comes. Each packet puts that off.
	expiresBy time.Time
	// sentAt is when the client was first seen to have sent into the silence.
	sentAt time.Time
}

// update takes a reading that was made between two times. s is the endpoint's silence, or nil.
func (f *watched) update(now conntrack.Flow, waiting bool, before, after time.Time, s *silence) {
	// What the client sends soon after the pod's last segment may be only the answer to that.
	unprompted := s != nil && f.waiting && f.readAt.Sub(s.since) >= roundTrip
	sent := before.Add(now.Timeout).After(f.expiresBy)
	f.Flow, f.waiting, f.readAt = now, waiting, before
	if !f.waiting {
		f.sentAt = time.Time{}
	} else if unprompted && sent && !f.sentAt.After(s.since) {
		f.sentAt = after
	}
	// The kernel rounds the timeout down. Keeping the earlier bound lets short steps add up.
	if bound := after.Add(now.Timeout + time.Second); !unprompted || sent || bound.Before(f.expiresBy) {
		f.expiresBy = bound
	}
}
