package files

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/files/notify"
)

// A save can take several steps, between which no writer has the file open. What
// looks like such a step must last for a while before it is believed.
const (
	// lossGrace is for a file that is gone, blank or broken.
	lossGrace = time.Second
	// removalGrace is for a file with fewer objects, as a script may append the rest.
	removalGrace = 200 * time.Millisecond
)

// Watch follows the manifests of from, which h must have been given, until ctx
// ends. It tells h what has changed and then calls report with the new snapshot.
// If the manifests are broken, h keeps the last good state and report gets the
// error. Watch itself fails only if it cannot watch.
func Watch(ctx context.Context, from *Snapshot, h config.Handler, nodeName string, report func(*Snapshot, error)) error {
	notifier, err := notify.New(from.paths, isManifest)
	if err != nil {
		return err
	}
	defer notifier.Close()

	w := &watcher{good: from, handler: h, nodeName: nodeName, report: report}
	for latest := from; ; {
		// The first round finds what changed between Load and now.
		next, err := latest.reload()
		latest = cmp.Or(next, latest)
		var again time.Duration
		if !notifier.Torn() {
			again = w.consider(next, err)
		}
		if err := wait(ctx, notifier, again); ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// wait waits for a change or, unless it is zero, for limit.
func wait(ctx context.Context, notifier *notify.Notifier, limit time.Duration) error {
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	if err := notifier.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return nil
}

type watcher struct {
	handler  config.Handler
	nodeName string
	report   func(*Snapshot, error)

	good    *Snapshot
	failure string // the error last reported, while it lasts

	// While reloads are held back: since when, and for how long.
	doubted time.Time
	hold    time.Duration
}

// consider acts on the outcome of a reload, or returns when to look again.
func (w *watcher) consider(next *Snapshot, err error) (again time.Duration) {
	if grace := w.grace(next, err); grace > 0 {
		if w.hold == 0 {
			w.doubted = time.Now()
		}
		w.hold = max(w.hold, grace)
		if left := w.hold - time.Since(w.doubted); left > 0 {
			return left
		}
	}
	w.hold = 0

	switch {
	case err != nil && err.Error() != w.failure:
		w.failure = err.Error()
		w.report(nil, err)
	case err == nil && (w.failure != "" || !maps.EqualFunc(next.files, w.good.files, sameContent)):
		next.deliverChanges(w.good, w.handler, w.nodeName)
		w.good, w.failure = next, ""
		w.report(next, nil)
	}
	return 0
}

func (w *watcher) grace(next *Snapshot, err error) time.Duration {
	if err != nil {
		return lossGrace
	}
	var grace time.Duration
	for _, o := range next.missing(w.good) {
		if f := next.files[o.at.path]; f == nil || f.blank {
			return lossGrace
		}
		grace = removalGrace
	}
	return grace
}

func sameContent(a, b *file) bool { return a.sum == b.sum }
