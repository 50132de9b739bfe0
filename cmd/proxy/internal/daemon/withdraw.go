package daemon

import (
	"context"
	"errors"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// liveKubeProxy finds a running kube-proxy, and makes way for it.
type liveKubeProxy struct {
	d *daemon
	// startedSecond is set if kube-proxy started while we held the ports.
	startedSecond bool

	found *migrate.KubeProxy
	// syncRequested is set once kube-proxy has been asked to sync. cleared marks the families from which our rules
	// have been removed, and complaint is the error that was logged last.
	syncRequested bool
	cleared       model.PerFamily[bool]
	complaint     string
}

func (k *liveKubeProxy) find(ctx context.Context) (_ *migrate.KubeProxy, err error) {
	if k.found == nil || !k.found.Alive() {
		k.found, err = migrate.FindKubeProxy(ctx, serverPorts(k.d.applied.Load())...)
	}
	return k.found, err
}

// makeWay removes our rules from each family as soon as kube-proxy's are in. We do not update them while we wait, so
// they would go stale.
func (k *liveKubeProxy) makeWay(ctx context.Context) {
	var failure error
	for _, family := range model.FamiliesIn(k.d.families) {
		if k.startedSecond && !k.syncRequested {
			// Make kube-proxy sync again. Our firewall worker may have overwritten its KUBE-SERVICES. Also, it could
			// not bind the healthCheckNodePorts while we held them, and it tries again only in a sync.
			failure = errors.Join(failure, migrate.RequestSync(ctx, &k.d.iptables, family))
		}
		if !k.cleared[family] {
			failure = errors.Join(failure, k.clear(ctx, family))
		}
	}
	k.syncRequested = k.syncRequested || failure == nil
	if failure != nil && failure.Error() != k.complaint {
		k.complaint = failure.Error()
		klog.ErrorS(failure, "Cannot remove nftproxy's rules beside kube-proxy, and will keep trying")
	}
}

// clear removes our rules from a family if kube-proxy's serve it, and otherwise does nothing.
func (k *liveKubeProxy) clear(ctx context.Context, family model.Family) error {
	// After a read error our rules stay, and the next call looks again.
	footprint, _ := migrate.ReadFootprint(&k.d.iptables, family)
	nftablesMode := k.d.nftablesModeServes(family)
	if !footprint.Serving && !nftablesMode {
		return nil
	}
	err := k.d.conn.Withdraw(family)
	if !footprint.Serving {
		// kube-proxy is in nftables mode, which has no use for the fixed iptables chains that we kept. In its other
		// modes they must stay, because it uses the same chains.
		err = errors.Join(err, firewall.Remove(ctx, family))
	}
	if err == nil {
		k.cleared[family] = true
		klog.InfoS("kube-proxy serves, and no rule of nftproxy's is left", "family", family)
	}
	return err
}
