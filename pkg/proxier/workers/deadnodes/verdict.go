package deadnodes

import (
	"net/netip"
	"time"
)

// hasBystander reports whether a third node is in use, besides this one and a suspect.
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
	// Witnesses are known to answer, and show that probes work.
	witnesses, silentWitnesses int
	// remoteWitness says that another node answered. Our own answer crosses no network.
	remoteWitness bool
	// missed has the namespaces in which a client whose silence counts is still waiting.
	missed []string
}

func (e evidence) showsLife() bool { return e.answer.From.IsValid() || e.replied }

// finding is what evidence amounts to.
type finding uint8

const (
	unknown  finding = iota // the node or its pods are not known to answer, or the check could not be made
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

// conclude records the end of a check or of an outage, and returns the finding.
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
		// A new policy may be what keeps the client waiting, and it may deny probes too.
		p.callBy(p.called.Add(recallChecks * l.pause(minRecheck)))
	case e.showsLife(), p.isDead:
		p.forget(now) // it was silent where it should have answered, and yet is not dead
	}
	if found == vetoed {
		p.vetoed = now
	}
	p.checking, p.endpoints, p.isDead, p.abandoned = false, nil, false, nil
	p.dismiss()
	return found
}

// reliesOn reports whether an answer is one that a call would have accepted, from where the node is known.
func (p *peer) reliesOn(a answer) bool {
	return a.From == p.known && !a.Rejected && a.RoundTrip < callWindow
}

// provesDeath weighs a silence against what is known of the node by now.
func (l *ledger) provesDeath(c check, e evidence, now time.Time) bool {
	p := c.peer
	switch {
	case !l.current(p) || p.known != c.known:
		return false // what we knew of the node went out of date meanwhile
	case !e.remoteWitness && l.hasBystander(p):
		return false
	case !p.endpoint.IsValid() && l.firewalled(p.zone, now):
		return false
	}
	return p.podsFellSilent(e.missed)
}

// aside returns the nodes to set aside: the dead ones, unless most look dead. It also
// counts the other nodes that are known to answer.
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
