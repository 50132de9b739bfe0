package daemon

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
)

func untilStopped(ctx context.Context) { <-ctx.Done() }

func TestAFailedJobEndsTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, failure := newJobs(t.Context()), errors.New("broken")
		j.start(untilStopped)
		j.start(func(context.Context) { j.fail(failure) })
		j.running.Wait()
		if cause := context.Cause(j.ctx); !errors.Is(cause, failure) {
			t.Errorf("ended with %v, want %v", cause, failure)
		}
	})
}

func TestAStoppedJobEndsNoOther(t *testing.T) {
	j := newJobs(t.Context())
	defer j.stop()
	stop := j.start(untilStopped)
	stop()
	if err := j.ctx.Err(); err != nil {
		t.Errorf("ended with %v", err)
	}
}
