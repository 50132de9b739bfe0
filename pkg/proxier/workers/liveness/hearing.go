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

// linger is how long the rule stays after its last use. A host on a poor link is in doubt again and again, and
// would otherwise cost one commit to add the rule and one to remove it each time.
const linger = 10 * time.Second

// Switch adds or removes one user of a rule that notes packets, such as the one that fills [ruleset.Answered].
// The channel is closed once the kernel's rules follow.
type Switch func(on bool) (applied <-chan struct{})

// Hearing keeps a rule in the kernel only while a worker doubts that some host is alive. The rule notes packets
// of established connections too, so every packet pays for it.
type Hearing struct {
	set   Switch
	users atomic.Int32
}

// NewHearing returns one that is not in use.
func NewHearing(set Switch) *Hearing { return &Hearing{set: set} }

// Begin returns once the rule is in the kernel. Call End even if it fails.
func (h *Hearing) Begin(ctx context.Context) error {
	h.users.Add(1)
	select {
	case <-h.set(true):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// End undoes one Begin, after [linger].
func (h *Hearing) End() {
	time.AfterFunc(linger, func() {
		h.users.Add(-1)
		h.set(false)
	})
}

// InUse reports whether any host is in doubt, or just was.
func (h *Hearing) InUse() bool { return h.users.Load() > 0 }

// Replied reports whether an endpoint has replied to a client since a time. Each reply resets the timeout of
// the endpoint's element, so the time that the element has left gives the age of the last reply.
func Replied(r *nft.Reader, table rule.TableName, endpoint netip.Addr, since time.Time) (bool, error) {
	left, err := r.TimeLeft(table, ruleset.Answered, endpoint)
	return err == nil && left > 0 && ruleset.AnsweredTimeout-left <= time.Since(since), err
}
