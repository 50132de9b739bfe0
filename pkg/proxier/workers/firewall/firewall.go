// Package firewall keeps what kube-proxy's iptables and ipvs modes keep outside
// their Service rules: the fixed iptables chains that host firewalls and network
// plugins rely on, and the sysctls.
//
// The accept rules cannot be in the proxy's own table, because a packet must pass
// every table: only a rule in the firewall's own chain gets it past the firewall.
package firewall

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

const (
	// The bounds of the pause between two passes, which is otherwise ten times a pass.
	minPause, maxPause = 100 * time.Millisecond, time.Second
	// Legacy iptables announces no changes, so it is polled: at most this often,
	// and with about one part in pollShare of a core.
	minPoll, maxPoll = time.Second, 10 * time.Second
	pollShare        = 100
	// syncTimeout bounds a pass that the sync loop waits for.
	syncTimeout = 10 * time.Second
)

// Worker implements [workers.Worker]. It writes nothing before the first commit,
// so the rules of an earlier run serve until then.
type Worker struct {
	runner *runner.Runner
	took   atomic.Int64 // the last pass, as a time.Duration

	mu       sync.Mutex
	settings *ruleset.Settings
	nextMark uint32
	openings map[model.Name]opening

	passMu    sync.Mutex
	conn      iptables.Conn
	sysctls   Sysctls // what has been turned on
	removed   bool    // no chain is wanted, and none is left
	lastError string
}

// opening is what one Service needs of the firewall beyond the fixed rules.
type opening struct {
	health model.HealthCheck
	// local are the external frontends that keep the client's address.
	local []model.Frontend
}

// New returns a worker. It does not touch the kernel.
func New() *Worker {
	w := &Worker{openings: map[model.Name]opening{}}
	pause := func(_, took time.Duration) time.Duration { return min(max(minPause, 10*took), maxPause) }
	w.runner = runner.NewPaced(w.sync, pause, maxPoll)
	return w
}

// Apply implements [workers.Worker]. New settings, the first included, are in
// the kernel when it returns, so the node is not ready without its chains.
func (w *Worker) Apply(c *workers.Commit) {
	w.mu.Lock()
	reconfigured := c.Settings != w.settings
	w.settings = c.Settings
	changed := false
	for _, change := range c.Changes {
		changed = w.record(change) || changed
	}
	w.mu.Unlock()

	if reconfigured {
		_ = w.syncNow() // a failure is logged, and the runner retries
	}
	if reconfigured || changed || c.Full { // the monitor is muted during a load
		w.Recheck()
	}
}

// record reports whether a Service needs other rules than before.
func (w *Worker) record(change ruleset.Change) bool {
	now := opening{health: change.New.HealthCheck()}
	change.Frontends(func(f model.Frontend, _, rules *ruleset.FrontendRules) {
		if rules != nil && rules.Local && rules.Kind != plan.ClusterIP {
			now.local = append(now.local, f)
		}
	})
	before := w.openings[change.Name]
	if now.health.Port == 0 && len(now.local) == 0 {
		delete(w.openings, change.Name)
	} else {
		w.openings[change.Name] = now
	}
	return now.health.Port != before.health.Port || now.health.Families != before.health.Families ||
		w.settings.AcceptLocalPolicy && !slices.Equal(now.local, before.local)
}

// Expect accepts mark as well as the one in force, before it returns. Call it
// before packets get a new mark: the commit comes too late for the first of them.
func (w *Worker) Expect(mark uint32) error {
	w.mu.Lock()
	w.nextMark = mark
	w.mu.Unlock()
	return w.syncNow()
}

// Mark returns the masquerade mark of the last commit. There must have been one.
func (w *Worker) Mark() uint32 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.settings.Mark()
}

// Recheck says that a table of iptables may have changed. It does not block. A
// pass that finds all in order commits nothing, so it causes no further one.
func (w *Worker) Recheck() { w.runner.Wake() }

// Run implements [workers.Worker]. It leaves the rules in place.
func (w *Worker) Run(ctx context.Context) {
	defer w.conn.Close()
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { w.runner.Run(ctx) })
	for runner.Sleep(ctx, min(max(minPoll, pollShare*time.Duration(w.took.Load())), maxPoll)) == nil {
		if iptables.LegacyLoaded() {
			w.Recheck()
		}
	}
}

func (w *Worker) syncNow() error {
	ctx, cancel := context.WithTimeout(context.Background(), syncTimeout)
	defer cancel()
	return w.sync(ctx)
}

// sync makes one pass, and logs a failure once.
func (w *Worker) sync(ctx context.Context) error {
	w.passMu.Lock()
	defer w.passMu.Unlock()
	err := w.reconcile(ctx)
	if err == nil {
		w.lastError = ""
	} else if err.Error() != w.lastError && !errors.Is(err, context.Canceled) {
		w.lastError = err.Error()
		klog.ErrorS(err, "Cannot set up iptables or a sysctl, and will keep trying")
	}
	return err
}

func (w *Worker) reconcile(ctx context.Context) error {
	settings, policies := w.wanted()
	// Once the chains are gone they are left to others, but a guard is kept for
	// good, because route_localnet stays on.
	if settings == nil || !settings.IPTablesChains && w.removed && !w.sysctls.RouteLocalnet {
		return nil
	}
	began := time.Now()
	p := newPass(&w.conn)
	w.took.Store(int64(time.Since(began)))

	if w.sysctls.RouteLocalnet {
		p.apply(ctx, p.keepGuard())
	}
	for _, family := range model.Families {
		switch {
		case settings.IPTablesChains && settings.Families[family]:
			p.apply(ctx, p.keep(family, policies[family])...)
		case !settings.IPTablesChains && !w.removed:
			p.apply(ctx, remove(family)...)
		}
	}
	// kube-proxy's leftovers refer to MarkChain, so it goes in a later pass.
	_, marks := p.holder(iptables.NAT, MarkChain)
	w.removed = !settings.IPTablesChains && p.err == nil && !marks

	// As under kube-proxy, an administrator who turns a sysctl off again has the last word.
	p.turnOn(ctx, Sysctls{
		RouteLocalnet: settings.RouteLocalnet && !w.sysctls.RouteLocalnet,
		IPForward:     settings.IPForward && !w.sysctls.IPForward,
	})
	w.sysctls.RouteLocalnet = w.sysctls.RouteLocalnet || settings.RouteLocalnet && host.RouteLocalnet.On()
	w.sysctls.IPForward = w.sysctls.IPForward || settings.IPForward && host.IPForward.On()
	return p.err
}

// wanted returns nil settings before the first commit.
func (w *Worker) wanted() (*ruleset.Settings, model.PerFamily[policy]) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var policies model.PerFamily[policy]
	if w.settings == nil {
		return nil, policies
	}
	for _, family := range model.Families {
		p := policy{dropInvalid: w.settings.DropInvalid, mark: w.settings.Mark(), nextMark: w.nextMark}
		for _, o := range w.openings {
			if o.health.Port != 0 && o.health.Families[family] {
				p.healthPorts = append(p.healthPorts, o.health.Port)
			}
			for _, f := range o.local {
				if w.settings.AcceptLocalPolicy && f.Family() == family {
					p.unmarked = append(p.unmarked, f)
				}
			}
		}
		slices.Sort(p.healthPorts)
		p.healthPorts = slices.Compact(p.healthPorts)
		slices.SortFunc(p.unmarked, model.Frontend.Compare)
		policies[family] = p
	}
	return w.settings, policies
}
