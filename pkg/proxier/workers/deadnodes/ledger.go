package deadnodes

import (
	"net/netip"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// pausePerNode times the size of the cluster is the least time between two checks of one node. Every daemon
	// may suspect the same node, and together they then check it at most 500 times a second.
	pausePerNode = 2 * time.Millisecond
	// Once the last census is older than censusPeriod, any change to a Service starts a new one.
	censusPeriod = 30 * time.Second
	// forgetAfter is how long the addresses of a node with no endpoints are kept.
	forgetAfter = time.Hour
)

// ledger holds what is known of each node, and decides which to fetch, call, check and set aside.
type ledger struct {
	self     string
	peers    map[string]*peer
	size     int // of the cluster: the number of peers that have addresses
	owners   owners
	chosen   chosenPods
	captured captures
	counted  time.Time // the last census

	listed       bool      // all Nodes have been listed at least once
	newAPIServer bool      // an API server has an address that may belong to a Node that we have not read
	listAt       time.Time // zero unless a list is planned
	listFailures int
	apiServers   []netip.Addr // as of the last census
}

// peer is one node, which may be this one. The package's comment describes its states.
type peer struct {
	name       string
	active     bool // it has endpoints
	lastActive time.Time

	// These come from its Node. ips has the first address of each family, which is probed, and addresses has all.
	ips, addresses []netip.Addr
	zone           string
	// fetchAt is zero unless a request for the Node is planned.
	fetched, fetchAt time.Time
	fetchFailures    int
	fetchFailed      bool // the API server did not answer the last request, not even with "not found"
	hasNewPods       bool // they appeared while it was silent, so the request for its Node is urgent

	// known is where the node answers when it is alive. It is invalid in the state unknown.
	known                       target
	roundTrip                   time.Duration
	calling                     bool
	called, callAt, firstMissed time.Time
	missedCalls                 int // in a row, since firstMissed
	// former is where the node used to answer, and lost is when it went back to unknown.
	former target
	lost   time.Time
	// vetoed is when a check last heard its pods but not the node. An answer from the node clears it.
	vetoed time.Time

	// Each call probes pods, and answering are those that answered the last one. The slices are only ever
	// replaced, so they can be read without the lock.
	pods, answering []endpoint
	podlessCalls    int // calls in a row that none of the pods answered

	suspected bool       // it waits for a check
	cause     netip.Addr // the endpoint that left a client waiting; invalid if it is suspected only for its zone
	checking  bool       // this stays set while it is dead
	checked   time.Time
	endpoints []endpoint // all of them, sorted, and only while checking; the slice is only ever replaced

	// These two are filled from the first suspicion until the check, or the outage that follows it, is over.
	// missed has one unanswered connection for each namespace: see [peer.noteMissed].
	missed map[string]attempt
	// waiting has the endpoints that have left a UDP session or a client with affinity waiting, and for how many rounds.
	waiting map[netip.Addr]int

	isDead    bool
	abandoned map[netip.Addr]bool // the endpoints that such sessions and clients are moved away from
	verdict   DeadNode
	reason    string // why the last outage ended
}

func newLedger() *ledger {
	return &ledger{peers: map[string]*peer{}, captured: captures{map[model.Name][]target{}, map[target]int{}}}
}

// pause returns the time to leave between two actions that every daemon of the cluster may take at once.
// It grows with the cluster, so that the daemons together do not swamp a node or the API server.
func (l *ledger) pause(least time.Duration) time.Duration {
	return max(least, time.Duration(l.size)*pausePerNode)
}

func (l *ledger) backOff(failures int) time.Duration {
	return min(time.Second<<min(failures-1, 20), l.callPeriod())
}

// renew replaces a peer by one in the state unknown, since what we learned may not hold any more. That ends any
// outage, for the given reason. A call or a check that is still running holds the old peer, so its result is ignored.
func (l *ledger) renew(p *peer, reason string, now time.Time) *peer {
	p.reason = reason
	fresh := &peer{
		name: p.name, active: p.active, lastActive: p.lastActive,
		ips: p.ips, addresses: p.addresses, zone: p.zone, fetched: p.fetched, pods: p.pods, callAt: now,
	}
	l.peers[p.name] = fresh
	return fresh
}

// current reports whether a peer is still the ledger's, and has not been renewed or deleted.
func (l *ledger) current(p *peer) bool { return l.peers[p.name] == p }

// forget puts a node in the state unknown, and asks for a call at once.
func (p *peer) forget(now time.Time) {
	if p.known.IsValid() {
		p.former, p.lost = p.known, now
	}
	p.known, p.callAt, p.missedCalls = target{}, now, 0
}

// callBy brings the next call forward to a time, unless it is due sooner.
func (p *peer) callBy(t time.Time) {
	if t.Before(p.callAt) {
		p.callAt = t
	}
}

// answered records where the node has answered, and how fast.
func (p *peer) answered(a answer, now time.Time) {
	if a.RoundTrip > 2*p.roundTrip+headStart {
		// Checks wait longer for a slow node. The delay may be a passing one, so measure it again soon.
		p.callBy(now.Add(minRecheck))
	}
	p.known, p.roundTrip, p.missedCalls, p.vetoed = a.From, a.RoundTrip, 0, time.Time{}
}

func (l *ledger) censusDue(now time.Time) bool { return now.Sub(l.counted) > censusPeriod }

// outdatesCensus reports whether a Service has an endpoint on a node that had none, or has lost a pod that calls probe.
func (l *ledger) outdatesCensus(service model.Name, all []*model.EndpointSlice) bool {
	for node := range l.owners.locate(all) {
		if p := l.peers[node]; p == nil || !p.active {
			return true
		}
	}
	return l.owners.lostOne(l.chosen[service], all)
}

// takeCensus adds the nodes that have gained endpoints, and retires those that have none left.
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

	// An API server's endpoint has no nodeName, so only a list of all Nodes can tell whose address it is. If no other
	// API server is on a Node, as with a managed control plane, a new one will not be either, so we do not list the
	// Nodes for it.
	placed := func(addr netip.Addr) bool { return l.owners[addr] != "" }
	isNew := func(addr netip.Addr) bool { return !placed(addr) && !slices.Contains(l.apiServers, addr) }
	if slices.ContainsFunc(c.apiServers, isNew) && (!l.listed || slices.ContainsFunc(c.apiServers, placed)) {
		l.newAPIServer = true
	}
	l.apiServers = c.apiServers
}

// nodesInCheck lists the nodes that are being checked or are dead.
func (l *ledger) nodesInCheck() (names []string) {
	for name, p := range l.peers {
		if p.checking {
			names = append(names, name)
		}
	}
	return names
}

// noteEndpoints takes the present endpoints of nodes that are being checked or are dead.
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
			// A dead machine starts no pods, so another may have taken its name, with another address.
			p.fetchAt, p.hasNewPods = now, true
		}
		p.endpoints = endpoints
	}
}
