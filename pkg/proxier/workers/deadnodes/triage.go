package deadnodes

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

const (
	// minRecheck is the least time between two checks of a node.
	minRecheck = time.Second
	// maxWitnesses counts other nodes. This one is a witness too.
	maxWitnesses = 4
)

// checkSuspects begins the checks that are due.
func (w *Worker) checkSuspects(ctx context.Context) (rest time.Duration, next time.Time) {
	var began time.Time
	var o owners
	var heard complaints
	w.inspect(func(l *ledger, now time.Time) {
		began, o = now, l.owners
		heard, w.complaints = w.complaints, complaints{}
	})
	all := w.Slices()
	suspicions := o.suspicions(all, heard)

	var checks []check
	var silent []string
	witnesses := map[string]func() []testimony{}
	w.inspect(func(l *ledger, now time.Time) {
		for node, s := range suspicions {
			if !l.suspect(node, s, now) {
				w.Metrics.NodesChecked(unknown.String(), 1)
			}
		}
		checks, next = l.beginChecks(now)
		for i, c := range checks {
			if witnesses[c.zone] == nil {
				chosen := l.witnesses(c.zone, now)
				witnesses[c.zone] = sync.OnceValue(func() []testimony { return askWitnesses(ctx, chosen) })
			}
			checks[i].witnesses = witnesses[c.zone]
			silent = append(silent, c.name)
		}
	})
	w.noteEndpoints(o.endpointsOf(all, silent))
	for _, c := range checks {
		w.running.Go(func() { w.judge(ctx, c) })
	}
	return max(min(restFactor*time.Since(began), batchPause), batchPause*time.Duration(len(checks))/batchSize), next
}

// suspect reports false for a node that would be checked, but is not known to answer.
func (l *ledger) suspect(name string, suspicions []suspicion, now time.Time) bool {
	p := l.peers[name]
	if p == nil || name == l.self {
		return true
	}
	if !p.known.IsValid() && !p.checking {
		if now.Sub(p.checked) < l.pause(minRecheck) {
			return true
		}
		p.checked = now
		return false
	}
	for _, s := range suspicions {
		p.endpoint = s.addr
		p.noteMissed(s)
		if s.sticky {
			p.noteWaiting(s.addr)
		}
	}
	// A check follows even if it has to wait its turn. Otherwise one lost packet
	// would count against the node much later, when something else silences it.
	p.suspected = !p.checking
	return true
}

// dismiss drops what clients have held against a node.
func (p *peer) dismiss() { p.suspected, p.missed, p.waiting = false, nil, nil }

func (l *ledger) checkOf(p *peer) check {
	others := slices.DeleteFunc(l.targetsOf(p), func(t target) bool { return t == p.known })
	return check{peer: p, cause: p.endpoint, known: p.known, others: others, roundTrip: p.roundTrip}
}

// beginChecks starts with the nodes for which clients wait, and says when the next is due.
func (l *ledger) beginChecks(now time.Time) (checks []check, next time.Time) {
	var due []*peer
	for _, p := range l.peers {
		switch turn := p.checked.Add(l.pause(minRecheck)); {
		case !p.suspected:
		case !p.known.IsValid():
			p.dismiss()
		case !turn.After(now):
			due = append(due, p)
		case next.IsZero() || turn.Before(next):
			next = turn
		}
	}
	if len(due) > batchSize {
		next = now
	}
	slices.SortFunc(due, func(a, b *peer) int { return b.endpoint.Compare(a.endpoint) })
	for _, p := range due[:min(len(due), batchSize)] {
		p.suspected, p.checking, p.checked = false, true, now
		checks = append(checks, l.checkOf(p))
	}
	return checks, next
}

// witnesses picks at random, so that no node is the witness of all. Those outside
// the suspects' zone come first, as the whole of it may be dead. A node that has lately stopped
// answering is still one, or a firewall around all nodes would use up the witnesses against it.
func (l *ledger) witnesses(zone string, now time.Time) (witnesses []check) {
	var others []*peer
	for name, p := range l.peers {
		switch {
		case p.isDead:
		case !p.known.IsValid() && (name == l.self || now.Sub(p.lost) > 2*l.callPeriod()):
		case name == l.self:
			witnesses = append(witnesses, l.checkOf(p))
		default:
			others = append(others, p)
		}
	}
	rand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	rank := map[bool]int{true: 1}
	slices.SortStableFunc(others, func(a, b *peer) int { return cmp.Compare(rank[a.zone == zone], rank[b.zone == zone]) })
	for _, p := range others[:min(len(others), maxWitnesses)] {
		c := l.checkOf(p)
		c.known = cmp.Or(p.known, p.former)
		witnesses = append(witnesses, c)
	}
	return witnesses
}
