package config

import (
	"maps"
	"net/netip"
	"net/url"
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/config/wire"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// resource describes one kind of object: where to get it, and whom to tell.
type resource struct {
	name     string
	group    string // the path of the API group and version
	selector url.Values
	// optional is set if the server may lack the resource, or forbid it.
	optional bool

	decode func(wire.Format, []byte) (object, error)
	remove func(model.Name)
	// settled, if set, follows each list and each watch event.
	settled func()
	// synced, if set, follows the first list.
	synced func()
}

// object is a converted object on its way to the handler.
type object struct {
	name    model.Name
	version string
	deliver func()
}

func resources(nodeName string, h Handler) []resource {
	return []resource{services(h), endpointSlices(h), ownNode(nodeName, h), serviceCIDRs(h)}
}

// metadata wants the parts of an ObjectMeta that conversion reads.
func metadata(labels, annotations wire.Field) wire.Field {
	return wire.Message(wire.Fields{
		1:  wire.All, // name
		3:  wire.All, // namespace
		5:  wire.All, // uid
		6:  wire.All, // resourceVersion
		8:  wire.All, // creationTimestamp
		9:  wire.All, // deletionTimestamp
		11: labels,
		12: annotations,
	})
}

var serviceFields = wire.Fields{
	1: metadata(wire.Keys(model.ProxyNameLabel), wire.Keys(model.BalanceAnnotation, model.MetricsAnnotation, model.SlowStartAnnotation)),
	2: wire.Message(wire.Fields{ // spec
		1:  wire.All, // ports
		3:  wire.All, // clusterIP
		4:  wire.All, // type
		5:  wire.All, // externalIPs
		7:  wire.All, // sessionAffinity
		9:  wire.All, // loadBalancerSourceRanges
		11: wire.All, // externalTrafficPolicy
		12: wire.All, // healthCheckNodePort
		14: wire.All, // sessionAffinityConfig
		18: wire.All, // clusterIPs
		22: wire.All, // internalTrafficPolicy
	}),
	3: wire.Message(wire.Fields{1: wire.All}), // status.loadBalancer
}

// services has no selector, so that explain can say why a Service is ignored.
func services(h ServiceHandler) resource {
	var in v1.Service
	return resource{
		name: "services", group: "/api/v1",
		decode: func(format wire.Format, raw []byte) (object, error) {
			in = v1.Service{}
			err := format.Decode(raw, serviceFields, &in)
			s := convert.Service(&in)
			return object{s.Name, in.ResourceVersion, func() { h.OnServiceUpdate(s) }}, err
		},
		remove: h.OnServiceDelete,
		synced: h.OnServicesSynced,
	}
}

var endpointSliceFields = wire.Fields{
	1: metadata(wire.Keys(discoveryv1.LabelServiceName, v1.IsHeadlessService), wire.Keys(v1.EndpointsLastChangeTriggerTime, model.WeightAnnotation)),
	2: wire.Message(wire.Fields{ // endpoints
		1: wire.All, // addresses
		2: wire.All, // conditions
		6: wire.All, // nodeName
		8: wire.All, // hints
	}),
	3: wire.All, // ports
	4: wire.All, // addressType
}

func endpointSlices(h EndpointSliceHandler) resource {
	var in discoveryv1.EndpointSlice
	return resource{
		name: "endpointslices", group: "/apis/discovery.k8s.io/v1",
		selector: url.Values{"labelSelector": {"!" + v1.IsHeadlessService}},
		decode: func(format wire.Format, raw []byte) (object, error) {
			clear(in.Endpoints) // reusing the array saves most of the garbage
			in = discoveryv1.EndpointSlice{Endpoints: in.Endpoints[:0]}
			err := format.Decode(raw, endpointSliceFields, &in)
			s := convert.EndpointSlice(&in)
			return object{s.Name, in.ResourceVersion, func() { h.OnEndpointSliceUpdate(s) }}, err
		},
		remove: h.OnEndpointSliceDelete,
		synced: h.OnEndpointSlicesSynced,
	}
}

func ownNode(name string, h NodeHandler) resource {
	return resource{
		name: "nodes", group: "/api/v1",
		selector: url.Values{"fieldSelector": {fields.OneTermEqualSelector("metadata.name", name).String()}},
		decode: func(format wire.Format, raw []byte) (object, error) {
			var in v1.Node
			err := format.Decode(raw, nil, &in)
			n := convert.Node(&in)
			return object{model.Name{Name: n.Name}, in.ResourceVersion, func() { h.OnNodeUpdate(n) }}, err
		},
		remove: func(model.Name) { h.OnNodeUpdate(nil) },
		synced: h.OnNodeSynced,
	}
}

func serviceCIDRs(h ServiceCIDRHandler) resource {
	ranges := map[model.Name][]netip.Prefix{}
	var told []netip.Prefix
	return resource{
		name: "servicecidrs", group: "/apis/networking.k8s.io/v1", optional: true,
		decode: func(format wire.Format, raw []byte) (object, error) {
			var in networkingv1.ServiceCIDR
			err := format.Decode(raw, nil, &in)
			name, prefixes := model.Name{Name: in.Name}, model.ParsePrefixes(in.Spec.CIDRs)
			return object{name, in.ResourceVersion, func() { ranges[name] = prefixes }}, err
		},
		remove: func(name model.Name) { delete(ranges, name) },
		settled: func() {
			if all := model.SortedPrefixes(slices.Collect(maps.Values(ranges))...); !slices.Equal(all, told) {
				told = all
				h.OnServiceCIDRsUpdate(all)
			}
		},
	}
}
