// Package plan decides where one node sends a Service's traffic.
//
// [Build] takes a Service, its EndpointSlices and facts about the node. It reads no clock, socket or global, and
// [Explain] is the same code with its reasons written down, so the daemon and the explain command cannot disagree.
//
// For each Service port and IP family, a plan has the frontends that clients connect to, and up to two pools of
// endpoints. The Cluster pool serves the traffic policy Cluster, and the Local pool the policy Local. Each is chosen
// by passing the port's endpoints through a chain of selectors, which leave out, in this order:
//
//  1. For the Local pool, endpoints on other nodes. For the Cluster pool, those on nodes that do not answer.
//  2. Endpoints that the Service's owner has drained, with a weight or a share of zero.
//  3. For the Cluster pool, endpoints whose topology hints name another node or zone.
//  4. Endpoints that are not ready. If none is ready, those that are terminating but still serving stay.
//
// Dead nodes, zero weights and hints never empty a pool: each is ignored if it would. weights.go then gives the members
// their weights.
//
// Pools are sorted: equal input gives an equal plan, and an equal plan costs no kernel write. Clashes between
// Services are settled later, in package ruleset.
package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Reasons of the problems that planning finds.
const (
	ReasonUnusableAddress = "UnusableAddress"
	ReasonFamilyClosed    = "SourceRangesCloseFamily"
	ReasonOverLimit       = "OverLimit"
	ReasonWeightIgnored   = "WeightIgnored"
	ReasonNoHash          = "SourceHashUnsupported"
)

// Node holds the facts about a node, and the settings, that plans depend on.
type Node struct {
	Name, Zone string
	Families   model.PerFamily[bool]
	IPs        model.PerFamily[netip.Addr]

	ExternalIPs    bool
	DefaultBalance model.Balance
	CountAll       bool
	// NoHash is set if the kernel lacks nft_hash, which source hashing and affinity both need.
	NoHash bool
}

// Observed is what the daemon has seen of a Service's endpoints for itself.
type Observed struct {
	// Outages holds the nodes that do not answer.
	Outages *model.Outages
	// Warming holds the endpoints that are in their slow start. An endpoint with the value n gets n/[RampSteps] of
	// its weight.
	Warming map[netip.Addr]uint8
}

// Input is all that a plan is made from.
type Input struct {
	Service *model.Service
	// Slices may be in any order.
	Slices   []*model.EndpointSlice
	Node     Node
	Observed Observed
}

// Plan is what one node does with one Service.
type Plan struct {
	Service *model.Service
	// Ports has an entry for each Service port and family that the node serves.
	Ports    []Port
	Problems []model.Problem
	Observed Observed
	// LocalReady counts the distinct addresses of ready endpoints on this node.
	LocalReady model.PerFamily[int32]
	// Endpoints counts the endpoints of all slices, and Usable those that are ready, or terminating but still
	// serving. Neither depends on the node.
	Endpoints, Usable model.PerFamily[int32]

	Hashed, Counted bool
}

// Port is one Service port in one family.
type Port struct {
	model.ServicePort
	Family model.Family
	// HasEndpoints says whether any node has an endpoint that is ready, or terminating but still serving.
	HasEndpoints bool
	// MaxSlots is the most endpoints that one pool may have. It also bounds the buckets of a coarse hash table.
	MaxSlots  uint16
	Frontends []Frontend

	// Cluster and Local are the two pools. One that no policy uses is nil.
	Cluster, Local Backends
	// Serving holds the endpoints whose conntrack entries may stay: the members of both pools, and others that are
	// still serving. Their weights mean nothing.
	Serving Backends
	// Sources, if not nil, limits who may use the load balancer addresses.
	Sources *Sources
}

// Build plans a Service.
func Build(in Input) *Plan { return build(in, nil) }

// Explain is [Build], and also says what was left out and why.
func Explain(in Input) (*Plan, *Reasons) {
	why := new(Reasons)
	return build(in, why), why
}

// builder holds the input and the result while one plan is made.
type builder struct {
	Input
	plan   *Plan
	why    *Reasons
	groups groups
}

func build(in Input, why *Reasons) *Plan {
	svc := in.Service
	p := &Plan{Service: svc}
	if svc.Ignored != "" {
		return p
	}
	p.Problems = slices.Clip(svc.Problems)
	p.Observed = in.Observed
	p.Counted = svc.Counted || in.Node.CountAll
	p.Hashed = cmp.Or(svc.Balance, in.Node.DefaultBalance) == model.BalanceSourceHash

	b := builder{Input: in, plan: p, why: why}
	b.doWithoutHashing()
	if !p.Hashed {
		b.groups = findGroups(svc.Split, in.Slices)
	}
	b.countEndpoints()
	why.leftOut(in)
	p.Ports = make([]Port, 0, len(svc.Ports)*len(svc.ClusterIPs))
	for _, clusterIP := range svc.ClusterIPs {
		if in.Node.Families[model.FamilyOf(clusterIP)] {
			b.addFamily(clusterIP)
		}
	}
	return p
}

// doWithoutHashing keeps a Service working on a kernel that would refuse the rules for its affinity or hashing.
func (b *builder) doWithoutHashing() {
	if !b.Node.NoHash || !b.plan.Hashed && b.Service.Affinity == 0 {
		return
	}
	plain := *b.Service
	plain.Affinity = 0
	b.Service, b.plan.Service = &plain, &plain
	b.plan.Hashed = false
	b.problem(ReasonNoHash, "this kernel lacks nft_hash, so each connection's endpoint is chosen at random")
}

func (b *builder) countEndpoints() {
	weighted := b.Service.SlowStart > 0 || len(b.Service.Split) > 0
	var problems []model.Problem
	for _, s := range b.Slices {
		b.plan.Endpoints[s.Family] += int32(len(s.Endpoints))
		for i := range s.Endpoints {
			if (candidate{Endpoint: &s.Endpoints[i]}).usable() {
				b.plan.Usable[s.Family]++
			}
		}
		weighted = weighted || s.Weight != 0
		problems = append(problems, s.Problems...)
	}
	slices.SortFunc(problems, func(a, b model.Problem) int { return strings.Compare(a.Message, b.Message) })
	b.plan.Problems = append(b.plan.Problems, problems...)
	if weighted && b.plan.Hashed {
		b.problem(ReasonWeightIgnored, "%s, %s and %s are ignored, because all nodes must agree on a source-hash Service's choices",
			model.WeightAnnotation, model.SlowStartAnnotation, model.SplitAnnotation)
	}
}

func (b *builder) addFamily(clusterIP netip.Addr) {
	family := model.FamilyOf(clusterIP)
	addresses := b.addresses(clusterIP)
	sources := b.sources(family, addresses)
	maxSlots := b.maxSlots(len(addresses))
	offers := indexOffers(family, b.Slices)

	var chosen *choice
	var localReady []netip.Addr
	for _, servicePort := range b.Service.Ports {
		port := Port{ServicePort: servicePort, Family: family, Sources: sources, MaxSlots: maxSlots}
		port.addFrontends(addresses, b.Service)
		own := offers[portKey{servicePort.Name, servicePort.Protocol}]
		// Most often all ports have the same endpoints, so a port reuses the pools of the one before it if it can.
		if !chosen.fits(&port, own) {
			chosen = b.choose(&port, own)
			localReady = append(localReady, chosen.localReady...)
		}
		chosen.fill(&port, own, b.why)
		if b.Service.Affinity > 0 {
			port.Cluster, port.Local = b.withDistinctTokens(&port, ClusterPool), b.withDistinctTokens(&port, LocalPool)
		}
		b.plan.Ports = append(b.plan.Ports, port)
	}
	slices.SortFunc(localReady, netip.Addr.Compare)
	b.plan.LocalReady[family] = int32(len(slices.Compact(localReady)))
}

func (b *builder) problem(reason, format string, args ...any) {
	b.add(model.Problem{Reason: reason, Message: fmt.Sprintf(format, args...)})
}

func (b *builder) add(p model.Problem) {
	if !slices.Contains(b.plan.Problems, p) {
		b.plan.Problems = append(b.plan.Problems, p)
	}
}
