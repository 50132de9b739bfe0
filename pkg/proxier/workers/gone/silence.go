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
	// A pod must have ignored both kinds of probe. If a quarter of all packets is lost each way, the rounds from the
	// node all fail twice in a million times. Those inside a flow fail six times in 100,000, and so must the client's repeats.
	nodeRounds, flowRounds = 2, 8
	// bareSends is how often a client must be seen to send keepalives or probes of a closed window.
	// Its data counts at once: by then it has repeated that several times, whereas a bare segment may be the first in minutes.
	bareSends = 3
	// longestIdlePause between two readings of an idle flow leaves time to end it within 20 s of its client's first segment.
	longestIdlePause = 5 * time.Second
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

func (s *silence) restart(now time.Time) { s.since, s.nodeRounds, s.flowRounds = now, 0, 0 }

// note takes the result of a look for replies.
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
// https://github.com/torvalds/linux/blob/master/include/net/netfilter/nf_nat.h. To the pod, a masqueraded client
// has the node's address, so a NetworkPolicy that admits that client admits the node's probes too.
func (s *silence) needsFlowProbes() bool { return s.until.Sub(s.since) >= period+period/2 }

// endProbes takes the result of the round from the node.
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
	// The last round inside a flow has only just been sent.
	ignoredProbes := s.nodeRounds >= nodeRounds && s.flowRounds > flowRounds
	ignoredClient := f.waiting && f.ignoredAt.After(s.since) && s.until.Sub(f.ignoredAt) >= roundTrip
	return ignoredProbes && ignoredClient
}

// watched is a stranded flow.
//
// That it waits proves nothing, should a firewall drop all probes. A client whose pod is merely slow to read backs off
// to two minutes between segments, and gets an answer to each. So the client must be seen to send during the silence.
type watched struct {
	conntrack.Flow
	waiting bool
	readAt  time.Time
	// pause is the time until the next reading.
	pause time.Duration
	// expiresBy is the latest time at which the entry expires if no packet comes. Each packet puts that off.
	expiresBy time.Time
	// sends counts the readings that showed a new segment during the silence.
	sends int
	// ignoredAt is when those were enough.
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

// isDue allows for rounds that come a little early.
func (f *watched) isDue(now time.Time) bool { return now.Sub(f.readAt) >= f.pause-period/2 }

// update takes a reading. s is the pod's silence, or nil.
func (f *watched) update(r reading, s *silence) {
	// A client waits until the pod is heard. Conntrack would not show that, since a probe restarts its count of repeats.
	stillWaiting := s != nil && f.waiting && f.readAt.After(s.since)
	// What the client sends soon after the pod's last segment may be only the answer to that.
	unprompted := stillWaiting && f.readAt.Sub(s.since) >= roundTrip
	sent := r.before.Add(r.flow.Timeout).After(f.expiresBy)
	redialled := r.redialledAt.After(f.readAt)

	f.Flow, f.readAt = r.flow, r.before
	// The rules see no reply while a flow is offloaded. A flow in a zone cannot be probed.
	f.waiting = (r.waiting || stillWaiting || !r.redialledAt.IsZero()) && !f.Offloaded && !f.Zoned()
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
	// The kernel rounds the timeout down. Keeping the earlier bound lets short steps add up.
	if bound := r.after.Add(f.Timeout + time.Second); !unprompted || sent || bound.Before(f.expiresBy) {
		f.expiresBy = bound
	}
}
