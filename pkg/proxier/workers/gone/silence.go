package gone

import (
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

const (
	// fatalSilence is how long a pod must have answered nobody.
	fatalSilence = 10 * time.Second
	// roundTrip is more than any client or pod takes to answer a segment.
	roundTrip = 2 * time.Second
	// A pod must have ignored this many rounds of each kind of probe. Suppose that it is alive, and a quarter of all
	// packets is lost each way. The rounds from the node then all fail twice in a million times, and those inside
	// flows six times in 100,000. The client's own retransmissions must go unanswered as well.
	nodeRounds, flowRounds = 2, 8
	// bareSends is how often a client must be seen to send segments without data: keepalives, or probes of a closed
	// window. Those can be minutes apart, so one that goes unanswered may simply be lost. Unacknowledged data
	// needs to be seen only once, since the client has by then retransmitted it several times.
	bareSends = 3
	// longestIdlePause is the most time between two readings of an idle flow. It leaves enough to end
	// the flow within 20 s of the client's first unanswered segment.
	longestIdlePause = 5 * time.Second
	// longestGap is the most time between two looks at [ruleset.Answered]. After more, a reply might have expired unseen.
	longestGap = ruleset.AnsweredTimeout / 2
)

// isWaiting reports whether what the client sent last may call for an answer. Its ACKs, window updates and resets do not.
func isWaiting(f conntrack.Flow, timeouts *conntrack.Timeouts) bool {
	// Keepalives and probes of a closed window carry no data, and show only in the entry's timeout, which conntrack
	// shortens when they repeat. It does the same when the pod's data is unacknowledged, but then the pod is the one waiting.
	// See nf_conntrack_tcp_packet in https://github.com/torvalds/linux/blob/master/net/netfilter/nf_conntrack_proto_tcp.c.
	repeating := timeouts.Repeating(f) && !f.ReplyUnacknowledged
	return f.State == conntrack.Open && (f.Unacknowledged || repeating)
}

// silence is what is known of a pod that clients are waiting for.
type silence struct {
	// Nothing was heard from it between since and until.
	since, until time.Time
	// probedAt is when the round of probes from the node began, if one is under way.
	probedAt time.Time
	// These count the rounds of probes that it has ignored.
	nodeRounds, flowRounds int
}

func newSilence(now time.Time) *silence { return &silence{since: now, until: now} }

func (s *silence) restart(now time.Time) {
	s.since = now
	s.nodeRounds, s.flowRounds = 0, 0
}

// note takes the result of a look at [ruleset.Answered].
func (s *silence) note(replied bool, now time.Time) {
	if replied || now.Sub(s.until) > longestGap {
		s.restart(now)
	}
	s.until = now
}

// needsNodeProbes is true from the first round in which the pod has answered no client.
func (s *silence) needsNodeProbes() bool { return s.until.Sub(s.since) >= period/2 }

// needsFlowProbes is true one round later, so a pod that answers the node gets no SYN inside its connections.
// Such a SYN can do harm. With multipath or policy routing it may leave by another interface than the client's
// segments, and if the connection is masqueraded, the kernel then deletes its conntrack entry. See nf_nat_oif_changed in
// https://github.com/torvalds/linux/blob/master/include/net/netfilter/nf_nat.h. A live pod is spared that: it sees a
// masqueraded client as the node, so it also answers the node's probes.
func (s *silence) needsFlowProbes() bool { return s.until.Sub(s.since) >= period+period/2 }

// endProbes takes the result of a round of probes from the node. A round that began before the
// pod was last heard does not count as ignored.
func (s *silence) endProbes(silent bool, now time.Time) {
	switch {
	case !silent:
		s.restart(now)
	case s.probedAt.After(s.since):
		s.nodeRounds++
	}
	s.probedAt = time.Time{}
}

// provesGone reports whether the pod is gone, by what one of its flows shows. s may be nil.
func (s *silence) provesGone(f *watched) bool {
	if s == nil || s.until.Sub(s.since) < fatalSilence {
		return false
	}
	// The last round inside flows has only just been sent, so it does not count.
	ignoredProbes := s.nodeRounds >= nodeRounds && s.flowRounds > flowRounds
	ignoredClient := f.waiting && f.ignoredAt.After(s.since) && s.until.Sub(f.ignoredAt) >= roundTrip
	return ignoredProbes && ignoredClient
}

// watched is a stranded flow.
//
// A waiting client and 10 s of silence are not enough to end it, since a firewall may drop all our probes. If a live
// pod is slow to read, its client probes the closed window as seldom as every two minutes, and the pod is silent in
// between. So the client must also be seen to send during the silence. Conntrack shows that only through the entry's
// timeout, which each segment starts anew.
type watched struct {
	conntrack.Flow
	// waiting says that the client is waiting for an answer from the pod.
	waiting bool
	readAt  time.Time
	// pause is the time until the next reading.
	pause time.Duration
	// expiresBy is the latest time at which the entry expires if no packet comes. Each packet puts that off.
	expiresBy time.Time
	// sends counts the readings that showed a new segment during the silence.
	sends int
	// ignoredAt is when the client had sent enough to show that the pod ignores it, or zero.
	ignoredAt time.Time
}

// reading is what the kernel said of a flow between two times.
type reading struct {
	flow          conntrack.Flow
	before, after time.Time
	waiting       bool
	// redialledAt is zero unless the pod is in [ruleset.Redialled].
	redialledAt time.Time
}

// isDue reports whether the flow should be read now. It allows for rounds that come a little early.
func (f *watched) isDue(now time.Time) bool { return now.Sub(f.readAt) >= f.pause-period/2 }

// update takes a reading. s is the pod's silence, or nil.
func (f *watched) update(r reading, s *silence) {
	// A client that was waiting still is, unless the pod has been heard since. The entry may not
	// show that, because our probes inside the flow restart conntrack's count of repeated segments.
	stillWaiting := s != nil && f.waiting && f.readAt.After(s.since)
	// What the client sends soon after the pod's last segment may be only the ACK of it, which needs no answer.
	unprompted := stillWaiting && f.readAt.Sub(s.since) >= roundTrip
	// If the entry now expires later than it could have, a segment has come since the last reading.
	sent := r.before.Add(r.flow.Timeout).After(f.expiresBy)
	redialled := r.redialledAt.After(f.readAt)

	f.Flow, f.readAt = r.flow, r.before
	// The rules see no reply on a flow that is offloaded to a flowtable, and a probe would miss an entry in a conntrack zone.
	observable := !f.Offloaded && !f.Zoned()
	f.waiting = observable && (r.waiting || stillWaiting || !r.redialledAt.IsZero())
	f.pause = min(f.pause+period, longestIdlePause)
	if f.waiting {
		f.pause = 0
	}

	switch {
	case !unprompted:
		f.sends, f.ignoredAt = 0, time.Time{}
	case (sent || redialled) && f.ignoredAt.IsZero():
		f.sends++
		if f.Unacknowledged || redialled || f.sends >= bareSends {
			f.ignoredAt = r.after
		}
	}
	// The kernel rounds the timeout down to whole seconds, so a segment that puts the expiry off by less than a
	// second may not show. Until one does show, the earliest bound is kept, so that such small steps add up.
	bound := r.after.Add(f.Timeout + time.Second)
	if !unprompted || sent || bound.Before(f.expiresBy) {
		f.expiresBy = bound
	}
}
