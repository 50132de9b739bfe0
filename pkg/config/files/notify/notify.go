// Package notify tells when files have changed and are ready to be read.
//
// It follows paths, not inodes, so it sees an editor's save by rename, the swap
// of a ConfigMap volume's symbolic link, and a folder that is replaced. It uses
// inotify directly, because portable wrappers hide the event that matters most:
// that a writer has closed the file. While nothing changes, nothing runs.
package notify

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A burst of changes ends with this much quiet, or after longestBurst.
	quiet        = 10 * time.Millisecond
	longestBurst = 200 * time.Millisecond
	// abandonedAfter is how long an idle writer that keeps a file open is waited for.
	abandonedAfter = time.Minute
)

// Notifier watches files and folders. It is for use by one goroutine.
type Notifier struct {
	paths  []string
	member func(name string) bool

	fd      int
	file    *os.File // fd, for reading with a deadline
	buffer  []byte
	watches map[int32]*interest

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

// New starts to watch paths, which need not exist. Where a path is a folder, the
// entries that member accepts are watched too. A nil member accepts none.
func New(paths []string, member func(name string) bool) (*Notifier, error) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("watch files (is fs.inotify.max_user_instances used up?): %w", err)
	}
	n := &Notifier{
		paths: paths, member: member,
		fd: fd, file: os.NewFile(uintptr(fd), "inotify"), buffer: make([]byte, 4096),
		writing: map[entry]bool{},
	}
	if err := n.rewatch(); err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// Close stops watching.
func (n *Notifier) Close() { n.file.Close() }

// Wait returns once something may have changed since New or the last Wait, and
// no writer is halfway through a file. If ctx ends first, it returns ctx's error,
// and the next Wait goes on where it left off.
func (n *Notifier) Wait(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = n.file.SetReadDeadline(time.Now()) })()
	for {
		due := n.due()
		if !due.IsZero() && !time.Now().Before(due) {
			n.first, n.last, n.written = time.Time{}, time.Time{}, false
			clear(n.writing)
			return n.rewatch()
		}
		if err := n.file.SetReadDeadline(due); err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		size, err := n.file.Read(n.buffer)
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return fmt.Errorf("watch files: %w", err)
		}
		n.parse(n.buffer[:size])
	}
}

// Torn reports whether a file was written in place since Wait last returned nil,
// so that what was read in the meantime may be a part of it. If so, the next
// Wait reports that change.
func (n *Notifier) Torn() bool {
	for {
		size, err := unix.Read(n.fd, n.buffer)
		if err != nil {
			return n.written
		}
		n.parse(n.buffer[:size])
	}
}

// due returns when to report the pending changes, or zero if there are none.
func (n *Notifier) due() time.Time {
	switch {
	case n.first.IsZero():
		return time.Time{}
	case len(n.writing) > 0:
		return n.last.Add(abandonedAfter)
	}
	return n.first.Add(min(n.last.Sub(n.first)+quiet, longestBurst))
}

// parse reads a run of struct inotify_event.
func (n *Notifier) parse(events []byte) {
	for len(events) >= unix.SizeofInotifyEvent {
		watch, mask := binary.NativeEndian.Uint32(events), binary.NativeEndian.Uint32(events[4:])
		end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(events[12:])
		name := bytes.TrimRight(events[unix.SizeofInotifyEvent:end], "\x00")
		n.note(entry{int32(watch), string(name)}, mask)
		events = events[end:]
	}
}

func (n *Notifier) note(e entry, mask uint32) {
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		clear(n.writing) // the events that close them may be lost
		n.written = true
	case !n.wants(e):
		return
	case mask&unix.IN_MODIFY != 0:
		n.writing[e], n.written = true, true
	case mask&unix.IN_ATTRIB == 0 || e.name == "":
		// Closed, replaced or gone. An inode reports the loss of a name as IN_ATTRIB.
		delete(n.writing, e)
	}
	if n.last = time.Now(); n.first.IsZero() {
		n.first = n.last
	}
}

func (n *Notifier) wants(e entry) bool {
	i := n.watches[e.watch]
	return i != nil && (i.names[e.name] || i.members && n.member(e.name))
}
