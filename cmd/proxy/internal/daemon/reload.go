package daemon

import (
	"bytes"
	"context"
	"math"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/files/notify"
	"github.com/nftproxy/nftproxy/pkg/config/logging"
	"github.com/nftproxy/nftproxy/pkg/config/options"
)

// retryRefused paces the attempts at a refused configuration. The cause may lie outside
// the file, as with a kubeconfig that is yet to be written. An attempt may ask the API
// server for lists, and every node has the same file, so they slow down and spread out.
var retryRefused = wait.Backoff{Duration: time.Second, Factor: 2, Jitter: 1, Cap: 30 * time.Second, Steps: math.MaxInt}

// reloader applies each change to the configuration file in place.
type reloader struct {
	*daemon
	// refused tells the file that is refused from others: it is its settings or, if
	// they cannot be read, the reason. It is empty while the file is in force.
	refused string
	pause   wait.DelayFunc // between attempts at that file
}

func (d *daemon) followConfig(ctx context.Context, flags *options.Flags) {
	if d.options.ConfigFile == "" {
		return
	}
	r := &reloader{daemon: d}
	notify.Follow(ctx, []string{d.options.ConfigFile}, nil, flags.Load, func(next *options.Options, err error) time.Duration {
		return r.reload(ctx, next, err)
	})
}

// refusal says why a file is refused. It is empty while the file is in force.
func refusal(last *atomic.Pointer[error]) string {
	if err := last.Load(); err != nil && *err != nil {
		return (*err).Error()
	}
	return ""
}

// reload acts on the outcome of reading the file, and says when to read it again.
func (r *reloader) reload(ctx context.Context, next *options.Options, err error) (again time.Duration) {
	if err != nil {
		return r.refuse(err.Error(), err)
	}
	if r.refused == "" && bytes.Equal(next.Configz, r.options.Configz) {
		return 0
	}
	err = r.reconfigure(ctx, next)
	if ctx.Err() != nil {
		return 0
	}
	if err != nil {
		return r.refuse(string(next.Configz), err)
	}
	r.refused = ""
	r.configError.Store(nil)
	r.metrics.ConfigRefused.Set(0)
	return 0
}

// refuse counts each refused file once, and logs each new reason.
func (r *reloader) refuse(file string, err error) (again time.Duration) {
	if refusal(&r.configError) != err.Error() {
		klog.ErrorS(err, "The new configuration is refused; the old one stays in force")
	}
	r.configError.Store(&err)
	if file != r.refused {
		r.refused, r.pause = file, retryRefused.DelayFunc()
		r.metrics.ConfigRefused.Set(1)
		r.metrics.ConfigReloaded(err)
	}
	return r.pause()
}

// reconfigure changes nothing if it fails.
func (d *daemon) reconfigure(ctx context.Context, next *options.Options) (err error) {
	old := d.options
	var src *Source
	if next.Client != old.Client || next.Proxy.NodeName != old.Proxy.NodeName {
		src, err = OpenSource(next)
		if err != nil {
			return err
		}
		// The old source goes on meanwhile. Were it stopped for one that never lists,
		// the rules would freeze, and the health checks of every node would fail.
		if err := src.preload(ctx, d.proxier.Tracker); err != nil {
			return err
		}
	}
	if err := logging.Update(next.Logging); err != nil {
		return err
	}
	Warn(next.Warnings, old.Warnings)

	if bit := next.Proxy.MasqueradeBit; bit != old.Proxy.MasqueradeBit {
		if err := d.firewall.Expect(1 << bit); err != nil {
			klog.ErrorS(err, "Cannot make iptables accept the new masquerade mark in advance")
		}
	}

	if d.stopPending != nil {
		d.stopPending()
	}
	d.options = next
	if src != nil {
		d.stopSource()
		d.proxier.Tracker.Reset()
	}
	applied := d.apply(next)
	if src != nil {
		d.useSource(src)
	}
	// A port that is taken must not end a proxy that was working.
	d.listen(next, nil)
	d.stopPending = d.start(func(ctx context.Context) { d.confirm(ctx, next, applied) })
	return nil
}

// confirm reports a reload once the rules follow it.
func (d *daemon) confirm(ctx context.Context, o *options.Options, applied <-chan struct{}) {
	overdue := time.After(o.Proxy.SyncPeriod)
	for {
		select {
		case <-ctx.Done():
			return
		case <-overdue:
			klog.ErrorS(nil, "The new configuration is not in force yet, as no sync has succeeded since", "file", o.ConfigFile)
		case <-applied:
			d.publish(o)
			d.metrics.ConfigReloaded(nil)
			klog.InfoS("Reloaded the configuration", "file", o.ConfigFile)
			return
		}
	}
}
