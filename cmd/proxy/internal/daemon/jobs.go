package daemon

import (
	"context"
	"sync"
)

// A job runs until its context ends. An error ends the daemon.
type job func(context.Context) error

func infallible(run func(context.Context)) job {
	return func(ctx context.Context) error {
		run(ctx)
		return nil
	}
}

// jobs runs the daemon's goroutines.
type jobs struct {
	ctx     context.Context
	fail    context.CancelCauseFunc
	running sync.WaitGroup
}

func newJobs(parent context.Context) *jobs {
	j := new(jobs)
	j.ctx, j.fail = context.WithCancelCause(parent)
	return j
}

// start runs jobs, and returns a function that ends them early and waits.
func (j *jobs) start(list ...job) (stop func()) {
	ctx, cancel := context.WithCancel(j.ctx)
	var these sync.WaitGroup
	for _, run := range list {
		these.Go(func() {
			if err := run(ctx); err != nil && ctx.Err() == nil {
				j.fail(err)
			}
		})
	}
	j.running.Go(these.Wait)
	return func() {
		cancel()
		these.Wait()
	}
}

// stop ends all jobs and waits for them.
func (j *jobs) stop() {
	j.fail(nil)
	j.running.Wait()
}
