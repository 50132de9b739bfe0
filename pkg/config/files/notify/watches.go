package notify

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	nameEvents    = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	contentEvents = unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_ATTRIB
	// maxLinks is the kernel's own limit on symbolic links in one path.
	maxLinks = 40
)

// interest says which events of one watch matter.
type interest struct {
	names   map[string]bool
	members bool // whatever notifier.member accepts
}

// rewatch moves the watches to where the paths lead now.
func (n *notifier) rewatch() error {
	if n.file == nil {
		fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
		if err != nil {
			return fmt.Errorf("start inotify (is fs.inotify.max_user_instances used up?): %w", err)
		}
		n.fd, n.file = fd, os.NewFile(uintptr(fd), "inotify")
	}
	old := n.watches
	n.watches = map[int32]*interest{}
	for _, path := range n.paths {
		if err := n.watchPath(path); err != nil {
			return fmt.Errorf("watch %s: %w", path, err)
		}
	}
	for watch := range old {
		if n.watches[watch] == nil {
			_, _ = unix.InotifyRmWatch(n.fd, uint32(watch)) // fails if the inode has gone
		}
	}
	return nil
}

func (n *notifier) watchPath(path string) error {
	target, err := n.follow(".", path)
	if err != nil || target == "" {
		return err
	}
	// Watch the target itself too. A file that is bind-mounted into a container changes with no event in its folder.
	self, err := n.add(target, "", nameEvents|contentEvents|unix.IN_MOVE_SELF)
	if err != nil || n.member == nil {
		return err
	}
	self.members = true
	for _, e := range n.members(target) {
		if e.Type()&fs.ModeSymlink != 0 {
			if _, err := n.follow(target, e.Name()); err != nil {
				return err
			}
		}
	}
	return nil
}

func (n *notifier) members(folder string) []fs.DirEntry {
	entries, _ := os.ReadDir(folder) // none if it is a file
	return slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return n.member == nil || !n.member(e.Name()) })
}

// follow resolves path from dir as the kernel does, and watches every name on the way. It adds each watch before it
// reads the name, so that no change in between is missed. It returns "" if the path does not exist.
func (n *notifier) follow(dir, path string) (string, error) {
	for links := 0; path != "" && links <= maxLinks; {
		if filepath.IsAbs(path) {
			dir = "/"
		}
		name, rest, _ := strings.Cut(strings.TrimLeft(path, "/"), "/")
		rest = strings.TrimLeft(rest, "/")
		events := uint32(nameEvents)
		if rest == "" {
			events |= contentEvents
		}
		if _, err := n.add(dir, name, events); err != nil {
			return "", err
		}
		next := filepath.Join(dir, name)
		switch link, err := os.Readlink(next); {
		case err == nil:
			links++
			path = strings.TrimSuffix(link+"/"+rest, "/")
		case errors.Is(err, unix.EINVAL): // not a link
			dir, path = next, rest
		default:
			return "", nil
		}
	}
	if path != "" {
		return "", nil
	}
	return dir, nil
}

// add watches path for events about name. It skips a path that is missing or unreadable, because the caller's read of
// the files reports that.
func (n *notifier) add(path, name string, events uint32) (*interest, error) {
	watch, err := unix.InotifyAddWatch(n.fd, path, events|unix.IN_MASK_ADD|unix.IN_EXCL_UNLINK)
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.EACCES):
		return new(interest), nil
	case errors.Is(err, unix.ENOSPC):
		return nil, errors.New("no inotify watch is left: raise fs.inotify.max_user_watches")
	case err != nil:
		return nil, err
	}
	i := n.watches[int32(watch)]
	if i == nil {
		i = &interest{names: map[string]bool{}}
		n.watches[int32(watch)] = i
	}
	i.names[name] = true
	return i, nil
}
