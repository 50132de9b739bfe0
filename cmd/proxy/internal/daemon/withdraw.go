package daemon

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// maxLoad is how long our rules wait for kube-proxy's. It may never serve a family.
const maxLoad = 5 * time.Minute

// liveKubeProxy is the rival of a real node.
type liveKubeProxy struct {
	d     *daemon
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
	traces, _ := migrate.ReadTraces(k.d.iptables, family) // what cannot be read is waited for
	nftablesMode := k.d.nftablesModeServes(family)
	if !traces.Loaded && !nftablesMode && time.Since(k.since) < maxLoad {
		return nil
	}
	err := k.d.conn.Withdraw(family)
	if nftablesMode {
		// The other modes have made the fixed iptables chains their own.
		err = errors.Join(err, firewall.Remove(ctx))
	}
	if err == nil {
		k.cleared[family] = true
		klog.InfoS("kube-proxy serves, and no rule of nftproxy's is left", "family", family)
	}
	return err
}
