package daemon

import (
	"os"
	"runtime/debug"
)

// steadyGCPercent is how far garbage may grow the heap once the rules are in.
// Go's default would double the heap on every node to save little CPU. At 10,
// collections take two fifths of the CPU under churn with 250,000 endpoints.
const steadyGCPercent = 25

// limitGarbage applies steadyGCPercent, unless GOGC is set.
func limitGarbage() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(steadyGCPercent)
	}
}
