package deadnodes

import (
	"maps"
	"slices"
	"time"
)

const (
	// A node is checked at most once in minRecheck, or in recheckPerNode times the
	// size of the cluster. So all nodes together check one 500 times a second at most.
	minRecheck, recheckPerNode = time.Second, 2 * time.Millisecond

	// maxAside ends a finding that the control plane has not confirmed. It needs
	// under a minute to take a dead node's pods out of service.
	maxAside = 2 * time.Minute
	// doubtTime is how long a node that was silent along with most others counts as silent.
	doubtTime = 4 * time.Second

	// A probe waits minWindow, or three round trips of a node known to be far
	// away. With the second before a SYN is repeated, detection takes under two seconds.
	minWindow, maxWindow = 700 * time.Millisecond, 6 * time.Second
)

// evidence is what one check of a suspected node found.
type evidence struct {
	// answered says that the node answered a probe, after roundTrip.
	answered  bool
	roundTrip time.Duration
	// replied says that one of its endpoints replied to somebody meanwhile.
	replied bool
	// Witnesses are other nodes, and this one. They show that probes work.
	witnesses, silentWitnesses int
}

// finding is what evidence amounts to.
type finding uint8

const (
	unknown  finding = iota // the check could not be made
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
	case e.answered:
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

// ledger decides which nodes to check and which to set aside. It does no I/O.
type ledger struct {
	// size counts the nodes that have endpoints, and this one.
	size  int
	nodes map[string]*entry
}

type entry struct {
	checking bool
	checked  time.Time // when the last check began
	finding  finding
	window   time.Duration
}

func newLedger() *ledger { return &ledger{nodes: map[string]*entry{}} }

// due reports whether a suspicion of node calls for a check.
func (l *ledger) due(node string, now time.Time) bool {
	e := l.nodes[node]
	if e == nil {
		return true
	}
	return !e.checking && e.finding != dead && now.Sub(e.checked) >= l.pause()
}

func (l *ledger) pause() time.Duration { return max(minRecheck, time.Duration(l.size)*recheckPerNode) }

// begin notes the start of a check, and returns how long its probe should wait.
func (l *ledger) begin(node string, now time.Time) (window time.Duration) {
	if l.nodes[node] == nil {
		l.nodes[node] = &entry{window: minWindow}
	}
	e := l.nodes[node]
	e.checking = true
	e.checked = now
	return e.window
}

// record notes the end of a check, or that a dead node answers again.
func (l *ledger) record(node string, f finding, roundTrip time.Duration) {
	e := l.nodes[node]
	e.checking = false
	e.finding = f
	if f == alive {
		e.window = min(max(3*roundTrip, minWindow), maxWindow)
	}
}

// forget drops the nodes that nobody has suspected for a while, apart from
// those that are far away. There is at most one entry for each node.
func (l *ledger) forget(now time.Time, exists func(node string) bool) {
	maps.DeleteFunc(l.nodes, func(node string, e *entry) bool {
		idle := !e.checking && e.finding != dead && now.Sub(e.checked) > max(l.pause(), doubtTime)
		return idle && (e.window == minWindow || !exists(node))
	})
}

// aside lists the nodes to set aside, in order: the dead ones, unless most nodes look dead.
func (l *ledger) aside(now time.Time) (nodes []string) {
	silent := 0
	for node, e := range l.nodes {
		switch {
		case e.finding == dead:
			nodes = append(nodes, node)
			silent++
		case e.finding == isolated && now.Sub(e.checked) <= doubtTime:
			silent++
		}
	}
	if isMost(silent, l.size) {
		return nil
	}
	slices.Sort(nodes)
	return nodes
}
