package daemon

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
)

const (
	// restartGrace is how long kube-proxy may be away before nftproxy takes over. It is short,
	// as the health ports are shut meanwhile. One that comes back later loses no connection.
	restartGrace = 1250 * time.Millisecond

	waitPeriod = 250 * time.Millisecond
)

// waiter keeps nftproxy out of kube-proxy's way.
type waiter struct {
	// find returns nil if kube-proxy is not running, and makeWay is called again and again while it is.
	find    func(context.Context) (*migrate.KubeProxy, error)
	makeWay func(context.Context)
	// report is called when the reason to wait changes, and with nil at the end.
	report func(*query.Waiting)
}

// untilGone returns once kube-proxy has not shown itself within patience, or has
// shown itself and then stayed away for restartGrace.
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
