package config

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"
)

type timing struct {
	// A failed attempt is repeated after firstRetry, doubling up to lastRetry or,
	// for a resource that the server does not offer, up to lastUnavailableRetry.
	firstRetry, lastRetry, lastUnavailableRetry time.Duration
	// steady is how long a watch must last to count as working, and how long
	// the next one may take to open before the state counts as stale.
	steady time.Duration
	// How long the server may send nothing.
	listSilence, watchSilence, pingedWatchSilence time.Duration
	// repeatLog is the time between log lines while failures go on.
	repeatLog time.Duration
}

var defaultTiming = timing{
	firstRetry:           100 * time.Millisecond,
	lastRetry:            3 * time.Second,
	lastUnavailableRetry: 5 * time.Minute,
	steady:               time.Second,
	listSilence:          time.Minute, // the server's own limit for a request
	watchSilence:         40 * time.Second,
	pingedWatchSilence:   90 * time.Second, // bookmarks come once a minute
	repeatLog:            time.Minute,
}

// List tells h the cluster's present state, once.
func List(ctx context.Context, client *Client, nodeName string, h Handler) error {
	g, ctx := errgroup.WithContext(ctx)
	for _, r := range resources(nodeName, h) {
		g.Go(func() error {
			m := newMirror(client, r, h, defaultTiming)
			if err := m.list(ctx); err != nil && !m.unavailable(err) {
				return fmt.Errorf("list %s from %s: %w", m.name, client.Server(), m.explain(err))
			}
			return nil
		})
	}
	return g.Wait()
}

// Watcher keeps a [Handler] up to date with the API server.
type Watcher struct {
	followers []*follower
}

// NewWatcher returns a Watcher of Services, EndpointSlices, ServiceCIDRs and the named Node.
func NewWatcher(client *Client, nodeName string, h Handler) *Watcher {
	w := new(Watcher)
	for _, r := range resources(nodeName, h) {
		f := &follower{mirror: newMirror(client, r, h, defaultTiming)}
		f.lost.Store(new(time.Now()))
		w.followers = append(w.followers, f)
	}
	return w
}

// Run lists and watches until ctx ends. It logs failures, and never gives up.
func (w *Watcher) Run(ctx context.Context) {
	var wg sync.WaitGroup
	for _, f := range w.followers {
		wg.Go(func() { f.run(ctx) })
	}
	wg.Wait()
}

// Staleness says for how long the watch of a resource has been out of touch with
// the API server. Stale is zero while it works, and for a resource that is not offered.
type Staleness struct {
	Resource string
	Stale    time.Duration
}

// Staleness reports on every watch. It may be called from any goroutine.
func (w *Watcher) Staleness() []Staleness {
	all := make([]Staleness, len(w.followers))
	for i, f := range w.followers {
		all[i].Resource = f.name
		if lost := f.lost.Load(); lost != nil && time.Since(*lost) > f.timing.steady {
			all[i].Stale = time.Since(*lost)
		}
	}
	return all
}

// follower keeps one mirror going through failures.
type follower struct {
	*mirror
	lost atomic.Pointer[time.Time] // nil while in touch

	listed    bool
	delay     time.Duration // the last wait; zero after a watch that worked
	loggedAt  time.Time     // zero unless a failure was logged and has not been put right
	doWithout bool          // the log says that the resource is not offered
}

func (f *follower) run(ctx context.Context) {
	log := klog.FromContext(ctx).WithValues("resource", f.name)
	for {
		err := f.attempt(ctx, log)
		if ctx.Err() != nil {
			return
		}
		f.report(log, err)
		if err == nil && f.delay == 0 {
			// Should the next watch end at once too, the one after it waits.
			f.delay = f.timing.firstRetry
			continue
		}
		if !sleep(ctx, f.nextDelay(err)) || f.client.limiter.Wait(ctx) != nil {
			return
		}
	}
}

// attempt lists if that is needed, and watches for as long as it can.
func (f *follower) attempt(ctx context.Context, log klog.Logger) error {
	if !f.listed {
		start := time.Now()
		if err := f.list(ctx); err != nil {
			return err
		}
		f.listed = true
		log.V(2).Info("Listed", "objects", len(f.known), "took", time.Since(start))
	}

	lost, opened := f.lost.Load(), time.Time{}
	err := f.watch(ctx, func() {
		opened = time.Now()
		f.lost.Store(nil)
		if !f.loggedAt.IsZero() || f.doWithout {
			log.Info("Watching the API server")
			f.loggedAt, f.doWithout = time.Time{}, false
		}
	})
	if !opened.IsZero() && time.Since(opened) >= f.timing.steady {
		lost, f.delay = nil, 0
	}
	f.lost.Store(lost)
	// A server that was away may come back with etcd restored from a backup. It
	// would accept a watch from our resourceVersion, and send nothing.
	wasAway := opened.IsZero() && isOutage(err)
	f.listed = !wasAway && !isExpired(err) && !errors.Is(err, errBadEvent)
	return err
}

func (f *follower) report(log klog.Logger, err error) {
	if f.unavailable(err) {
		f.lost.Store(nil)
		if !f.doWithout {
			log.Info("The API server does not offer this resource; going on without it", "reason", err)
		}
		f.doWithout = true
		return
	}
	f.lost.CompareAndSwap(nil, new(time.Now()))
	switch {
	case err == nil:
	case isExpired(err):
		log.V(2).Info("The watch has expired; listing again", "reason", err)
	case time.Since(f.loggedAt) >= f.timing.repeatLog:
		log.Error(f.explain(err), "Cannot watch the API server; keeping the last state and retrying", "server", f.client.Server())
		f.loggedAt = time.Now()
	}
}

// nextDelay has jitter, because an outage ends for all nodes at once.
func (f *follower) nextDelay(err error) time.Duration {
	limit := f.timing.lastRetry
	if f.unavailable(err) {
		limit = f.timing.lastUnavailableRetry
	}
	f.delay = min(max(2*f.delay, f.timing.firstRetry), limit)
	seconds, _ := apierrors.SuggestsClientDelay(err)
	return max(f.delay/2, min(time.Duration(seconds)*time.Second, limit)) + rand.N(f.delay/2)
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
