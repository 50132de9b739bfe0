package doctor

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// kernelTrial offers the kernel rules, in transactions that are never committed.
type kernelTrial struct {
	nftables func(*rule.Delta) error
	iptables func(model.Family) error
}

// lacks returns what the kernel refuses. First it probes for each module, as the daemon does when a load fails. Then it
// offers the full chains that the daemon would write without the missing modules. That finds an old kernel which has a
// module, but not some operation of it that the rules use.
func (t kernelTrial) lacks(settings ruleset.Settings, families model.PerFamily[bool]) []ruleset.Lack {
	lacks := ruleset.FindLacks(t.nftables, families)
	settings.Families = families
	settings.DoWithout(lacks)
	for _, family := range model.FamiliesIn(settings.Families) {
		if err := t.nftables(settings.AllChains(family)); err != nil {
			lacks = append(lacks, ruleset.Lack{Family: family, Err: err})
		}
		if !settings.Gated {
			continue
		}
		if err := t.iptables(family); err != nil {
			modules := ruleset.Module{Name: "nft_compat " + iptables.Modules[family]}
			lacks = append(lacks, ruleset.Lack{Module: modules, Family: family, Err: err})
		}
	}
	return lacks
}

func (e examination) features(f *findings) {
	var named []string
	for _, lack := range e.Lacks {
		level, fix := Warn, "on the host: modprobe -a "+lack.Name+"; or use a kernel that has them"
		switch {
		case e.severity(lack.Family) == OK, slices.Contains(named, lack.Name):
			continue
		case lack.Need == ruleset.ForAddresses:
			level, fix = Note, "none: nftproxy lists the host's addresses itself"
		case lack.Need == ruleset.ForFamily:
			level = e.severity(lack.Family)
		}
		if lack.Name == "" {
			fix = "use a newer kernel, or keep kube-proxy"
		}
		named = append(named, lack.Name)
		f.add(level, fix, "the kernel refuses %s for %s: %v", lack.Need, lack.Family, lack.Err)
	}
	f.unknown(e.FeaturesErr)
	f.otherwise("the kernel takes NAT, source ranges, affinity, source hashing and counters")
}
