package daemon

import (
	"context"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/util/wait"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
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

// takeOver follows the first sync. It removes what kube-proxy has left, and watches for
// its return. before is what kube-proxy had in the kernel before that sync.
func (d *daemon) takeOver(ctx context.Context, before model.PerFamily[migrate.Footprint], ipvsExclude []netip.Prefix) {
	look := func(ctx context.Context) { before = d.lookForKubeProxy(ctx, before) }
	look(ctx) // check for a live one before deleting its rules
	if ctx.Err() != nil {
		return
	}
	d.start(func(ctx context.Context) {
		migrate.TakeOver(ctx, ipvsExclude, d.firewall.Mark())
		d.firewall.Recheck() // the leftovers may have been the last users of its chains
	})
	wait.UntilWithContext(ctx, look, footprintPeriod) // legacy iptables announces no change
}

// rulesInPlace reports whether an earlier run's or kube-proxy's rules serve.
func (d *daemon) rulesInPlace(footprints model.PerFamily[migrate.Footprint]) bool {
	return slices.ContainsFunc(model.Families[:], func(family model.Family) bool {
		serving, _ := d.reader.Serving(family) // in doubt, say no
		return serving || footprints[family].Loaded
	})
}

// inheritedAffinity reads kube-proxy's affinity records.
func inheritedAffinity() ruleset.StickyClients {
	records, err := migrate.ReadAffinity()
	if err != nil {
		klog.ErrorS(err, "Some of kube-proxy's sticky clients may get another endpoint")
	}
	return records.Clients
}
