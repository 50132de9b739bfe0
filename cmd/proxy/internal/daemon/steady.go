package daemon

import (
	"os"
	"runtime"
	"runtime/debug"
)

// steadyGCPercent is the GOGC in force after the first load. Go's default of 100 would double the heap on every node,
// and save little CPU. At 10, garbage collection takes two fifths of the CPU under churn with 250,000 endpoints.
const steadyGCPercent = 25

// tuneForSteadyState tunes the Go runtime for the work after the first load: small changes, one at a time. GOGC and
// GOMAXPROCS in the environment take precedence.
func tuneForSteadyState(relays bool) {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(steadyGCPercent)
	}
	// A change passes through several goroutines in turn. With more than one processor, each step wakes another
	// thread, which costs CPU and gains nothing. Only the localhost relay, which copies clients' data, can use more.
	if os.Getenv("GOMAXPROCS") == "" && !relays {
		runtime.GOMAXPROCS(1)
	}
}
