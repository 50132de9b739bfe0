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

const (
	// StandbyLease is the longest that a standby serves.
	StandbyLease = 10 * time.Minute
	// ipvsSyncTime is what ipvs mode gets to finish a sync that it has begun.
	ipvsSyncTime = time.Minute
	// passed is the priority that a packet carries through iptables' nat table.
	passed = model.DaemonPriority + 0x10
)

var (
	lease     = &rule.Set{Name: "lease", Comment: "this table acts only until this expires", Key: addrKey, Size: 16, Dynamic: true}
	syncBegun = &rule.Set{Name: "sync-begun", Comment: "kube-proxy has begun to program IPVS", Key: addrKey, Size: 16, Dynamic: true}

	hasPassed   = rule.HasPriority{Value: passed}
	isClusterIP = rule.Rule{byAddress.in(Frontends), byAddress.notIn(external)}
)

// Standby returns the installed rules as a standby, in the form of
// [Step.Everything]. The last part holds the leases, with which it starts to serve.
func (s *State) Standby() iter.Seq[*rule.Delta] {
	step := &Step{state: s, settings: s.installedSettings}
	var leases rule.Delta
	var sets []setChange
	for _, family := range model.FamiliesIn(step.settings.Families) {
		l := layout{Settings: step.settings, family: family, features: s.uses.features.after(nil)}
		l.build()
		l.standBy()
		step.chains = appendChains(step.chains, family, l.chains)

		sets = append(sets, setChange{Object: lease, Family: family}, setChange{Object: syncBegun, Family: family})
		element := rule.Element{Set: lease, Frontend: model.Frontend{Addr: family.Unspecified()}, Timeout: StandbyLease, Left: StandbyLease}
		leases.Add = append(leases.Add, rule.Record{Object: element, Family: family})
	}
	return func(yield func(*rule.Delta) bool) {
		for part := range step.everything(sets) {
			if !yield(part) {
				return
			}
		}
		yield(&leases)
	}
}

// standBy changes the base chains that build wrote.
func (l *layout) standBy() {
	expired := rule.Rule{rule.In{Key: l.leaseKey(), Set: lease, Not: true}, rule.Return{}}
	handover := l.handoverToIPTables()
	if l.IPVS {
		handover = l.handoverToIPVS()
	}
	for _, c := range slices.Clone(l.chains) {
		if c.Hook == nil {
			continue
		}
		first := []rule.Rule{expired}
		if c.Hook.NAT && c.Hook.Point != rule.Postrouting {
			c.Hook.Priority = dnatPriority + 1
			l.natHook("before-"+c.Name, c.Hook.Point, dnatPriority-1, slices.Concat(first, handover.before)...)
			l.filterHook("after-"+c.Name, c.Hook.Point, dnatPriority+10, handover.translated)
			first = slices.Concat([]rule.Rule{handover.untranslated, expired}, handover.serving)
		}
		c.Rules = append(first, c.Rules...)
	}
}

// A handover ends the lease when a packet shows that kube-proxy's rules are in.
type handover struct {
	before                   []rule.Rule // tag the packets that can show it, ahead of iptables
	translated, untranslated rule.Rule   // take the tag off, according to what iptables did
	serving                  []rule.Rule // come first while the lease lasts
}

// handoverToIPTables waits for iptables to translate a ClusterIP.
func (l *layout) handoverToIPTables() handover {
	return handover{
		before:       []rule.Rule{slices.Concat(isClusterIP, rule.Rule{rule.SetPriority{Value: passed}})},
		translated:   rule.Rule{hasPassed, resetPriority, translated, l.endLease()},
		untranslated: rule.Rule{hasPassed, resetPriority},
	}
}

// handoverToIPVS waits for iptables to mark a packet for masquerading, since ipvs
// mode writes those rules last. A node may have no such packet, so the lease is
// also cut short when a ClusterIP becomes local, which is how the sync begins.
func (l *layout) handoverToIPVS() handover {
	tag, marked := rule.SetPriority{Value: passed}, rule.HasMark{Bit: l.Mark()}
	return handover{
		before: []rule.Rule{
			{marked, rule.Return{}},
			{byAddress.in(Frontends), tag},
			{l.byNodePort().in(Frontends), toHost, tag},
		},
		translated:   rule.Rule{hasPassed, resetPriority},
		untranslated: rule.Rule{hasPassed, resetPriority, marked, l.endLease()},
		serving: []rule.Rule{
			slices.Concat(isClusterIP, rule.Rule{
				toHost, rule.In{Key: l.leaseKey(), Set: syncBegun, Not: true},
				rule.Write{Op: rule.Update, Set: syncBegun, Key: l.leaseKey(), Timeout: StandbyLease},
				rule.Write{Op: rule.Update, Set: lease, Key: l.leaseKey(), Timeout: ipvsSyncTime},
			}),
			// With a ClusterIP on kube-ipvs0, the node takes it as its source too, so masquerade.
			slices.Concat(isClusterIP, rule.Rule{toHost, fromHost, l.mark()}),
		},
	}
}

// leaseKey is the same for every packet.
func (l *layout) leaseKey() rule.Key { return rule.Key{l.byNodePort().addr} }

func (l *layout) endLease() rule.Statement {
	return rule.Write{Op: rule.Delete, Set: lease, Key: l.leaseKey()}
}
