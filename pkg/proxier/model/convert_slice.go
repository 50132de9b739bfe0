package model

import (
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"
)

// NewEndpointSlice converts an EndpointSlice. It leaves out the ports and
// endpoints that cannot be used.
func NewEndpointSlice(in *discoveryv1.EndpointSlice) *EndpointSlice {
	s, _ := CheckEndpointSlice(in)
	return s
}

// CheckEndpointSlice is [NewEndpointSlice] for a slice that no API server has
// validated. It also says what it left out, naming the fields.
func CheckEndpointSlice(in *discoveryv1.EndpointSlice) (s *EndpointSlice, leftOut []string) {
	s = &EndpointSlice{Name: Name{intern(in.Namespace), in.Name}, Service: in.Labels[discoveryv1.LabelServiceName]}
	if in.AddressType == discoveryv1.AddressTypeIPv6 {
		s.Family = IPv6
	}
	if text := in.Annotations[v1.EndpointsLastChangeTriggerTime]; text != "" {
		if t, err := time.Parse(time.RFC3339Nano, text); err == nil {
			s.Triggered = t.UnixNano()
		}
	}
	switch _, headless := in.Labels[v1.IsHeadlessService]; {
	case headless:
		s.Ignored = "metadata.labels has " + v1.IsHeadlessService
	case s.Service == "":
		s.Ignored = "metadata.labels lacks " + discoveryv1.LabelServiceName
		leftOut = []string{s.Ignored + ", so no Service uses the slice"}
	case string(in.AddressType) != s.Family.String():
		s.Ignored = fmt.Sprintf("addressType is %.64q, not IPv4 or IPv6", in.AddressType)
		leftOut = []string{s.Ignored + ", so the slice is not used"}
	default:
		leftOut = append(s.setPorts(in.Ports), s.setEndpoints(in.Endpoints)...)
	}
	return s, leftOut
}

func (s *EndpointSlice) setPorts(ports []discoveryv1.EndpointPort) (leftOut []string) {
	s.Ports = make([]SlicePort, 0, len(ports))
	for i, in := range ports {
		protocol, known := parseProtocol(ptr.Deref(in.Protocol, ""))
		switch {
		case in.Name == nil:
			leftOut = append(leftOut, fmt.Sprintf("ports[%d].name is null, so the port is not used", i))
		case !known:
			leftOut = append(leftOut, fmt.Sprintf("ports[%d].protocol: %.64q is not TCP, UDP or SCTP, so the port is not used", i, *in.Protocol))
		case !isPort(ptr.Deref(in.Port, 0)):
			leftOut = append(leftOut, fmt.Sprintf("ports[%d].port is not a number from 1 to 65535, so the port is not used", i))
		default:
			s.Ports = append(s.Ports, SlicePort{intern(*in.Name), protocol, uint16(*in.Port)})
		}
	}
	return leftOut
}

func (s *EndpointSlice) setEndpoints(endpoints []discoveryv1.Endpoint) (leftOut []string) {
	s.Endpoints = make([]Endpoint, 0, len(endpoints))
	for i := range endpoints {
		in := &endpoints[i]
		if len(in.Addresses) == 0 {
			leftOut = append(leftOut, fmt.Sprintf("endpoints[%d].addresses is empty, so the endpoint is not used", i))
			continue
		}
		a, ok := ParseAddr(in.Addresses[0])
		if !ok || FamilyOf(a) != s.Family {
			leftOut = append(leftOut, fmt.Sprintf("endpoints[%d].addresses: %.64q is not an %s address, so the endpoint is not used", i, in.Addresses[0], s.Family))
			continue
		}
		s.Endpoints = append(s.Endpoints, Endpoint{
			Addr:        a,
			Node:        intern(ptr.Deref(in.NodeName, "")),
			Hints:       newHints(in.Hints),
			Ready:       ptr.Deref(in.Conditions.Ready, true),
			Serving:     ptr.Deref(in.Conditions.Serving, true),
			Terminating: ptr.Deref(in.Conditions.Terminating, false),
		})
	}
	return leftOut
}

type hintKey struct {
	zone discoveryv1.ForZone
	node discoveryv1.ForNode
}

var sharedHints shared[hintKey, *Hints]

func newHints(in *discoveryv1.EndpointHints) *Hints {
	if in == nil || len(in.ForZones)+len(in.ForNodes) == 0 {
		return nil
	}
	build := func() *Hints {
		h := new(Hints)
		for _, zone := range in.ForZones {
			h.Zones = append(h.Zones, intern(zone.Name))
		}
		for _, node := range in.ForNodes {
			h.Nodes = append(h.Nodes, intern(node.Name))
		}
		return h
	}
	// The EndpointSlice controller gives at most one zone and one node.
	zone, oneZone := only(in.ForZones)
	node, oneNode := only(in.ForNodes)
	if !oneZone || !oneNode {
		return build()
	}
	return sharedHints.get(hintKey{zone, node}, build)
}

// only returns the one value that stands for list, the zero value standing for
// an empty list.
func only[T comparable](list []T) (value T, ok bool) {
	if len(list) == 1 && list[0] != value {
		return list[0], true
	}
	return value, len(list) == 0
}
