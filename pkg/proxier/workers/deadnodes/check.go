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

const (
	// A healthy suspect answers within headStart, and so costs no commit, witness or API request.
	headStart, spacing = 60 * time.Millisecond, 15 * time.Millisecond
	// With 30% of packets lost each way, all of suspectProbes fail twice in 100,000 checks.
	suspectProbes, witnessProbes = 16, 4
	// minSilence is how long a node must be silent to be dead. It is as long as can
	// be, if the node is to be set aside within 2 s, since a sudden delay looks the same.
	minSilence = 1300 * time.Millisecond
	// A probe waits minWindow, or three round trips of a node that is far away.
	minWindow, maxWindow = 650 * time.Millisecond, 6 * time.Second
	// After the window, a node gets a probe every tailSpacing until minSilence is over.
	tailSpacing = 100 * time.Millisecond
	// probedPods is how many of a node's pods the roll call probes. A check adds as many at random.
	probedPods = 3
)

// Any pod can fill the table. The kernel then drops some of our probes and not others.
var errTableFull = errors.New("the conntrack table is full")

// check is one look at a suspected node.
type check struct {
	*peer
	// These are copies, for use without the lock.
	cause     netip.Addr
	known     target
	others    []target
	roundTrip time.Duration
	witnesses func() []testimony
}

func (c check) window() time.Duration { return windowFor(c.roundTrip) }

func windowFor(roundTrip time.Duration) time.Duration {
	return min(max(3*roundTrip, minWindow), maxWindow)
}

// judge checks a node and, if it is dead, stays with it until it is back in use.
func (w *Worker) judge(ctx context.Context, c check) {
	began := time.Now()
	searching, s := newSearch(ctx)
	defer s.close()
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
		if err = w.hearing.Begin(searching); err == nil {
			w.running.Go(func() { c.witnesses() })
			e, err = w.gather(searching, c, began)
		}
	}
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		e = evidence{}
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
		"podsKnownToAnswer", probed, "clientsStillWaitingIn", e.missed, "witnesses", e.witnesses, "silentWitnesses", e.silentWitnesses, "err", err)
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

// knock probes a node where it is known to answer, a number of times.
func (c check) knock(ctx context.Context, times int, spacing, window time.Duration) (evidence, error) {
	a, err := liveness.Probe(ctx, slices.Repeat([]target{c.known}, times), spacing, window)
	if errors.Is(err, liveness.ErrSilent) {
		err = nil
	}
	return evidence{answer: a}, err
}

func describe(c check, e evidence) string {
	cause := "other nodes of its zone are dead"
	if c.cause.IsValid() {
		cause = fmt.Sprintf("endpoint %s left a client waiting", c.cause)
	}
	return fmt.Sprintf("%s, and the node did not answer at %s within %v, as it used to, while %d of %d control probes worked",
		cause, c.known.Addr(), max(c.window(), minSilence).Round(time.Millisecond), e.witnesses-e.silentWitnesses, e.witnesses)
}

// gather looks for any sign of life, while the witnesses show whether one could reach us.
func (w *Worker) gather(ctx context.Context, c check, since time.Time) (evidence, error) {
	e, err := w.seekLife(ctx, c, spacing, c.window(), suspectProbes)
	// The clock is not asked what is left: time in which the daemon did not run is no silence.
	if left := minSilence - headStart - c.window(); err == nil && !e.showsLife() && left > 0 {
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
		// A witness that could not be asked is no evidence.
		if t.node != c.name && (t.err == nil || errors.Is(t.err, liveness.ErrSilent)) {
			e.witnesses++
			if t.err != nil {
				e.silentWitnesses++
			}
			e.remoteWitness = e.remoteWitness || t.err == nil && t.node != w.Self()
		}
	}
	e.missed = w.stillMissed(c)
	return e, nil
}

// stillMissed looks again at the attempts that count against a node. One whose
// answer was only late, as from a busy server, shows that its pod was alive.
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

// confirmSilence follows probes that got no answer. It finds nothing, and returns no
// error, if no client has had a reply since a time, and our probes could get out.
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

// seekLife probes a node where it is known to answer, by turns with its other targets and its pods.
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

// testimony is the result of a witness's probe.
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
