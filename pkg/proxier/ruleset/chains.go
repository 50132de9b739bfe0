package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// build writes every chain of one family. testdata/golden.nft shows the result. The first packet of a connection
// passes them in this order, and conntrack translates the later ones:
//
//	hooks          base chains, which call all the others
//	gate           in iptables and ipvs modes, tags the connection for iptables
//	sourceRanges   drops a client that loadBalancerSourceRanges leaves out
//	services       finds the frontend, and puts the handle of its pool in the packet's priority
//	external       applies externalTrafficPolicy
//	serve          counts the connection, and follows the client's affinity record
//	balance        chooses an endpoint, and translates
//	keepPriority   after DNAT, gives the packet its own priority back
//	record         writes the client's affinity record
//	hairpin        marks for masquerading a pod that was sent to itself
//	observe        notes the connection for the workers, if it was translated
//	unserved       rejects or drops the connection, if it was not
func (l *layout) build() []*rule.Chain {
	l.hooks()
	if l.Gated {
		l.gate()
	}
	l.sourceRanges()
	l.services()
	l.remotePods()
	for _, s := range [...]scope{byAddress, l.byNodePort()} {
		l.external(s)
		l.serve(defaultPool, s)
		l.serve(outsidePool, s)
		l.noEndpoints(s)
	}
	l.balance()
	l.keepPriority(toTranslate)
	l.unserved()
	l.record()
	l.observe()
	l.retry()
	l.hairpin()
	return l.chains
}

// sourceRanges writes the chain that drops clients outside a frontend's source ranges. It has one rule for each
// prefix length in use. That rule computes the first and last address of the client's prefix of that length, and
// looks the pair up in [Allowed].
func (l *layout) sourceRanges() {
	rules := []rule.Rule{
		l.fromDaemon(rule.Return{}),
		// In iptables mode kube-proxy rejects every client of a Service that has no endpoints, even one outside the
		// ranges.
		when(!l.StrictFilter, byAddress.in(rejected), rule.Return{}),
	}
	zero := l.family.Unspecified()
	ones := rule.LastAddr(netip.PrefixFrom(zero, 0))
	for _, bits := range l.inUse(rangeLength) {
		first, last := saddr, saddr
		if bits < zero.BitLen() {
			first.And = netip.PrefixFrom(ones, bits).Masked().Addr()
			last.Or = rule.LastAddr(netip.PrefixFrom(zero, bits))
		}
		rules = append(rules, rule.Rule{rule.In{Key: byAddress.key(first, last), Set: Allowed}, rule.Return{}})
	}
	rules = append(rules, when(l.uses(counting), byAddress.in(Counters[model.Denied])), rule.Rule{l.drop()})
	l.chain("source-ranges", rules...)
}

// services finds the frontend and its pool, and handles ClusterIPs.
func (l *layout) services() {
	// Most connections are to a ClusterIP, and have no priority to save. They first try the map of pools directly,
	// which saves a lookup in a large set. One that is not translated then goes the long way.
	var shortcuts []rule.Rule
	for _, p := range l.ofFamily(l.ServiceCIDRs) {
		shortcuts = append(shortcuts, to(p, rule.HasPriority{}, rule.Jump{Chain: "by-cluster-ip"}))
	}
	l.chain("services", l.findFrontend("by-address", "by-nodeport", shortcuts...)...)
	l.chain("by-cluster-ip",
		rule.Rule{loadPool(defaultPool, byAddress), rule.Jump{Chain: "frontend"}},
		rule.Rule{rule.SetPriority{}})
	// A packet that finds no endpoint starts again from the frontend, for two reasons. A commit can come between two
	// of its lookups. And before Linux 6.17, a lookup can miss an element at the instant that it is replaced:
	// https://git.kernel.org/torvalds/c/b2f742c846ca.
	twice := func(s scope, chain string) []rule.Rule {
		attempt := rule.Rule{loadPool(defaultPool, s), rule.Jump{Chain: chain}}
		return []rule.Rule{lend, attempt, attempt, giveBack}
	}
	l.chain("by-address", twice(byAddress, "frontend")...)
	l.chain("by-nodeport", twice(l.byNodePort(), "external-nodeport")...)

	stranger, possible := l.notFromPod()
	l.chain("frontend",
		rule.Rule{has(isExternal), rule.Goto{Chain: "external"}},
		when(l.MasqueradeAll, l.mark()),
		when(!l.MasqueradeAll && possible, stranger, l.mark()),
		// A frontend with no flags has a plain or shared table and nothing else, and skips the chains in between.
		rule.Rule{bitsAre(tierMask, 0), toPick},
		rule.Rule{l.toServe(defaultPool, byAddress)})
}

func loadPool(role poolRole, s scope) rule.LoadPriority {
	return rule.LoadPriority{Key: s.key(), Map: poolMaps[role]}
}

// toServe returns where a packet goes once it has the handle of the right pool. While no Service has counters or
// affinity, that is straight to "balance".
func (l *layout) toServe(role poolRole, s scope) rule.Goto {
	if !l.uses(counting) && !l.uses(affinityTimeout) {
		return rule.Goto{Chain: "balance"}
	}
	return rule.Goto{Chain: role.prefix() + "serve" + s.suffix}
}

// serve writes the chain for counters and affinity. Those are looked up by frontend, so there is one for each scope
// and role. From "balance" on, the rules need only the handle.
func (l *layout) serve(role poolRole, s scope) {
	balance := rule.Goto{Chain: "balance"}
	if to := l.toServe(role, s); to != balance {
		rules := []rule.Rule{
			{bitsAre(hasExtras, 0), balance},
			l.reassign(role, s),
			when(l.uses(counting), s.in(Counters[model.Forwarded])),
		}
		l.chain(to.Chain, slices.Concat(rules, l.recall(role, s), []rule.Rule{{balance}})...)
	}
}

// findFrontend sends packets for Service addresses to one chain, and those for NodePorts to another, unless a shortcut
// takes them.
func (l *layout) findFrontend(addressChain, nodePortChain string, shortcuts ...rule.Rule) []rule.Rule {
	unspecified := l.family.Unspecified()
	return slices.Concat(
		// The sets hold NodePorts under the unspecified address, so a packet sent to that address would match them.
		[]rule.Rule{to(netip.PrefixFrom(unspecified, unspecified.BitLen()), rule.Return{})},
		shortcuts,
		[]rule.Rule{{byAddress.in(Frontends), rule.Goto{Chain: addressChain}}},
		l.onNodePorts(nodePortChain))
}

func (l *layout) routesLoopback() bool { return l.RouteLocalnet && l.family == model.IPv4 }

// onNodePorts sends packets for NodePorts to a chain.
func (l *layout) onNodePorts(chain string) []rule.Rule {
	rules := []rule.Rule{when(!l.routesLoopback(), to(model.Loopback[l.family], rule.Return{})...)}
	for _, p := range l.ofFamily(l.NodePorts) {
		rules = append(rules, to(p, l.byNodePort().in(Frontends), l.toHost(), rule.Goto{Chain: chain}))
	}
	return rules
}

// external writes the chain that applies externalTrafficPolicy. With Cluster, every client is masqueraded. With
// Local, pods and the node itself still use the Cluster pool, and only outside clients get the Local pool.
func (l *layout) external(s scope) {
	cluster := l.toServe(defaultPool, s)
	l.chain("external"+s.suffix,
		rule.Rule{bitsAre(isLocal, 0), l.mark(), cluster},
		when(l.DetectsPods(l.family), append(l.fromPod(), cluster)...),
		rule.Rule{l.fromHost(), l.mark(), cluster},
		rule.Rule{loadPool(outsidePool, s), l.toServe(outsidePool, s)})
}

// jumpForRemotePods returns the rule that catches a pod of another node when it dials one of this node's NodePorts
// with a Local policy. Such a pod is given a local endpoint, if there is one. It is not masqueraded, so an endpoint
// on a third node would reply to it directly, and the reply would miss this node's reverse DNAT:
// https://issues.k8s.io/74383.
//
// The rule tells such a pod from this node's own by the input interface, which is the one that has the dialled
// address.
func (l *layout) jumpForRemotePods() rule.Rule {
	return when(l.PodCIDR[l.family].IsValid() && !l.NoFIB[l.family] && l.uses(localNodePort), append(l.fromPod(),
		l.byNodePort().in(localNodePorts), rule.IsLocal{Field: rule.DestAddr, OnInput: true}, byAddress.notIn(Frontends),
		rule.Jump{Chain: "remote-pod"})...)
}

func (l *layout) remotePods() {
	if l.jumpForRemotePods() == nil {
		return
	}
	s := l.byNodePort()
	attempt := rule.Rule{loadPool(outsidePool, s), rule.Jump(l.toServe(outsidePool, s))}
	l.chain("remote-pod", l.onNodePorts("by-remote-pod")...)
	l.chain("by-remote-pod", lend, attempt, attempt, giveBack)
}

// noEndpoints writes the chain that rejects a connection if the Service has no endpoint at all, and drops it if only
// a Local policy has none on this node. Other connections pass.
func (l *layout) noEndpoints(s scope) {
	l.chain("no-endpoints"+s.suffix,
		when(l.uses(counting), s.in(rejected), s.in(Counters[model.Rejected])),
		rule.Rule{s.in(rejected), l.reject()},
		when(l.uses(counting), s.in(lacking), s.in(Counters[model.Dropped])),
		rule.Rule{s.in(lacking), l.drop()})
}

// unserved writes the chains that reject or drop new connections that were not translated.
//
// A connection to a frontend that has endpoints passes. It can get here if its endpoint has the very address and port
// of the frontend, because conntrack does not flag a DNAT that changes nothing.
func (l *layout) unserved() {
	noEndpoints := rule.Goto{Chain: "no-endpoints"}
	input := []rule.Rule{
		l.fromDaemon(rule.Return{}),
		when(l.StrictFilter, byAddress.in(Frontends), noEndpoints),
		when(!l.StrictFilter, byAddress.in(external), noEndpoints),
	}
	if localhost := model.Localhost[l.family]; l.Relay[l.family] {
		input = append(input,
			to(netip.PrefixFrom(localhost, localhost.BitLen()), l.byNodePort().in(Frontends), rule.Goto{Chain: "localhost"}))
	}
	l.chain("unserved-input", append(input, l.onNodePorts("no-endpoints-nodeport")...)...)
	l.chain("localhost",
		rule.Rule{isTCP, l.byNodePort().notIn(rejected), rule.Return{}},
		rule.Rule{rule.In{Key: rule.Key{{Source: rule.Protocol}}, Set: LocalhostCounters}, l.reject()})

	l.chain("unserved-output",
		l.fromDaemon(rule.Return{}),
		// The node's own traffic to an external address goes on, as a real load balancer may answer there.
		when(!l.StrictFilter, byAddress.in(external), rule.Return{}),
		rule.Rule{rule.Goto{Chain: "unserved"}})

	leaving := []rule.Rule{{byAddress.in(Frontends), noEndpoints}}
	if l.StrictFilter {
		// An unused port of a ClusterIP is refused, but only on a connection's first packet. A retransmitted SYN may
		// have a conntrack entry from before the Service existed. The daemon is about to delete that, and the next
		// SYN will connect.
		leaving = append(leaving, rule.Rule{firstPacket, rule.In{Key: rule.Key{daddr}, Set: clusterIPs}, turnAway})
		for _, p := range l.ofFamily(l.ServiceCIDRs) {
			leaving = append(leaving, to(p, rule.Drop{}))
		}
	}
	l.chain("unserved", leaving...)

	// TCP is refused with a reset. With ICMP most of a client's connections would time out, since the kernel sends
	// each client about one ICMP error a second: see icmpv4_xrlim_allow in
	// https://github.com/torvalds/linux/blob/01370434df85eb76ecb1527a4466013c4aca2436/net/ipv4/icmp.c.
	l.chain(turnAway.Chain, rule.Rule{rule.Reset{}}, rule.Rule{rule.Reject{}})
}

// turnAway tells a client at once that nothing is there.
var turnAway = rule.Goto{Chain: "turn-away"}

// hairpin writes the chain that marks a connection for masquerading if a pod was sent to itself. Otherwise the pod
// would see its own address as the source, and its reply would never pass the reverse DNAT.
//
// nftables cannot compare the source with the destination. So there is a rule for each hexadecimal digit, which looks
// up that digit of both addresses in a fixed set of equal pairs. Unlike a set of the local pods, that one never
// changes, and does not depend on the endpoints' nodeName.
func (l *layout) hairpin() {
	var rules []rule.Rule
	for position := range l.family.Unspecified().BitLen() / 4 {
		mask := digit(l.family, position, 0xf)
		key := rule.Key{{Source: rule.SourceAddr, And: mask}, {Source: rule.DestAddr, And: mask}}
		rules = append(rules, rule.Rule{rule.In{Key: key, Set: equalDigits, Not: true}, rule.Return{}})
	}
	l.chain("hairpin", append(rules, rule.Rule{l.mark()})...)
}

// digit returns an address that is zero but for one hexadecimal digit. Position 0 is the rightmost.
func digit(family model.Family, position int, value byte) netip.Addr {
	b := family.Unspecified().AsSlice()
	b[len(b)-1-position/2] = value << (position % 2 * 4)
	return model.AddrOf(b)
}

// fixedElements lists the elements that belong to no Service.
func fixedElements(family model.Family) (list []rule.Element) {
	for _, protocol := range model.Protocols {
		list = append(list, rule.Element{Set: LocalhostCounters, Frontend: model.Frontend{Protocol: protocol}})
	}
	list = append(list, rule.Element{Set: UnansweredCounters, Frontend: model.Frontend{Protocol: model.TCP}})
	pair := func(a netip.Addr) {
		list = append(list, rule.Element{Set: equalDigits, Frontend: model.Frontend{Addr: a}, Target: netip.AddrPortFrom(a, 0)})
	}
	pair(family.Unspecified())
	for position := range family.Unspecified().BitLen() / 4 {
		for value := byte(1); value <= 0xf; value++ {
			pair(digit(family, position, value))
		}
	}
	return list
}

func (l *layout) mark() rule.Statement { return rule.SetMark{Bit: l.Mark()} }

func (l *layout) fromPod() rule.Rule {
	if l.PodInterface != "" {
		return rule.Rule{rule.FromInterface{Name: l.PodInterface, IsPrefix: l.PodInterfaceIsPrefix}}
	}
	return within(rule.SourceAddr, l.PodCIDR[l.family])
}

// notFromPod returns a match for traffic that is not from a pod. It reports false if there can be no such match,
// because the rules cannot recognise pods, or because the pod CIDR covers all addresses.
func (l *layout) notFromPod() (rule.Statement, bool) {
	if l.PodInterface != "" {
		return rule.FromInterface{Name: l.PodInterface, IsPrefix: l.PodInterfaceIsPrefix, Not: true}, true
	}
	cidr := l.PodCIDR[l.family]
	return rule.InPrefix{Field: rule.SourceAddr, Prefix: cidr, Not: true}, cidr.Bits() > 0
}
