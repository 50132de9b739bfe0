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

	// minSilence is how long a node must be silent to be dead. It is as long as can
	// be, if the node is to be set aside within 2 s, since a sudden delay looks the same.
	minSilence = 1300 * time.Millisecond
	// longOutage is the silence after which UDP sessions and sticky clients move.
	longOutage = 5 * time.Second
	// maxAside ends a finding that the control plane has not confirmed. It needs
	// under a minute to take a dead node's pods out of service.
	maxAside = 2 * time.Minute
	// maxAsideUnheard takes its place while the API server does not answer, which may have died too.
	maxAsideUnheard = 10 * time.Minute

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
	chosen   chosenPods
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
	unheard          bool // the last request got no answer, not even "not found"
	awaited          bool // it has new pods, which wait for the request

	// known is where it answers when alive. Without that it is never set aside.
	known                       target
	roundTrip                   time.Duration
	calling                     bool
	called, callAt, firstMissed time.Time
	missedCalls                 int
	// former is what known was until lost, and vetoed when its pods last outlived it.
	former       target
	lost, vetoed time.Time

	// pods are probed by the roll call, and answering are those that answered. Neither is modified.
	pods, answering []endpoint
	podlessCalls    int                  // in a row, which no pod answered
	missed          map[string]time.Time // by namespace: see noteMissed

	suspected bool
	endpoint  netip.Addr // that left a client waiting; invalid if only its zone is the suspect
	checking  bool       // which lasts for as long as it is dead
	checked   time.Time
	endpoints []endpoint // while checking; never modified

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
		ips: p.ips, addresses: p.addresses, zone: p.zone, fetched: p.fetched, pods: p.pods, callAt: now,
	}
	l.peers[p.name] = fresh
	return fresh
}

func (l *ledger) current(p *peer) bool { return l.peers[p.name] == p }

// forget makes a node's silence mean nothing, until it answers a call.
func (p *peer) forget(now time.Time) {
	if p.known.IsValid() {
		p.former, p.lost = p.known, now
	}
	p.known, p.callAt, p.missedCalls = target{}, now, 0
}

func (p *peer) callBy(t time.Time) {
	if t.Before(p.callAt) {
		p.callAt = t
	}
}

func (p *peer) answered(a answer, now time.Time) {
	if a.RoundTrip > 2*p.roundTrip+headStart {
		p.callBy(now.Add(minRecheck)) // a passing delay must not slow its checks for long
	}
	p.known, p.roundTrip, p.missedCalls, p.vetoed = a.From, a.RoundTrip, 0, time.Time{}
}

func (l *ledger) censusDue(now time.Time) bool { return now.Sub(l.counted) > censusPeriod }

// outdatesCensus reports whether a Service now names a new node, or has lost a pod that is probed.
func (l *ledger) outdatesCensus(service model.Name, all []*model.EndpointSlice) bool {
	for node := range l.owners.locate(all) {
		if p := l.peers[node]; p == nil || !p.active {
			return true
		}
	}
	return l.owners.lostOne(l.chosen[service], all)
}

func (l *ledger) takeCensus(self string, c census, now time.Time) {
	l.self, l.counted, l.chosen = self, now, chosenPods{}
	for name, pods := range c.nodes {
		if l.peers[name] == nil {
			l.peers[name] = &peer{name: name}
		}
		p := l.peers[name]
		if !p.active && len(p.ips) == 0 {
			p.fetchAt = now
		}
		p.active, p.lastActive = true, now
		l.notePods(p, pods, now)
	}
	for name, p := range l.peers {
		switch _, counted := c.nodes[name]; {
		case counted:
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
func (p *peer) lapsed(silence time.Duration) bool {
	return silence > maxAsideUnheard || silence > maxAside && !p.unheard
}

// turnsLong reports whether a dead node has been seen silent for long enough to move its
// sessions. One that was only swept up with its zone has failed no client, and keeps them.
func (p *peer) turnsLong(silentRounds int) bool {
	return p.outage == model.ShortOutage && p.endpoint.IsValid() &&
		minSilence+time.Duration(silentRounds)*returnPeriod >= longOutage
}

func (l *ledger) silentNodes() (names []string) {
	for name, p := range l.peers {
		if p.checking {
			names = append(names, name)
		}
	}
	return names
}

func (l *ledger) noteEndpoints(byNode map[string][]endpoint, now time.Time) {
	for name, endpoints := range byNode {
		p := l.peers[name]
		if p == nil || !p.checking {
			continue
		}
		isNew := func(e endpoint) bool {
			_, had := slices.BinarySearchFunc(p.endpoints, e, byAddr)
			return !had
		}
		if p.endpoints != nil && slices.ContainsFunc(endpoints, isNew) {
			p.fetchAt, p.awaited = now, true // new pods suggest a new machine
		}
		p.endpoints = endpoints
	}
}

// suspect reports false for a node that would be checked, but is not known to answer.
func (l *ledger) suspect(name string, suspicions []suspicion, now time.Time) bool {
	p := l.peers[name]
	if p == nil || name == l.self {
		return true
	}
	for _, s := range suspicions {
		p.noteMissed(s, now)
		p.endpoint = s.addr
	}
	if p.checking || now.Sub(p.checked) < l.pause(minRecheck) {
		return true // a client that goes on waiting is sampled again
	}
	if !p.known.IsValid() {
		p.checked = now
		return false
	}
	p.suspected = true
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

func (c check) window() time.Duration { return windowFor(c.roundTrip) }

func windowFor(roundTrip time.Duration) time.Duration {
	return min(max(3*roundTrip, minWindow), maxWindow)
}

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
// the suspects' zone come first, as the whole of it may be dead. A node that has lately stopped
// answering is still one, or a firewall around all nodes would use up the witnesses against it.
func (l *ledger) witnesses(zone string, now time.Time) (witnesses []check) {
	var others []*peer
	for name, p := range l.peers {
		switch {
		case p.outage != model.NoOutage:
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

// hasBystander reports whether a third node is in use, besides this one and a suspect.
func (l *ledger) hasBystander(suspect *peer) bool {
	for name, p := range l.peers {
		if name != l.self && p != suspect && p.active && len(p.ips) > 0 && p.outage == model.NoOutage {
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
		p.outage = model.ShortOutage
		l.sweep(p.zone, now)
		return dead
	case found == alive && p.outage == model.NoOutage && p.reliesOn(e.answer):
		p.answered(e.answer, now)
		// A new policy may be what keeps the client waiting, and it may deny probes too.
		p.callBy(p.called.Add(recallChecks * l.pause(minRecheck)))
	case e.showsLife(), p.outage != model.NoOutage:
		p.forget(now) // it was silent where it should have answered, and yet is not dead
	}
	if e.showsLife() {
		p.missed = nil
	}
	if found == vetoed {
		p.vetoed = now
	}
	p.checking, p.endpoints, p.outage = false, nil, model.NoOutage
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
	return p.podsFellSilent(now)
}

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
		case p.outage != model.NoOutage && p.endpoint.IsValid():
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
		if p.zone == zone && p.outage != model.NoOutage && !p.endpoint.IsValid() {
			p.forget(now)
			fresh := l.renew(p, "a firewall silences nodes of its zone", now)
			fresh.former, fresh.lost = p.former, p.lost
		}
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
