package proxier

import (
	"slices"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// findMissingModules is called when the kernel has refused a load as unsupported. It finds out which modules are
// missing, so that the next load can leave out the rules that need them. It reports whether it has found any new
// ones, and so whether to load again at once.
func (p *Proxier) findMissingModules() bool {
	l := &p.loop
	lacks := slices.DeleteFunc(ruleset.FindLacks(p.kernel.Try, l.in.host.Families), func(lack ruleset.Lack) bool {
		return !nft.Unsupported(lack.Err)
	})
	if len(lacks) <= len(l.lacks) {
		return false
	}
	for _, lack := range lacks {
		if lack.Need == ruleset.ForAddresses {
			klog.InfoS("The kernel lacks a module, so the rules go by the daemon's list of the host's addresses", "module", lack.Name)
		} else {
			klog.ErrorS(lack.Err, "The kernel lacks a module: load it, and restart",
				"module", lack.Name, "family", lack.Family, "neededFor", lack.Need)
		}
	}
	left := ruleset.Settings{Families: l.in.host.Families}
	left.DoWithout(lacks)
	families := model.FamiliesIn(left.Families)
	if len(families) == 0 {
		return false // nothing can be served, so keep trying everything
	}
	l.lacks = lacks
	p.metrics.SetFamilies(families...)
	p.health.SetFamilies(families...)
	return true
}

// host returns the host, with what the loop has learnt of it.
func (l *loop) host() HostFeatures {
	host := l.in.host
	host.lacks, host.addresses = l.lacks, l.in.addresses
	return host
}
