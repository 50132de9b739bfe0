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
	// maxWitnesses is how many other nodes a check probes for comparison. This node is probed as well.
	maxWitnesses = 4
)

// checkSuspects is the triage task. It finds the nodes of the sampler's complaints, and begins the checks that are due.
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
	var inCheck []string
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
			inCheck = append(inCheck, c.name)
		}
	})
	w.noteEndpoints(o.endpointsOf(all, inCheck))
	for _, c := range checks {
		w.running.Go(func() { w.judge(ctx, c) })
	}
	afterWalk := min(restFactor*time.Since(began), batchPause)
	afterChecks := batchPause * time.Duration(len(checks)) / batchSize
	return max(afterWalk, afterChecks), next
}

// suspect records that endpoints of a node have left clients waiting, and asks for a check. It returns false if a
// check is due but cannot be made, since the node is not known to answer. The caller counts that in the metric.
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
		p.cause = s.addr
		p.noteMissed(s)
		if s.sticky {
			p.noteWaiting(s.addr)
		}
	}
	// Ask for a check even if the node has just had one. Only the end of a check clears what was noted above, so
	// one lost packet would otherwise still count against the node much later, when a firewall silences it.
	p.suspected = !p.checking
	return true
}

// dismiss clears the suspicion of a node, and the record of the clients that waited for it.
func (p *peer) dismiss() { p.suspected, p.missed, p.waiting = false, nil, nil }

func (l *ledger) checkOf(p *peer) check {
	others := slices.DeleteFunc(l.targetsOf(p), func(t target) bool { return t == p.known })
	return check{peer: p, cause: p.cause, known: p.known, others: others, roundTrip: p.roundTrip}
}

// beginChecks begins up to batchSize of the checks that are due, and says when the next is. Nodes for which
// clients wait go before those that are suspected only for their zone, whose cause is invalid and so sorts lowest.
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
	slices.SortFunc(due, func(a, b *peer) int { return b.cause.Compare(a.cause) })
	for _, p := range due[:min(len(due), batchSize)] {
		p.suspected, p.checking, p.checked = false, true, now
		checks = append(checks, l.checkOf(p))
	}
	return checks, next
}

// witnesses picks the nodes to probe for comparison with the suspects of a zone. It picks at random, so that the
// daemons do not all probe the same ones. Nodes of other zones come first, since the whole zone may be dead.
//
// A node that has lately gone back to unknown is still picked, and probed where it used to answer. Behind a new
// firewall around most nodes, those go to unknown one by one. If only the rest were witnesses, all witnesses would
// answer, and the last node behind the firewall would look like a lone death.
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
	rank := map[bool]int{false: 0, true: 1}
	slices.SortStableFunc(others, func(a, b *peer) int { return cmp.Compare(rank[a.zone == zone], rank[b.zone == zone]) })
	for _, p := range others[:min(len(others), maxWitnesses)] {
		c := l.checkOf(p)
		c.known = cmp.Or(p.known, p.former)
		witnesses = append(witnesses, c)
	}
	return witnesses
}
