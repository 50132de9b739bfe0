// Package runner calls a function when woken, at a bounded frequency.
//
// A wake after a quiet spell runs at once. Wakes that arrive during a run, or
// in the pause after it, share the next run. A failed run is retried with
// back-off. Nothing runs periodically, and an idle runner holds no timer.
package runner

import (
	"context"
	"time"
)

const (
	// The bounds of the pause that New chooses by itself. A small change that follows two huge ones waits for the
	// longest, and must still be in the kernel within a second.
	shortestPause = 10 * time.Millisecond
	longestPause  = 500 * time.Millisecond

	firstRetry = 100 * time.Millisecond
	// longestRest is how long a wake waits at most after a failure.
	longestRest = time.Second
)

// Runner runs one function, never concurrently with itself.
type Runner struct {
	run         func(context.Context) error
	pause       Pause
	lastRetry   time.Duration
	wake, hurry chan struct{}
}

// Pause gives the least time between the end of a run and the start of the
// next. It is told how long the runner was idle before that run, and how long
// the run took.
type Pause func(idle, took time.Duration) time.Duration

// New returns the runner of a sync loop. A positive minSyncPeriod is the pause
// after every sync; with zero the pause follows what syncs cost. Retries back
// off up to syncPeriod. The runner logs nothing, so sync reports its own errors.
func New(sync func(context.Context) error, minSyncPeriod, syncPeriod time.Duration) *Runner {
	r := NewPaced(sync, nil, 0)
	r.SetPeriods(minSyncPeriod, syncPeriod)
	return r
}

// SetPeriods changes what New was given. Only the function being run may call it.
func (r *Runner) SetPeriods(minSyncPeriod, syncPeriod time.Duration) {
	r.pause, r.lastRetry = adaptivePause(), syncPeriod
	if minSyncPeriod > 0 {
		r.pause = func(_, _ time.Duration) time.Duration { return minSyncPeriod }
	}
}

// NewPaced returns a runner with the given pause, whose retries back off up to
// lastRetry.
func NewPaced(run func(context.Context) error, pause Pause, lastRetry time.Duration) *Runner {
	return &Runner{run: run, pause: pause, lastRetry: lastRetry, wake: make(chan struct{}, 1), hurry: make(chan struct{}, 1)}
}

// adaptivePause pauses for as long as the quicker of the last two runs took, up to longestPause. So a stream of
// slow syncs takes about half of a core, while a single slow one, such as a full load, does not delay the next
// change.
func adaptivePause() Pause {
	var previous time.Duration
	return func(idle, took time.Duration) time.Duration {
		if idle > shortestPause+previous {
			previous = 0 // it belongs to an earlier burst
		}
		pause := min(previous, took)
		previous = took
		return min(max(pause, shortestPause), longestPause)
	}
}

// Wake asks for a run that starts after this call. It never blocks, and may be
// called from any goroutine, also before Run and from the function itself.
func (r *Runner) Wake() { signal(r.wake) }

// Hurry is Wake without the pause.
func (r *Runner) Hurry() { signal(r.hurry) }

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Run serves wakes until ctx ends, and returns once the function has.
func (r *Runner) Run(ctx context.Context) {
	var (
		backoff time.Duration
		retry   <-chan time.Time // nil after a success
		ended   = time.Now()
		pause   time.Duration
	)
	for r.await(ctx, retry, ended.Add(pause)) {
		began := time.Now()
		err := r.run(ctx)
		idle, took := began.Sub(ended), time.Since(began)
		ended = began.Add(took)

		pause = r.pause(idle, took)
		if err == nil {
			backoff, retry = 0, nil
		} else {
			backoff = min(max(2*backoff, firstRetry), r.lastRetry)
			retry = time.After(backoff)
			// A wake may end the back-off early, since the new change may fix the failure. But it must wait for up
			// to longestRest, or a steady stream of changes would retry in a busy loop.
			pause = max(pause, min(backoff, longestRest))
		}
	}
}

// await waits for a wake or a retry, and then until notBefore. It reports false if ctx has ended. Waiting in that
// order means that no timer fires at the end of a pause if there is nothing to do.
func (r *Runner) await(ctx context.Context, retry <-chan time.Time, notBefore time.Time) bool {
	select {
	case <-ctx.Done():
	case <-r.wake:
	case <-retry:
	case <-r.hurry:
		notBefore = time.Time{}
	}
	if left := time.Until(notBefore); left > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(left):
		case <-r.hurry:
		}
	}
	select {
	case <-r.wake: // this run serves it too
	default:
	}
	return ctx.Err() == nil
}

// Sleep waits for a time, and fails if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err()
}
