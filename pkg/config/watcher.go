package config

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

// timing holds the delays and timeouts of a client, which tests shorten.
type timing struct {
	// reconnect paces attempts that get no answer. It has jitter, because an outage
	// ends for all nodes at once.
	reconnect wait.Backoff
	// unavailable paces lists of a resource that the server does not offer.
	unavailable wait.Backoff
	// refused paces attempts that the server answers with an error. Nil is client-go's default.
	refused *wait.Backoff
	// staleAfter is how long a resource may be without a watch before it is reported as stale. It covers the normal
	// gap between one watch and the next.
	staleAfter time.Duration
	// How long the server may send nothing: before the headers of its answer, and within the body.
	maxHeaderWait, maxSilence time.Duration
}

var defaultTiming = timing{
	reconnect:     doubling(100*time.Millisecond, 2*time.Second),
	unavailable:   doubling(time.Second, 150*time.Second),
	staleAfter:    time.Second,
	maxHeaderWait: time.Minute, // the server's own limit for a request
	maxSilence:    40 * time.Second,
}

// doubling returns delays from first up to last, each made up to twice as long by jitter.
func doubling(first, last time.Duration) wait.Backoff {
	return wait.Backoff{Duration: first, Factor: 2, Jitter: 1, Cap: last, Steps: math.MaxInt}
}

// List tells h the cluster's present state, once.
func List(ctx context.Context, client *Client, nodeName string, h Handler) error {
	g, ctx := errgroup.WithContext(ctx)
	for _, r := range resources(nodeName) {
		g.Go(func() error {
			list, err := (&listWatch{resource: r, client: client}).listOnce(ctx)
			if list == nil {
				return err
			}
			for _, item := range list.Items {
				item.(*Object).Deliver(h)
			}
			h.OnSynced(r.name)
			return nil
		})
	}
	return g.Wait()
}

// Watcher keeps a [Handler] up to date with the API server. It runs one client-go
// reflector for each resource, between a [listWatch] and a [store].
type Watcher struct {
	handler Handler
	sources []*listWatch
}

// NewWatcher returns a Watcher of Services, EndpointSlices, ServiceCIDRs and the named Node.
func NewWatcher(client *Client, nodeName string, h Handler) *Watcher {
	w := &Watcher{handler: h}
	for _, r := range resources(nodeName) {
		lw := &listWatch{resource: r, client: client}
		lw.loseTouch()
		w.sources = append(w.sources, lw)
	}
	return w
}

// Preload fetches the first lists ahead of Run, which then delivers them without
// waiting for the server. It tells the handler nothing, and gives up at the first error.
func (w *Watcher) Preload(ctx context.Context) (err error) {
	// The small lists come first, so that a failed attempt costs the server little.
	for _, lw := range slices.Backward(w.sources) {
		lw.preloaded, err = lw.listOnce(ctx)
		if err != nil {
			return err
		}
	}
	return nil
}

// Run lists and watches until ctx ends. It logs failures, and never gives up.
func (w *Watcher) Run(ctx context.Context) {
	var running sync.WaitGroup
	for _, lw := range w.sources {
		reflector := cache.NewReflectorWithOptions(
			&cache.ListWatch{ListWithContextFunc: lw.ListWithContext, WatchFuncWithContext: lw.WatchWithContext},
			lw.example,
			&store{resource: lw.resource, handler: w.handler, replaced: lw.listed},
			cache.ReflectorOptions{Name: string(lw.name), Backoff: lw.client.timing.refused, Clock: contextClock{ctx: ctx}},
		)
		log := klog.FromContext(ctx).WithValues("resource", lw.name)
		running.Go(func() { reflector.RunWithContext(klog.NewContext(ctx, log)) })
	}
	running.Wait()
}

// contextClock is a clock whose waits end with ctx. After a 429 to a streaming list, the reflector sleeps for up to a
// minute without looking at its context, which would hold up a reload or a hand-over. See watchList in
// https://github.com/kubernetes/client-go/blob/v0.37.2/tools/cache/reflector.go
type contextClock struct {
	clock.RealClock
	ctx context.Context
}

func (c contextClock) After(d time.Duration) <-chan time.Time {
	fired := make(chan time.Time)
	go func() {
		defer close(fired)
		_ = runner.Sleep(c.ctx, d) // either way the wait is over
	}()
	return fired
}

// Staleness reports on every watch. It may be called from any goroutine.
func (w *Watcher) Staleness() []model.Staleness {
	all := make([]model.Staleness, len(w.sources))
	for i, lw := range w.sources {
		all[i].Resource = lw.name
		if lost := lw.lost.Load(); lost != nil && time.Since(*lost) > lw.client.timing.staleAfter {
			all[i].Seconds = time.Since(*lost).Seconds()
			all[i].Error = lw.failure()
		}
	}
	return all
}
