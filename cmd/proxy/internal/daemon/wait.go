package daemon

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
)

const (
	// restartGrace is how long kube-proxy may be gone, as in a restart, before nftproxy takes over. It is short,
	// because nobody answers at the health ports meanwhile. If kube-proxy comes back later, nftproxy gives way again,
	// and no connection is lost.
	restartGrace = 1250 * time.Millisecond

	waitPeriod = 250 * time.Millisecond
)

// waiter waits for as long as kube-proxy runs.
type waiter struct {
	// find returns nil if kube-proxy is not running. makeWay is called at each poll that finds it.
	find    func(context.Context) (*migrate.KubeProxy, error)
	makeWay func(context.Context)
	// report is called when the reason to wait changes, and with nil at the end.
	report func(*query.Waiting)
}

// untilGone returns if kube-proxy is not found within patience. Once it has been found, untilGone returns when it has
// been gone for restartGrace.
func (w waiter) untilGone(ctx context.Context, patience time.Duration) error {
	var last query.Waiting
	deadline := time.Now().Add(patience)
	return wait.PollUntilContextCancel(ctx, waitPeriod, true, func(ctx context.Context) (bool, error) {
		other, err := w.find(ctx)
		if err != nil {
			return false, err
		}
		now := query.Waiting{KubeProxy: other}
		switch {
		case other != nil:
			deadline = time.Now().Add(restartGrace)
		case time.Now().Before(deadline):
			now.Until = deadline
		default:
			w.report(nil)
			return true, nil
		}
		if now != last {
			last = now
			w.report(&now)
		}
		if other != nil {
			w.makeWay(ctx)
		}
		return false, nil
	})
}
