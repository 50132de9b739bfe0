package daemon

import (
	"context"
	"sync"
)

// jobs runs the daemon's goroutines, each until its context ends. fail ends them all.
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
func (j *jobs) start(list ...func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(j.ctx)
	var these sync.WaitGroup
	for _, run := range list {
		these.Go(func() { run(ctx) })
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
