// Package config watches the API server and tells a [Handler] what changed.
package config

import (
	"net/netip"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Handler receives the cluster's state. Its methods may be called from several
// goroutines, must not block, and may be told the same thing twice.
type Handler interface {
	// OnServiceUpdate is given every Service, the ignored ones too.
	OnServiceUpdate(*model.Service)
	OnServiceDelete(model.Name)
	OnEndpointSliceUpdate(*model.EndpointSlice)
	OnEndpointSliceDelete(model.Name)
	// OnNodeUpdate is given the proxy's own Node, or nil when that is deleted.
	OnNodeUpdate(*model.Node)
	// OnServiceCIDRUpdate is given no ranges when the ServiceCIDR is deleted.
	OnServiceCIDRUpdate(name string, ranges []netip.Prefix)
	// OnSynced follows the updates of a resource's first list.
	OnSynced(model.Resource)
	// Batch runs deliver, whose changes take effect together.
	Batch(deliver func())
}

// Object is an API object in its compact form, on its way to a handler. Only the field that belongs to its Resource
// is set. It implements runtime.Object so that the list given to a reflector can hold it.
type Object struct {
	Resource model.Resource
	Name     model.Name

	Service *model.Service
	Slice   *model.EndpointSlice
	Node    *model.Node
	Ranges  []netip.Prefix
}

// GetObjectKind implements runtime.Object.
func (*Object) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }

// DeepCopyObject implements runtime.Object. An Object never changes.
func (o *Object) DeepCopyObject() runtime.Object { return o }

// Deliver calls the method of h for the object's resource. An Object with only a Resource and a Name is a deletion.
func (o *Object) Deliver(h Handler) {
	switch {
	case o.Service != nil:
		h.OnServiceUpdate(o.Service)
	case o.Slice != nil:
		h.OnEndpointSliceUpdate(o.Slice)
	case o.Resource == model.Services:
		h.OnServiceDelete(o.Name)
	case o.Resource == model.EndpointSlices:
		h.OnEndpointSliceDelete(o.Name)
	case o.Resource == model.Nodes:
		h.OnNodeUpdate(o.Node)
	case o.Resource == model.ServiceCIDRs:
		h.OnServiceCIDRUpdate(o.Name.Name, o.Ranges)
	}
}
