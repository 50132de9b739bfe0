package daemon

import (
	"os"
	"runtime"
	"runtime/debug"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// steadyGCPercent is the GOGC in force after the first load. Go's default of 100 would double the heap on every node,
// and save little CPU. It is no lower because with GOGC=10, garbage collection takes two fifths of the CPU under churn
// with 250,000 endpoints.
const steadyGCPercent = 25

// tuneForSteadyState tunes the Go runtime for the work after the first load: small changes, one at a time. GOGC and
// GOMAXPROCS in the environment take precedence.
func (d *daemon) tuneForSteadyState() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(steadyGCPercent)
	}
	if os.Getenv("GOMAXPROCS") != "" {
		return
	}
	// A change passes through several goroutines in turn. With more than one processor, each step wakes another
	// thread, which costs CPU and gains nothing. Only the localhost relay, which copies clients' data, can use more.
	if d.proxier.View.Host().Relay == (model.PerFamily[bool]{}) {
		runtime.GOMAXPROCS(1)
	} else {
		runtime.SetDefaultGOMAXPROCS()
	}
}
