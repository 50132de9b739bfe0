package convert

import (
	"fmt"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// EndpointSlice converts an EndpointSlice. It leaves out the ports and endpoints
// that cannot be used, and says why, naming the fields.
func EndpointSlice(in *discoveryv1.EndpointSlice) (s *model.EndpointSlice, leftOut []string) {
	s = &model.EndpointSlice{Name: nameOf(&in.ObjectMeta), Service: in.Labels[discoveryv1.LabelServiceName]}
	if in.AddressType == discoveryv1.AddressTypeIPv6 {
		s.Family = model.IPv6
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
		leftOut = append(setPorts(s, in.Ports), setEndpoints(s, in.Endpoints)...)
		annotateSlice(s, in.Annotations)
	}
	return s, leftOut
}

func setPorts(s *model.EndpointSlice, ports []discoveryv1.EndpointPort) (leftOut []string) {
	s.Ports = make([]model.SlicePort, 0, len(ports))
	for i, in := range ports {
		protocol, known := parseProtocol(ptr.Deref(in.Protocol, ""))
		switch {
		case in.Name == nil:
			leftOut = append(leftOut, fmt.Sprintf("ports[%d].name is null, so the port is not used", i))
		case !known:
			leftOut = append(leftOut,
				fmt.Sprintf("ports[%d].protocol: %.64q is not TCP, UDP or SCTP, so the port is not used", i, *in.Protocol))
		case !isPort(ptr.Deref(in.Port, 0)):
			leftOut = append(leftOut,
				fmt.Sprintf("ports[%d].port is not a number from 1 to 65535, so the port is not used", i))
		default:
			s.Ports = append(s.Ports, model.SlicePort{Name: intern(*in.Name), Protocol: protocol, Port: uint16(*in.Port)})
		}
	}
	return leftOut
}

func setEndpoints(s *model.EndpointSlice, endpoints []discoveryv1.Endpoint) (leftOut []string) {
	s.Endpoints = make([]model.Endpoint, 0, len(endpoints))
	pods := make([]string, 0, 100) // the controller's default limit for a slice; a constant size stays off the heap
	for i := range endpoints {
		in := &endpoints[i]
		if len(in.Addresses) == 0 {
			leftOut = append(leftOut, fmt.Sprintf("endpoints[%d].addresses is empty, so the endpoint is not used", i))
			continue
		}
		a, ok := model.ParseAddr(in.Addresses[0])
		if !ok || model.FamilyOf(a) != s.Family {
			leftOut = append(leftOut, fmt.Sprintf("endpoints[%d].addresses: %.64q is not an %s address, so the endpoint is not used",
				i, in.Addresses[0], s.Family))
			continue
		}
		s.Endpoints = append(s.Endpoints, model.Endpoint{
			Addr:        a,
			Node:        intern(ptr.Deref(in.NodeName, "")),
			Hints:       newHints(in.Hints),
			Ready:       ptr.Deref(in.Conditions.Ready, true),
			Serving:     ptr.Deref(in.Conditions.Serving, true),
			Terminating: ptr.Deref(in.Conditions.Terminating, false),
		})
		pods = append(pods, podOf(in))
	}
	s.SetPods(pods)
	return leftOut
}

// podOf returns the name of an endpoint's pod, or "".
func podOf(e *discoveryv1.Endpoint) string {
	if e.TargetRef != nil && (e.TargetRef.Kind == "Pod" || e.TargetRef.Kind == "") {
		return e.TargetRef.Name
	}
	return ""
}

// DescribeEndpoints returns the endpoints that name a pod, a node or a zone.
func DescribeEndpoints(in *discoveryv1.EndpointSlice) map[netip.Addr]model.EndpointInfo {
	described := map[netip.Addr]model.EndpointInfo{}
	for _, e := range in.Endpoints {
		if len(e.Addresses) == 0 {
			continue
		}
		info := model.EndpointInfo{Pod: podOf(&e), Node: intern(ptr.Deref(e.NodeName, "")), Zone: intern(ptr.Deref(e.Zone, ""))}
		if a, ok := model.ParseAddr(e.Addresses[0]); ok && info != (model.EndpointInfo{}) {
			described[a] = info
		}
	}
	return described
}

type hintKey struct {
	zone discoveryv1.ForZone
	node discoveryv1.ForNode
}

var sharedHints shared[hintKey, *model.Hints]

func newHints(in *discoveryv1.EndpointHints) *model.Hints {
	if in == nil || len(in.ForZones)+len(in.ForNodes) == 0 {
		return nil
	}
	build := func() *model.Hints {
		h := new(model.Hints)
		for _, zone := range in.ForZones {
			h.Zones = append(h.Zones, intern(zone.Name))
		}
		for _, node := range in.ForNodes {
			h.Nodes = append(h.Nodes, intern(node.Name))
		}
		return h
	}
	// The EndpointSlice controller gives at most one zone and one node, so only such hints are interned.
	zone, oneZone := only(in.ForZones)
	node, oneNode := only(in.ForNodes)
	if !oneZone || !oneNode {
		return build()
	}
	return sharedHints.get(hintKey{zone, node}, build)
}

// only returns the single element of list, or the zero value for an empty list. It reports false for a longer list,
// and for one that holds just the zero value, which could not be told from an empty one.
func only[T comparable](list []T) (value T, ok bool) {
	if len(list) == 1 && list[0] != value {
		return list[0], true
	}
	return value, len(list) == 0
}
