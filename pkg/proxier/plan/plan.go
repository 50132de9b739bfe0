// Package plan decides where one node sends a Service's traffic.
//
// [Build] takes a Service, its EndpointSlices and facts about the node. It reads
// no clock, socket or global, and [Explain] is the same code with its reasons
// written down, so the daemon and the explain command cannot disagree.
//
// Pools are sorted: equal input gives an equal plan, and an equal plan costs no
// kernel write. Clashes between Services are settled later, in package ruleset.
package plan

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Limits on one Service. Past them it is not planned at all.
const (
	// MaxEndpoints bounds the endpoints of one family.
	MaxEndpoints = 20_000
	// MaxTargets bounds endpoints times ports.
	MaxTargets = 1_000_000
	// MaxAddresses bounds externalIPs and load balancer addresses together.
	MaxAddresses = 1_000
	// MaxFrontends bounds addresses times ports.
	MaxFrontends = 50_000
)

// Reasons of the problems that planning finds.
const (
	ReasonUnusableAddress = "UnusableAddress"
	ReasonFamilyClosed    = "SourceRangesCloseFamily"
)

// Node holds the facts about a node, and the settings, that plans depend on.
type Node struct {
	Name, Zone string
	Families   model.PerFamily[bool]
	IPs        model.PerFamily[netip.Addr]

	ExternalIPs    bool
	DefaultBalance model.Balance
	CountAll       bool
}

// Plan is what one node does with one Service.
type Plan struct {
	Service *model.Service
	// Ports has an entry for each Service port and family that the node serves.
	Ports    []Port
	Problems []model.Problem
	// Oversized names the limit that the Service is past, if any. It then has
	// no ports.
	Oversized string
	// LocalReady counts the distinct addresses of ready endpoints on this node.
	LocalReady model.PerFamily[int32]
	// Endpoints counts the endpoints of all slices, whatever the node.
	Endpoints model.PerFamily[int32]

	Hashed, Counted bool
}

// Port is one Service port in one family.
type Port struct {
	model.ServicePort
	Family    model.Family
	Frontends []Frontend

	// Cluster and Local are the two pools. One that no policy uses is nil.
	Cluster, Local []netip.AddrPort
	// Serving holds the endpoints that existing flows may stay with.
	Serving []netip.AddrPort
	// Hairpin holds the pools' addresses that may send through this node.
	Hairpin []netip.Addr
	// HasEndpoints reports a ready or draining endpoint on any node.
	HasEndpoints bool
	// Sources, if not nil, limits who may use the load balancer addresses.
	Sources *Sources
}

// Build plans a Service. The order of its slices does not matter.
func Build(svc *model.Service, endpointSlices []*model.EndpointSlice, node Node) *Plan {
	return build(svc, endpointSlices, node, nil)
}

// Explain is [Build], and also says what was left out and why.
func Explain(svc *model.Service, endpointSlices []*model.EndpointSlice, node Node) (*Plan, *Reasons) {
	why := new(Reasons)
	return build(svc, endpointSlices, node, why), why
}

func build(svc *model.Service, endpointSlices []*model.EndpointSlice, node Node, why *Reasons) *Plan {
	p := &Plan{Service: svc}
	if svc.Ignored != "" {
		return p
	}
	p.Problems = slices.Clip(svc.Problems)
	p.Counted = svc.Counted || node.CountAll
	p.Hashed = svc.Balance == model.BalanceSourceHash || svc.Balance == "" && node.DefaultBalance == model.BalanceSourceHash
	if p.measure(endpointSlices); p.Oversized != "" {
		return p
	}
	why.leftOut(svc, endpointSlices, node)

	p.Ports = make([]Port, 0, len(svc.Ports)*len(svc.ClusterIPs))
	for _, clusterIP := range svc.ClusterIPs {
		if node.Families[model.FamilyOf(clusterIP)] {
			p.addFamily(clusterIP, endpointSlices, node, why)
		}
	}
	return p
}

func (p *Plan) addFamily(clusterIP netip.Addr, endpointSlices []*model.EndpointSlice, node Node, why *Reasons) {
	svc, family := p.Service, model.FamilyOf(clusterIP)
	addresses := p.addresses(clusterIP, node)
	sources := p.sources(family, addresses, node)
	offers := indexOffers(family, endpointSlices)

	var localReady []netip.Addr
	for _, servicePort := range svc.Ports {
		port := Port{ServicePort: servicePort, Family: family, Sources: sources}
		port.addFrontends(addresses, svc)
		candidates := gather(offers[portKey{servicePort.Name, servicePort.Protocol}])
		port.choose(candidates, svc, node, why)
		p.Ports = append(p.Ports, port)

		for _, c := range candidates {
			if svc.HealthCheckNodePort != 0 && c.Ready && c.Node == node.Name {
				localReady = append(localReady, c.Addr)
			}
		}
	}
	slices.SortFunc(localReady, netip.Addr.Compare)
	p.LocalReady[family] = int32(len(slices.Compact(localReady)))
}

// measure checks the limits before any work that grows with them.
func (p *Plan) measure(endpointSlices []*model.EndpointSlice) {
	targets := 0
	for _, s := range endpointSlices {
		p.Endpoints[s.Family] += int32(len(s.Endpoints))
		targets += len(s.Endpoints) * len(s.Ports)
	}
	svc := p.Service
	addresses := len(svc.ExternalIPs) + len(svc.LoadBalancerIPs)
	switch most, frontends := slices.Max(p.Endpoints[:]), (addresses+len(svc.ClusterIPs))*len(svc.Ports); {
	case addresses > MaxAddresses:
		p.Oversized = fmt.Sprintf("it has %d externalIPs and load balancer addresses, and the limit is %d", addresses, MaxAddresses)
	case frontends > MaxFrontends:
		p.Oversized = fmt.Sprintf("it has %d pairs of address and port, and the limit is %d", frontends, MaxFrontends)
	case most > MaxEndpoints:
		p.Oversized = fmt.Sprintf("its EndpointSlices hold %d endpoints of one family, and the limit is %d", most, MaxEndpoints)
	case targets > MaxTargets:
		p.Oversized = fmt.Sprintf("its EndpointSlices hold %d pairs of endpoint and port, and the limit is %d", targets, MaxTargets)
	}
}

func (p *Plan) problem(reason, message string) {
	p.Problems = append(p.Problems, model.Problem{Reason: reason, Message: message})
}
