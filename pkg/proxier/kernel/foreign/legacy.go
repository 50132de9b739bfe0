package foreign

import (
	"cmp"
	"maps"
	"net"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// legacyPriorities gives the place of each legacy table at the hooks that come before routing.
var legacyPriorities = map[string]int32{"raw": -300, iptables.Mangle: -150, iptables.NAT: -100, iptables.Filter: 0}

// legacyChains lists the built-in chains of legacy iptables that have a rule or the policy DROP. A legacy table
// can only be read whole, so it also stores the rules of every chain for [Reader.Rules].
func (r *Reader) legacyChains(family model.Family) (chains []BaseChain, err error) {
	for _, name := range slices.Sorted(maps.Keys(legacyPriorities)) {
		id := iptables.ID{Backend: iptables.Legacy, Family: family, Name: name}
		names, err := r.legacy.Uses(id)
		if err != nil {
			return nil, err
		}
		read, err := r.legacy.Read(id, slices.Collect(maps.Keys(names))...)
		if err != nil {
			return nil, err
		}
		table := Table{netfilter.TableOf(family, name), true}
		for chain, c := range read.Chains {
			rules := make([]Rule, len(c.Rules))
			for i, rule := range c.Rules {
				rules[i] = legacyRule(rule)
				rules[i].Chain, rules[i].Number = Chain{table, chain}, i+1
			}
			r.rules[Chain{table, chain}] = rules
		}
		for point, chain := range iptables.Builtins {
			if c := read.Chains[chain]; c.DropPolicy || len(c.Rules) > 0 {
				hook := netfilter.Hook{Type: name, Point: uint32(point), Priority: legacyPriorities[name]}
				chains = append(chains, BaseChain{Chain{table, chain}, hook, c.DropPolicy})
			}
		}
	}
	return chains, nil
}

// legacyRule knows matches on the source and the connection's state, and no others.
func legacyRule(r iptables.Rule) Rule {
	d := decoder{comment: r.Comment}
	if r.States != 0 {
		d.add(xtStates(r.States, r.NotStates))
	}
	if r.Source.IsValid() {
		f := model.PerFamily[field]{sourceAddr4, sourceAddr6}[model.FamilyOf(r.Source.Addr())]
		addr := r.Source.Addr().AsSlice()
		d.add(match{f, net.CIDRMask(r.Source.Bits(), 8*len(addr)), []span{{addr, addr}}, r.NotSource})
	}
	understood := iptables.Match{Source: r.Source, NotSource: r.NotSource, States: r.States, NotStates: r.NotStates}
	if r.Target == iptables.Reset || r.Match != understood {
		d.add(match{field: "[matches]"})
	}
	actions := map[iptables.Target]Action{
		iptables.Accept: Accept, iptables.Drop: Drop, iptables.Reject: Reject, iptables.Reset: Reject,
		iptables.Return: leave, iptables.Jump: jump, iptables.Goto: goTo,
	}
	d.Target = r.Chain
	d.act(actions[r.Target], cmp.Or(string(actions[r.Target]), "[target]"))
	return d.finish()
}
