package ruleset

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

var (
	frontendKey   = []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn}
	slotKey       = []rule.Column{rule.IDColumn, rule.ProtocolColumn, rule.NumberColumn}
	addrKey       = []rule.Column{rule.AddrColumn}
	targetValue   = []rule.Column{rule.TargetAddrColumn, rule.TargetPortColumn}
	priorityValue = []rule.Column{rule.PriorityColumn}
)

// Frontends has an element for each address, protocol and port that is proxied. After a restart or an upgrade the
// daemon reads it to find the Services that were deleted meanwhile, so its name and key must not change.
var Frontends = frontendSet("frontends", "every Service address and port; a NodePort has the unspecified address")

// The other sets that all Services share.
var (
	external       = frontendSet("external", "load balancer addresses and externalIPs")
	lacking        = frontendSet("lacking", "frontends with no endpoint for some clients")
	rejected       = frontendSet("rejected", "those of them with no endpoint on any node")
	localNodePorts = frontendSet("local-nodeports", "NodePorts with a Local policy and an endpoint on this node")
	restricted     = frontendSet("restricted", "frontends with loadBalancerSourceRanges")

	clusterIPs  = &rule.Set{Name: "cluster-ips", Comment: "every ClusterIP", Key: addrKey}
	equalDigits = &rule.Set{
		Name: "equal-digits", Comment: "each hexadecimal digit of an address, paired with itself",
		Key: []rule.Column{rule.AddrColumn, rule.TargetAddrColumn},
	}
)

// Allowed holds the source ranges, which [layout.sourceRanges] looks up. It is a plain set, because the kernel takes
// seconds to change a large interval set.
var Allowed = &rule.Set{
	Name: "allowed", Comment: "frontend, and the first and last address of a range that it admits",
	Key: []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn, rule.FirstColumn, rule.LastColumn},
}

// CountedOutcomes lists the outcomes that a frontend can count.
var CountedOutcomes = [...]model.Outcome{model.Forwarded, model.Rejected, model.Dropped, model.Denied, model.Unanswered}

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

// poolMaps lead from a frontend to the handle of its pool, for each role.
var poolMaps = [len(poolRoles)]*rule.Set{
	{Name: "pools", Comment: "frontend to pool", Key: frontendKey, Value: priorityValue},
	{Name: "outside-pools", Comment: "likewise, for outside clients of a Local policy", Key: frontendKey, Value: priorityValue},
}

// The maps that hold pools.
var (
	tableMaps = map[tableKind]*rule.Set{
		plainTable:        {Name: "backends", Comment: "pool and slot to endpoint", Key: slotKey, Value: targetValue},
		hashedTable:       {Name: "buckets", Comment: "pool and hash bucket to endpoint", Key: slotKey, Value: targetValue},
		sharedTable:       {Name: "shared-backends", Comment: "pool and slot to address", Key: slotKey, Value: targetValue[:1]},
		sharedHashedTable: {Name: "shared-buckets", Comment: "pool and hash bucket to address", Key: slotKey, Value: targetValue[:1]},
	}
	targetPorts = &rule.Set{
		Name: "target-ports", Comment: "shared pool and port to target port",
		Key: []rule.Column{rule.IDColumn, rule.PortColumn}, Value: targetValue[1:],
	}
	branches = &rule.Set{
		Name: "branches", Comment: "weighted pool, or fork and side, to fork or tier",
		Key: []rule.Column{rule.IDColumn, rule.NumberColumn}, Value: priorityValue,
	}
)

// allSets lists the sets of one family.
func allSets(family model.Family) []*rule.Set {
	sets := []*rule.Set{
		Frontends, poolMaps[defaultPool], poolMaps[outsidePool],
		tableMaps[plainTable], tableMaps[hashedTable], tableMaps[sharedTable], tableMaps[sharedHashedTable], targetPorts, branches,
		external, lacking, rejected, localNodePorts, restricted, Allowed, clusterIPs, equalDigits, toTranslate.saved,
		sticky, twoPools, StickyIDMaps[0], StickyIDMaps[1], tokenMaps[defaultPool], tokenMaps[outsidePool], timeouts,
		clients[family], overflowClients, toRecord.saved,
	}
	sets = append(sets, Attempted, Contacted, Retried, reported, Sampled, Answered, Asked, Redialled)
	sets = append(sets, LocalhostCounters, repeated, UnansweredCounters)
	for _, o := range CountedOutcomes {
		sets = append(sets, Counters[o])
	}
	return slices.Concat(sets, retrySets, nodeSets)
}

func frontendSet(name, comment string) *rule.Set {
	return &rule.Set{Name: name, Comment: comment, Key: frontendKey}
}

func counterSets() map[model.Outcome]*rule.Set {
	sets := map[model.Outcome]*rule.Set{}
	for _, o := range CountedOutcomes {
		sets[o] = frontendSet("count-"+string(o), "new connections that were "+string(o))
		sets[o].Counters = true
	}
	return sets
}
