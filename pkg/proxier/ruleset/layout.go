package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// A feature is something that needs rules of its own. Those exist only while some Service uses it, so that other
// packets do not pay for them. The meaning of n depends on the kind.
type feature struct {
	family model.Family
	kind   featureKind
	n      int
	group  uint32 // of an affinityTimeout
}

type featureKind uint8

const (
	counting         featureKind = iota
	restricting                  // source ranges, even none
	rangeLength                  // source ranges of n bits
	affinityTimeout              // affinity of n seconds
	stickyNodePort               // affinity on a NodePort
	localNodePort                // a NodePort with a Local policy and an endpoint here
	sharedSize                   // a shared table of size n
	hashedSize                   // likewise, hashed
	sharedHashedSize             // likewise, both
	forking                      // weights, with n forks on the way to a tier
	featureKinds                 // how many there are
)

var tableFeatures = map[tableKind]featureKind{sharedTable: sharedSize, hashedTable: hashedSize, sharedHashedTable: sharedHashedSize}

// layout writes the chains of one family, which depend on the settings and the features in use.
type layout struct {
	*Settings
	family   model.Family
	features []feature

	chains []*rule.Chain
}

// inUse returns the sorted values of a kind of feature.
func (l *layout) inUse(kind featureKind) (values []int) {
	for _, f := range l.features {
		if f.family == l.family && f.kind == kind {
			values = append(values, f.n)
		}
	}
	slices.Sort(values)
	return slices.Compact(values)
}

func (l *layout) uses(kind featureKind) bool { return len(l.inUse(kind)) > 0 }

// chain adds a chain of those rules that are not nil.
func (l *layout) chain(name string, rules ...rule.Rule) *rule.Chain {
	c := &rule.Chain{Name: name, Rules: slices.DeleteFunc(rules, func(r rule.Rule) bool { return r == nil })}
	l.chains = append(l.chains, c)
	return c
}

func (l *layout) filterHook(name string, point rule.HookPoint, priority int32, rules ...rule.Rule) {
	l.chain(name, rules...).Hook = &rule.Hook{Point: point, Priority: priority}
}

func (l *layout) natHook(name string, point rule.HookPoint, priority int32, rules ...rule.Rule) {
	l.chain(name, rules...).Hook = &rule.Hook{NAT: true, Point: point, Priority: priority}
}

func (l *layout) ofFamily(prefixes []netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return model.FamilyOf(p.Addr()) != l.family })
}

// A scope says how a packet's frontend is looked up: by its destination, or as
// a NodePort, which has the unspecified address in every set.
type scope struct {
	suffix string
	addr   rule.Field
}

var byAddress = scope{addr: daddr}

func (l *layout) byNodePort() scope {
	return scope{"-nodeport", rule.Field{Source: rule.DestAddr, And: l.family.Unspecified()}}
}

// key is: ip daddr . meta l4proto . th dport
func (s scope) key(more ...rule.Field) rule.Key {
	return append(rule.Key{s.addr, {Source: rule.Protocol}, {Source: rule.DestPort}}, more...)
}

// dialled is like key, for a packet that has been translated. It takes the original destination from the conntrack
// entry.
func (s scope) dialled() rule.Key {
	addr := s.addr
	if s == byAddress {
		addr = rule.Field{Source: rule.OriginalDestAddr}
	}
	return rule.Key{addr, {Source: rule.Protocol}, {Source: rule.OriginalDestPort}}
}

func (s scope) in(set *rule.Set) rule.In    { return rule.In{Key: s.key(), Set: set} }
func (s scope) notIn(set *rule.Set) rule.In { return rule.In{Key: s.key(), Set: set, Not: true} }

var (
	saddr = rule.Field{Source: rule.SourceAddr}
	daddr = rule.Field{Source: rule.DestAddr}

	isNew       = rule.Conn{Flag: rule.New}
	firstPacket = rule.Conn{Flag: rule.Confirmed, Not: true}
	translated  = rule.Conn{Flag: rule.DNATed}
)

func constant(n uint32) rule.Field { return rule.Field{Source: rule.Constant, N: n} }

// when returns a rule if the condition holds, and otherwise nil, which [layout.chain] leaves out.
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

// within matches an address against a prefix. For /0 it returns no statement, as every address matches.
func within(field rule.FieldSource, p netip.Prefix) rule.Rule {
	return when(p.Bits() > 0, rule.InPrefix{Field: field, Prefix: p.Masked()})
}
