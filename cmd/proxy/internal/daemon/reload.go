package daemon

import (
	"bytes"
	"context"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/files/notify"
	"github.com/nftproxy/nftproxy/pkg/config/options"
)

// followConfig applies each change to the configuration file in place.
func (d *daemon) followConfig(ctx context.Context, flags *options.Flags) {
	if d.options.ConfigFile == "" {
		return
	}
	notifier, err := notify.New([]string{d.options.ConfigFile}, nil)
	if err != nil {
		klog.ErrorS(err, "Cannot watch the configuration file; changes to it need a restart")
		return
	}
	defer notifier.Close()

	// The first round finds a change that came before the notifier.
	for complaint := ""; err == nil; err = notifier.Wait(ctx) {
		next, err := flags.Load()
		if notifier.Torn() {
			continue
		}
		if err == nil && complaint == "" && bytes.Equal(next.Configz, d.options.Configz) {
			continue
		}
		if err == nil {
			err = d.reconfigure(next)
		}
		switch {
		case err == nil:
			complaint = ""
			d.metrics.ConfigReloaded(nil)
			klog.InfoS("Reloaded the configuration", "file", next.ConfigFile)
		case err.Error() != complaint:
			complaint = err.Error()
			d.metrics.ConfigReloaded(err)
			klog.ErrorS(err, "The new configuration is refused; the old one stays in force")
		}
	}
}

// reconfigure changes nothing if it fails.
func (d *daemon) reconfigure(next *options.Options) (err error) {
	old := d.options
	var src *Source
	if next.Client != old.Client || next.Proxy.NodeName != old.Proxy.NodeName {
		if src, err = OpenSource(next); err != nil {
			return err
		}
	}
	if err := next.Logging.Apply(); err != nil {
		return err
	}
	Warn(next.Warnings, old.Warnings)

	if bit := next.Proxy.MasqueradeBit; bit != old.Proxy.MasqueradeBit {
		if err := d.firewall.Expect(1 << bit); err != nil {
			klog.ErrorS(err, "Cannot make iptables accept the new masquerade mark in advance")
		}
	}

	d.options = next
	if src != nil {
		d.stopSource()
		d.proxier.Tracker.Reset()
	}
	d.apply()
	if src != nil {
		d.useSource(src)
	}
	// A port that is taken must not end a proxy that was working.
	d.healthServer.listen(next.HealthzAddress, false)
	d.metricsServer.listen(next.MetricsAddress, false)
	return nil
}
