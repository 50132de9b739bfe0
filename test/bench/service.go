package main

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// perSlice is the EndpointSlice controller's default.
const perSlice = 100

// service is a Service of one family, and the way that it is cut into slices.
type service struct {
	lab.Service
	family lab.Family
	// head is the number of endpoints in the first slice, which is the only one that changes.
	head int
	// headWeight is that slice's weight annotation, if it has one.
	headWeight string
	// witness is the number of one more port, or zero. Only the first slice has it, so the first
	// connection to it shows a change, however large the Service and however it picks endpoints.
	witness uint16
}

func (s *service) withWitness() lab.Service {
	svc := s.Service
	if s.witness != 0 {
		port := lab.Port{Name: "witness", Protocol: lab.TCP, Port: s.witness, TargetPort: endpointPort}
		svc.Ports = append(slices.Clip(svc.Ports), port)
	}
	return svc
}

func (s *service) object() lab.Object { return s.withWitness().Object() }

func (s *service) firstSlice() lab.Object {
	svc := s.withWitness()
	svc.Endpoints = s.Endpoints[:s.head]
	slice := svc.Slice(s.family)
	if s.headWeight != "" {
		slice.Annotations = map[string]string{model.WeightAnnotation: s.headWeight}
	}
	return slice
}

func (s *service) objects() []lab.Object {
	objects := []lab.Object{s.object(), s.firstSlice()}
	for endpoints := range slices.Chunk(s.Endpoints[s.head:], perSlice) {
		svc := s.Service
		svc.Endpoints = endpoints
		slice := svc.Slice(s.family)
		slice.Name += fmt.Sprint("-", len(objects))
		objects = append(objects, slice)
	}
	return objects
}

// setHead gives the first slice other endpoints, and returns it.
func (s *service) setHead(endpoints []lab.Endpoint) lab.Object {
	s.Endpoints = slices.Concat(endpoints, s.Endpoints[s.head:])
	s.head = len(endpoints)
	return s.firstSlice()
}

// target is an address to connect to, and the pool that must receive the connection.
type target struct {
	to       netip.AddrPort
	protocol lab.Protocol
	pool     []lab.Endpoint
	closed   bool // the pool must not receive it
}

func (t target) holds(addr netip.Addr) bool {
	return slices.ContainsFunc(t.pool, func(e lab.Endpoint) bool { return e.IP[lab.FamilyOf(addr)] == addr })
}

func closed(targets []target) []target {
	for i := range targets {
		targets[i].closed = true
	}
	return targets
}

// at lists the Service's ports on one of its addresses, if it has that address.
func (s *service) at(ips lab.IPs) (targets []target) {
	for _, port := range s.Ports {
		if to := ips.At(s.family, port.Port); to.IsValid() {
			targets = append(targets, target{to: to, protocol: port.Protocol, pool: s.Endpoints})
		}
	}
	return targets
}

// inside lists the ports of the ClusterIP, the witness first.
func (s *service) inside() []target {
	if s.witness == 0 {
		return s.at(s.ClusterIP)
	}
	witness := target{to: s.ClusterIP.At(s.family, s.witness), protocol: lab.TCP, pool: s.Endpoints[:s.head]}
	return append([]target{witness}, s.at(s.ClusterIP)...)
}

// targets lists every address and port.
func (s *service) targets(node lab.IPs) []target {
	targets := append(s.inside(), s.at(s.LoadBalancerIP)...)
	for _, port := range s.Ports {
		if port.NodePort != 0 {
			targets = append(targets, target{to: node.At(s.family, port.NodePort), protocol: port.Protocol, pool: s.Endpoints})
		}
	}
	return targets
}
