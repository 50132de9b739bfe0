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
	// An outage goes in rounds of returnPeriod, each with one probe that waits that long. The node may only be far
	// away, so every fourth round adds probes that wait for returnWindow, and every eighth one that waits for lateWindow.
	returnPeriod, returnWindow, lateWindow = 500 * time.Millisecond, 3 * time.Second, 10 * time.Second

	// UDP sessions and clients with affinity leave an endpoint once its node has been silent for
	// longOutage, and one of them has waited for that endpoint for waitingRounds.
	longOutage, waitingRounds = 5 * time.Second, 2

	// maxAside is the longest outage. The control plane marks a dead node's pods unready within a minute.
	// If they are still ready after twice that, its kubelet is probably alive, and we were wrong.
	maxAside = 2 * time.Minute
	// maxAsideWithoutAPI applies while the API server does not answer. It may have died with the node.
	maxAsideWithoutAPI = 10 * time.Minute
)

// awaitReturn keeps probing a dead node until its outage is over, and returns the reason for the end.
func (w *Worker) awaitReturn(ctx context.Context, s *search, c check, silentSince time.Time) (reason string) {
	// Silence is counted in rounds, and not by the clock. A daemon that was stalled, or could not send
	// probes, does not know whether the node was silent meanwhile.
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

// moveSessions is called after each round in which a dead node was silent. It notes which endpoints have UDP
// sessions waiting, and tells the proxier of those whose sessions are to move.
func (w *Worker) moveSessions(c check, silentRounds int) {
	var asked []netip.Addr
	// Look for datagrams only from shortly before sessions may move. Earlier ones may be from clients that have
	// since started new flows to other pods, and so do not show that a session waits.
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

// isLong reports whether the check and some silent rounds after it add up to longOutage.
func isLong(silentRounds int) bool {
	return minSilence+time.Duration(silentRounds)*returnPeriod >= longOutage
}

// noteWaiting records that a UDP session or a client with affinity waits for an endpoint.
func (p *peer) noteWaiting(addr netip.Addr) {
	if p.waiting == nil {
		p.waiting = map[netip.Addr]int{}
	}
	if _, noted := p.waiting[addr]; !noted {
		p.waiting[addr] = 0
	}
}

// noteSilentRound counts one more round of waiting, and takes the endpoints that were sent a datagram in it.
// It reports whether the sessions of any more endpoints are to move.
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
	return silence > maxAsideWithoutAPI || silence > maxAside && !p.fetchFailed
}
