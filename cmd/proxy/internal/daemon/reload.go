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

// retryRefused paces new attempts at a configuration that was refused. The file is tried again although it has not
// changed, because the cause may lie elsewhere, such as a kubeconfig that does not exist yet. An attempt may list
// objects, and every node has the same file, so the delays grow and have jitter to spare the API server.
var retryRefused = wait.Backoff{Duration: time.Second, Factor: 2, Jitter: 1, Cap: 30 * time.Second, Steps: math.MaxInt}

// reloader applies each change to the configuration file in place.
type reloader struct {
	*daemon
	// refused identifies the file that was last refused, so that new attempts at it are not counted as reloads. It
	// holds the file's settings or, if they cannot be read, the error. It is empty while the file is in force.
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

// refusal returns the text of the stored error, or "" if there is none.
func refusal(last *atomic.Pointer[error]) string {
	if err := last.Load(); err != nil && *err != nil {
		return (*err).Error()
	}
	return ""
}

// reload acts on the outcome of reading the file. It returns when to read it again, or zero to wait for a change.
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

// refuse records that the file cannot be used. It counts each version of the file once, and logs each new reason.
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

// reconfigure puts new options into effect without a restart. If it fails, the old ones stay in force.
func (d *daemon) reconfigure(ctx context.Context, next *options.Options) (err error) {
	old := d.options
	var src *Source
	if next.Client != old.Client || next.Proxy.NodeName != old.Proxy.NodeName {
		src, err = OpenSource(next)
		if err != nil {
			return err
		}
		// List from the new source while the old one still runs. If we switched first and the new one never answered,
		// the rules would stop following the cluster, and the health checks of every node would fail.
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
	// bindAddressHardFail applies only at the start: a port that is taken must not end a proxy that was working.
	d.listen(next, nil)
	d.stopPending = d.start(func(ctx context.Context) { d.confirm(ctx, next, applied) })
	return nil
}

// confirm reports a successful reload once applied is closed, which is when the kernel's rules follow o.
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
			d.tuneForSteadyState()
			d.metrics.ConfigReloaded(nil)
			klog.InfoS("Reloaded the configuration", "file", o.ConfigFile)
			return
		}
	}
}
