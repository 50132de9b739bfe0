package daemon

import (
	"os"
	"runtime"
	"runtime/debug"
)

// steadyGCPercent is how far garbage may grow the heap once the rules are in.
// Go's default would double the heap on every node to save little CPU. At 10,
// collections take two fifths of the CPU under churn with 250,000 endpoints.
const steadyGCPercent = 25

// tuneForSteadyState suits the runtime to what follows the first load: small changes, one at a
// time. It leaves alone what the environment sets.
func tuneForSteadyState(relays bool) {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(steadyGCPercent)
	}
	// A change passes through several goroutines. With more processors, each step wakes another thread.
	// Only the relay, which carries clients' data, has a use for them.
	if os.Getenv("GOMAXPROCS") == "" && !relays {
		runtime.GOMAXPROCS(1)
	}
}
