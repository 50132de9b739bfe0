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

// kube-proxy never waits, so nftproxy has to notice one that starts second. It is in
// another pod and cannot bind its ports, so only its rules show. Those could also be a
// saved ruleset that was loaded again, so we free the metrics port, and see who takes it.
//
// In iptables and ipvs modes we put the gate back meanwhile, in case the rules are stale ones.
// Either proxy's rules are whole and current then, so it does not matter whose are in.

const (
	footprintPeriod = 2 * time.Second
	// bindWait covers the 5 s after which kube-proxy tries a taken port again.
	bindWait = 7 * time.Second
)

// errGiveWay ends serving.
var errGiveWay = errors.New("kube-proxy has started")

// notice takes word of another program's commit to nftables.
func (d *daemon) notice(n nft.Notice) {
	// nftables mode shares our table. A repair would delete its rules, and it
	// would not find out until its next change, so this cannot wait for proof.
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

func (d *daemon) nftablesModeServes(family model.Family) bool {
	serves, _ := d.reader.KubeProxyServes(family) // in doubt, say no
	return serves
}

// footprints counts a read error as no rules of kube-proxy's. Without access to
// legacy iptables that lasts, and doctor reports it.
func (d *daemon) footprints() (footprints model.PerFamily[migrate.Footprint]) {
	for _, family := range model.FamiliesIn(d.families) {
		footprints[family], _ = migrate.ReadFootprint(&d.iptables, family)
	}
	return footprints
}

// offerPort frees the metrics port for a while, and gives way if kube-proxy
// takes it. The health port stays, so a false alarm costs only a scrape.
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
