package deadnodes

import (
	"net/netip"
	"time"
)

// When a whole zone dies, it takes long until clients have tried each of its nodes. So once zoneOutage of them
// are dead, a sweep checks all the others. It skips those that were checked within the last sweepAfter.
const zoneOutage, sweepAfter = 3, 5 * time.Second

// firewalled reports whether a check has lately heard the pods of a node in a zone, but not the node itself.
// That suggests a new firewall, which may be what silences the zone's other nodes too.
func (l *ledger) firewalled(zone string, now time.Time) bool {
	for _, p := range l.peers {
		if p.zone == zone && now.Sub(p.vetoed) < maxAside {
			return true
		}
	}
	return false
}

// sweep suspects the rest of a zone if enough of its nodes are dead. Only those that left a client waiting count,
// so that one sweep cannot justify the next. Nodes without a zone are never swept.
func (l *ledger) sweep(zone string, now time.Time) {
	var rest []*peer
	failed := 0
	for name, p := range l.peers {
		switch {
		case p.zone != zone || name == l.self:
		case p.isDead && p.cause.IsValid():
			failed++
		case !p.checking && !p.suspected && now.Sub(p.checked) > l.pause(sweepAfter):
			rest = append(rest, p)
		}
	}
	if zone == "" || failed < zoneOutage || l.firewalled(zone, now) {
		return
	}
	for _, p := range rest {
		p.suspected, p.cause = true, netip.Addr{}
	}
}

// undoSweep ends the outages of the nodes in a zone that a sweep found dead, and for which no client has waited.
func (l *ledger) undoSweep(zone string, now time.Time) {
	for _, p := range l.peers {
		if p.zone == zone && p.isDead && !p.cause.IsValid() {
			p.forget(now)
			fresh := l.renew(p, "a firewall silences nodes of its zone", now)
			fresh.former, fresh.lost = p.former, p.lost
		}
	}
}
