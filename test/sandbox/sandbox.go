// Package sandbox confines a test or a program to namespaces of its own.
//
// Inside there is no link to the machine's network, /run is an empty tmpfs,
// /proc shows only the sandbox, /sys is read-only, and every process dies when
// the first one ends. It needs root or unprivileged user namespaces.
package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// outsideEnv names the network namespace that the sandbox was entered from.
	outsideEnv = "NFTPROXY_SANDBOX_OUTSIDE"
	// readyEnv tells descendants, such as fuzz workers, that the set-up is done.
	readyEnv = "NFTPROXY_SANDBOX_READY"
)

// Main runs a package's tests in a sandbox and exits. Call it from TestMain.
func Main(m interface{ Run() int }) {
	Enter()
	os.Exit(m.Run())
}

// Enter returns only inside a sandbox. Outside one, it runs the program again
// in a new sandbox and exits with its status, so call it before anything that
// must not happen twice. If there can be no sandbox, it says why and exits.
func Enter() {
	if err := enter(); err != nil {
		fmt.Fprintln(os.Stderr, "sandbox:", err)
		os.Exit(1)
	}
}

// Check returns an error unless the process is in a sandbox.
func Check() error {
	if os.Getenv(readyEnv) == "" {
		return errors.New("not in a sandbox: call sandbox.Main or sandbox.Enter first")
	}
	return nil
}

func enter() error {
	current, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return fmt.Errorf("identifying the network namespace: %w", err)
	}
	switch outside := os.Getenv(outsideEnv); {
	case outside == "":
		status, err := rerun(current)
		if err != nil {
			return err
		}
		os.Exit(status)
		return nil
	case outside != current && os.Getenv(readyEnv) != "":
		return nil
	case outside != current && os.Getpid() == 1:
		return furnish()
	default:
		return fmt.Errorf("%s is set, but this process is not in a sandbox", outsideEnv)
	}
}

// rerun runs this program in new namespaces and returns its exit status.
func rerun(outside string) (int, error) {
	// The parent-death signal follows the thread that forked, not the process.
	runtime.LockOSThread()
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGHUP)

	cmd, err := start(outside, false)
	if errors.Is(err, unix.EPERM) {
		cmd, err = start(outside, true)
	}
	if err != nil {
		return 0, fmt.Errorf("cannot create namespaces (run as root, or allow unprivileged user namespaces): %w", err)
	}
	go func() {
		for sig := range signals {
			_ = cmd.Process.Signal(sig) // fails only if it has ended already
		}
	}()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, err
	}
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}

func start(outside string, userNS bool) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self)
	cmd.Args = os.Args
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	// An ordinary user's PATH lacks the folders that hold nft and conntrack.
	cmd.Env = append(os.Environ(), outsideEnv+"="+outside, readyEnv+"=", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
	}
	if userNS {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return cmd, cmd.Start()
}

// furnish prepares the new namespaces, as their first process.
func furnish() error {
	const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	for _, m := range []struct {
		fstype, target string
		flags          uintptr
	}{
		{"", "/", unix.MS_REC | unix.MS_PRIVATE}, // first, so that the others stay in here
		{"proc", "/proc", inert},
		{"sysfs", "/sys", inert | unix.MS_RDONLY},
		{"tmpfs", "/run", unix.MS_NOSUID | unix.MS_NODEV},
	} {
		if err := unix.Mount(m.fstype, m.target, m.fstype, m.flags, ""); err != nil {
			return fmt.Errorf("mounting %s (a container must be privileged; AppArmor may restrict user namespaces): %w", m.target, err)
		}
	}
	if err := loopbackUp(); err != nil {
		return err
	}
	return os.Setenv(readyEnv, "1")
}
