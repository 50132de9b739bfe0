// Package firewall keeps what kube-proxy's iptables and ipvs modes keep outside
// their Service rules: the fixed iptables chains, and the sysctls.
//
// Three of the chains are the gate by which packets reach our rules; see [model.Tag].
// Two accept Service traffic. Those cannot be in the proxy's own table, because a packet
// must pass every table: only a rule in the firewall's own chain gets it past the firewall.
//
// The worker makes passes. Each reads the chains in both back ends, and edits what differs.
// One follows every commit that needs other rules, and every write to iptables by another
// program. The sync loop waits for a pass only if its rules would not work without it.
package firewall

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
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

// Config is what a [Worker] tells the rest of the proxy. The functions must not block.
type Config struct {
	// Report takes, after each pass, why each family has no gate.
	Report func(closed model.PerFamily[error])
	// Opened follows each writing of a family's gate. Flows that began without it are untranslated.
	Opened func(model.Family)
}

// Worker implements [workers.Worker]. It writes nothing before the first commit,
// so the rules of an earlier run serve until then.
type Worker struct {
	Config
	runner *runner.Runner
	took   atomic.Int64 // how long the last pass took to read the tables, as a time.Duration

	mu       sync.Mutex
	settings *ruleset.Settings
	nextMark uint32
	shielded []netip.Addr
	// shieldKnown is set by Shield. Until then, an earlier run's addresses may still be bound.
	shieldKnown bool
	openings    map[model.Name]opening

	passing   *semaphore.Weighted
	conn      iptables.Conn
	last      *pass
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
func New(c Config) *Worker {
	w := &Worker{Config: c, passing: semaphore.NewWeighted(1), openings: map[model.Name]opening{}}
	pause := func(_, took time.Duration) time.Duration { return min(max(minPause, 10*took), maxPause) }
	w.runner = runner.NewPaced(w.sync, pause, maxPoll)
	return w
}

// Apply implements [workers.Worker]. The first commit, and one with another mode or mark,
// has its chains in the kernel or reported missing when it returns.
func (w *Worker) Apply(c *workers.Commit) {
	w.mu.Lock()
	before := w.settings
	w.settings = c.Settings
	changed := false
	for _, change := range c.Changes {
		changed = w.record(change) || changed
	}
	w.mu.Unlock()

	if before == nil || basisOf(before) != basisOf(c.Settings) {
		_ = w.syncNow() // a failure is logged, and the runner retries
	}
	// During a full load the nftables monitor can miss another program's write to iptables.
	if before != c.Settings || changed || c.Full {
		w.Recheck()
	}
}

// basis is the part of the settings that the chains and sysctls depend on.
type basis struct {
	model.Behavior
	families      model.PerFamily[bool]
	mark          uint32
	routeLocalnet bool
}

func basisOf(s *ruleset.Settings) basis {
	return basis{s.Behavior, s.Families, s.Mark(), s.RouteLocalnet}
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
	healthChanged := now.health.Port != before.health.Port || now.health.Families != before.health.Families
	localChanged := w.settings.AcceptLocalPolicy && !slices.Equal(now.local, before.local)
	return healthChanged || localChanged
}

// Expect accepts mark as well as the one in force, before it returns. Call it
// before packets get a new mark: the commit comes too late for the first of them.
func (w *Worker) Expect(mark uint32) error {
	w.mu.Lock()
	w.nextMark = mark
	w.mu.Unlock()
	return w.syncNow()
}

// Shield rejects new connections to the node at these addresses, which are its own only for the
// sake of ARP. Connections to their Services are translated before. The rules are in when it returns.
func (w *Worker) Shield(addresses []netip.Addr) error {
	w.mu.Lock()
	w.shielded, w.shieldKnown = addresses, true
	w.mu.Unlock()
	// A fault in another table must not keep the addresses unanswered.
	if err := w.syncNow(); err != nil && !w.shields(addresses) {
		return err
	}
	return nil
}

func (w *Worker) shields(addresses []netip.Addr) bool {
	conn := new(iptables.Conn)
	defer conn.Close()
	p := newPass(conn, nil)
	found := p.shielded()
	return !slices.ContainsFunc(addresses, func(a netip.Addr) bool { return !slices.Contains(found, a) })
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
	for runner.Sleep(ctx, w.untilNextPoll()) == nil {
		if iptables.LegacyLoaded() {
			w.Recheck()
		}
	}
}

func (w *Worker) untilNextPoll() time.Duration {
	period := pollShare * time.Duration(w.took.Load())
	return iptables.UntilNextPoll(min(max(minPoll, period), maxPoll))
}

func (w *Worker) syncNow() error {
	ctx, cancel := context.WithTimeout(context.Background(), syncTimeout)
	defer cancel()
	return w.sync(ctx)
}

// sync makes one pass, and logs a failure once.
func (w *Worker) sync(ctx context.Context) error {
	if err := w.passing.Acquire(ctx, 1); err != nil {
		// The gates may be missing. The pass that is in the way, or the next, will tell.
		err = fmt.Errorf("wait for an earlier edit of iptables: %w", err)
		w.Report(model.PerFamily[error]{err, err})
		return err
	}
	defer w.passing.Release(1)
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
	settings, policies, shieldKnown := w.wanted()
	// Once the chains are gone they are left to others, but a guard is kept for
	// good, because route_localnet stays on.
	if settings == nil || !settings.Gated && w.removed && !w.sysctls.RouteLocalnet {
		w.Report(model.PerFamily[error]{})
		return nil
	}
	began := time.Now()
	p := newPass(&w.conn, w.last)
	w.took.Store(int64(time.Since(began)))
	w.last = p
	if settings.IPVS && !shieldKnown {
		policies[model.IPv4].shielded = p.shielded()
	}

	// The pass keeps each error.
	if w.sysctls.RouteLocalnet {
		_ = p.apply(ctx, p.home.keepGuard())
	}
	var closed model.PerFamily[error]
	for _, family := range model.FamiliesIn(settings.Families) {
		if settings.Gated {
			closed[family] = p.keep(ctx, family, policies[family])
		} else if !w.removed {
			_ = p.apply(ctx, remove(family)...)
		}
		if p.opened[family] {
			w.Opened(family)
		}
	}
	w.Report(closed)
	// kube-proxy's leftovers refer to MarkChain, so it goes in a later pass.
	w.removed = !settings.Gated && p.err == nil && len(p.holders(iptables.NAT, MarkChain)) == 0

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
func (w *Worker) wanted() (_ *ruleset.Settings, policies model.PerFamily[policy], shieldKnown bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.settings == nil {
		return nil, policies, false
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
		if family == model.IPv4 {
			p.shielded = w.shielded
		}
		slices.Sort(p.healthPorts)
		p.healthPorts = slices.Compact(p.healthPorts)
		slices.SortFunc(p.unmarked, model.Frontend.Compare)
		policies[family] = p
	}
	return w.settings, policies, w.shieldKnown
}
