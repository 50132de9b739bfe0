package files

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"syscall"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/files/notify"
)

// Saving a file can take several steps, such as removing it and then writing a new one. No writer has it open in
// between, so inotify cannot tell that more is to come. A reload that would remove objects or fail is therefore held
// back for a grace period, and counts only if the files are still like that afterwards.
const (
	// lossGrace is for a file that is gone, empty or broken.
	lossGrace = time.Second
	// removalGrace is for a file with fewer objects, as a script may append the rest.
	removalGrace = 200 * time.Millisecond
)

// retryRead is the time after which a file that could not be read is tried again. The cause, such as a shortage of
// file descriptors, may end without any inotify event.
const retryRead = 2 * time.Second

// Watch follows the manifests of from until ctx ends. h must have been given from already. After each change, Watch
// tells h the differences, and then calls report with the snapshot in force. If report also gets an error, some or
// all of that snapshot's objects are the last good ones.
func Watch(ctx context.Context, from *Snapshot, h config.Handler, nodeName string, report func(*Snapshot, error)) {
	w := &watcher{good: from, handler: h, nodeName: nodeName, report: report}
	latest := from // the last snapshot that was read, even if it is held back
	notify.Follow(ctx, from.paths, isManifest, func() (*Snapshot, error) { return latest.reload() },
		func(next *Snapshot, err error) time.Duration {
			latest = cmp.Or(next, latest)
			again := w.consider(next, err)
			if _, unreadable := errors.AsType[syscall.Errno](err); unreadable {
				return cmp.Or(again, retryRead)
			}
			return again
		})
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

// consider delivers the outcome of a reload, or holds it back and returns when to read the files again.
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

	changed := false
	if err == nil {
		err = next.keepEmptied(w.good)
		changed = !maps.EqualFunc(next.files, w.good.files, sameContent)
		next.deliverChanges(w.good, w.handler, w.nodeName)
		w.good = next
	}
	failure := ""
	if err != nil {
		failure = err.Error()
	}
	if changed || failure != w.failure {
		w.failure = failure
		w.report(w.good, err)
	}
	return 0
}

// grace returns how long to hold back the outcome of a reload, or zero to act on it at once.
func (w *watcher) grace(next *Snapshot, err error) time.Duration {
	if err != nil {
		return lossGrace
	}
	var grace time.Duration
	for _, o := range next.missing(w.good) {
		switch f := next.files[o.at.path]; {
		case f == nil, f.empty && !w.good.files[f.path].empty:
			return lossGrace
		case !f.empty:
			grace = removalGrace
		}
	}
	return grace
}

func sameContent(a, b *file) bool { return a.sum == b.sum }
