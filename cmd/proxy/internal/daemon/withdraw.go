package daemon

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// standBy leaves a copy of the rules that serves while a kube-proxy loads, and
// then ends by itself. If one is known to be loading, only the copy stays, so
// that nothing hides kube-proxy's rules should this process be killed.
func (d *daemon) standBy(givingWay bool) {
	written, err := d.proxier.StandBy()
	if err != nil {
		klog.ErrorS(err, "Cannot leave standby rules; if kube-proxy starts now, Services are down until its first sync")
	}
	if written && givingWay {
		for _, family := range model.FamiliesIn(d.families) {
			_ = d.conn.Withdraw(family) // makeWay tries again, and reports a failure
		}
	}
}

// liveKubeProxy finds a running kube-proxy, and makes way for it.
type liveKubeProxy struct {
	d *daemon
	// second says that it started while we held the ports.
	second bool

	found *migrate.KubeProxy
	// since is when it was first found, and cleared holds the families that have no rule of ours.
	since     time.Time
	cleared   model.PerFamily[bool]
	complaint string
}

func (k *liveKubeProxy) find(ctx context.Context) (_ *migrate.KubeProxy, err error) {
	if k.found == nil || !k.found.Alive() {
		k.found, err = migrate.FindKubeProxy(ctx, serverPorts(k.d.applied.Load())...)
	}
	return k.found, err
}

// makeWay removes our rules from each family as soon as kube-proxy's are in.
// Nothing keeps them up to date any more, and they would hide those.
func (k *liveKubeProxy) makeWay(ctx context.Context) {
	if k.since.IsZero() {
		k.since = time.Now()
	}
	var failure error
	for _, family := range model.FamiliesIn(k.d.families) {
		if !k.cleared[family] {
			failure = errors.Join(failure, k.clear(ctx, family))
		}
	}
	if failure != nil && failure.Error() != k.complaint {
		k.complaint = failure.Error()
		klog.ErrorS(failure, "Cannot remove nftproxy's rules beside kube-proxy, and will keep trying")
	}
}

func (k *liveKubeProxy) clear(ctx context.Context, family model.Family) error {
	footprint, _ := migrate.ReadFootprint(&k.d.iptables, family) // what cannot be read is waited for
	nftablesMode := k.d.nftablesModeServes(family)
	overdue := time.Since(k.since) > ruleset.StandbyLease // it may never serve this family
	if !footprint.Loaded && !nftablesMode && !overdue {
		return nil
	}
	err := errors.Join(k.d.conn.Withdraw(family), k.d.conn.DeleteStandby(family))
	if nftablesMode {
		// The other modes have made the fixed iptables chains their own.
		err = errors.Join(err, firewall.Remove(ctx))
	}
	if k.second && footprint.Started {
		// It tries a taken healthCheckNodePort again only when it syncs.
		err = errors.Join(err, migrate.RequestSync(ctx, &k.d.iptables, family))
	}
	if err == nil {
		k.cleared[family] = true
		klog.InfoS("kube-proxy serves, and no rule of nftproxy's is left", "family", family)
	}
	return err
}
