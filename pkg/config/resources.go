package config

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// resource describes one kind of object: where to get it, and whom to tell.
type resource struct {
	api, name                    string
	labelSelector, fieldSelector string
	// optional is set if the server may lack the resource, or forbid it.
	optional bool

	converter
	remove func(model.Name)
	// changed, if set, follows each list and each watch event.
	changed func()
	// synced, if set, follows the first list.
	synced func()
}

func resources(nodeName string, h Handler) []resource {
	return []resource{services(h), endpointSlices(h), ownNode(nodeName, h), serviceCIDRs(h)}
}

// services has no selector, so that explain can say why a Service is ignored.
func services(h ServiceHandler) resource {
	return resource{
		api: coreAPI, name: "services",
		converter: converterOf(func(in *v1.Service) *converted {
			s := convert.Service(in)
			return &converted{s.Name, func() { h.OnServiceUpdate(s) }}
		}),
		remove: h.OnServiceDelete,
		synced: h.OnServicesSynced,
	}
}

func endpointSlices(h EndpointSliceHandler) resource {
	return resource{
		api: discoveryAPI, name: "endpointslices", labelSelector: "!" + v1.IsHeadlessService,
		converter: converterOf(func(in *discoveryv1.EndpointSlice) *converted {
			s := convert.EndpointSlice(in)
			return &converted{s.Name, func() { h.OnEndpointSliceUpdate(s) }}
		}),
		remove: h.OnEndpointSliceDelete,
		synced: h.OnEndpointSlicesSynced,
	}
}

func ownNode(name string, h NodeHandler) resource {
	return resource{
		api: coreAPI, name: "nodes", fieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, name).String(),
		converter: converterOf(func(in *v1.Node) *converted {
			n := convert.Node(in)
			return &converted{model.Name{Name: n.Name}, func() { h.OnNodeUpdate(n) }}
		}),
		remove: func(model.Name) { h.OnNodeUpdate(nil) },
		synced: h.OnNodeSynced,
	}
}

func serviceCIDRs(h ServiceCIDRHandler) resource {
	ranges := map[model.Name][]netip.Prefix{}
	var told []netip.Prefix
	return resource{
		api: networkingAPI, name: "servicecidrs", optional: true,
		converter: converterOf(func(in *networkingv1.ServiceCIDR) *converted {
			name := model.Name{Name: in.Name}
			prefixes := model.ParsePrefixes(in.Spec.CIDRs)
			return &converted{name, func() { ranges[name] = prefixes }}
		}),
		remove: func(name model.Name) { delete(ranges, name) },
		changed: func() {
			all := model.SortedPrefixes(slices.Collect(maps.Values(ranges))...)
			if !slices.Equal(all, told) {
				told = all
				h.OnServiceCIDRsUpdate(all)
			}
		},
	}
}

// converter is what depends on a resource's Go type.
type converter struct {
	example runtime.Object
	convert func(object any) *converted
	// list returns a list of converted objects.
	list func(context.Context, *rest.Request) (*metainternalversion.List, error)
}

func converterOf[T any, P apiObject[T]](convert func(P) *converted) converter {
	return converter{
		example: P(new(T)),
		convert: func(object any) *converted { return convert(object.(P)) },
		list: func(ctx context.Context, request *rest.Request) (*metainternalversion.List, error) {
			var items []runtime.Object
			meta, err := listEach(ctx, request, func(item P) { items = append(items, convert(item)) })
			return &metainternalversion.List{ListMeta: meta, Items: items}, err
		},
	}
}
