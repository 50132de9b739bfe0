package deadnodes

import (
	"net/netip"
	"time"
)

// hasBystander reports whether a third node, besides this one and a suspect, has endpoints and is not dead.
func (l *ledger) hasBystander(suspect *peer) bool {
	for name, p := range l.peers {
		if name != l.self && p != suspect && p.active && len(p.ips) > 0 && !p.isDead {
			return true
		}
	}
	return false
}

// evidence is what one check of a suspected node found.
type evidence struct {
	// answer is the node's own, if it gave any.
	answer answer
	// replied says that one of its endpoints answered, to us or to a client.
	replied bool
	// witnesses counts the other nodes that were probed for comparison, including this one and the silent ones.
	witnesses, silentWitnesses int
	// remoteWitness says that a witness other than this node answered. This node answers itself even when it is cut off.
	remoteWitness bool
	// missed has the namespaces of the endpoints that still leave a client waiting: see [peer.noteMissed].
	missed []string
}

func (e evidence) showsLife() bool { return e.answer.From.IsValid() || e.replied }

// finding is the result of a check. Its name is the label of the metric that counts checks.
type finding uint8

const (
	unknown  finding = iota // no verdict: the node or its pods are not known to answer, or the check could not be made
	alive                   // the node answered
	vetoed                  // it did not, but its endpoints did
	isolated                // it is silent, and so are most others: the fault is here
	dead
)

func (f finding) String() string {
	return [...]string{"unknown", "alive", "vetoed", "isolated", "dead"}[f]
}

func (e evidence) finding() finding {
	switch {
	case e.answer.From.IsValid():
		return alive
	case e.replied:
		return vetoed
	case e.witnesses == 0:
		return unknown
	case isMost(1+e.silentWitnesses, 1+e.witnesses):
		return isolated
	}
	return dead
}

func isMost(some, all int) bool { return 2*some > all }

// conclude records the end of a check or of an outage, moves the node to its next state, and returns the finding.
func (l *ledger) conclude(c check, e evidence, now time.Time) finding {
	p, found := c.peer, e.finding()
	if found == dead && !l.provesDeath(c, e, now) {
		found = unknown
	}
	switch {
	case found == dead:
		p.isDead, p.abandoned = true, map[netip.Addr]bool{}
		l.sweep(p.zone, now)
		return dead
	case found == alive && !p.isDead && p.reliesOn(e.answer):
		p.answered(e.answer, now)
		// A new NetworkPolicy may be what keeps the client waiting, and it may deny our probes too. So call
		// the node soon, or we would go on believing that its pods answer them.
		p.callBy(p.called.Add(recallChecks * l.pause(minRecheck)))
	case e.showsLife(), p.isDead:
		// The node was silent where it used to answer, and yet may be alive. So its silence proves nothing
		// until it has answered a call again.
		p.forget(now)
	}
	if found == vetoed {
		p.vetoed = now
	}
	p.checking, p.endpoints, p.isDead, p.abandoned = false, nil, false, nil
	p.dismiss()
	return found
}

// reliesOn reports whether an answer keeps the node known. It must come from where the node is known
// to answer, and be one that a call would have accepted.
func (p *peer) reliesOn(a answer) bool {
	return a.From == p.known && !a.Rejected && a.RoundTrip < callWindow
}

// provesDeath reports whether a node is dead, given that it was silent and most witnesses were not.
func (l *ledger) provesDeath(c check, e evidence, now time.Time) bool {
	p := c.peer
	switch {
	case !l.current(p) || p.known != c.known:
		return false // what we knew of the node went out of date meanwhile
	case !e.remoteWitness && l.hasBystander(p):
		return false // no other node has shown that our own network works
	case !p.cause.IsValid() && l.firewalled(p.zone, now):
		return false // no client waits for it, and a firewall has silenced another node of its zone
	}
	return p.podsFellSilent(e.missed)
}

// aside returns the nodes to set aside, which are the dead ones. If most nodes look dead, the fault is more
// likely with this node, and it returns none. It also counts the nodes besides this one that are known or dead.
func (l *ledger) aside() (nodes map[string]*peer, known int) {
	nodes = map[string]*peer{}
	for name, p := range l.peers {
		if p.isDead {
			nodes[name] = p
		}
		if name != l.self && (p.known.IsValid() || p.isDead) {
			known++
		}
	}
	if isMost(len(nodes), known+1) {
		return nil, known
	}
	return nodes, known
}
