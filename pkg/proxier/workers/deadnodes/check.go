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
)

const (
	// A healthy suspect answers within headStart, and so costs no commit, witness or API request.
	headStart, spacing = 60 * time.Millisecond, 15 * time.Millisecond
	// With 30% of packets lost each way, all of suspectProbes fail twice in 100,000 checks.
	suspectProbes, witnessProbes = 16, 4
	// probedPods is how many of a silent node's endpoints are probed. Their silence
	// means nothing, since a NetworkPolicy may drop probes, but an answer is proof of life.
	probedPods = 3

	// A dead node gets a new probe every returnPeriod. Earlier ones stay open for
	// returnWindow, in case it comes back farther away than it was.
	returnPeriod, returnWindow = 500 * time.Millisecond, 3 * time.Second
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
	c := o.count(all, w.Self(), suspects)

	var checks []check
	var silent []string
	witnesses := map[string]func() []testimony{}
	var askers []func() []testimony
	w.inspect(func(l *ledger, now time.Time) {
		for node, endpoint := range c.suspects {
			if !l.suspect(node, endpoint, now) {
				w.Metrics.NodesChecked(unknown.String(), 1)
			}
		}
		var more bool
		if checks, more = l.beginChecks(now); more {
			next = now
		}
		for _, c := range checks {
			if witnesses[c.zone] == nil {
				chosen := l.witnesses(c.zone)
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
	a, err := probe(ctx, []target{c.known, c.known}, headStart/2, headStart+2*c.roundTrip)
	e := evidence{answer: a}
	if errors.Is(err, errSilent) {
		w.inspect(func(_ *ledger, now time.Time) { c.refetch(now) })
		w.directory.Wake()
		defer w.hearing.end()
		if err = w.hearing.begin(ctx); err == nil {
			e, err = w.gather(ctx, c, witnesses, began)
		}
	}
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		e = evidence{}
	}
	var found finding
	w.update(func(l *ledger, now time.Time) {
		c.verdict = DeadNode{Node: c.name, Since: now, Evidence: describe(c, e)}
		found = l.conclude(c, e, now)
	})
	klog.V(2).InfoS("Checked a suspected node", "node", c.name, "endpoint", c.cause, "result", found, "err", err)
	w.Metrics.NodesChecked(found.String(), 1)
	if found == dead {
		w.triage.Wake() // the rest of its zone may be suspected now
		w.awaitReturn(ctx, c, began)
	}
	w.rollCall.Wake()
}

func describe(c check, e evidence) string {
	cause := "other nodes of its zone are dead"
	if c.cause.IsValid() {
		cause = fmt.Sprintf("endpoint %s left a client waiting", c.cause)
	}
	return fmt.Sprintf("%s, and the node did not answer at %s within %v, as it used to, while %d of %d control probes worked",
		cause, c.known.Addr(), c.window().Round(time.Millisecond), e.witnesses-e.silentWitnesses, e.witnesses)
}

// gather looks for any sign of life, while the witnesses show whether one could reach us.
func (w *Worker) gather(ctx context.Context, c check, witnesses func() []testimony, since time.Time) (evidence, error) {
	w.running.Go(func() { witnesses() })
	e, err := w.seekLife(ctx, c, since, spacing, c.window(), suspectProbes)
	if err != nil || e.finding() != unknown {
		return e, err
	}
	if entries, limit, err := host.ConntrackUse(); err == nil && limit > 0 && entries > limit-limit/20 {
		return e, errTableFull
	}
	for _, t := range witnesses() {
		// A witness that could not be asked is no evidence.
		if t.node != c.name && (t.err == nil || errors.Is(t.err, errSilent)) {
			e.witnesses++
			if t.err != nil {
				e.silentWitnesses++
			}
		}
	}
	return e, nil
}

// seekLife probes a node where it is known to answer, by turns with its other
// targets and its pods. It finds nothing if those are silent, and no client got a reply.
func (w *Worker) seekLife(
	ctx context.Context, c check, since time.Time, spacing, window time.Duration, turns int,
) (e evidence, err error) {
	var endpoints []netip.Addr
	w.inspect(func(*ledger, time.Time) { endpoints = c.endpoints })
	var pods []netip.Addr
	for _, i := range rand.Perm(len(endpoints))[:min(len(endpoints), probedPods)] {
		pods = append(pods, endpoints[i])
	}
	others := slices.Concat(c.others, targetsAt(pods, ping, healthPort))
	var targets []target
	for turn := range max(turns, len(others)) {
		if turn < turns {
			targets = append(targets, c.known)
		}
		if len(others) > 0 {
			targets = append(targets, others[turn%len(others)])
		}
	}

	a, err := probe(ctx, targets, spacing, window)
	switch {
	case errors.Is(err, errSilent):
		e.replied, err = w.anyReplied(endpoints, since)
	case err != nil:
	case a.from == c.known || slices.Contains(c.others, a.from):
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
			_, err := probe(ctx, slices.Repeat([]target{c.known}, witnessProbes), 2*spacing, c.window())
			all[i] = testimony{c.name, err}
		})
	}
	asking.Wait()
	return all
}

// awaitReturn ends a node's outage at its first sign of life, or after maxAside.
func (w *Worker) awaitReturn(ctx context.Context, c check, silentSince time.Time) {
	var probing sync.WaitGroup
	defer probing.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	end := func(e evidence, reason string) {
		w.update(func(l *ledger, now time.Time) {
			if ctx.Err() == nil && l.current(c.peer) {
				c.reason = reason
				if l.conclude(c, e, now) == unknown {
					c.forget(now)
				}
			}
			cancel()
		})
	}

	for round := 0; ctx.Err() == nil; round++ {
		probing.Go(func() {
			var e evidence
			if round%4 == 0 {
				e, _ = w.seekLife(ctx, c, silentSince, 2*spacing, returnWindow, 1)
			} else if a, err := probe(ctx, []target{c.known}, returnPeriod, returnPeriod); err == nil {
				e.answer = a
			}
			if e.finding() != unknown {
				end(e, "it answers again")
			}
		})
		_ = runner.Sleep(ctx, returnPeriod) // the loop's condition sees an early end

		var endpoints []netip.Addr
		var outage model.Outage
		var current, lapsed bool
		w.inspect(func(l *ledger, now time.Time) {
			endpoints, outage = c.endpoints, c.outage
			current, lapsed = l.current(c.peer), c.lapsed(now.Sub(silentSince))
		})
		switch replied, _ := w.anyReplied(endpoints, silentSince); {
		case !current:
			return
		case replied:
			end(evidence{replied: true}, "its endpoints answer again")
		case lapsed:
			end(evidence{}, fmt.Sprintf("after %v, the readiness of its pods is up to date", maxAside))
		case time.Since(silentSince) > longOutage && outage == model.ShortOutage:
			w.update(func(*ledger, time.Time) {
				if ctx.Err() == nil {
					c.outage = model.LongOutage
				}
			})
		}
	}
}
