package config

import (
	"context"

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

// resource says where to get one kind of object, and how to convert it.
type resource struct {
	name                         model.Resource
	api                          string
	labelSelector, fieldSelector string

	example runtime.Object
	convert func(object any) *Object
	// list returns a list of converted objects.
	list func(context.Context, *rest.Request) (*metainternalversion.List, error)
}

func resources(nodeName string) []resource {
	ownNode := fields.OneTermEqualSelector(metav1.ObjectNameField, nodeName).String()
	return []resource{
		// Services are listed without a selector, so that explain can say why one is ignored.
		withType(resource{name: model.Services, api: coreAPI}, func(in *v1.Service) Object {
			s := convert.Service(in)
			return Object{Name: s.Name, Service: s}
		}),
		withType(resource{name: model.EndpointSlices, api: discoveryAPI, labelSelector: "!" + v1.IsHeadlessService},
			func(in *discoveryv1.EndpointSlice) Object {
				s, _ := convert.EndpointSlice(in) // the warnings are for manifests, which no server has validated
				return Object{Name: s.Name, Slice: s}
			}),
		withType(resource{name: model.Nodes, api: coreAPI, fieldSelector: ownNode},
			func(in *v1.Node) Object { return Object{Name: model.Name{Name: in.Name}, Node: convert.Node(in)} }),
		withType(resource{name: model.ServiceCIDRs, api: networkingAPI}, func(in *networkingv1.ServiceCIDR) Object {
			return Object{Name: model.Name{Name: in.Name}, Ranges: model.ParsePrefixes(in.Spec.CIDRs)}
		}),
	}
}

// withType adds what depends on a resource's Go type.
func withType[T any, P apiObject[T]](r resource, convert func(P) Object) resource {
	r.example = P(new(T))
	r.convert = func(object any) *Object {
		o := convert(object.(P))
		o.Resource = r.name
		return &o
	}
	r.list = func(ctx context.Context, request *rest.Request) (*metainternalversion.List, error) {
		var items []runtime.Object
		meta, err := listEach(ctx, request, func(item P) { items = append(items, r.convert(item)) })
		return &metainternalversion.List{ListMeta: meta, Items: items}, err
	}
	return r
}
