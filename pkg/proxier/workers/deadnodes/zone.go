package deadnodes

import (
	"net/netip"
	"time"
)

// Once zoneOutage nodes of a zone are dead, the others are checked without waiting
// for a client to try each, unless they have been within sweepAfter.
const zoneOutage, sweepAfter = 3, 5 * time.Second

// firewalled reports whether a node of a zone has just fallen silent while its pods live.
// The same firewall may be what silences the others.
func (l *ledger) firewalled(zone string, now time.Time) bool {
	for _, p := range l.peers {
		if p.zone == zone && now.Sub(p.vetoed) < maxAside {
			return true
		}
	}
	return false
}

// sweep suspects the rest of a zone in which several nodes have failed clients.
// Nodes that have no zone are not known to share a fate.
func (l *ledger) sweep(zone string, now time.Time) {
	var rest []*peer
	failed := 0
	for name, p := range l.peers {
		switch {
		case p.zone != zone || name == l.self:
		case p.isDead && p.endpoint.IsValid():
			failed++
		case !p.checking && !p.suspected && now.Sub(p.checked) > l.pause(sweepAfter):
			rest = append(rest, p)
		}
	}
	if zone == "" || failed < zoneOutage || l.firewalled(zone, now) {
		return
	}
	for _, p := range rest {
		p.suspected, p.endpoint = true, netip.Addr{}
	}
}

// undoSweep takes back the nodes of a zone that were set aside without failing a client.
func (l *ledger) undoSweep(zone string, now time.Time) {
	for _, p := range l.peers {
		if p.zone == zone && p.isDead && !p.endpoint.IsValid() {
			p.forget(now)
			fresh := l.renew(p, "a firewall silences nodes of its zone", now)
			fresh.former, fresh.lost = p.former, p.lost
		}
	}
}
