// Package affinity gives a Service's new timeout to the clients that it has already.
//
// The rules renew a record at its client's next connection, which may come too
// late or never. Nothing else about affinity needs a worker. Finding the records
// takes a dump of maps that all Services share, so it happens off the sync loop.
package affinity

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

const lastRetry = 30 * time.Second

// Kernel changes the time that records have left.
type Kernel interface {
	Retime(family model.Family, set *rule.Set, left func(rule.Element) time.Duration) error
}

type pool struct {
	family model.Family
	id     uint32
}

type timeoutChange struct{ from, to time.Duration }

// left errs on the side of keeping a record, as it may have been renewed since the change.
func (c timeoutChange) left(before time.Duration) time.Duration {
	return min(before+max(c.to-c.from, 0), c.to)
}

// Worker implements [workers.Worker].
type Worker struct {
	kernel Kernel
	runner *runner.Runner

	mu      sync.Mutex
	pending map[pool]timeoutChange
}

// New returns a worker that has nothing to do.
func New(kernel Kernel) *Worker {
	w := &Worker{kernel: kernel, pending: map[pool]timeoutChange{}}
	w.runner = runner.NewPaced(w.retime, func(_, took time.Duration) time.Duration { return took }, lastRetry)
	return w
}

// Run implements [workers.Worker].
func (w *Worker) Run(ctx context.Context) { w.runner.Run(ctx) }

// Apply implements [workers.Worker].
func (w *Worker) Apply(c *workers.Commit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, change := range c.Changes {
		change.Frontends(func(f model.Frontend, before, after *ruleset.FrontendRules) {
			if before == nil || after == nil || before.Affinity() == 0 || before.Affinity() == after.Affinity() {
				return
			}
			for _, id := range before.PoolIDs() {
				key, from := pool{f.Family(), id}, before.Affinity()
				if earlier, ok := w.pending[key]; ok {
					from = min(from, earlier.from)
				}
				w.pending[key] = timeoutChange{from, after.Affinity()}
			}
			w.runner.Wake()
		})
	}
}

func (w *Worker) retime(context.Context) (failures error) {
	w.mu.Lock()
	changes := maps.Clone(w.pending)
	w.mu.Unlock()

	for _, family := range model.Families {
		for _, set := range ruleset.ClientMaps(family) {
			failures = errors.Join(failures, w.kernel.Retime(family, set, func(r rule.Element) time.Duration {
				if c, ok := changes[pool{family, r.ID}]; ok {
					return c.left(r.Left)
				}
				return r.Left
			}))
		}
	}
	if failures != nil {
		klog.ErrorS(failures, "Cannot give affinity records their new timeout, and will retry")
		return failures
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.pending, func(key pool, c timeoutChange) bool { return c == changes[key] })
	return nil
}
