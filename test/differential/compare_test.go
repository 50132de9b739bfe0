//go:build e2e

package differential

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	// A drop is believed after quickTimeout if both proxies agree on it. Any
	// disagreement is tried again with slowTimeout.
	quickTimeout, slowTimeout = 100 * time.Millisecond, 5 * time.Second

	// Pools are sampled until they agree. Each is reached by many paths, so a
	// few connections on each expose a wrong member.
	leastConnections = 4
	// With so many, one of seven members is missed with a chance below 1e-20.
	mostConnections = 300
)

// result is all that is compared of one connection.
type result struct {
	verdict     lab.Verdict
	pod         string
	port        uint16
	masqueraded bool
}

func (r result) String() string {
	switch {
	case r.verdict != lab.Answered:
		return string(r.verdict)
	case r.pod == decoy:
		return "untouched"
	case r.masqueraded:
		return fmt.Sprintf("%s:%d masqueraded", r.pod, r.port)
	}
	return fmt.Sprintf("%s:%d", r.pod, r.port)
}

func (r result) forwarded() bool { return r.verdict == lab.Answered && r.pod != decoy }

func (r result) blocked() bool { return r.verdict == lab.Dropped || r.verdict == lab.Rejected }

type results map[result]bool

func (rs results) String() string {
	var names []string
	for r := range rs {
		names = append(names, r.String())
	}
	slices.Sort(names)
	return "{" + strings.Join(names, ", ") + "}"
}

func (n *network) connect(p path, timeout time.Duration) result {
	from := n.sources[p.source]
	o := from.host.Send(lab.Probe{Protocol: p.port.Protocol, From: from.ip[p.family], To: n.address(p), Timeout: timeout})
	if o.Verdict == lab.Failed {
		n.t.Logf("%s, under %s: %v", n.describe(p), n.program, o)
	}
	if o.Pod == decoy {
		o.Port = 0
	}
	return result{asRejection(o.Verdict), o.Pod, o.Port, o.Masqueraded}
}

// compare returns an error unless nftproxy is right on a path. The result is
// one of those that it gave.
func (w *world) compare(p path) (result, error) {
	r, err := w.compareWithin(p, quickTimeout)
	if err != nil && r.verdict == lab.Dropped {
		return w.compareWithin(p, slowTimeout)
	}
	return r, err
}

// compareWithin gives up at the first drop, and then returns that as its result.
func (w *world) compareWithin(p path, timeout time.Duration) (result, error) {
	reference := p
	sticky := p.service.plain != nil
	if sticky {
		reference.service = p.service.plain
	}
	ours, theirs := results{}, results{}
	for n := 1; ; n++ {
		our := w.ours.connect(p, timeout)
		their := w.expected(reference, timeout)
		if w.excused(p, our, their) {
			return our, nil
		}
		ours[our], theirs[their] = true, true
		agree := maps.Equal(ours, theirs)
		if sticky && our.forwarded() {
			agree = len(ours) == 1 && theirs[our]
		}
		settled := !our.forwarded() || !their.forwarded()
		if agree && (settled || n >= leastConnections) {
			return our, nil
		}
		if settled || n == mostConnections {
			if their.verdict == lab.Dropped {
				our = their
			}
			return our, fmt.Errorf("nftproxy gave %v, want %v", ours, theirs)
		}
	}
}
