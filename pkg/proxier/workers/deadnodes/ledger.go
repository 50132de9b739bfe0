package deadnodes

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// A node is checked at most once in minRecheck, or in pausePerNode times the
	// size of the cluster. So all nodes together check one 500 times a second at most.
	minRecheck, pausePerNode = time.Second, 2 * time.Millisecond

	// longOutage is the silence after which UDP sessions and sticky clients move.
	longOutage = 5 * time.Second
	// maxAside ends a finding that the control plane has not confirmed. It needs
	// under a minute to take a dead node's pods out of service.
	maxAside = 2 * time.Minute

	// A probe waits minWindow, or three round trips of a node that is far away.
	minWindow, maxWindow = 650 * time.Millisecond, 6 * time.Second
	// maxWitnesses counts other nodes. This one is a witness too.
	maxWitnesses = 4

	// Once zoneOutage nodes of a zone are dead, the others are checked without waiting
	// for a client to try each, unless they have been within sweepAfter.
	zoneOutage, sweepAfter = 3, 5 * time.Second

	// censusPeriod is the most time for which changes can go without a census.
	censusPeriod = 30 * time.Second
	// forgetAfter is how long the addresses of a node with no endpoints are kept.
	forgetAfter = time.Hour
)

// ledger holds what is known of each node, and decides which to fetch, call, check and set aside.
type ledger struct {
	self     string
	peers    map[string]*peer
	size     int // the peers that have addresses
	owners   owners
	captured captures
	counted  time.Time // the last census

	listed, newAPIServer bool
	listAt               time.Time
	listFailures         int
	apiServers           []netip.Addr
}

// peer is one node, which may be this one.
type peer struct {
	name       string
	active     bool // it has endpoints
	lastActive time.Time

	// From its Node. fetchAt is zero unless a request is planned.
	ips, addresses   []netip.Addr
	zone             string
	fetched, fetchAt time.Time
	fetchFailures    int

	// known is where it answers when alive. Without that it is never set aside.
	known               target
	roundTrip           time.Duration
	calling             bool
	callAt, firstMissed time.Time
	missedCalls         int

	suspected bool
	endpoint  netip.Addr // that left a client waiting; invalid if its zone is the suspect
	checking  bool       // which lasts for as long as it is dead
	checked   time.Time
	endpoints []netip.Addr // while checking; never modified

	outage  model.Outage
	verdict DeadNode
	reason  string // why the last outage ended
}

func newLedger() *ledger {
	return &ledger{peers: map[string]*peer{}, captured: captures{map[model.Name][]target{}, map[target]int{}}}
}

// pause separates actions that every daemon of the cluster may take at once.
func (l *ledger) pause(least time.Duration) time.Duration {
	return max(least, time.Duration(l.size)*pausePerNode)
}

func (l *ledger) backOff(failures int) time.Duration {
	return min(time.Second<<min(failures-1, 20), l.callPeriod())
}

// renew starts afresh with a node, which may be another machine from now on.
// Whoever still probes the old peer changes only that, and so nothing.
func (l *ledger) renew(p *peer, reason string, now time.Time) *peer {
	p.reason = reason
	fresh := &peer{
		name: p.name, active: p.active, lastActive: p.lastActive,
		ips: p.ips, addresses: p.addresses, zone: p.zone, fetched: p.fetched, callAt: now,
	}
	l.peers[p.name] = fresh
	return fresh
}

func (l *ledger) current(p *peer) bool { return l.peers[p.name] == p }

func (p *peer) forget(now time.Time) { p.known, p.callAt, p.missedCalls = target{}, now, 0 }

func (l *ledger) answered(p *peer, a answer, now time.Time) {
	p.callAt, p.missedCalls = now.Add(l.callPeriod()), 0
	if a.roundTrip > 2*p.roundTrip+headStart {
		p.callAt = now.Add(minRecheck) // a passing delay must not slow its checks for long
	}
	p.known, p.roundTrip = a.from, a.roundTrip
}

func (l *ledger) censusDue(now time.Time) bool { return now.Sub(l.counted) > censusPeriod }

func (l *ledger) namesNewNode(all []*model.EndpointSlice) bool {
	for node := range l.owners.locate(all) {
		if p := l.peers[node]; p == nil || !p.active {
			return true
		}
	}
	return false
}

func (l *ledger) takeCensus(self string, c census, now time.Time) {
	l.self, l.counted = self, now
	for name := range c.nodes {
		if l.peers[name] == nil {
			l.peers[name] = &peer{name: name}
		}
		p := l.peers[name]
		if !p.active && len(p.ips) == 0 {
			p.fetchAt = now
		}
		p.active, p.lastActive = true, now
	}
	for name, p := range l.peers {
		switch {
		case c.nodes[name]:
		case len(p.ips) == 0 || now.Sub(p.lastActive) > forgetAfter && !p.active:
			delete(l.peers, name)
		case p.active:
			fresh := l.renew(p, "it has no endpoint in service any more", now)
			fresh.active, fresh.lastActive = false, now
		}
	}
	l.indexOwners()

	// Where no API server is on a Node, as with a managed control plane, a new one will not be.
	placed := func(addr netip.Addr) bool { return l.owners[addr] != "" }
	isNew := func(addr netip.Addr) bool { return !placed(addr) && !slices.Contains(l.apiServers, addr) }
	if slices.ContainsFunc(c.apiServers, isNew) && (!l.listed || slices.ContainsFunc(c.apiServers, placed)) {
		l.newAPIServer = true
	}
	l.apiServers = c.apiServers
}

// lapsed reports whether the control plane has had time to confirm a death, and has not.
// It has not had its say if the Node cannot be fetched: the API server may have died too.
func (p *peer) lapsed(silence time.Duration) bool { return silence > maxAside && p.fetchFailures == 0 }

func (l *ledger) silentNodes() (names []string) {
	for name, p := range l.peers {
		if p.checking {
			names = append(names, name)
		}
	}
	return names
}

func (l *ledger) noteEndpoints(byNode map[string][]netip.Addr, now time.Time) {
	for name, endpoints := range byNode {
		p := l.peers[name]
		if p == nil || !p.checking {
			continue
		}
		if p.outage != model.NoOutage && !slices.Equal(p.endpoints, endpoints) {
			p.fetchAt = now // new pods suggest a new machine
		}
		p.endpoints = endpoints
	}
}

// suspect reports false for a node that would be checked, but is not known to answer.
func (l *ledger) suspect(name string, endpoint netip.Addr, now time.Time) bool {
	p := l.peers[name]
	if p == nil || name == l.self || p.checking || now.Sub(p.checked) < l.pause(minRecheck) {
		return true // a client that goes on waiting is sampled again
	}
	if !p.known.IsValid() {
		p.checked = now
		return false
	}
	p.suspected, p.endpoint = true, endpoint
	return true
}

// check is one look at a suspected node.
type check struct {
	*peer
	// These are copies, for use without the lock.
	cause     netip.Addr
	known     target
	others    []target
	roundTrip time.Duration
}

func (c check) window() time.Duration { return min(max(3*c.roundTrip, minWindow), maxWindow) }

func (l *ledger) checkOf(p *peer) check {
	others := slices.DeleteFunc(l.targetsOf(p), func(t target) bool { return t == p.known })
	return check{peer: p, cause: p.endpoint, known: p.known, others: others, roundTrip: p.roundTrip}
}

// beginChecks starts with the nodes for which clients wait, and reports whether any are left.
func (l *ledger) beginChecks(now time.Time) (checks []check, more bool) {
	var due []*peer
	for _, p := range l.peers {
		if p.suspected = p.suspected && p.known.IsValid(); p.suspected {
			due = append(due, p)
		}
	}
	slices.SortFunc(due, func(a, b *peer) int { return b.endpoint.Compare(a.endpoint) })
	for _, p := range due[:min(len(due), batchSize)] {
		p.suspected, p.checking, p.checked = false, true, now
		checks = append(checks, l.checkOf(p))
	}
	return checks, len(due) > batchSize
}

// witnesses picks at random, so that no node is the witness of all. Those outside
// the suspects' zone come first, as the whole of it may be dead.
func (l *ledger) witnesses(zone string) (witnesses []check) {
	var others []*peer
	for name, p := range l.peers {
		switch {
		case !p.known.IsValid() || p.outage != model.NoOutage:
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
		witnesses = append(witnesses, l.checkOf(p))
	}
	return witnesses
}

// evidence is what one check of a suspected node found.
type evidence struct {
	// answer is the node's own, if it gave any.
	answer answer
	// replied says that one of its endpoints answered, to us or to a client.
	replied bool
	// Witnesses are known to answer, and show that probes work.
	witnesses, silentWitnesses int
}

// finding is what evidence amounts to.
type finding uint8

const (
	unknown  finding = iota // the node is not known to answer, or the check could not be made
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
	case e.answer.from.IsValid():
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
	if found == dead && (!l.current(p) || p.known != c.known) {
		found = unknown // what we knew of the node went out of date meanwhile
	}
	switch {
	case found == dead:
		p.outage = model.ShortOutage
		l.sweep(p.zone, now)
		return dead
	case found == vetoed, e.answer.rejected:
		p.forget(now) // it lives, so its silence means nothing until it answers a call
	case found == alive && p.outage == model.NoOutage && e.answer.from == p.known:
		l.answered(p, e.answer, now)
	case found == alive:
		// The answer may be a poor measure: it came late, or where the node is not known to answer.
		p.callAt = now
	}
	p.checking, p.endpoints, p.outage = false, nil, model.NoOutage
	return found
}

// sweep suspects the rest of a zone in which several nodes are dead.
func (l *ledger) sweep(zone string, now time.Time) {
	var rest []*peer
	silent := 0
	for name, p := range l.peers {
		switch {
		case p.zone != zone || name == l.self:
		case p.outage != model.NoOutage:
			silent++
		case !p.checking && !p.suspected && now.Sub(p.checked) > l.pause(sweepAfter):
			rest = append(rest, p)
		}
	}
	if silent < zoneOutage {
		return
	}
	for _, p := range rest {
		p.suspected, p.endpoint = true, netip.Addr{}
	}
}

// aside returns the nodes to set aside: the dead ones, unless most look dead. It also
// counts the other nodes that are known to answer.
func (l *ledger) aside() (nodes map[string]*peer, known int) {
	nodes = map[string]*peer{}
	for name, p := range l.peers {
		if p.outage != model.NoOutage {
			nodes[name] = p
		}
		if name != l.self && (p.known.IsValid() || p.outage != model.NoOutage) {
			known++
		}
	}
	if isMost(len(nodes), known+1) {
		return nil, known
	}
	return nodes, known
}
