package daemon

import (
	"bytes"
	"context"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/files/notify"
	"github.com/nftproxy/nftproxy/pkg/config/logging"
	"github.com/nftproxy/nftproxy/pkg/config/options"
)

// retryRefused is the time after which a refused configuration is tried again. The
// cause may lie outside the file, as with a kubeconfig that is yet to be written.
const retryRefused = 2 * time.Second

// followConfig applies each change to the configuration file in place.
func (d *daemon) followConfig(ctx context.Context, flags *options.Flags) {
	if d.options.ConfigFile != "" {
		notify.Follow(ctx, []string{d.options.ConfigFile}, nil, flags.Load, d.reload)
	}
}

// refusal says why a file is refused. It is empty while the file is in force.
func refusal(last *atomic.Pointer[error]) string {
	if err := last.Load(); err != nil && *err != nil {
		return (*err).Error()
	}
	return ""
}

// reload acts on the outcome of reading the file, and says when to read it again.
func (d *daemon) reload(next *options.Options, err error) (again time.Duration) {
	before := refusal(&d.configError)
	if err == nil && before == "" && bytes.Equal(next.Configz, d.options.Configz) {
		return 0
	}
	if err == nil {
		err = d.reconfigure(next)
	}
	d.configError.Store(&err)
	switch {
	case err == nil:
		d.metrics.ConfigRefused.Set(0)
		return 0
	case before != err.Error():
		klog.ErrorS(err, "The new configuration is refused; the old one stays in force")
		d.metrics.ConfigRefused.Set(1)
		d.metrics.ConfigReloaded(err)
	}
	return retryRefused
}

// reconfigure changes nothing if it fails.
func (d *daemon) reconfigure(next *options.Options) (err error) {
	old := d.options
	var src *Source
	if next.Client != old.Client || next.Proxy.NodeName != old.Proxy.NodeName {
		src, err = OpenSource(next)
		if err != nil {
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
	d.healthServer.Listen(next.HealthzAddress, nil)
	d.metricsServer.Listen(next.MetricsAddress, nil)
	d.stopPending = d.start(func(ctx context.Context) { d.confirm(ctx, next, applied) })
	return nil
}

// confirm reports a reload once the rules follow it. With a new source, that waits
// until it has listed everything, which it may never do.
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
