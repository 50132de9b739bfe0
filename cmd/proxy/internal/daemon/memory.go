package daemon

import (
	"context"
	"os"
	"runtime/debug"
)

// steadyGCPercent is how far garbage may grow the heap once the rules are in.
// A change allocates a few kilobytes, so collections stay rare, and Go's default
// would double the heap on every node to save next to no CPU.
const steadyGCPercent = 10

// limitGarbage applies steadyGCPercent after the first sync, unless GOGC is set.
func limitGarbage(ctx context.Context, synced <-chan struct{}) {
	select {
	case <-ctx.Done():
	case <-synced:
		if os.Getenv("GOGC") == "" {
			debug.SetGCPercent(steadyGCPercent)
		}
	}
}
