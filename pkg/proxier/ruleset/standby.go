package ruleset

import (
	"iter"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// In iptables and ipvs modes kube-proxy deletes our tables as it starts, and has
// no rules of its own until its first sync. The standby is a copy of the rules,
// in a table that it does not know of, that serves in between. It comes after
// iptables' rules, and acts only while it holds a lease.

// StandbyLease is the longest that a standby serves.
const StandbyLease = 10 * time.Minute

var lease = &rule.Set{Name: "lease", Comment: "this table acts only until this expires", Key: addrKey, Size: 16, Dynamic: true}

// Standby returns the installed rules as a standby, in the form of
// [Step.Everything], and the records that let it serve.
func (s *State) Standby() (iter.Seq[*rule.Delta], []rule.Record) {
	step := &Step{state: s, settings: s.installedSettings}
	var leases []rule.Record
	var sets []setChange
	for _, family := range model.FamiliesIn(step.settings.Families) {
		l := layout{Settings: step.settings, family: family, features: s.uses.features.after(nil)}
		l.build()
		l.standBy()
		step.chains = appendChains(step.chains, family, l.chains)

		sets = append(sets, setChange{Object: lease, Family: family})
		element := rule.Element{Set: lease, Frontend: model.Frontend{Addr: family.Unspecified()}}
		leases = append(leases, rule.Record{Element: element, Family: family, Timeout: StandbyLease, Left: StandbyLease})
	}
	return step.everything(sets), leases
}

// standBy changes the base chains that build wrote.
func (l *layout) standBy() {
	leaseKey := rule.Key{l.byNodePort().addr}
	expired := rule.Rule{rule.In{Key: leaseKey, Set: lease, Not: true}, rule.Return{}}
	isClusterIP := rule.Rule{byAddress.in(Frontends), byAddress.notIn(external)}

	// The lease ends early when kube-proxy's rules are in. A packet tells, as it
	// leaves the NAT hooks with its first translation: one for a ClusterIP that
	// passed our main table, and never came here, was translated by iptables.
	const passed = model.DaemonPriority + 0x10
	hasPassed := rule.HasPriority{Value: passed}

	for _, c := range slices.Clone(l.chains) {
		if c.Hook == nil {
			continue
		}
		first := []rule.Rule{expired}
		if c.Hook.NAT && c.Hook.Point != rule.Postrouting {
			c.Hook.Priority = dnatPriority + 1
			first = []rule.Rule{{hasPassed, resetPriority}, expired}
			if l.IPVS {
				// IPVS comes after all NAT, and makes each address local as it serves it.
				first = append(first, slices.Concat(isClusterIP, rule.Rule{toHost, rule.Return{}}))
			}
			l.natHook("before-"+c.Name, c.Hook.Point, dnatPriority-1, expired,
				slices.Concat(isClusterIP, rule.Rule{rule.SetPriority{Value: passed}}))
			l.filterHook("after-"+c.Name, c.Hook.Point, dnatPriority+10,
				rule.Rule{hasPassed, resetPriority, translated, rule.Write{Op: rule.Delete, Set: lease, Key: leaseKey}})
		}
		c.Rules = append(first, c.Rules...)
	}
}
