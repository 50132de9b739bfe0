// Package firewall keeps what kube-proxy's iptables and ipvs modes keep outside their Service rules: the fixed
// iptables chains, and the sysctls. chains.go lists the chains and says why they must be in iptables. In nftables
// mode the worker removes them.
//
// # Passes
//
// All work is done in passes. A [pass] reads the chains from both iptables back ends (iptables-nft and legacy),
// chooses the back end that they belong in (their [home]), and edits what differs from the wanted [policy]. It
// compares with the kernel each time, so the same code sets up a new node, takes over kube-proxy's chains, and
// repairs them after a firewall's reload. After each pass, [Config].Report tells the sync loop which IP families
// lack the gate, which is the chain that lets connections through to our nftables rules.
//
// One pass runs at a time. Most run on the worker's own goroutine, which also retries failures. A caller that
// cannot go on without the result runs a pass on its own goroutine instead ([Worker.syncNow]).
//
// # What starts a pass
//
//	Apply    The sync loop, after a commit. It waits for the pass after the first commit, and after a change
//	         of the settings in [basis], since the new nftables rules do not work without it.
//	Expect   The daemon, before a reload changes the masquerade mark. It waits.
//	Shield   The ipvsaddr worker, before it binds an address to kube-ipvs0. It waits.
//	Recheck  The daemon, when another program has written to iptables-nft, or kube-proxy's leftovers have
//	         been removed. Run calls it on a timer for legacy iptables, which announces no changes.
//
// The last three bypass [workers.Worker], because Apply is called only after a commit of ours. Expect and Shield
// must take effect before something else does. Otherwise packets with the new mark would go unmasqueraded, or a
// bound address would expose the node's own ports, until the next pass. Recheck reports changes that come with no
// commit of ours.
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
	// The pause between two passes is ten times as long as a pass took, within these bounds.
	minPause, maxPause = 100 * time.Millisecond, time.Second
	// Legacy iptables is polled with about one part in pollShare of a core, at a period within these bounds.
	minPoll, maxPoll = time.Second, 10 * time.Second
	pollShare        = 100
	// syncTimeout bounds a pass that a caller waits for.
	syncTimeout = 10 * time.Second
)

// Config is what a [Worker] tells the rest of the proxy. The functions must not block.
type Config struct {
	// Report is called after each pass. closed holds the error that kept each family's gate from being written, or
	// nil if the gate is in or is not needed.
	Report func(closed model.PerFamily[error])
	// Opened is called when a pass has had to write a family's gate. Flows that began while it was missing have
	// conntrack entries without DNAT, which must be deleted.
	Opened func(model.Family)
}

// Worker implements [workers.Worker]. It writes nothing before the first commit,
// so the rules of an earlier run serve until then.
type Worker struct {
	Config
	runner *runner.Runner
	took   atomic.Int64 // how long the last pass took to read the tables, as a time.Duration

	// mu guards what is wanted, which Apply, Expect and Shield write and a pass reads.
	mu       sync.Mutex
	settings *ruleset.Settings
	nextMark uint32
	shielded []netip.Addr
	// shieldKnown is set by the first call of Shield. Until then a pass keeps the shield rules that it finds,
	// because the addresses of an earlier run may still be bound.
	shieldKnown bool
	openings    map[model.Name]opening

	// passing is held for a pass, and guards the fields below. Unlike with a mutex, a wait can time out.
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
	// local are the external frontends with externalTrafficPolicy Local. Their packets have no masquerade mark.
	local []model.Frontend
}

// New returns a worker. It does not touch the kernel.
func New(c Config) *Worker {
	w := &Worker{Config: c, passing: semaphore.NewWeighted(1), openings: map[model.Name]opening{}}
	pause := func(_, took time.Duration) time.Duration { return min(max(minPause, 10*took), maxPause) }
	w.runner = runner.NewPaced(w.sync, pause, maxPoll)
	return w
}

// Apply implements [workers.Worker]. After the first commit, and after one that changes the [basis], it returns
// only when the chains are in the kernel or have been reported missing.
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

// record stores a Service's opening, and reports whether the chains must change because of it.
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

// Expect makes the chains accept and masquerade packets that have mark, as well as those with the mark in force.
// The rules are in when it returns. Call it before the nftables rules start to set the new mark.
func (w *Worker) Expect(mark uint32) error {
	w.mu.Lock()
	w.nextMark = mark
	w.mu.Unlock()
	return w.syncNow()
}

// Shield makes the node reject new connections to its own ports at these addresses, and at no others. They are
// Service addresses that are bound only so that the node answers ARP for them. Connections to a Service port are
// not affected, because DNAT has changed their destination by then. The rules are in when it returns.
func (w *Worker) Shield(addresses []netip.Addr) error {
	w.mu.Lock()
	w.shielded, w.shieldKnown = addresses, true
	w.mu.Unlock()
	// The pass may have failed on another table. If the shield rules are in, the caller can still bind the
	// addresses.
	if err := w.syncNow(); err != nil && !w.shields(addresses) {
		return err
	}
	return nil
}

// shields reports whether the kernel has a shield rule for each of the addresses.
func (w *Worker) shields(addresses []netip.Addr) bool {
	conn := new(iptables.Conn)
	defer conn.Close()
	p := newPass(conn, nil)
	found := p.shielded()
	return !slices.ContainsFunc(addresses, func(a netip.Addr) bool { return !slices.Contains(found, a) })
}

// Recheck asks for a pass, because a table of iptables may have changed. It does not block. The worker's own edits
// lead here too, but the pass that follows finds nothing to write, so that ends.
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

// syncNow makes a pass on the caller's goroutine.
func (w *Worker) syncNow() error {
	ctx, cancel := context.WithTimeout(context.Background(), syncTimeout)
	defer cancel()
	return w.sync(ctx)
}

// sync makes one pass, and logs a failure once.
func (w *Worker) sync(ctx context.Context) error {
	if err := w.passing.Acquire(ctx, 1); err != nil {
		// Nothing shows that the gates are in, so report them missing. The pass that is running, or the next,
		// corrects that.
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
	// In nftables mode, once the chains are removed, iptables is left alone. The exception is a node on which this
	// worker has turned route_localnet on: that stays on, so the guard must stay in.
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

	// The errors that are dropped here are collected in p.err.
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
	// MarkChain cannot be removed while kube-proxy's leftover rules jump to it. Passes go on until it has gone
	// too.
	w.removed = !settings.Gated && p.err == nil && len(p.holders(iptables.NAT, MarkChain)) == 0

	// Each sysctl is turned on only once. As under kube-proxy, it stays off if an administrator turns it off
	// again.
	p.turnOn(ctx, Sysctls{
		RouteLocalnet: settings.RouteLocalnet && !w.sysctls.RouteLocalnet,
		IPForward:     settings.IPForward && !w.sysctls.IPForward,
	})
	w.sysctls.RouteLocalnet = w.sysctls.RouteLocalnet || settings.RouteLocalnet && host.RouteLocalnet.On()
	w.sysctls.IPForward = w.sysctls.IPForward || settings.IPForward && host.IPForward.On()
	return p.err
}

// wanted returns what the chains should hold. The settings are nil before the first commit.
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
