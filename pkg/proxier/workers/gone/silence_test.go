package gone

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
)

// history is what happens on one flow, in seconds from the first look at it.
type history struct {
	flow         conntrack.Flow
	bare         bool      // conntrack shows repeats without data, until the first probe
	sends        []float64 // the client's segments
	replies      []float64 // the pod's, to any client
	redials      []float64 // the client's SYNs from the same port
	answersProbe bool
	stall        [2]int // the worker does not run between these
}

// endedAt plays two minutes of rounds, and returns the second in which the flow is ended, or zero.
func (h history) endedAt() int {
	start := time.Now()
	var f watched
	var s *silence
	for second := range 120 {
		if second > h.stall[0] && second < h.stall[1] {
			continue
		}
		now := start.Add(time.Duration(second) * time.Second)
		latest := func(times []float64) (last float64) {
			for _, at := range times {
				if at <= float64(second) {
					last = at
				}
			}
			return last
		}
		r := reading{flow: h.flow, before: now, after: now}
		r.flow.Timeout = time.Duration(300+latest(h.sends)-float64(second)) * time.Second
		r.waiting = isWaiting(r.flow, new(conntrack.Timeouts)) || h.bare && second < 2
		if at := latest(h.redials); at > 0 && float64(second)-at < 10 {
			r.redialledAt = start.Add(time.Duration(at * float64(time.Second)))
		}
		if f.isDue(now) {
			f.update(r, s)
		}
		if !f.waiting {
			s = nil
			continue
		}
		if s == nil {
			s = newSilence(now)
		}
		if !s.probedAt.IsZero() && now.Sub(s.probedAt) >= probeWindow {
			s.endProbes(!h.answersProbe, now)
		}
		s.note(slices.ContainsFunc(h.replies, func(at float64) bool {
			return at > s.since.Sub(start).Seconds() && at <= float64(second) && float64(second)-at < 10
		}), now)
		if s.needsFlowProbes() {
			s.flowRounds++
		}
		if s.needsNodeProbes() {
			s.probedAt = cmp.Or(s.probedAt, now)
		}
		if s.provesGone(&f) {
			return second
		}
	}
	return 0
}

func TestOnlyAClientThatSendsIntoSilenceLosesItsFlow(t *testing.T) {
	sending := conntrack.Flow{Unacknowledged: true}
	backoff := []float64{0.2, 0.6, 1.4, 3, 6.2, 12.6, 25.4, 51, 102.2}
	shifted := func(by float64) (times []float64) {
		for _, at := range backoff {
			times = append(times, at+by)
		}
		return times
	}
	for name, c := range map[string]struct {
		history
		want int
	}{
		"the pod is gone":                  {history{flow: sending, sends: backoff}, 10},
		"the client had backed off":        {history{flow: sending, sends: []float64{30}}, 32},
		"the pod goes later":               {history{flow: sending, sends: backoff, replies: []float64{5.5}}, 16},
		"the pod answers probes":           {history{flow: sending, sends: backoff, answersProbe: true}, 0},
		"the pod answers each rare resend": {history{flow: sending, sends: backoff, replies: shifted(0.9)}, 0},
		"the client only answers the pod":  {history{flow: sending, sends: shifted(1.5), replies: backoff}, 0},
		"the client sends no more":         {history{flow: sending}, 0},
		"the client owes an ACK":           {history{flow: conntrack.Flow{ReplyUnacknowledged: true}, sends: backoff}, 0},
		"keepalives go unanswered":         {history{bare: true, sends: []float64{3, 6, 9, 12}}, 11},
		"two window probes are lost":       {history{bare: true, sends: []float64{20, 60}}, 0},
		"an idle client dials again":       {history{redials: []float64{15.1, 16.1, 18.1, 22.1, 30.1, 46.1}}, 30},
		"the flow is offloaded":            {history{flow: conntrack.Flow{Unacknowledged: true, Offloaded: true}, sends: backoff}, 0},
		"a reply expires during a stall":   {history{flow: sending, sends: []float64{6.2}, replies: []float64{9.5}, stall: [2]int{9, 30}}, 0},
	} {
		if got := c.endedAt(); got != c.want {
			t.Errorf("%s: ended at %d s, want %d", name, got, c.want)
		}
	}
}
