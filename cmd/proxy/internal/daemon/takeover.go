package daemon

import (
	"context"
	"net/netip"
	"time"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/xtables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// removeLeftoversAfter removes kube-proxy's leftovers once ours can do their job.
func removeLeftoversAfter(ctx context.Context, synced <-chan struct{}, t *firewall.Worker, ipvsExclude []netip.Prefix) {
	select {
	case <-ctx.Done():
		return
	case <-synced:
	}
	// Some leftovers can never be removed from here, so the attempts end.
	for pause := time.Second; ; pause *= 4 {
		err := t.Sync()
		if err == nil {
			err = removeLeftovers(ctx, ipvsExclude)
		}
		if err == nil || ctx.Err() != nil {
			return
		}
		last := pause > time.Minute
		if klog.ErrorS(err, "Cannot remove all of kube-proxy's leftovers", "willRetry", !last); last {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func removeLeftovers(ctx context.Context, ipvsExclude []netip.Prefix) error {
	removed, err := host.RemoveLeftovers(ctx, ipvsExclude...)
	for _, leftover := range removed {
		klog.InfoS("Removed what kube-proxy left", "what", leftover.What)
	}
	return err
}

// rulesInPlace reports whether an earlier run's or kube-proxy's rules serve.
func rulesInPlace(reader *nft.Reader) bool {
	for _, family := range model.Families {
		if serving, _ := reader.Serving(family); serving { // in doubt, say no
			return true
		}
	}
	serving, _ := xtables.Serving()
	return serving
}

// leftoversInPlace covers legacy iptables too, and can be slow.
func leftoversInPlace() bool {
	found, _ := host.FindLeftovers()
	return len(found) > 0
}
