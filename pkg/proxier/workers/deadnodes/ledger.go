package deadnodes

import (
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// pausePerNode times the size of the cluster separates two checks of a node.
	// So all daemons together check one 500 times a second at most.
	pausePerNode = 2 * time.Millisecond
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
	podlessCalls    int // in a row, which no pod answered

	suspected bool
	endpoint  netip.Addr // that left a client waiting; invalid if only its zone is the suspect
	checking  bool       // which lasts for as long as it is dead
	checked   time.Time
	endpoints []endpoint // while checking; never modified

	// These gather from when it is suspected until that check, or the outage after it, is over.
	missed  map[string]attempt // by namespace: see noteMissed
	waiting map[netip.Addr]int // endpoints that have left a session waiting, and for how many silent rounds

	isDead    bool
	abandoned map[netip.Addr]bool // endpoints whose sessions move
	verdict   DeadNode
	reason    string // why the last outage ended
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
