package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// A scope says how a packet's frontend is looked up: by its destination, or as
// a NodePort, which has the unspecified address in every set.
type scope uint8

const (
	byAddress scope = iota
	byNodePort
)

func (s scope) suffix() string { return [...]string{"", "-nodeport"}[s] }

// key is: ip daddr . meta l4proto . th dport
func (s scope) key(more ...rule.Field) rule.Key {
	addr := [...]rule.FieldSource{rule.DestAddr, rule.AnyAddr}[s]
	return append(rule.Key{{Source: addr}, {Source: rule.Protocol}, {Source: rule.DestPort}}, more...)
}

func (s scope) in(set *rule.Set) rule.In    { return rule.In{Key: s.key(), Set: set} }
func (s scope) notIn(set *rule.Set) rule.In { return rule.In{Key: s.key(), Set: set, Not: true} }

var (
	loopback  = model.PerFamily[netip.Prefix]{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}
	localhost = model.PerFamily[netip.Prefix]{netip.MustParsePrefix("127.0.0.1/32"), netip.MustParsePrefix("::1/128")}

	isNew        = rule.Conn{Flag: rule.New}
	firstPacket  = rule.Conn{Flag: rule.Confirmed, Not: true}
	untranslated = rule.Conn{Flag: rule.Translated, Not: true}
)

// A feature has rules only while some Service uses it.
type feature struct {
	family model.Family
	kind   featureKind
}

type featureKind uint8

const (
	counting featureKind = iota
	sticking
)

// layout writes the fixed chains of one family. `nftproxy render` prints them.
type layout struct {
	*Settings
	family             model.Family
	counting, sticking bool

	chains []*rule.Chain
}

func (l *layout) build() []*rule.Chain {
	l.hooks()
	l.sourceRanges()
	l.services()
	for _, s := range [...]scope{byAddress, byNodePort} {
		l.external(s)
		l.balance(mainLane, s)
		l.balance(outsideLane, s)
		l.noEndpoints(s)
	}
	l.unservedInput()
	l.unserved()
	l.record()
	l.masquerade()
	return l.chains
}

// hooks writes the base chains. They have kube-proxy's names, hooks and
// priorities, so that it empties them when it takes over again.
func (l *layout) hooks() {
	base := func(name string, nat bool, point rule.HookPoint, priority int32, rules ...rule.Rule) {
		l.chain(name, rules...).Hook = &rule.Hook{NAT: nat, Point: point, Priority: priority}
	}
	ranges := rule.Rule{isNew, byAddress.in(restricted), rule.Jump{Chain: "source-ranges"}}
	base("filter-prerouting-pre-dnat", false, rule.Prerouting, -110, ranges)
	base("filter-output-pre-dnat", false, rule.Output, -110, ranges)

	base("nat-prerouting", true, rule.Prerouting, -100, rule.Rule{rule.Jump{Chain: "services"}})
	base("nat-output", true, rule.Output, -100, rule.Rule{rule.Jump{Chain: "services"}})

	// These follow DNAT, so they see only what found no endpoint.
	unserved := func(chain string) rule.Rule { return rule.Rule{isNew, untranslated, rule.Jump{Chain: chain}} }
	record := when(l.sticking, firstPacket, rule.Jump{Chain: "record"})
	base("filter-input", false, rule.Input, 0, unserved("unserved-input"), record)
	base("filter-forward", false, rule.Forward, 0,
		when(l.DropInvalid, rule.Conn{Flag: rule.Invalid}, rule.Drop{}), unserved("unserved"), record)
	base("filter-output", false, rule.Output, 0, unserved("unserved"), record)

	base("nat-postrouting", true, rule.Postrouting, 100, rule.Rule{rule.Jump{Chain: "masquerading"}})
}

func (l *layout) sourceRanges() {
	var rules []rule.Rule
	key := rule.Key{{Source: rule.DestAddr}, {Source: rule.DestPort}, {Source: rule.SourceAddr}}
	for _, protocol := range model.Protocols {
		rules = append(rules, rule.Rule{rule.IsProtocol{Protocol: protocol}, rule.In{Key: key, Set: allowed[protocol]}, rule.Return{}})
	}
	l.chain("source-ranges", append(rules, when(l.counting, byAddress.in(Counters[model.Denied])), rule.Rule{rule.Drop{}})...)
}

// services finds the frontend, and handles ClusterIPs.
func (l *layout) services() {
	unspecified := l.family.Unspecified()
	l.chain("services", slices.Concat([]rule.Rule{
		// Such a packet would pass for a NodePort on any address.
		to(netip.PrefixFrom(unspecified, unspecified.BitLen()), rule.Return{}),
		{byAddress.in(Frontends), rule.Goto{Chain: "frontend"}},
	}, l.onNodePorts("external-nodeport"))...)

	stranger, possible := l.notFromPod()
	l.chain("frontend",
		rule.Rule{byAddress.in(external), rule.Goto{Chain: "external"}},
		when(l.counting, byAddress.in(dropped), rule.Return{}),
		when(l.MasqueradeAll, l.mark()),
		when(!l.MasqueradeAll && possible, stranger, l.mark()),
		rule.Rule{rule.Goto{Chain: balanceChain(mainLane, byAddress)}})
}

// onNodePorts sends packets for NodePorts to a chain. The kernel
// says which addresses are the host's, so a new one needs no new rule.
func (l *layout) onNodePorts(chain string) []rule.Rule {
	var rules []rule.Rule
	if !l.RouteLocalnet || l.family != model.IPv4 {
		rules = append(rules, to(loopback[l.family], rule.Return{}))
	}
	for _, p := range l.ofFamily(l.NodePorts) {
		rules = append(rules, to(p, byNodePort.in(Frontends), rule.IsLocal{Field: rule.DestAddr}, rule.Goto{Chain: chain}))
	}
	return rules
}

// external applies externalTrafficPolicy.
func (l *layout) external(s scope) {
	main := rule.Goto{Chain: balanceChain(mainLane, s)}
	l.chain("external"+s.suffix(),
		rule.Rule{s.notIn(externalLocal), l.mark(), main},
		when(l.DetectsPods(l.family), append(l.fromPod(), main)...),
		rule.Rule{rule.IsLocal{Field: rule.SourceAddr}, l.mark(), main},
		when(l.counting, s.in(dropped), rule.Return{}),
		rule.Rule{rule.Goto{Chain: balanceChain(outsideLane, s)}})
}

func balanceChain(l lane, s scope) string { return l.prefix() + "balance" + s.suffix() }

// balance chooses an endpoint. Each step that finds none leaves it to the next,
// so a packet whose lookups straddle a commit is still served.
func (l *layout) balance(in lane, s scope) {
	small := picker{family: l.family, lane: in, scope: s, slots: smallPool}
	l.chain(balanceChain(in, s),
		when(l.counting, s.notIn(rejected), s.in(Counters[model.Forwarded])),
		when(l.sticking, rule.Dispatch{Key: s.key(), Map: byLane[in].recallers}),
		rule.Rule{rule.Dispatch{Key: s.key(), Map: byLane[in].pickers}},
		rule.Rule{rule.Goto{Chain: small.name()}})
	l.chains = append(l.chains, small.chain())
}

func (l *layout) noEndpoints(s scope) {
	l.chain("no-endpoints"+s.suffix(),
		when(l.counting, s.in(rejected), s.in(Counters[model.Rejected])),
		rule.Rule{s.in(rejected), rule.Reject{}},
		when(l.counting, s.in(dropped), s.in(Counters[model.Dropped])),
		rule.Rule{s.in(dropped), rule.Drop{}})
}

// unservedInput judges untranslated connections to the host's own addresses.
func (l *layout) unservedInput() {
	rules := []rule.Rule{{byAddress.in(Frontends), rule.Goto{Chain: "no-endpoints"}}}
	if l.Relay[l.family] {
		rules = append(rules, to(localhost[l.family], byNodePort.in(Frontends), rule.Goto{Chain: "localhost"}))
		l.chain("localhost",
			rule.Rule{rule.IsProtocol{Protocol: model.TCP}, byNodePort.notIn(rejected), rule.Return{}},
			rule.Rule{rule.In{Key: rule.Key{{Source: rule.Protocol}}, Set: LocalhostCounters}, rule.Reject{}})
	}
	l.chain("unserved-input", append(rules, l.onNodePorts("no-endpoints-nodeport")...)...)
}

// unserved judges untranslated connections that would leave the host.
func (l *layout) unserved() {
	rules := []rule.Rule{
		{byAddress.in(Frontends), rule.Jump{Chain: "no-endpoints"}},
		// A SYN repeated from before the Service existed is not refused: its
		// flow is about to be deleted, and the next one will connect.
		{firstPacket, rule.In{Key: rule.Key{{Source: rule.DestAddr}}, Set: clusterIPs}, rule.Reject{}},
	}
	for _, p := range l.ofFamily(l.ServiceCIDRs) {
		rules = append(rules, to(p, rule.Drop{}))
	}
	l.chain("unserved", rules...)
}

// record notes the endpoint of a connection with affinity. It runs after DNAT,
// where the destination is that endpoint and conntrack knows the frontend.
func (l *layout) record() {
	if !l.sticking {
		return
	}
	original := func(addr rule.FieldSource) rule.Key {
		return rule.Key{{Source: addr}, {Source: rule.Protocol}, {Source: rule.OriginalDestPort}}
	}
	var rules []rule.Rule
	for _, protocol := range model.Protocols {
		// nft can type the original port only after a protocol match.
		is, address := rule.IsProtocol{Protocol: protocol}, original(rule.OriginalDestAddr)
		rules = append(rules,
			rule.Rule{is, rule.Dispatch{Key: address, Map: recorders}},
			rule.Rule{is, rule.In{Key: address, Set: Frontends, Not: true}, rule.Dispatch{Key: original(rule.AnyAddr), Map: recorders}})
	}
	l.chain("record", rules...)
}

func (l *layout) masquerade() {
	l.chain("masquerading",
		// The mark is cleared so that a tunnel's outer packet does not inherit it.
		rule.Rule{rule.HasMark{Bit: l.Mark()}, rule.FlipMark{Bit: l.Mark()}, rule.Masquerade{}},
		rule.Rule{
			rule.Conn{Flag: rule.Translated},
			rule.In{Key: rule.Key{{Source: rule.SourceAddr}, {Source: rule.DestAddr}}, Set: hairpin},
			rule.Masquerade{},
		})
}

func (l *layout) mark() rule.Statement { return rule.SetMark{Bit: l.Mark()} }

func (l *layout) fromPod() rule.Rule {
	if l.PodInterface != "" {
		return rule.Rule{rule.FromInterface{Name: l.PodInterface, IsPrefix: l.PodInterfaceIsPrefix}}
	}
	return within(rule.SourceAddr, l.PodCIDR[l.family])
}

// notFromPod reports false without a detector, or if everything is a pod.
func (l *layout) notFromPod() (rule.Statement, bool) {
	if l.PodInterface != "" {
		return rule.FromInterface{Name: l.PodInterface, IsPrefix: l.PodInterfaceIsPrefix, Not: true}, true
	}
	cidr := l.PodCIDR[l.family]
	return rule.InPrefix{Field: rule.SourceAddr, Prefix: cidr, Not: true}, cidr.Bits() > 0
}

func (l *layout) ofFamily(prefixes []netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return model.FamilyOf(p.Addr()) != l.family })
}

// chain adds a chain of those rules that are not nil.
func (l *layout) chain(name string, rules ...rule.Rule) *rule.Chain {
	c := &rule.Chain{Name: name, Rules: slices.DeleteFunc(rules, func(r rule.Rule) bool { return r == nil })}
	l.chains = append(l.chains, c)
	return c
}

func when(condition bool, statements ...rule.Statement) rule.Rule {
	if !condition {
		return nil
	}
	return statements
}

// to limits a rule to a range of destinations.
func to(p netip.Prefix, statements ...rule.Statement) rule.Rule {
	return append(within(rule.DestAddr, p), statements...)
}

func within(field rule.FieldSource, p netip.Prefix) rule.Rule {
	return when(p.Bits() > 0, rule.InPrefix{Field: field, Prefix: p.Masked()})
}
