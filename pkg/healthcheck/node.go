// Package healthcheck tells the kubelet and load balancers whether to rely on
// this node: [Node] answers on the health port, and [Services] on each
// healthCheckNodePort.
//
// Health is judged by the oldest change that has not reached the kernel, so an
// idle proxy is healthy, and so is one that cannot reach the API server.
package healthcheck

import (
	"cmp"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Node tracks the proxy's health. The sync loop reports its progress through Queued, SyncBegan and SyncSucceeded, and
// each path of the health port draws its own conclusion:
//   - /livez fails if a change has waited for twice syncPeriod. A liveness probe then restarts the proxy.
//   - /readyz also fails before the first sync, and while a family that Services use is not served by our rules. That
//     halts a rolling update.
//   - /healthz tells load balancers whether to send traffic here. It needs a live proxy, a Node that is not being
//     deleted, and rules for the prober's family. Those may be inherited from an earlier run or from kube-proxy, so
//     that a restart does not take the node out of its load balancers.
//
// Its methods may be called from any goroutine, and do not block.
type Node struct {
	metrics *metrics.Metrics

	mu        sync.Mutex
	timeout   time.Duration
	families  []model.Family
	node      *model.Node
	inherited model.PerFamily[bool]
	unserved  model.PerFamily[bool]
	started   bool      // a sync has begun
	queued    time.Time // the oldest change that no sync has taken
	taken     time.Time // the oldest change taken by syncs that have not succeeded
	synced    time.Time
}

// NewNode returns the health of a proxy that has not synced yet. A change that
// waits for twice syncPeriod makes it unhealthy.
func NewNode(syncPeriod time.Duration, m *metrics.Metrics) *Node {
	return &Node{metrics: m, timeout: 2 * syncPeriod}
}

// SetSyncPeriod changes what NewNode was given.
func (n *Node) SetSyncPeriod(syncPeriod time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.timeout = 2 * syncPeriod
}

// SetFamilies sets the IP families that the body of an answer lists. One transaction writes the rules of all of them,
// so they have the same time of last update.
func (n *Node) SetFamilies(families ...model.Family) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.families = slices.Clone(families)
}

// SetNode records the proxy's own Node, or nil if there is none.
func (n *Node) SetNode(node *model.Node) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.node = node
}

// SetInherited records in which families the rules of an earlier run, or of kube-proxy,
// are serving. It matters only until ours have taken their place.
func (n *Node) SetInherited(inherited model.PerFamily[bool]) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.inherited = inherited
}

// SetUnserved records which families have Services and are without our rules. A
// restart would not cure that, so the proxy stays live. Call it before SyncSucceeded.
func (n *Node) SetUnserved(unserved model.PerFamily[bool]) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.unserved = unserved
}

// Queued records that a change awaits a sync. Call it before waking the loop.
func (n *Node) Queued() {
	n.mu.Lock()
	defer n.mu.Unlock()
	// Changes do not count before the first sync begins. The proxy is waiting for the API server then, and failing
	// /livez would only cause a useless restart.
	if n.started && n.queued.IsZero() {
		n.queued = time.Now()
	}
}

// SyncBegan records that a sync is about to take the queued changes. They stay
// pending, from the time they were queued, until SyncSucceeded.
func (n *Node) SyncBegan() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.started = true
	n.taken = cmp.Or(n.taken, n.queued, time.Now())
	n.queued = time.Time{}
}

// SyncSucceeded records that everything queued before SyncBegan is in the
// kernel, or is a large change that has let others go first. A sync that finds nothing to write has succeeded too.
func (n *Node) SyncSucceeded() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.taken, n.synced = time.Time{}, time.Now()
	for family, unserved := range n.unserved {
		n.inherited[family] = n.inherited[family] && unserved
	}
}

// Rest records that the sync loop has stopped for a hand-over, while this health port still answers. The next daemon
// writes the pending changes, so they must not make this one unhealthy.
func (n *Node) Rest() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.started, n.queued, n.taken = false, time.Time{}, time.Time{}
}

// Snapshot is the proxy's health at one moment.
type Snapshot struct {
	Live    bool `json:"live"`    // what /livez says
	Ready   bool `json:"ready"`   // what /readyz says
	Healthy bool `json:"healthy"` // what /healthz says

	// Inherited is set while earlier rules serve in place of the first sync.
	Inherited    bool `json:"inherited"`
	NodeEligible bool `json:"nodeEligible"`

	LastSync     time.Time `json:"lastSync,omitzero"`
	PendingSince time.Time `json:"pendingSince,omitzero"` // of the oldest unapplied change

	Families []model.Family `json:"-"`
	// withoutRules marks the families that Services use, and that have neither our rules nor inherited ones.
	withoutRules model.PerFamily[bool]
}

// Snapshot returns the present health.
func (n *Node) Snapshot() Snapshot {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := Snapshot{
		Inherited:    slices.Contains(n.inherited[:], true),
		LastSync:     n.synced,
		PendingSince: cmp.Or(n.taken, n.queued),
		Families:     n.families,
	}
	for family, unserved := range n.unserved {
		s.withoutRules[family] = unserved && !n.inherited[family]
	}
	s.Live = s.PendingSince.IsZero() || time.Since(s.PendingSince) < n.timeout
	s.Ready = s.Live && !n.synced.IsZero() && !slices.Contains(n.unserved[:], true)
	// A restart must not take a working node out of its load balancers just
	// because the Node has not been listed yet.
	s.NodeEligible = s.Inherited
	if n.node != nil {
		s.NodeEligible = !n.node.Leaving
	}
	s.Healthy = s.serving(model.Families[:]...) && s.NodeEligible
	return s
}

// serving reports whether the families have rules, ours or inherited ones, and no change is overdue.
func (s Snapshot) serving(families ...model.Family) bool {
	return (s.Inherited || !s.LastSync.IsZero()) && s.forwarding(families...)
}

// forwarding is like serving, but does not require that a sync has succeeded. A healthCheckNodePort uses it, because
// that port opens after the first commit, a moment before SyncSucceeded is called.
func (s Snapshot) forwarding(families ...model.Family) bool {
	return s.Live && !slices.ContainsFunc(families, func(f model.Family) bool { return s.withoutRules[f] })
}

// proberFamilies returns the IP families that a probe asks about. A load balancer probes in the family in which it
// sends traffic. A probe from loopback asks about the whole node.
func proberFamilies(r *http.Request) []model.Family {
	from, err := netip.ParseAddrPort(r.RemoteAddr)
	if err != nil || from.Addr().IsLoopback() {
		return model.Families[:]
	}
	return []model.Family{model.FamilyOf(from.Addr().Unmap())}
}

// Handler serves /healthz, /livez and /readyz.
func (n *Node) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, r *http.Request) {
		s := n.Snapshot()
		serving := s.serving(proberFamilies(r)...)
		healthy := serving && s.NodeEligible
		body := s.answer(healthy, serving)
		body.NodeEligible = &s.NodeEligible
		n.metrics.HealthzAnswered(reply(w, healthy, body))
	})
	mux.HandleFunc("/livez", func(w http.ResponseWriter, _ *http.Request) {
		s := n.Snapshot()
		n.metrics.LivezAnswered(reply(w, s.Live, s.answer(s.Live, s.Live)))
	})
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		s := n.Snapshot()
		reply(w, s.Ready, s.answer(s.Ready, s.Ready))
	})
	return mux
}

// nodeAnswer is the body of an answer on the health port. It has the fields of kube-proxy's ProxyHealth:
// https://github.com/kubernetes/kubernetes/blob/master/pkg/proxy/healthcheck/proxy_health.go
type nodeAnswer struct {
	LastUpdated  time.Time               `json:"lastUpdated"`
	CurrentTime  time.Time               `json:"currentTime"`
	NodeEligible *bool                   `json:"nodeEligible,omitempty"`
	Healthy      bool                    `json:"healthy"`
	Status       map[string]familyAnswer `json:"status,omitempty"`
}

type familyAnswer struct {
	LastUpdated time.Time `json:"lastUpdated"`
	Healthy     bool      `json:"healthy"`
}

// answer builds the body. ok says that the status is 200. lastUpdated is then the present time, as in kube-proxy.
func (s Snapshot) answer(ok, healthy bool) nodeAnswer {
	a := nodeAnswer{LastUpdated: s.LastSync, CurrentTime: time.Now(), Healthy: healthy}
	if ok {
		a.LastUpdated = a.CurrentTime
	}
	if !s.LastSync.IsZero() {
		a.Status = make(map[string]familyAnswer, len(s.Families))
		for _, family := range s.Families {
			a.Status[family.String()] = familyAnswer{LastUpdated: s.LastSync, Healthy: s.forwarding(family)}
		}
	}
	return a
}
