package deadnodes

import (
	"context"
	"sync"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// linger keeps a node on a poor link from costing two commits for each check.
const linger = 10 * time.Second

// hearing has the rules note replies for as long as any node is in doubt.
type hearing struct {
	set func(on bool) (applied <-chan struct{})

	mu    sync.Mutex
	users int
}

// begin returns once the kernel notes replies. Call end even if it fails.
func (h *hearing) begin(ctx context.Context) error {
	h.mu.Lock()
	h.users++
	applied := h.set(true)
	h.mu.Unlock()
	select {
	case <-applied:
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (h *hearing) end() {
	time.AfterFunc(linger, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.users--; h.users == 0 {
			h.set(false)
		}
	})
}

// anyReplied reports whether one of the endpoints has replied to a client since a time.
func (w *Worker) anyReplied(endpoints []endpoint, since time.Time) (bool, error) {
	for _, e := range endpoints {
		left, err := w.reader.TimeLeft(w.Table(), ruleset.Answered, e.addr)
		if err != nil || left > 0 && ruleset.AnsweredTimeout-left <= time.Since(since) {
			return err == nil, err
		}
	}
	return false, nil
}

// inUse reports whether any node is in doubt, or just was.
func (h *hearing) inUse() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.users > 0
}
