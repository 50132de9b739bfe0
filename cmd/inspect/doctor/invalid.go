package doctor

import (
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/foreign"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/firewall"
)

// manyInvalid in a second are more than the stragglers of closed connections usually explain.
const manyInvalid = 5

// InvalidDrops counts what the proxy's rule against invalid packets has dropped.
type InvalidDrops struct {
	Rule              string
	Total, LastSecond uint64
}

// watchInvalid takes a second, if the rule has ever dropped a packet.
func watchInvalid() (list []InvalidDrops) {
	before := invalidRules()
	if before == (model.PerFamily[*foreign.Rule]{}) {
		return nil
	}
	time.Sleep(time.Second)
	for family, after := range invalidRules() {
		if after != nil && before[family] != nil && after.Packets >= before[family].Packets { // or it was written anew
			list = append(list, InvalidDrops{after.String(), after.Packets, after.Packets - before[family].Packets})
		}
	}
	return list
}

// invalidRules returns the rules that have dropped a packet.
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

// invalid has a finding only where packets have been dropped.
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
