// Package notify tells when files have changed and are ready to be read.
//
// It follows paths, not inodes, so it sees an editor's save by rename, the swap
// of a ConfigMap volume's symbolic link, and a folder that is replaced. It uses
// inotify directly, because portable wrappers hide the event that matters most:
// that a writer has closed the file. While nothing changes, nothing runs.
//
// Other programs can use up a node's inotify instances or watches. Until some are
// free again, it reports a possible change every pollInterval.
package notify

import (
	"bytes"
	"context"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// A burst of changes ends with this much quiet, or after longestBurst.
	quiet        = 10 * time.Millisecond
	longestBurst = 200 * time.Millisecond
	// abandonedAfter is how long to wait for a writer that keeps a file open but writes no more.
	abandonedAfter = time.Minute
	pollInterval   = time.Second
)

// Follow calls read at once, and again each time that the files change, until ctx ends. The paths need not exist.
// Where one is a folder, the entries that member accepts count too.
//
// The result of each read goes to apply, unless a file was being written meanwhile. apply returns the time after
// which to read again even without a change, or zero.
func Follow[T any](ctx context.Context, paths []string, member func(name string) bool,
	read func() (T, error), apply func(T, error) (again time.Duration),
) {
	n := newNotifier(paths, member)
	defer n.close()
	for ctx.Err() == nil {
		result, err := read()
		var again time.Duration
		if !n.beingWritten() {
			again = apply(result, err)
		}
		n.wait(ctx, again)
	}
}

// notifier watches files and folders. It is for use by one goroutine.
type notifier struct {
	paths  []string
	member func(name string) bool

	file    *os.File // the inotify instance; nil while polling
	fd      int      // of file, for reading without a wait
	buffer  []byte
	watches map[int32]*interest
	logged  bool // the log says that it polls

	// The times of the first and last change not yet reported, or zero.
	first, last time.Time
	written     bool           // one of those changes was a write in place
	writing     map[entry]bool // files written to and not yet closed
}

// entry is a name in a watched folder or, with no name, what is watched itself.
type entry struct {
	watch int32
	name  string
}

func newNotifier(paths []string, member func(name string) bool) *notifier {
	n := &notifier{paths: paths, member: member, buffer: make([]byte, 4096), writing: map[entry]bool{}}
	n.restart()
	return n
}

func (n *notifier) close() {
	if n.file != nil {
		n.file.Close()
	}
	n.file, n.watches = nil, nil
}

// restart forgets the pending changes, and watches for the next.
func (n *notifier) restart() {
	n.first, n.last, n.written = time.Time{}, time.Time{}, false
	clear(n.writing)
	err := n.rewatch()
	if err != nil {
		n.close()
	}
	switch {
	case err != nil && !n.logged:
		klog.ErrorS(err, "Cannot watch files; reading them every second instead", "paths", n.paths)
	case err == nil && n.logged:
		klog.InfoS("Watching files again", "paths", n.paths)
	}
	n.logged = err != nil
}

// wait reports true once something may have changed, and no writer is halfway through a file. It reports false if ctx
// ends first, or if limit is not zero and passes. The changes seen so far then stay pending for the next call.
func (n *notifier) wait(ctx context.Context, limit time.Duration) bool {
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	if n.file != nil {
		n.readUntilDue(ctx)
	} else {
		_ = runner.Sleep(ctx, pollInterval) // ctx is looked at below
	}
	if ctx.Err() != nil {
		return false
	}
	n.restart()
	return true
}

// readUntilDue takes in events until a change is to be reported, or ctx ends.
func (n *notifier) readUntilDue(ctx context.Context) {
	// Only the deadline can make a read of an open instance fail.
	file := n.file
	defer context.AfterFunc(ctx, func() { _ = file.SetReadDeadline(time.Now()) })()
	for due := n.due(); due.IsZero() || time.Now().Before(due); due = n.due() {
		_ = file.SetReadDeadline(due)
		if ctx.Err() != nil {
			return
		}
		size, _ := file.Read(n.buffer)
		n.parse(n.buffer[:size])
	}
}

// beingWritten reports whether a file was written in place since the last change was
// reported, so that what was read in the meantime may be a part of it. If so, the
// next wait reports that change.
func (n *notifier) beingWritten() bool {
	if n.file == nil {
		return slices.ContainsFunc(n.paths, n.justWritten)
	}
	for {
		size, err := unix.Read(n.fd, n.buffer)
		if err != nil {
			return n.written
		}
		n.parse(n.buffer[:size])
	}
}

// justWritten reports whether a file was modified within pollInterval. While polling, that is the only sign of a
// writer.
func (n *notifier) justWritten(path string) bool {
	files := []string{path}
	for _, e := range n.members(path) {
		files = append(files, filepath.Join(path, e.Name()))
	}
	return slices.ContainsFunc(files, func(file string) bool {
		info, err := os.Stat(file)
		return err == nil && !info.IsDir() && time.Since(info.ModTime()).Abs() < pollInterval
	})
}

// due returns when to report the pending changes, or zero if there are none.
func (n *notifier) due() time.Time {
	switch {
	case n.first.IsZero():
		return time.Time{}
	case len(n.writing) > 0:
		return n.last.Add(abandonedAfter)
	}
	return n.first.Add(min(n.last.Sub(n.first)+quiet, longestBurst))
}

// parse reads a run of struct inotify_event.
func (n *notifier) parse(events []byte) {
	for len(events) >= unix.SizeofInotifyEvent {
		watch, mask := binary.NativeEndian.Uint32(events), binary.NativeEndian.Uint32(events[4:])
		end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(events[12:])
		name := bytes.TrimRight(events[unix.SizeofInotifyEvent:end], "\x00")
		n.note(entry{int32(watch), string(name)}, mask)
		events = events[end:]
	}
}

func (n *notifier) note(e entry, mask uint32) {
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		clear(n.writing) // the events that close them may be lost
		n.written = true
	case !n.wants(e):
		return
	case mask&unix.IN_MODIFY != 0:
		n.writing[e], n.written = true, true
	case mask&unix.IN_ATTRIB == 0 || e.name == "":
		// The file was closed, replaced or deleted, so there is no writer to wait for. A watch on the file itself
		// reports that it was unlinked as IN_ATTRIB.
		delete(n.writing, e)
	}
	n.last = time.Now()
	if n.first.IsZero() {
		n.first = n.last
	}
}

func (n *notifier) wants(e entry) bool {
	i := n.watches[e.watch]
	return i != nil && (i.names[e.name] || i.members && n.member(e.name))
}
