package deadnodes

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

const (
	// A dead node gets a new probe every returnPeriod. Some stay open for returnWindow and
	// a few for lateWindow, as do the first of a check, in case the node is only far away.
	returnPeriod, returnWindow, lateWindow = 500 * time.Millisecond, 3 * time.Second, 10 * time.Second

	// UDP sessions and sticky clients leave an endpoint once its node has been
	// silent for longOutage, and one of them has waited for waitingRounds.
	longOutage, waitingRounds = 5 * time.Second, 2

	// maxAside ends a finding that the control plane has not confirmed. It needs
	// under a minute to take a dead node's pods out of service.
	maxAside = 2 * time.Minute
	// maxAsideUnheard takes its place while the API server does not answer, which may have died too.
	maxAsideUnheard = 10 * time.Minute
)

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
		if errors.Join(probeErr, err, ctx.Err()) == nil {
			silentRounds++
			w.moveSessions(c, silentRounds)
		}

		var over bool
		w.inspect(func(l *ledger, now time.Time) { over = !l.current(c.peer) || c.lapsed(now.Sub(silentSince)) })
		if over {
			return fmt.Sprintf("after %v, the API server still has its pods in service", time.Since(silentSince).Round(time.Minute))
		}
	}
	if s.lifeOr(evidence{}).replied {
		return "its endpoints answer again"
	}
	return "it answers again"
}

// moveSessions follows each round in which a dead node was silent.
func (w *Worker) moveSessions(c check, silentRounds int) {
	var asked []netip.Addr
	// Earlier datagrams may be those of new flows, which have gone elsewhere since.
	if isLong(silentRounds + waitingRounds) {
		asked = w.askedEndpoints(c)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if c.noteSilentRound(silentRounds, asked) {
		w.publish()
	}
}

// askedEndpoints returns the endpoints of a node that have just been sent a datagram.
func (w *Worker) askedEndpoints(c check) (asked []netip.Addr) {
	var endpoints []endpoint
	w.inspect(func(*ledger, time.Time) { endpoints = c.endpoints })
	for _, e := range endpoints {
		if left, err := w.reader.TimeLeft(w.Table(), ruleset.Asked, e.addr); err == nil && left > 0 {
			asked = append(asked, e.addr)
		}
	}
	return asked
}

func isLong(silentRounds int) bool {
	return minSilence+time.Duration(silentRounds)*returnPeriod >= longOutage
}

// noteWaiting records that a session waits for an endpoint.
func (p *peer) noteWaiting(addr netip.Addr) {
	if p.waiting == nil {
		p.waiting = map[netip.Addr]int{}
	}
	if _, noted := p.waiting[addr]; !noted {
		p.waiting[addr] = 0
	}
}

// noteSilentRound reports whether the sessions of any more endpoints are to move.
func (p *peer) noteSilentRound(silentRounds int, asked []netip.Addr) (moved bool) {
	for addr := range p.waiting {
		p.waiting[addr]++
		if p.waiting[addr] >= waitingRounds && isLong(silentRounds) && !p.abandoned[addr] {
			p.abandoned[addr], moved = true, true
		}
	}
	for _, addr := range asked {
		p.noteWaiting(addr)
	}
	return moved
}

// lapsed reports whether the control plane has had time to confirm a death, and has not.
func (p *peer) lapsed(silence time.Duration) bool {
	return silence > maxAsideUnheard || silence > maxAside && !p.unheard
}
