package daemon

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// This file notices a kube-proxy that starts while we serve, as the package comment describes.

const (
	// footprintPeriod paces the looks at kube-proxy's footprint.
	footprintPeriod = 2 * time.Second
	// bindWait is how long kube-proxy gets to bind a port that we have freed. It tries every 5 s: see serveMetrics in
	// https://github.com/kubernetes/kubernetes/blob/master/cmd/kube-proxy/app/server.go
	bindWait = 7 * time.Second
)

// errGiveWay stops a daemon in favour of kube-proxy.
var errGiveWay = errors.New("kube-proxy has started")

// notice is called when another program has committed to nftables, or when notices of commits were lost.
func (d *daemon) notice(n nft.Notice) {
	// If kube-proxy in nftables mode has written to our table, give way without waiting for proof that it runs.
	// Otherwise the proxier would repair the table and so delete kube-proxy's rules, and kube-proxy would not find
	// out until its next change. Lost notices count only after our first sync: until then, the rules of a kube-proxy
	// that has stopped are still there.
	suspect := n.OurTable || n.Lost && d.synced()
	if suspect && slices.ContainsFunc(model.FamiliesIn(d.families), d.nftablesModeServes) {
		d.fail(errGiveWay)
		return
	}
	d.proxier.Notice(n)
	if n.IPTables || n.Lost {
		d.firewall.Recheck()
		select {
		case d.iptablesChanged <- struct{}{}:
		default:
		}
	}
}

func (d *daemon) synced() bool { return !d.health.Snapshot().LastSync.IsZero() }

// nftablesModeServes reports whether a family has the rules of kube-proxy's nftables mode.
func (d *daemon) nftablesModeServes(family model.Family) bool {
	serves, _ := d.reader.KubeProxyServes(family) // in doubt, say no
	return serves
}

// footprints reads which of kube-proxy's iptables chains each family has. A table that cannot be read counts as
// having none. Such an error is permanent without access to legacy iptables, and doctor reports it.
func (d *daemon) footprints() (footprints model.PerFamily[migrate.Footprint]) {
	for _, family := range model.FamiliesIn(d.families) {
		footprints[family], _ = migrate.ReadFootprint(&d.iptables, family)
	}
	return footprints
}

// offerPort frees the metrics port for bindWait, and gives way if kube-proxy binds it. The health port stays open, so a
// false alarm costs only a scrape of the metrics. With bindAddressHardFail it gives way at once instead. A false alarm
// then closes all ports, and stops rule updates, for bindWait.
func (d *daemon) offerPort(ctx context.Context) {
	o := d.applied.Load()
	if o.BindAddressHardFail {
		d.fail(errGiveWay) // with this configuration kube-proxy exits unless it gets both ports
		return
	}
	klog.InfoS("kube-proxy's rules have appeared; freeing the metrics port to see whether it is running")
	d.metricsServer.WhileClosed(func() (reopen bool) {
		err := wait.PollUntilContextTimeout(ctx, waitPeriod, bindWait, true, func(ctx context.Context) (bool, error) {
			other, _ := migrate.FindKubeProxy(ctx, serverPorts(o)...) // the next poll tries again
			return other != nil, nil
		})
		if err == nil {
			d.fail(errGiveWay)
		} else if ctx.Err() == nil {
			klog.InfoS("No kube-proxy took the metrics port; carrying on")
		}
		return ctx.Err() == nil
	})
}
