package daemon

import (
	"context"
	"net/netip"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/migrate"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// Prepare sets the sysctls, so that a later run needs only CAP_NET_ADMIN. Most
// Services work without them, so a failure is only logged.
func Prepare(ctx context.Context, o *options.Options) {
	host.TuneConntrack(o.Conntrack)
	sysctls := firewall.Sysctls{RouteLocalnet: o.Proxy.NodePorts.RouteLocalnet, IPForward: o.Proxy.Behavior.IPForward}
	if err := firewall.Prepare(ctx, sysctls); err != nil {
		klog.Warningf("Cannot set a sysctl: %v", err)
	}
}

// removeLeftoversAfter removes kube-proxy's leftovers once our rules do their job.
func removeLeftoversAfter(ctx context.Context, synced <-chan struct{}, w *firewall.Worker, ipvsExclude []netip.Prefix) {
	select {
	case <-ctx.Done():
	case <-synced:
		migrate.TakeOver(ctx, ipvsExclude, w.Mark())
		w.Recheck() // the leftovers may have been the last users of its chains
	}
}

// rulesInPlace reports whether an earlier run's or kube-proxy's rules serve.
func rulesInPlace(reader *nft.Reader) bool {
	for _, family := range model.Families {
		if serving, _ := reader.Serving(family); serving { // in doubt, say no
			return true
		}
	}
	return migrate.Serving()
}

// inheritedAffinity reads kube-proxy's affinity records.
func inheritedAffinity() ruleset.StickyClients {
	records, err := migrate.ReadAffinity()
	if err != nil {
		klog.ErrorS(err, "Some of kube-proxy's sticky clients may get another endpoint")
	}
	return records.Clients
}
