package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// Process is a program running in the background. It is killed when its test
// ends, and if the test failed, the end of its output is logged.
type Process struct {
	t       TB
	name    string
	cmd     *exec.Cmd
	logPath string
	done    chan struct{}
}

// Start starts cmd, and collects its output. The name is for messages.
func Start(t TB, name string, cmd *exec.Cmd) *Process {
	t.Helper()
	return start(t, name, cmd, cmd.Start)
}

// Start is the package's [Start], on the host.
func (h *Host) Start(name string, cmd *exec.Cmd) *Process {
	h.t.Helper()
	return start(h.t, name+" on "+h.Name, cmd, func() error { return h.NS.Do(cmd.Start) })
}

func start(t TB, name string, cmd *exec.Cmd, launch func() error) *Process {
	t.Helper()
	p := &Process{t: t, name: name, cmd: cmd, logPath: filepath.Join(t.TempDir(), "log"), done: make(chan struct{})}
	log, err := os.Create(p.logPath)
	if err != nil {
		t.Fatalf("%v", err)
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := launch(); err != nil {
		t.Fatalf("starting %s: %v", name, err)
	}
	go func() {
		_ = cmd.Wait() // Wait reports the status
		close(p.done)
	}()
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() {
			const tail = 40
			lines := strings.SplitAfter(p.Log(), "\n")
			t.Logf("last output of %s:\n%s", name, strings.Join(lines[max(0, len(lines)-tail):], ""))
		}
	})
	return p
}

// Pid returns the process ID.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Log returns all output so far.
func (p *Process) Log() string {
	b, err := os.ReadFile(p.logPath)
	if err != nil {
		return err.Error()
	}
	return string(b)
}

// AwaitLog waits until the output contains text.
func (p *Process) AwaitLog(text string) {
	p.t.Helper()
	Eventually(p.t, "output of "+p.name, func() error {
		if !strings.Contains(p.Log(), text) {
			return fmt.Errorf("no %q", text)
		}
		return nil
	})
}

// Await calls check until it returns nil. It fails after limit, or as soon as the process ends.
func (p *Process) Await(limit time.Duration, check func() error) {
	p.t.Helper()
	err := Poll(limit, func() error {
		if !p.Running() {
			p.t.Fatalf("%s ended early: %v", p.name, p.cmd.ProcessState)
		}
		return check()
	})
	if err != nil {
		p.t.Fatalf("waiting for %s: %v", p.name, err)
	}
}

// Running reports whether the process has not ended yet.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(sig syscall.Signal) { _ = p.cmd.Process.Signal(sig) }

// Wait waits for the process to end by itself.
func (p *Process) Wait() *os.ProcessState {
	p.t.Helper()
	select {
	case <-p.done:
		return p.cmd.ProcessState
	case <-time.After(Patience):
		p.t.Fatalf("%s is still running after %v", p.name, Patience)
		return nil
	}
}

// Stop sends SIGTERM and waits for the end.
func (p *Process) Stop() *os.ProcessState {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// Kill sends SIGKILL and waits for the end.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.done
}

// Tool finds a program on PATH or in KUBEBUILDER_ASSETS.
func Tool(t TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if assets := os.Getenv("KUBEBUILDER_ASSETS"); err != nil && assets != "" {
		path, err = exec.LookPath(filepath.Join(assets, name))
	}
	if err != nil {
		t.Fatalf("%s is not on PATH or in KUBEBUILDER_ASSETS; hack/install-tools.sh installs it, and make finds it there", name)
	}
	return path
}
