package ruleset

import (
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

var (
	frontendKey = []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn}
	slotKey     = []rule.Column{rule.AddrColumn, rule.ProtocolColumn, rule.PortColumn, rule.NumberColumn}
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
	restricted    = frontendSet("restricted", "frontends with loadBalancerSourceRanges")

	// One set for each protocol, because nft cannot load its own listing of an
	// interval set whose key holds the protocol.
	allowed = map[model.Protocol]*rule.Set{
		model.TCP: rangeSet(model.TCP), model.UDP: rangeSet(model.UDP), model.SCTP: rangeSet(model.SCTP),
	}

	clusterIPs = &rule.Set{Name: "cluster-ips", Comment: "every ClusterIP", Key: []rule.Column{rule.AddrColumn}}
	hairpin    = &rule.Set{
		Name: "hairpin", Comment: "endpoints that may be sent to themselves",
		Key: []rule.Column{rule.AddrColumn, rule.TargetAddrColumn},
	}

	recorders = jumpMap("recorders", "frontends with affinity, and the chain that records a choice")
	members   = &rule.Set{
		Name: "members", Comment: "the endpoints that each affinity map may record",
		Key: []rule.Column{rule.NumberColumn, rule.AddrColumn},
	}
)

// Counters holds, for each [model.Outcome], the set whose elements count it.
var Counters = [...]*rule.Set{
	counterSet(model.Forwarded), counterSet(model.Rejected), counterSet(model.Dropped), counterSet(model.Denied),
}

// LocalhostCounters counts, by protocol, what localhost NodePorts reject.
var LocalhostCounters = &rule.Set{
	Name: "count-localhost", Comment: "packets to localhost NodePorts that are not relayed",
	Key: []rule.Column{rule.ProtocolColumn}, Counters: true,
}

// A lane maps frontends to endpoints. A frontend is in the outside lane only if
// externalTrafficPolicy gives outside clients a pool of their own.
type lane uint8

const (
	mainLane lane = iota
	outsideLane
)

var lanes = [...]lane{mainLane, outsideLane}

func (l lane) prefix() string { return [...]string{"", "outside-"}[l] }

// laneSets are the maps of one lane.
type laneSets struct{ backends, pickers, recallers *rule.Set }

var byLane = [len(lanes)]laneSets{newLaneSets(mainLane), newLaneSets(outsideLane)}

func newLaneSets(l lane) laneSets {
	return laneSets{
		backends:  &rule.Set{Name: l.prefix() + "backends", Comment: "frontend and slot to endpoint", Key: slotKey, Value: targetValue},
		pickers:   jumpMap(l.prefix()+"pickers", "frontends with a large or hashed pool, and the chain that picks a slot"),
		recallers: jumpMap(l.prefix()+"recallers", "frontends with affinity, and the chain that repeats a choice"),
	}
}

func sharedSets() []*rule.Set {
	sets := []*rule.Set{Frontends}
	for _, l := range byLane {
		sets = append(sets, l.backends, l.pickers, l.recallers)
	}
	sets = append(sets, external, externalLocal, rejected, dropped, clusterIPs, hairpin, restricted)
	for _, protocol := range model.Protocols {
		sets = append(sets, allowed[protocol])
	}
	sets = append(sets, recorders, members, LocalhostCounters)
	return append(sets, Counters[:]...)
}

func frontendSet(name, comment string) *rule.Set {
	return &rule.Set{Name: name, Comment: comment, Key: frontendKey}
}

func jumpMap(name, comment string) *rule.Set {
	return &rule.Set{Name: name, Comment: comment, Key: frontendKey, Jumps: true}
}

func counterSet(o model.Outcome) *rule.Set {
	return &rule.Set{Name: "count-" + o.String(), Comment: "new connections that were " + o.String(), Key: frontendKey, Counters: true}
}

func rangeSet(protocol model.Protocol) *rule.Set {
	return &rule.Set{
		Name: "allowed-" + strings.ToLower(protocol.String()), Comment: "the clients that each restricted frontend admits",
		Key: []rule.Column{rule.AddrColumn, rule.PortColumn, rule.RangeColumn},
	}
}
