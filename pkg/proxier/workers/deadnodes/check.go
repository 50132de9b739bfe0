package deadnodes

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/liveness"
)

const (
	// A healthy suspect answers within headStart, and so costs no commit, witness or API request.
	headStart, spacing = 60 * time.Millisecond, 15 * time.Millisecond
	// With 30% of packets lost each way, all of suspectProbes fail twice in 100,000 checks.
	suspectProbes, witnessProbes = 16, 4
	// After the window, a node gets a probe every tailSpacing until minSilence is over.
	tailSpacing = 100 * time.Millisecond
	// probedPods is how many of a node's pods the roll call probes. A check adds as many at random.
	probedPods = 3

	// A dead node gets a new probe every returnPeriod. Some stay open for returnWindow and
	// a few for lateWindow, as do the first of a check, in case the node is only far away.
	returnPeriod, returnWindow, lateWindow = 500 * time.Millisecond, 3 * time.Second, 10 * time.Second
)

// Any pod can fill the table. The kernel then drops some of our probes and not others.
var errTableFull = errors.New("the conntrack table is full")

// checkSuspects begins the checks that are due.
func (w *Worker) checkSuspects(ctx context.Context) (rest time.Duration, next time.Time) {
	var began time.Time
	var o owners
	var suspects map[netip.Addr]bool
	w.inspect(func(l *ledger, now time.Time) {
		began, o = now, l.owners
		suspects, w.suspects = w.suspects, map[netip.Addr]bool{}
	})
	all := w.Slices()
	suspicions := o.suspicions(all, suspects)

	var checks []check
	var silent []string
	witnesses := map[string]func() []testimony{}
	var askers []func() []testimony
	w.inspect(func(l *ledger, now time.Time) {
		for node, s := range suspicions {
			if !l.suspect(node, s, now) {
				w.Metrics.NodesChecked(unknown.String(), 1)
			}
		}
		var more bool
		if checks, more = l.beginChecks(now); more {
			next = now
		}
		for _, c := range checks {
			if witnesses[c.zone] == nil {
				chosen := l.witnesses(c.zone, now)
				witnesses[c.zone] = sync.OnceValue(func() []testimony { return askWitnesses(ctx, chosen) })
			}
			silent, askers = append(silent, c.name), append(askers, witnesses[c.zone])
		}
	})
	w.noteEndpoints(o.endpointsOf(all, silent))
	for i, c := range checks {
		w.running.Go(func() { w.judge(ctx, c, askers[i]) })
	}
	return max(min(restFactor*time.Since(began), batchPause), batchPause*time.Duration(len(checks))/batchSize), next
}

// judge checks a node and, if it is dead, stays with it until it is back in use.
func (w *Worker) judge(ctx context.Context, c check, witnesses func() []testimony) {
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
			w.running.Go(func() { witnesses() })
			e, err = w.gather(searching, c, witnesses, began)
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
	w.update(func(l *ledger, now time.Time) {
		c.verdict = DeadNode{Node: c.name, Since: now, Evidence: describe(c, e)}
		found = l.conclude(c, e, now)
	})
	klog.V(2).InfoS("Checked a suspected node", "node", c.name, "endpoint", c.cause, "result", found, "err", err)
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
func (w *Worker) gather(ctx context.Context, c check, witnesses func() []testimony, since time.Time) (evidence, error) {
	e, err := w.seekLife(ctx, c, spacing, c.window(), suspectProbes)
	if left := minSilence - time.Since(since); err == nil && !e.showsLife() && left > 0 {
		turns := 1 + left/tailSpacing
		e, err = c.knock(ctx, int(turns), max(left/turns, time.Millisecond), left)
	}
	if err == nil && !e.showsLife() {
		e, err = w.confirmSilence(c, since)
	}
	if err != nil || e.showsLife() {
		return e, err
	}
	for _, t := range witnesses() {
		// A witness that could not be asked is no evidence.
		if t.node != c.name && (t.err == nil || errors.Is(t.err, liveness.ErrSilent)) {
			e.witnesses++
			if t.err != nil {
				e.silentWitnesses++
			}
			e.remoteWitness = e.remoteWitness || t.err == nil && t.node != w.Self()
		}
	}
	return e, nil
}

// confirmSilence follows probes that got no answer. It finds nothing, and returns no
// error, if no client has had a reply since a time, and our probes could get out.
func (w *Worker) confirmSilence(c check, since time.Time) (e evidence, err error) {
	var endpoints []endpoint
	w.inspect(func(*ledger, time.Time) { endpoints = c.endpoints })
	if e.replied, err = w.anyReplied(endpoints, since); e.replied || err != nil {
		return e, err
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
		if !slices.ContainsFunc(pods, func(pod endpoint) bool { return sameAddr(pod, endpoints[i]) }) {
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

// awaitReturn keeps probing a dead node until its outage is over, and says why it is.
func (w *Worker) awaitReturn(ctx context.Context, s *search, c check, silentSince time.Time) (reason string) {
	// Rounds are counted instead of seconds: a proxy that was stalled, or could not
	// probe, has not seen the node silent meanwhile.
	for round, silentRounds := 0, 0; ctx.Err() == nil; round++ {
		if round%4 == 0 {
			s.start(func() (evidence, error) { return w.seekLife(ctx, c, 2*spacing, returnWindow, 1) })
		}
		if round%8 == 2 {
			s.start(func() (evidence, error) { return c.knock(ctx, 1, returnPeriod, lateWindow) })
		}
		e, probeErr := c.knock(ctx, 1, returnPeriod, returnPeriod)
		s.note(e)
		e, err := w.confirmSilence(c, silentSince)
		s.note(e)
		silent := errors.Join(probeErr, err, ctx.Err()) == nil
		if silent {
			silentRounds++
		}

		var over, long bool
		w.inspect(func(l *ledger, now time.Time) {
			over, long = !l.current(c.peer) || c.lapsed(now.Sub(silentSince)), c.turnsLong(silentRounds)
		})
		if silent && long {
			w.update(func(*ledger, time.Time) { c.outage = model.LongOutage })
		}
		if over {
			return fmt.Sprintf("after %v, the API server still has its pods in service", time.Since(silentSince).Round(time.Minute))
		}
	}
	if s.lifeOr(evidence{}).replied {
		return "its endpoints answer again"
	}
	return "it answers again"
}

// anyReplied reports whether one of the endpoints has replied to a client since a time.
func (w *Worker) anyReplied(endpoints []endpoint, since time.Time) (bool, error) {
	for _, e := range endpoints {
		if replied, err := liveness.Replied(&w.reader, w.Table(), e.addr, since); replied || err != nil {
			return replied, err
		}
	}
	return false, nil
}
