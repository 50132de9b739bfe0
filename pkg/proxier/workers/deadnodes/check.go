package deadnodes

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/liveness"
)

// A check of a node that is near, and stays silent, has three steps:
//
//	0 to 60 ms     The head start: two probes go to where the node is known to answer. Most suspects are healthy
//	               and answer those, so they cost no change to the rules, no witness and no API request.
//	60 to 710 ms   The window: the rules note replies, the witnesses are asked, and a burst of probes goes to
//	               the node's addresses and ports and to some of its pods.
//	710 to 1300 ms The tail: single probes follow, in case the node has only paused.
const (
	// spacing separates the probes of the burst.
	headStart, spacing = 60 * time.Millisecond, 15 * time.Millisecond
	// The burst has suspectProbes for the known target. If a link loses 30% of packets each way,
	// all of them fail in 2 of 100,000 checks.
	suspectProbes, witnessProbes = 16, 4
	// minSilence is how long a node must be silent to be found dead. A sudden delay looks like silence, so
	// longer is safer. This is the longest that still sets a dead node aside within 2 s.
	minSilence = 1300 * time.Millisecond
	// The window is three of the node's round trips, within these bounds.
	minWindow, maxWindow = 650 * time.Millisecond, 6 * time.Second
	// tailSpacing separates the probes of the tail.
	tailSpacing = 100 * time.Millisecond
	// probedPods is how many of a node's pods a call probes. A check adds up to as many again, at random.
	probedPods = 3
)

// When the conntrack table is full, the kernel drops some of our probes and not others, so silence proves nothing.
// Any pod can fill the table.
var errTableFull = errors.New("the conntrack table is full")

// check is what the goroutine that examines a suspected node works with. The peer may be used only under the lock.
type check struct {
	*peer
	// These are copied from the peer, for use without the lock.
	cause     netip.Addr
	known     target
	others    []target // the node's targets besides known
	roundTrip time.Duration
	// witnesses probes them at its first call, and waits for the result. Checks that begin together in one zone share it.
	witnesses func() []testimony
}

func (c check) window() time.Duration { return windowFor(c.roundTrip) }

func windowFor(roundTrip time.Duration) time.Duration {
	return min(max(3*roundTrip, minWindow), maxWindow)
}

// judge checks a node. If the node is dead, it goes on probing, and returns only when the outage is over.
func (w *Worker) judge(ctx context.Context, c check) {
	began := time.Now()
	searching, s := newSearch(ctx)
	defer s.close()
	// The probes of the head start stay open for long, so that a node that is only far away is heard in the end.
	late := func() (evidence, error) { return c.knock(searching, 1, returnPeriod, lateWindow) }
	s.start(late)
	if runner.Sleep(searching, headStart/2) == nil {
		s.start(late)
	}
	var e evidence
	var err error
	if runner.Sleep(searching, headStart/2+2*c.roundTrip) == nil {
		w.inspect(func(_ *ledger, now time.Time) { c.refetch(now) })
		w.directory.Wake()
		defer w.hearing.End()
		err = w.hearing.Begin(searching)
		if err == nil {
			w.running.Go(func() { c.witnesses() })
			e, err = w.gather(searching, c, began)
		}
	}
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		e = evidence{} // a check that could not be made proves nothing
	}
	e = s.lifeOr(e)
	var found finding
	var probed int
	w.update(func(l *ledger, now time.Time) {
		probed = len(c.answeringPods())
		c.verdict = DeadNode{Node: c.name, Since: now, Evidence: describe(c, e)}
		found = l.conclude(c, e, now)
	})
	klog.V(2).InfoS("Checked a suspected node", "node", c.name, "endpoint", c.cause, "result", found, "took", time.Since(began),
		"podsKnownToAnswer", probed, "clientsStillWaitingIn", e.missed,
		"witnesses", e.witnesses, "silentWitnesses", e.silentWitnesses, "err", err)
	w.Metrics.NodesChecked(found.String(), 1)
	if found == dead {
		w.triage.Wake() // the rest of its zone may be suspected now
		reason := w.awaitReturn(searching, s, c, began)
		w.update(func(l *ledger, now time.Time) {
			if ctx.Err() == nil && l.current(c.peer) {
				c.reason = reason
				l.conclude(c, s.lifeOr(evidence{}), now)
			}
		})
	}
	w.rollCall.Wake()
}

// knock probes a node a number of times, only where it is known to answer. Silence is not an error.
func (c check) knock(ctx context.Context, times int, spacing, window time.Duration) (evidence, error) {
	a, err := liveness.Probe(ctx, slices.Repeat([]target{c.known}, times), spacing, window)
	if errors.Is(err, liveness.ErrSilent) {
		err = nil
	}
	return evidence{answer: a}, err
}

// describe words the evidence for the log, the event and the status.
func describe(c check, e evidence) string {
	cause := "other nodes of its zone are dead"
	if c.cause.IsValid() {
		cause = fmt.Sprintf("endpoint %s left a client waiting", c.cause)
	}
	return fmt.Sprintf("%s, and the node did not answer at %s within %v, as it used to, while %d of %d nodes probed for comparison answered",
		cause, c.known.Addr(), max(c.window(), minSilence).Round(time.Millisecond), e.witnesses-e.silentWitnesses, e.witnesses)
}

// gather makes the window and the tail of a check. If the node stays silent, it adds what the witnesses and
// the waiting clients show.
func (w *Worker) gather(ctx context.Context, c check, since time.Time) (evidence, error) {
	e, err := w.seekLife(ctx, c, spacing, c.window(), suspectProbes)
	// The tail's length is not taken from the clock. If the daemon was stalled, it sent no probes in that time.
	left := minSilence - headStart - c.window()
	if err == nil && !e.showsLife() && left > 0 {
		turns := 1 + left/tailSpacing
		e, err = c.knock(ctx, int(turns), max(left/turns, time.Millisecond), left)
	}
	if err == nil && !e.showsLife() {
		e, err = w.confirmSilence(c, since)
	}
	if err != nil || e.showsLife() {
		return e, err
	}
	for _, t := range c.witnesses() {
		// The suspect is no witness in its own check, and nor is a node to which we could not send a probe.
		switch {
		case t.node == c.name:
		case t.err == nil:
			e.witnesses++
			e.remoteWitness = e.remoteWitness || t.node != w.Self()
		case errors.Is(t.err, liveness.ErrSilent):
			e.witnesses++
			e.silentWitnesses++
		}
	}
	e.missed = w.stillMissed(c)
	return e, nil
}

// stillMissed looks up the connections that count against a node once more, and returns the namespaces of those that
// are still unanswered. The others had an answer that was only late, as from a busy server, and so prove nothing.
func (w *Worker) stillMissed(c check) (namespaces []string) {
	var missed map[string]attempt
	w.inspect(func(*ledger, time.Time) { missed = maps.Clone(c.missed) })
	var flows conntrack.Table
	defer flows.Close()
	for namespace, a := range missed {
		if flow, err := flows.Find(a.client, a.frontend); err == nil && flow.State == conntrack.Unanswered {
			namespaces = append(namespaces, namespace)
		}
	}
	return namespaces
}

// confirmSilence is called after probes that got no answer. It looks whether one of the node's endpoints has replied
// to a client since a time. It fails if the conntrack table is 95% full, since our probes may then have been dropped.
func (w *Worker) confirmSilence(c check, since time.Time) (e evidence, err error) {
	var endpoints []endpoint
	w.inspect(func(*ledger, time.Time) { endpoints = c.endpoints })
	for _, pod := range endpoints {
		e.replied, err = liveness.Replied(&w.reader, w.Table(), pod.addr, since)
		if e.replied || err != nil {
			return e, err
		}
	}
	if entries, limit, err := host.ConntrackUse(); err == nil && limit > 0 && entries > limit-limit/20 {
		return e, errTableFull
	}
	return e, nil
}

// seekLife probes a node where it is known to answer, once in each of some turns. In between it probes the node's
// other targets and some of its pods, each at least once.
func (w *Worker) seekLife(ctx context.Context, c check, spacing, window time.Duration, turns int) (e evidence, err error) {
	var endpoints, pods []endpoint
	w.inspect(func(*ledger, time.Time) { endpoints, pods = c.endpoints, c.answeringPods() })
	for _, i := range rand.Perm(len(endpoints))[:min(len(endpoints), probedPods)] {
		if !hasAddr(pods, endpoints[i].addr) {
			pods = append(pods, endpoints[i])
		}
	}
	others := slices.Concat(c.others, podTargets(pods))
	var targets []target
	for turn := range max(turns, len(others)) {
		if turn < turns {
			targets = append(targets, c.known)
		}
		if len(others) > 0 {
			targets = append(targets, others[turn%len(others)])
		}
	}

	a, err := liveness.Probe(ctx, targets, spacing, window)
	switch {
	case errors.Is(err, liveness.ErrSilent):
		err = nil
	case err != nil:
	case a.From == c.known || slices.Contains(c.others, a.From):
		e.answer = a
	default:
		e.replied = true
	}
	return e, err
}

// testimony is the result of probing a witness. The error is nil if it answered.
type testimony struct {
	node string
	err  error
}

func askWitnesses(ctx context.Context, witnesses []check) []testimony {
	all := make([]testimony, len(witnesses))
	var asking sync.WaitGroup
	for i, c := range witnesses {
		asking.Go(func() {
			_, err := liveness.Probe(ctx, slices.Repeat([]target{c.known}, witnessProbes), 2*spacing, c.window())
			all[i] = testimony{c.name, err}
		})
	}
	asking.Wait()
	return all
}
