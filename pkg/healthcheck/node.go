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

// Node tracks the proxy's health. Its methods may be called from any goroutine,
// and do not block.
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

// SetFamilies names the families that answers list. One transaction serves
// them all, so they share their health.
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
	// Until the first sync the proxy waits for the API server, which a restart
	// would not cure.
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
// kernel. A sync that finds nothing to write has succeeded too.
func (n *Node) SyncSucceeded() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.taken, n.synced = time.Time{}, time.Now()
	for family, unserved := range n.unserved {
		n.inherited[family] = n.inherited[family] && unserved
	}
}

// Rest records that no sync will follow, while another daemon takes over. What is pending is that one's to write.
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
	// withoutRules marks the families whose Services have no rules at all.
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

// serving reports whether the families have rules, and those are not known to be stale.
func (s Snapshot) serving(families ...model.Family) bool {
	return (s.Inherited || !s.LastSync.IsZero()) && s.forwarding(families...)
}

// forwarding is serving for a healthCheckNodePort, which opens while the first sync ends.
func (s Snapshot) forwarding(families ...model.Family) bool {
	return s.Live && !slices.ContainsFunc(families, func(f model.Family) bool { return s.withoutRules[f] })
}

// proberFamilies returns the family of a prober, which is that of the traffic that it would send.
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

// nodeAnswer is the body of an answer on the health port, as kube-proxy has it.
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
