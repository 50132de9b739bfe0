package daemon

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
)

// scriptedKubeProxy runs during spans of seconds since its start.
type scriptedKubeProxy struct {
	start   time.Time
	spans   [][2]float64
	process migrate.KubeProxy
	madeWay bool
}

func (r *scriptedKubeProxy) find(context.Context) (*migrate.KubeProxy, error) {
	now := time.Since(r.start).Seconds()
	if slices.ContainsFunc(r.spans, func(s [2]float64) bool { return s[0] <= now && now <= s[1] }) {
		return &r.process, nil
	}
	return nil, nil
}

func (r *scriptedKubeProxy) makeWay(context.Context) { r.madeWay = true }

func TestUntilGone(t *testing.T) {
	for name, c := range map[string]struct {
		patience time.Duration
		spans    [][2]float64
		want     string
	}{
		"an ordinary swap is immediate": {0, nil, "[0s serve]"},
		"it stops for good":             {0, [][2]float64{{0, 60}}, "[0s running 1m0.25s expected 1m1.25s serve]"},
		"it restarts": {0, [][2]float64{{0, 1}, {2, 3}},
			"[0s running 1.25s expected 2s running 3.25s expected 4.25s serve]"},
		"it binds late": {bindWait, [][2]float64{{5, 6}}, "[0s expected 5s running 6.25s expected 7.25s serve]"},
		"a false alarm": {bindWait, nil, "[0s expected 7s serve]"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := &scriptedKubeProxy{start: time.Now(), spans: c.spans}
				var got []string
				w := waiter{find: r.find, makeWay: r.makeWay, report: func(w *query.Waiting) {
					state := "running"
					if w == nil {
						state = "serve"
					} else if w.KubeProxy == nil {
						state = "expected"
					}
					got = append(got, fmt.Sprint(time.Since(r.start), " ", state))
				}}
				if err := w.untilGone(t.Context(), c.patience); err != nil || fmt.Sprint(got) != c.want {
					t.Errorf("got %v, %v; want %s", got, err, c.want)
				}
				if r.madeWay != (len(c.spans) > 0) {
					t.Errorf("made way: %v", r.madeWay)
				}
			})
		})
	}
}

func TestUntilGoneEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Minute, cancel)
		r := &scriptedKubeProxy{start: time.Now(), spans: [][2]float64{{0, 3600}}}
		w := waiter{r.find, r.makeWay, func(*query.Waiting) {}}
		if err := w.untilGone(ctx, 0); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want %v", err, context.Canceled)
		}
	})
}
