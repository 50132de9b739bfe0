package lab

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nftproxy/nftproxy/test/sandbox"
)

// TB is the part of testing.TB that a lab needs. [Main] supplies one to programs.
type TB interface {
	Helper()
	Logf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
	TempDir() string
}

// Must ends the test if there is an error.
func Must(t TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatalf("%v", err)
	}
}

// Patience bounds the waits for things that must happen. It is generous,
// since only a failing test waits that long.
var Patience = 30 * time.Second

// Eventually calls check until it returns nil, and fails t with its last error after [Patience].
func Eventually(t TB, what string, check func() error) {
	t.Helper()
	if err := Poll(Patience, check); err != nil {
		t.Fatalf("waiting for %s: %v", what, err)
	}
}

// Poll calls check until it returns nil or the time is up, and returns its last result.
func Poll(limit time.Duration, check func() error) error {
	for start := time.Now(); ; {
		err := check()
		waited := time.Since(start)
		if err == nil || waited > limit {
			return err
		}
		time.Sleep(min(time.Millisecond+waited/10, 100*time.Millisecond))
	}
}

// Main is the main function of a program that uses labs: it enters a sandbox,
// calls f, and exits with status 1 if f failed. See [sandbox.Enter].
func Main(f func(TB)) {
	sandbox.Enter()
	if !Run(f) {
		os.Exit(1)
	}
}

// Run calls f as package testing would, runs its clean-ups, and reports whether it passed.
func Run(f func(TB)) bool {
	p := &program{}
	var running sync.WaitGroup
	running.Go(func() { f(p) })
	running.Wait()
	for _, cleanup := range slices.Backward(p.cleanups) {
		running.Go(cleanup)
		running.Wait()
	}
	return !p.Failed()
}

// program is a TB that logs to standard error.
type program struct {
	failed   atomic.Bool
	mu       sync.Mutex
	cleanups []func()
}

func (p *program) Helper()      {}
func (p *program) Failed() bool { return p.failed.Load() }

func (p *program) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (p *program) Fatalf(format string, args ...any) {
	p.Logf(format, args...)
	p.failed.Store(true)
	runtime.Goexit()
}

func (p *program) Cleanup(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, f)
}

// TempDir uses the sandbox's /run, so that even a killed program leaves no file behind.
func (p *program) TempDir() string {
	dir, err := os.MkdirTemp("/run", "lab")
	if err != nil {
		p.Fatalf("%v", err)
	}
	p.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}
