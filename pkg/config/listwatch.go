package config

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

// listWatch makes the list and watch requests of one reflector. It adds four things to what client-go does:
//   - It records since when the reflector has had no working watch, for [Watcher.Staleness].
//   - It retries a request that got no answer within seconds. A request that the server answers with an error is left
//     to the reflector's back-off, which grows to a minute.
//   - It notices that etcd has been restored from a backup, and has the reflector list again.
//   - It makes the reflector try a plain list before a streaming one.
//
// The reflector calls it from one goroutine at a time. Other goroutines read only the atomic fields.
type listWatch struct {
	resource
	client *Client
	lost   atomic.Pointer[time.Time] // since when there has been no working watch, or nil
	// refusal holds the error of the latest list or watch, which may be nil.
	refusal atomic.Pointer[error]

	// preloaded is the reflector's first list, if it was fetched ahead.
	preloaded *metainternalversion.List
	// interrupted is set if the server may have restarted since the last list.
	interrupted bool
	// restored is set from when etcd is found to be behind us, until the next list.
	restored bool
	// listCut is set from when a plain list is cut short, until the next attempt.
	listCut bool
}

func (lw *listWatch) request(o metav1.ListOptions) *rest.Request {
	o.LabelSelector = lw.labelSelector
	o.FieldSelector = lw.fieldSelector
	if lw.restored {
		o.ResourceVersion = "" // the server would wait in vain to catch up with our version
	}
	return lw.client.get(lw.api, lw.name, o)
}

// listed is called when the handler has been given a whole list.
func (lw *listWatch) listed() {
	lw.lost.Store(nil)
	lw.interrupted = false
	lw.restored = false
}

func (lw *listWatch) loseTouch() { lw.lost.CompareAndSwap(nil, new(time.Now())) }

// record keeps the outcome of an attempt for [listWatch.failure], and returns it with its remedy.
func (lw *listWatch) record(err error) error {
	err = withRemedy(err)
	lw.refusal.Store(&err)
	return err
}

// failure says why the latest attempt failed, or is empty.
func (lw *listWatch) failure() string {
	for _, err := range []*error{lw.client.unreachable.Load(), lw.refusal.Load()} {
		if err != nil && *err != nil {
			return (*err).Error()
		}
	}
	return ""
}

// unavailable reports whether err means that an optional resource is missing or forbidden, as ServiceCIDRs are in
// older clusters. The proxy then does without it.
func (lw *listWatch) unavailable(err error) bool {
	return !slices.Contains(model.RequiredResources[:], lw.name) && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err))
}

// listOnce makes one attempt at a list. It returns nil for an optional resource that the server does not offer.
func (lw *listWatch) listOnce(ctx context.Context) (*metainternalversion.List, error) {
	ctx = klog.NewContext(ctx, logr.Discard()) // the caller reports the error
	list, err := lw.list(ctx, lw.request(metav1.ListOptions{ResourceVersion: anyVersion}))
	switch {
	case lw.unavailable(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("list %s from %s: %w", lw.name, lw.client.Server(), withRemedy(err))
	}
	return list, nil
}

// ListWithContext lists for the reflector. For an optional resource that is unavailable, it keeps asking and does not
// return, so that the reflector logs no errors.
func (lw *listWatch) ListWithContext(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
	if list := lw.preloaded; list != nil {
		lw.preloaded = nil
		return list, nil
	}
	delay := lw.client.timing.unavailable.DelayFunc()
	for first := true; ; first = false {
		list, err := reconnecting(ctx, lw.client, func() (runtime.Object, error) { return lw.list(ctx, lw.request(o)) })
		lw.listCut = errors.Is(err, errListCut)
		if !lw.unavailable(err) {
			return list, lw.record(err)
		}
		lw.lost.Store(nil)
		if first {
			klog.FromContext(ctx).Info("The API server does not offer this resource; going on without it", "reason", err)
		}
		_ = runner.Sleep(ctx, delay()) // the next request fails if ctx has ended
	}
}

// errPlainList refuses the reflector's request for a streaming list. The reflector then falls back to a plain list:
// see ListAndWatchWithContext in https://github.com/kubernetes/client-go/blob/v0.37.2/tools/cache/reflector.go
//
// A plain list is compressed, and takes less CPU at both ends. But the API server cuts it off after a minute, so
// after a plain list has been cut short, the next attempt may stream.
var errPlainList = errors.New("a plain list is tried first")

// WatchWithContext opens a watch, which may start with a streaming list.
func (lw *listWatch) WatchWithContext(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
	lw.loseTouch()
	if o.SendInitialEvents != nil && !lw.listCut {
		return nil, errPlainList
	}
	lw.listCut = false
	w, err := reconnecting(ctx, lw.client, func() (watch.Interface, error) { return lw.openWatch(ctx, o) })
	if err != nil && ctx.Err() != nil {
		return watch.NewProxyWatcher(nil), nil // the reflector would log an error as it stops
	}
	return w, lw.record(err)
}

func (lw *listWatch) openWatch(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
	o.Watch = true
	note := &watchNote{timeout: time.Duration(*o.TimeoutSeconds) * time.Second}
	expiry := time.Now().Add(note.timeout)
	w, err := lw.request(o).Watch(context.WithValue(ctx, watchNoteKey{}, note))
	if err != nil {
		lw.interrupted = true
		return nil, err
	}
	if o.SendInitialEvents == nil {
		if err := lw.checkHistory(ctx, o.ResourceVersion); err != nil {
			w.Stop()
			return nil, err
		}
		lw.lost.Store(nil)
	}
	return stopHook{w, func() {
		lw.loseTouch()
		// A watch that ends before its timeout, and that our transport did not end, may mean a restart of the server.
		lw.interrupted = time.Now().Before(expiry) && !note.cut.Load()
	}}, nil
}

// checkHistory fails if the server's resourceVersion is behind the one that a watch resumes from, as it is after etcd
// has been restored from a backup. The server accepts such a watch but sends nothing, so we would miss changes. The
// error makes the reflector list again. The check costs a request, so it is made only after an interruption.
func (lw *listWatch) checkHistory(ctx context.Context, version string) error {
	if !lw.interrupted {
		return nil
	}
	latest, err := lw.list(ctx, lw.request(metav1.ListOptions{Limit: 1}))
	if err != nil {
		return err
	}
	order, err := resourceversion.CompareResourceVersion(latest.ResourceVersion, version)
	if err != nil || order >= 0 { // versions that are not numbers say nothing
		return nil
	}
	lw.restored = true
	return fmt.Errorf("the server is back at resourceVersion %s from %s, as after a restore of etcd; listing again",
		latest.ResourceVersion, version)
}

// stopHook calls stopped when a watch has ended. That is reliable, because the reflector stops every watch that it
// opens.
type stopHook struct {
	watch.Interface
	stopped func()
}

func (w stopHook) Stop() {
	w.Interface.Stop()
	w.stopped()
}

// reconnecting repeats a request until the server answers it, or ctx ends.
func reconnecting[T any](ctx context.Context, c *Client, request func() (T, error)) (T, error) {
	delay := c.timing.reconnect.DelayFunc()
	for {
		result, err := request()
		_, unanswered := errors.AsType[*url.Error](err)
		if !unanswered || runner.Sleep(ctx, delay()) != nil {
			return result, err
		}
	}
}
