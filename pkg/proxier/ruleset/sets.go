package ruleset

import (
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

var (
	frontendKey = []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn}
	slotKey     = []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn, rule.NumberColumn}
	addrKey     = []rule.Column{rule.AddrColumn}
	targetValue = []rule.Column{rule.TargetAddrColumn, rule.TargetPortColumn}
)

// Frontends has an element for each address, protocol and port that is proxied.
// A later run reads it to learn what was deleted meanwhile, so its name and key
// must last.
var Frontends = frontendSet("frontends", "every Service address and port; a NodePort has the unspecified address")

// The other sets that all Services share.
var (
	external      = frontendSet("external", "load balancer addresses and externalIPs")
	externalLocal = frontendSet("external-local", "frontends with externalTrafficPolicy: Local")
	rejected      = frontendSet("rejected", "frontends with no endpoint on any node")
	dropped       = frontendSet("dropped", "frontends with a Local policy and no endpoint on this node")
	hashed        = frontendSet("hashed", "frontends with source hashing")
	restricted    = frontendSet("restricted", "frontends with loadBalancerSourceRanges")

	clusterIPs  = &rule.Set{Name: "cluster-ips", Comment: "every ClusterIP", Key: addrKey}
	equalDigits = &rule.Set{
		Name: "equal-digits", Comment: "each hexadecimal digit of an address, paired with itself",
		Key: []rule.Column{rule.AddrColumn, rule.TargetAddrColumn},
	}
)

// Allowed holds the source ranges. It is no interval set, because the kernel takes
// seconds to change a large one.
var Allowed = &rule.Set{
	Name: "allowed", Comment: "frontend, and the first and last address of a range that it admits",
	Key: []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn, rule.FirstColumn, rule.LastColumn},
}

// CountedOutcomes lists the outcomes that a frontend can count.
var CountedOutcomes = [...]model.Outcome{model.Forwarded, model.Rejected, model.Dropped, model.Denied}

// Counters holds, for each of those, the set whose elements count it.
var Counters = counterSets()

// LocalhostCounters counts, by protocol, what localhost NodePorts reject.
var LocalhostCounters = &rule.Set{
	Name: "count-localhost", Comment: "packets to localhost NodePorts that are not relayed",
	Key: []rule.Column{rule.ProtocolColumn}, Counters: true,
}

// poolRole says whom a frontend's pool serves. The default pool serves everybody, unless
// externalTrafficPolicy: Local gives clients from outside the cluster a pool of their own.
type poolRole uint8

const (
	defaultPool poolRole = iota
	outsidePool
)

var poolRoles = [...]poolRole{defaultPool, outsidePool}

func (s poolRole) prefix() string { return [...]string{"", "outside-"}[s] }

// poolSets are the sets that hold the pools of one role.
type poolSets struct{ backends, nodePortBackends, buckets, large, sizes, tokens *rule.Set }

// backendsOf returns the map of slots. NodePorts have their own, which halves
// the rules that the kernel checks each new element against.
func (p poolSets) backendsOf(nodePort bool) *rule.Set {
	if nodePort {
		return p.nodePortBackends
	}
	return p.backends
}

var pools = [len(poolRoles)]poolSets{newPoolSets(defaultPool), newPoolSets(outsidePool)}

func newPoolSets(s poolRole) poolSets {
	return poolSets{
		backends: &rule.Set{
			Name: s.prefix() + "backends", Comment: "frontend and slot to endpoint", Key: slotKey, Value: targetValue,
		},
		nodePortBackends: &rule.Set{
			Name: s.prefix() + "backends-nodeport", Comment: "likewise, for NodePorts", Key: slotKey, Value: targetValue,
		},
		buckets: &rule.Set{
			Name: s.prefix() + "buckets", Comment: "frontend and hash bucket to endpoint", Key: slotKey, Value: targetValue,
		},
		large: frontendSet(s.prefix()+"large", "frontends with more than 8 slots, or with buckets"),
		sizes: &rule.Set{
			Name: s.prefix() + "sizes", Comment: "their number of slots or buckets, as a power of two", Key: slotKey,
		},
		tokens: &rule.Set{
			Name: s.prefix() + "tokens", Comment: "frontend with affinity and token to endpoint",
			Key: []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn, rule.TokenColumn}, Value: targetValue,
		},
	}
}

// allSets lists the sets of one family.
func allSets(family model.Family) []*rule.Set {
	sets := []*rule.Set{Frontends}
	for _, p := range pools {
		sets = append(sets, p.backends, p.nodePortBackends, p.buckets, p.large, p.sizes, p.tokens)
	}
	sets = append(sets, external, externalLocal, rejected, dropped, hashed, restricted, Allowed, clusterIPs, equalDigits)
	sets = append(sets, poolIDs, otherPoolIDs, timeouts, clients[family], overflowClients)
	sets = append(sets, Attempted, Contacted, Retried, reported, Sampled, Answered, LocalhostCounters)
	for _, o := range CountedOutcomes {
		sets = append(sets, Counters[o])
	}
	return append(sets, nodeSets...)
}

func frontendSet(name, comment string) *rule.Set {
	return &rule.Set{Name: name, Comment: comment, Key: frontendKey}
}

func counterSets() map[model.Outcome]*rule.Set {
	sets := map[model.Outcome]*rule.Set{}
	for _, o := range CountedOutcomes {
		sets[o] = &rule.Set{Name: "count-" + string(o), Comment: "new connections that were " + string(o), Key: frontendKey, Counters: true}
	}
	return sets
}
