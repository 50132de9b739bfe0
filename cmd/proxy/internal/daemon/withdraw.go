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
	// second says that it started while we held the ports.
	startedSecond bool

	found *migrate.KubeProxy
	// asked is set once it has been asked to sync, and cleared holds the families that have no rule of ours.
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

// makeWay removes our rules from each family as soon as kube-proxy's are in.
// Nothing keeps them up to date any more.
func (k *liveKubeProxy) makeWay(ctx context.Context) {
	var failure error
	for _, family := range model.FamiliesIn(k.d.families) {
		if k.startedSecond && !k.syncRequested {
			// Only a sync brings its rules back in the gate's place, and has it try a taken healthCheckNodePort again.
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

func (k *liveKubeProxy) clear(ctx context.Context, family model.Family) error {
	footprint, _ := migrate.ReadFootprint(&k.d.iptables, family) // what cannot be read is waited for
	nftablesMode := k.d.nftablesModeServes(family)
	if !footprint.Serving && !nftablesMode {
		return nil
	}
	err := k.d.conn.Withdraw(family)
	if !footprint.Serving {
		// The other modes have made the fixed iptables chains their own.
		err = errors.Join(err, firewall.Remove(ctx, family))
	}
	if err == nil {
		k.cleared[family] = true
		klog.InfoS("kube-proxy serves, and no rule of nftproxy's is left", "family", family)
	}
	return err
}
