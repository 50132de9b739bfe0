package firewall

import (
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// hintChain is an empty chain that kubelet makes in table mangle, to show which back end the host uses:
// https://github.com/kubernetes-sigs/iptables-wrappers
const hintChain = "KUBE-IPTABLES-HINT"

// relevantChains lists, by table, the chains that a pass reads.
var relevantChains = map[string][]string{
	iptables.Filter: {iptables.Input, iptables.Forward, iptables.Output, ForwardChain, HealthChain, RefusalChain, GuardChain},
	iptables.NAT:    {iptables.Prerouting, iptables.Output, iptables.Postrouting, GateChain, PassedChain, MasqueradeChain, MarkChain},
	iptables.Mangle: {hintChain},
}

// tables holds the relevant chains of every table.
type tables map[iptables.ID]iptables.Table

func (s tables) table(backend iptables.Backend, family model.Family, name string) iptables.Table {
	return s[iptables.ID{Backend: backend, Family: family, Name: name}]
}

// where lists the back ends in which a table of either family passes a test.
func (s tables) where(name string, test func(iptables.Table) bool) (backends []iptables.Backend) {
	for _, backend := range iptables.Backends {
		if test(s.table(backend, model.IPv4, name)) || test(s.table(backend, model.IPv6, name)) {
			backends = append(backends, backend)
		}
	}
	return backends
}

func (s tables) holders(table, chain string) []iptables.Backend {
	return s.where(table, func(t iptables.Table) bool { return t.Has(chain) })
}

// A home is the one iptables back end that holds our chains. It must be the one that kube-proxy would use. In the
// other, our accept rules would come before network policies that kube-proxy's traffic has to pass.
type home struct {
	backend iptables.Backend
	reason  homeReason
}

// homeReason says how a home was chosen. A greater value is stronger evidence.
type homeReason uint8

const (
	byDefault   homeReason = iota // no sign of either program: where our chains are already, or else iptables-nft
	byHint                        // kubelet uses it
	byKubeProxy                   // kube-proxy used it, and will again after a rollback
)

// home chooses the home from the evidence in the tables. It keeps the last choice if the evidence is now weaker
// than it was then. A firewall's reload deletes kubelet's hint for a while, and the chains must not move because
// of that.
func (s tables) home(last home) home {
	var now home
	hinted := s.holders(iptables.Mangle, hintChain)
	inherited := s.where(iptables.NAT, func(nat iptables.Table) bool {
		return HasKubeProxyRules(nat) || slices.ContainsFunc(nat.Chains[GateChain].Rules, func(r iptables.Rule) bool {
			return r.Comment == inheritedGateComment
		})
	})
	switch present := s.holders(iptables.Filter, ForwardChain); {
	case len(inherited) == 1:
		now = home{inherited[0], byKubeProxy}
	case len(hinted) > 0:
		now = home{hinted[0], byHint}
	case len(present) > 0:
		now.backend = present[0]
	default:
		return last
	}
	if now.reason < last.reason {
		return last
	}
	return now
}

// HasKubeProxyRules reports whether packets meet kube-proxy's Service rules in a nat table. The caller must have
// read PREROUTING and [GateChain]. Both proxies have that chain, but only kube-proxy's jumps to further KUBE-
// chains.
func HasKubeProxyRules(nat iptables.Table) bool {
	return entersGateChain(nat, func(r iptables.Rule) bool { return strings.HasPrefix(r.Chain, "KUBE-") })
}

// HasGate reports whether packets meet our gate in a nat table, read as for [HasKubeProxyRules].
func HasGate(nat iptables.Table) bool {
	return !HasKubeProxyRules(nat) && entersGateChain(nat, func(r iptables.Rule) bool { return r.Target == iptables.Accept })
}

// entersGateChain reports whether PREROUTING jumps to GateChain, and that has a rule for which meets holds.
func entersGateChain(nat iptables.Table, meets func(iptables.Rule) bool) bool {
	return slices.ContainsFunc(nat.Chains[iptables.Prerouting].Rules, policy{}.gateChain().IsJump) &&
		slices.ContainsFunc(nat.Chains[GateChain].Rules, meets)
}

// edit is a plan for one table.
type edit struct {
	table iptables.ID
	plan  iptables.Plan
}

// editsOf returns an edit for each chain. plan is OwnedChain.Ensure or OwnedChain.Remove.
func editsOf(
	table iptables.ID, chains []iptables.OwnedChain, plan func(iptables.OwnedChain, iptables.Table) []iptables.Change,
) (edits []edit) {
	for _, chain := range chains {
		edits = append(edits, edit{table, func(t iptables.Table) []iptables.Change { return plan(chain, t) }})
	}
	return edits
}

func tablesOf(backend iptables.Backend, family model.Family) (filter, nat iptables.ID) {
	filter = iptables.ID{Backend: backend, Family: family, Name: iptables.Filter}
	return filter, iptables.ID{Backend: backend, Family: family, Name: iptables.NAT}
}

// leave returns the edits that take a family's chains out of one back end, except MarkChain, PassedChain and the
// guard. The gate goes first, so that no connection is let through once the other chains are gone.
func leave(backend iptables.Backend, family model.Family) []edit {
	filter, nat := tablesOf(backend, family)
	gateFirst := policy{}.natChains()
	slices.Reverse(gateFirst)
	return slices.Concat(
		editsOf(nat, gateFirst, iptables.OwnedChain.Remove),
		editsOf(filter, policy{}.filterChains(), iptables.OwnedChain.Remove))
}

// remove returns the edits that take a family's chains out of both back ends, except the guard.
func remove(family model.Family) (edits []edit) {
	for _, backend := range iptables.Backends {
		_, nat := tablesOf(backend, family)
		edits = append(edits, leave(backend, family)...)
		edits = append(edits, edit{nat, removeMarkChain}, edit{nat, passed.Remove})
	}
	return edits
}

// keepMarkChains returns the edits that keep MarkChain wherever a network plugin may jump to it: in the home, and
// in a back end that has it already. If nothing shows which back end the host uses, it goes in each that has a
// table.
func (s tables) keepMarkChains(h home, family model.Family, p policy) (edits []edit) {
	for _, backend := range iptables.Backends {
		filter, nat := tablesOf(backend, family)
		inUse := s[nat].Exists || s[filter].Exists
		if backend == h.backend || s[nat].Has(MarkChain) || h.reason == byDefault && inUse {
			edits = append(edits, edit{nat, p.markChain().Ensure})
		}
	}
	return edits
}

// keepGuard returns the edit that keeps the guard. One back end is enough, since a packet that either drops is
// gone.
func (h home) keepGuard() edit {
	filter, _ := tablesOf(h.backend, model.IPv4)
	return edit{filter, guard.Ensure}
}
