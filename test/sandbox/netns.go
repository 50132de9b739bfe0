package sandbox

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const threadNetNS = "/proc/thread-self/ns/net"

// NetNS is a network namespace inside the sandbox.
type NetNS struct {
	file *os.File
}

// NewNetNS makes a network namespace that holds only lo, which is up.
func NewNetNS() (*NetNS, error) {
	if err := Check(); err != nil {
		return nil, err
	}
	ns := &NetNS{}
	err := visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if err := loopbackUp(); err != nil {
			return err
		}
		ns.file, err = os.Open(threadNetNS)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("creating a network namespace: %w", err)
	}
	return ns, nil
}

// Do calls f on a thread in the namespace. Sockets that f opens and processes
// that it starts stay there; goroutines that it starts do not run there.
func (ns *NetNS) Do(f func() error) error {
	return visit(func() error { return unix.Setns(ns.Fd(), unix.CLONE_NEWNET) }, f)
}

// Fd returns a descriptor of the namespace, valid until Close.
func (ns *NetNS) Fd() int { return int(ns.file.Fd()) }

// Path returns a file that names the namespace to any process in the sandbox.
func (ns *NetNS) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.Fd()) }

// Command is exec.Command in the namespace. It goes through util-linux's
// nsenter, which becomes the program, so the process ID is the program's own.
func (ns *NetNS) Command(name string, args ...string) *exec.Cmd {
	path, err := exec.LookPath(name)
	cmd := exec.Command("nsenter", append([]string{"--net=" + ns.Path(), "--", path}, args...)...)
	if err != nil {
		cmd.Err = err
	}
	return cmd
}

// Close releases the namespace. It ends with its last socket and process.
func (ns *NetNS) Close() error { return ns.file.Close() }

// visit calls move and then f on this goroutine's thread, and brings the thread home.
func visit(move, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := unix.Open(threadNetNS, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("opening %s: %w", threadNetNS, err)
	}
	defer unix.Close(home)
	if err := move(); err != nil {
		return fmt.Errorf("changing network namespace: %w", err)
	}
	defer func() {
		if err := unix.Setns(home, unix.CLONE_NEWNET); err != nil {
			// Other goroutines would inherit the thread, and its namespace.
			panic(fmt.Sprintf("sandbox: returning to the thread's network namespace: %v", err))
		}
	}()
	return f()
}

func loopbackUp() error {
	const loopbackIndex = 1
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}); err != nil {
		return fmt.Errorf("bringing lo up: %w", err)
	}
	return nil
}
