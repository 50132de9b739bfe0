// Package ipvsaddr keeps Service addresses reachable in the ways that ipvs mode makes them so.
//
// kube-proxy's ipvs mode makes every Service address the node's own, on the device kube-ipvs0.
// Clusters come to rely on two side effects, which translation alone does not have:
//
//   - The node answers ARP for them, unless strictARP is set. So a free address of the LAN works as an
//     externalIP. We bind such addresses too, and only those, so kube-proxy finds them after a rollback.
//   - The node has a route to them. Without one, as on a host with no default route, its own connections
//     fail before any rule sees them. We add a route for each address that has no other.
//
// Binding all of them would take the kernel quadratic time, and open the node's ports at each.
package ipvsaddr

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

const (
	// The bounds of the pause between two passes, which is otherwise ten times a pass.
	minPause, maxPause = 100 * time.Millisecond, 2 * time.Second
	// period is the time within which a pass follows a change of the host's routes or neighbours.
	period = 5 * time.Second
)

// Config is what a [Worker] needs of the rest of the proxy.
type Config struct {
	Services func() []*ruleset.ServiceRules
	NodeIPs  func() model.PerFamily[netip.Addr]
	// Shield makes the node reject connections to its own ports at the given addresses, and at no others.
	Shield func([]netip.Addr) error
}

// Worker implements [workers.Worker].
type Worker struct {
	Config
	runner   *runner.Runner
	behavior atomic.Pointer[model.Behavior] // nil before the first commit
	last     workers.Commit                 // for Apply only

	mu       sync.Mutex // held for a pass
	bound    []netip.Addr
	shielded *[]netip.Addr // nil until Shield has succeeded
	// taken holds the Service addresses that were seen to belong to a real machine, and so must never be bound.
	// They are remembered here because the kernel forgets a quiet neighbour. If we then bound its address, the
	// kernel would never ask for it by ARP again.
	taken     map[netip.Addr]bool
	poll      *time.Timer
	tidy      bool // the mode is not ipvs, and our routes and addresses have been removed
	lastError string
}

// New returns a worker. It does not touch the kernel.
func New(c Config) *Worker {
	w := &Worker{Config: c}
	pause := func(_, took time.Duration) time.Duration { return min(max(minPause, 10*took), maxPause) }
	w.runner = runner.NewPaced(w.sync, pause, period)
	return w
}

// Apply implements [workers.Worker]. In ipvs mode the first commit waits for a pass. The takeover from kube-proxy
// comes next, and removes from kube-ipvs0 every address for which [Worker.Binds] is not yet true.
func (w *Worker) Apply(c *workers.Commit) {
	first := w.behavior.Swap(&c.Settings.Behavior) == nil
	changed := c.Settings != w.last.Settings || !slices.Equal(c.Addresses, w.last.Addresses)
	w.last = workers.Commit{Settings: c.Settings, Addresses: c.Addresses}
	if first && c.Settings.IPVS && w.sync(context.Background()) == nil {
		return
	}
	if changed || c.Settings.IPVS && slices.ContainsFunc(c.Changes, changesFrontends) {
		w.Recheck()
	}
}

func changesFrontends(c ruleset.Change) (changes bool) {
	c.Frontends(func(_ model.Frontend, before, after *ruleset.FrontendRules) {
		changes = changes || before == nil || after == nil
	})
	return changes
}

// Binds reports whether an address is wanted on kube-ipvs0.
func (w *Worker) Binds(addr netip.Addr) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Contains(w.bound, addr)
}

// Recheck asks for a pass. It does not block.
func (w *Worker) Recheck() { w.runner.Wake() }

// Run implements [workers.Worker]. It leaves the routes and addresses in place.
func (w *Worker) Run(ctx context.Context) { w.runner.Run(ctx) }

// sync makes one pass, and logs a failure once.
func (w *Worker) sync(context.Context) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	behavior := w.behavior.Load()
	if behavior == nil || !behavior.IPVS && w.tidy {
		return nil
	}
	err := w.reconcile(behavior)
	w.tidy = err == nil && !behavior.IPVS
	if w.poll != nil {
		w.poll.Stop()
	}
	w.poll = time.AfterFunc(period, w.Recheck)
	if err == nil {
		w.lastError = ""
	} else if err.Error() != w.lastError {
		w.lastError = err.Error()
		klog.ErrorS(err, "Cannot give Service addresses the routes or ARP answers of ipvs mode, and will keep trying")
	}
	return err
}

func (w *Worker) reconcile(behavior *model.Behavior) error {
	if !behavior.IPVS {
		if w.shielded == nil {
			return RemoveRoutes()
		}
		return errors.Join(RemoveRoutes(), w.putBindings(nil))
	}
	found, err := readNetwork()
	if err != nil {
		return err
	}
	maps.Copy(found.taken, w.taken)
	routed, bound, taken := found.needs(w.Services(), behavior.AnswerARP)
	w.taken = taken
	return errors.Join(found.putRoutes(routed, w.NodeIPs()), w.putBindings(bound))
}

// putBindings unbinds the addresses that are not wanted, then changes the shield, and then binds. In that order,
// no address is ever bound without being shielded.
func (w *Worker) putBindings(wanted []netip.Addr) error {
	unwanted := slices.DeleteFunc(slices.Clone(w.bound), func(a netip.Addr) bool { return slices.Contains(wanted, a) })
	if err := unbind(unwanted); err != nil {
		return err
	}
	w.bound = wanted
	if w.shielded == nil || !slices.Equal(wanted, *w.shielded) {
		if err := w.Shield(wanted); err != nil {
			return err
		}
		w.shielded = &wanted
	}
	return bind(wanted)
}
