package liveness

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// linger keeps a host on a poor link from costing two commits for each doubt.
const linger = 10 * time.Second

// Switch adds or removes one user of the rule that fills [ruleset.Answered]. The
// channel is closed once the kernel's rules follow.
type Switch func(on bool) (applied <-chan struct{})

// Hearing has the rules note replies for as long as a worker has any host in doubt.
type Hearing struct {
	set   Switch
	users atomic.Int32
}

// NewHearing returns one that is not in use.
func NewHearing(set Switch) *Hearing { return &Hearing{set: set} }

// Begin returns once the kernel notes replies. Call End even if it fails.
func (h *Hearing) Begin(ctx context.Context) error {
	h.users.Add(1)
	select {
	case <-h.set(true):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// End undoes one Begin, a little later.
func (h *Hearing) End() {
	time.AfterFunc(linger, func() {
		h.users.Add(-1)
		h.set(false)
	})
}

// InUse reports whether any host is in doubt, or just was.
func (h *Hearing) InUse() bool { return h.users.Load() > 0 }

// Replied reports whether an endpoint has replied to a client since a time.
func Replied(r *nft.Reader, table rule.TableName, endpoint netip.Addr, since time.Time) (bool, error) {
	left, err := r.TimeLeft(table, ruleset.Answered, endpoint)
	return err == nil && left > 0 && ruleset.AnsweredTimeout-left <= time.Since(since), err
}
