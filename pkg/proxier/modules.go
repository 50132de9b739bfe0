package proxier

import (
	"slices"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
)

// missingModule is a kernel module that one family's rules have to do without.
type missingModule struct {
	family model.Family
	need   ruleset.Need
}

// findMissingModules looks for the cause of a load that the kernel did not
// support. It reports whether there is anything new to do without.
func (p *Proxier) findMissingModules() bool {
	l := &p.loop
	known := l.missing
	for _, family := range model.FamiliesIn(l.host().Families) {
		for _, module := range ruleset.Modules(family) {
			missing := missingModule{family, module.Need}
			if slices.Contains(l.missing, missing) || slices.Contains(l.missing, missingModule{family, ruleset.ForFamily}) {
				continue
			}
			if err := p.kernel.Try(module.Probe); nft.Unsupported(err) {
				klog.ErrorS(err, "The kernel lacks a module: load it, and restart", "module", module.Name, "family", family,
					"neededFor", module.Need)
				l.missing = append(l.missing, missing)
			}
		}
	}
	families := model.FamiliesIn(l.host().Families)
	if len(families) == 0 {
		l.missing = known // nothing can be served, so keep trying everything
		return false
	}
	p.metrics.SetFamilies(families...)
	p.health.SetFamilies(families...)
	return len(l.missing) > len(known)
}

// host returns the host, less what its kernel cannot do.
func (l *loop) host() HostFeatures {
	host := l.in.host
	for _, m := range l.missing {
		switch m.need {
		case ruleset.ForFamily:
			host.Families[m.family] = false
		case ruleset.ForHashing:
			host.noHash = true
		case ruleset.ForLogging:
			host.noLog = true
		}
	}
	return host
}
