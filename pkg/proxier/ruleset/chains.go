package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// build writes every chain. testdata/golden.nft shows the result.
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
	l.keepPriority()
	l.unserved()
	l.record()
	l.observe()
	l.retry()
	l.hairpin()
	return l.chains
}

// sourceRanges tries each length of range that some Service has.
func (l *layout) sourceRanges() {
	rules := []rule.Rule{
		l.fromDaemon(rule.Return{}),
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
	l.chain("services", l.findFrontend("by-address", "by-nodeport")...)
	// A commit can come between two lookups, and before Linux 6.17 a lookup can miss an element
	// at the instant that it is replaced. So a packet that finds no endpoint starts again.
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
		rule.Rule{bitsAre(tierMask, 0), toPick},
		rule.Rule{l.toServe(defaultPool, byAddress)})
}

func loadPool(role poolRole, s scope) rule.LoadPriority {
	return rule.LoadPriority{Key: s.key(), Map: poolMaps[role]}
}

// toServe goes on with a packet that has the handle of the right pool.
func (l *layout) toServe(role poolRole, s scope) rule.Goto {
	if !l.uses(counting) && !l.uses(affinityTimeout) {
		return rule.Goto{Chain: "balance"}
	}
	return rule.Goto{Chain: role.prefix() + "serve" + s.suffix}
}

// serve does what goes by the frontend, and not by the pool.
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

// findFrontend sends packets for Service addresses to one chain, and those for NodePorts to another.
func (l *layout) findFrontend(addressChain, nodePortChain string) []rule.Rule {
	unspecified := l.family.Unspecified()
	return slices.Concat([]rule.Rule{
		// Such a packet would pass for a NodePort on any address.
		to(netip.PrefixFrom(unspecified, unspecified.BitLen()), rule.Return{}),
		{byAddress.in(Frontends), rule.Goto{Chain: addressChain}},
	}, l.onNodePorts(nodePortChain))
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

// external applies externalTrafficPolicy.
func (l *layout) external(s scope) {
	cluster := l.toServe(defaultPool, s)
	l.chain("external"+s.suffix,
		rule.Rule{bitsAre(isLocal, 0), l.mark(), cluster},
		when(l.DetectsPods(l.family), append(l.fromPod(), cluster)...),
		rule.Rule{l.fromHost(), l.mark(), cluster},
		rule.Rule{loadPool(outsidePool, s), l.toServe(outsidePool, s)})
}

// jumpForRemotePods gives a local endpoint, if there is one, to another node's pod
// that dials one of our Local NodePorts. The replies of an endpoint elsewhere would
// not pass through this node: https://issues.k8s.io/74383. Unlike our own pods,
// such a pod comes in on the interface that has the address.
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

func (l *layout) noEndpoints(s scope) {
	l.chain("no-endpoints"+s.suffix,
		when(l.uses(counting), s.in(rejected), s.in(Counters[model.Rejected])),
		rule.Rule{s.in(rejected), l.reject()},
		when(l.uses(counting), s.in(lacking), s.in(Counters[model.Dropped])),
		rule.Rule{s.in(lacking), l.drop()})
}

// unserved judges new connections that were not translated. One to a frontend
// with endpoints passes: a DNAT to the same address does not count as one.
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
		// The address may be that of a real load balancer.
		when(!l.StrictFilter, byAddress.in(external), rule.Return{}),
		rule.Rule{rule.Goto{Chain: "unserved"}})

	leaving := []rule.Rule{{byAddress.in(Frontends), noEndpoints}}
	if l.StrictFilter {
		// A SYN repeated from before the Service existed is not refused: its
		// flow is about to be deleted, and the next one will connect.
		leaving = append(leaving, rule.Rule{firstPacket, rule.In{Key: rule.Key{daddr}, Set: clusterIPs}, turnAway})
		for _, p := range l.ofFamily(l.ServiceCIDRs) {
			leaving = append(leaving, to(p, rule.Drop{}))
		}
	}
	l.chain("unserved", leaving...)

	// The kernel sends each client about one ICMP error a second, so most of its connections would time out.
	l.chain(turnAway.Chain, rule.Rule{rule.Reset{}}, rule.Rule{rule.Reject{}})
}

// turnAway tells a client at once that nothing is there.
var turnAway = rule.Goto{Chain: "turn-away"}

// hairpin marks an endpoint that is sent to itself. nftables cannot compare two fields, so
// that is found digit by digit, which needs no knowledge of which endpoints are local.
func (l *layout) hairpin() {
	var rules []rule.Rule
	for position := range l.family.Unspecified().BitLen() / 4 {
		mask := digit(l.family, position, 0xf)
		key := rule.Key{{Source: rule.SourceAddr, And: mask}, {Source: rule.DestAddr, And: mask}}
		rules = append(rules, rule.Rule{rule.In{Key: key, Set: equalDigits, Not: true}, rule.Return{}})
	}
	l.chain("hairpin", append(rules, rule.Rule{l.mark()})...)
}

// digit returns the address that has one hexadecimal digit, counted from the right.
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

// notFromPod reports false without a detector, or if everything is a pod.
func (l *layout) notFromPod() (rule.Statement, bool) {
	if l.PodInterface != "" {
		return rule.FromInterface{Name: l.PodInterface, IsPrefix: l.PodInterfaceIsPrefix, Not: true}, true
	}
	cidr := l.PodCIDR[l.family]
	return rule.InPrefix{Field: rule.SourceAddr, Prefix: cidr, Not: true}, cidr.Bits() > 0
}
