package runner

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

type millis = []int

func ms(n int) time.Duration { return time.Duration(n) * time.Millisecond }

func every(step, until int) (times millis) {
	for at := 0; at < until; at += step {
		times = append(times, at)
	}
	return times
}

// Each case runs on a fake clock, and ends with a day in which nothing may happen.
func TestWhenRunsBegin(t *testing.T) {
	for _, c := range []struct {
		name          string
		minSyncPeriod int
		wakes         millis
		takes         millis // by run; later runs take no time
		fails         []int  // the numbers of the runs that do
		want          millis
	}{
		{name: "never without a wake"},
		{name: "at once after a quiet spell", wakes: millis{0, 11, 5000}, want: millis{0, 11, 5000}},
		{name: "a burst coalesces", wakes: every(3, 29), want: millis{0, 10, 20, 30}},
		{name: "a wake during a run gets another", wakes: millis{0, 2, 3}, takes: millis{5}, want: millis{0, 15}},
		{name: "a lone full load delays nothing", wakes: millis{0, 1}, takes: millis{3000}, want: millis{0, 3010}},
		{
			name:  "slow runs take half of the time",
			wakes: every(47, 900), takes: millis{200, 200, 200, 200}, want: millis{0, 210, 610, 1010},
		},
		{
			name:  "the pause is half a second at most",
			wakes: millis{0, 1, 6000}, takes: millis{5000, 5000}, want: millis{0, 5010, 10510},
		},
		{
			name:  "an earlier slow run is forgotten",
			wakes: millis{0, 9000, 9001}, takes: millis{500, 500}, want: millis{0, 9000, 9510},
		},
		{
			name: "minSyncPeriod counts from the end of a run", minSyncPeriod: 1000,
			wakes: millis{0, 1, 500, 1300, 9000}, takes: millis{200}, want: millis{0, 1200, 2200, 9000},
		},
		{name: "a small minSyncPeriod is obeyed too", minSyncPeriod: 2, wakes: millis{0, 1}, want: millis{0, 2}},
		{name: "retries obey minSyncPeriod", minSyncPeriod: 1000, wakes: millis{0}, fails: []int{0, 1}, want: millis{0, 1000, 2000}},
		{
			name:  "retries back off up to syncPeriod",
			wakes: millis{0}, fails: []int{0, 1, 2, 3, 4, 5, 6}, want: millis{0, 100, 300, 700, 1500, 3100, 6100, 9100},
		},
		{
			name:  "a success resets the back-off",
			wakes: millis{0, 5000}, fails: []int{0, 1, 3}, want: millis{0, 100, 300, 5000, 5100},
		},
		{
			name:  "a change cuts a long back-off short",
			wakes: millis{0, 4500}, fails: []int{0, 1, 2, 3, 4, 5}, want: millis{0, 100, 300, 700, 1500, 3100, 4500},
		},
		{
			name:  "churn does not hurry failing runs",
			wakes: every(13, 2400), fails: []int{0, 1, 2, 3, 4}, want: millis{0, 100, 300, 700, 1500, 2500},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var got millis
				start := time.Now()
				r := New(func(context.Context) error {
					run := len(got)
					got = append(got, int(time.Since(start).Milliseconds()))
					if run < len(c.takes) {
						time.Sleep(ms(c.takes[run]))
					}
					if slices.Contains(c.fails, run) {
						return errors.New("injected failure")
					}
					return nil
				}, ms(c.minSyncPeriod), 3*time.Second)

				ctx, cancel := context.WithCancel(t.Context())
				var running sync.WaitGroup
				running.Go(func() { r.Run(ctx) })
				for _, at := range c.wakes {
					time.Sleep(time.Until(start.Add(ms(at))))
					r.Wake()
				}
				time.Sleep(24 * time.Hour)
				cancel()
				running.Wait()
				if !slices.Equal(got, c.want) {
					t.Errorf("runs began at %v ms, want %v", got, c.want)
				}
			})
		})
	}
}

func TestRunEndsWithItsContextEvenIfWoken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var r *Runner
		runs, start := 0, time.Now()
		r = New(func(context.Context) error {
			runs++
			r.Wake()
			cancel()
			return nil
		}, time.Hour, time.Hour)
		r.Wake() // before Run
		r.Run(ctx)
		if took := time.Since(start); runs != 1 || took != 0 {
			t.Errorf("%d runs in %v, want one and no wait", runs, took)
		}
	})
}

func TestHurryCutsOnePauseShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began, runs := time.Now(), make(chan time.Duration, 3)
		r := New(func(context.Context) error {
			runs <- time.Since(began)
			return nil
		}, time.Minute, time.Hour)
		go r.Run(t.Context())
		for _, step := range []struct {
			ask  func()
			want time.Duration
		}{{r.Wake, 0}, {r.Hurry, 0}, {r.Wake, time.Minute}} {
			step.ask()
			if got := <-runs; got != step.want {
				t.Errorf("a run began after %v, want %v", got, step.want)
			}
		}
	})
}
