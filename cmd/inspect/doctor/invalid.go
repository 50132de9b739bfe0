package doctor

import (
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/foreign"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// manyInvalid is how many invalid packets in a second cause a warning. A few are normal: they arrive after the
// conntrack entry of a closed connection has gone.
const manyInvalid = 5

// InvalidDrops counts what the proxy's rule against invalid packets has dropped.
type InvalidDrops struct {
	Rule              string
	Total, LastSecond uint64
}

// watchInvalid reads the counter of the rule in KUBE-FORWARD that drops invalid packets. If that is not zero, it reads
// it again a second later, to tell a present fault from an old one.
func watchInvalid() (list []InvalidDrops) {
	before := invalidRules()
	if before == (model.PerFamily[*foreign.Rule]{}) {
		return nil
	}
	time.Sleep(time.Second)
	for family, after := range invalidRules() {
		// A counter that has gone down belongs to a rule that was written again meanwhile.
		if after != nil && before[family] != nil && after.Packets >= before[family].Packets {
			list = append(list, InvalidDrops{after.String(), after.Packets, after.Packets - before[family].Packets})
		}
	}
	return list
}

// invalidRules returns each family's rule against invalid packets, or nil if there is none or it has dropped nothing.
func invalidRules() (rules model.PerFamily[*foreign.Rule]) {
	reader := foreign.NewReader()
	defer reader.Close()
	for _, family := range model.Families {
		chains, _ := reader.BaseChains(family) // the check of the firewall reports the error
		if rule := reader.DropsInvalid(chains, firewall.ForwardChain); rule != nil && rule.Packets > 0 {
			rules[family] = rule
		}
	}
	return rules
}

// invalid reports on the rules that have dropped invalid packets. If none has, the check is left out of the report.
func (e examination) invalid(f *findings) {
	for _, d := range e.Invalid {
		if d.LastSecond < manyInvalid {
			f.add(OK, "", "the proxy's own rule has dropped %d invalid packets, %d of them in the last second: %s",
				d.Total, d.LastSecond, d.Rule)
			continue
		}
		f.add(Warn, "to see their route, run kubectl nftproxy trace --invalid --node "+e.needs.NodeName,
			"the proxy's own rule has dropped %d invalid packets, %d of them in the last second: %s; "+
				"the likely cause is an asymmetric route, and otherwise lost conntrack entries or packets outside TCP's window",
			d.Total, d.LastSecond, d.Rule)
	}
}
