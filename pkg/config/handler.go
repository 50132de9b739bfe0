// Package config watches the API server and tells a [Handler] what changed.
package config

import (
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Handler receives the cluster's state. Its methods may be called from several
// goroutines, must not block, and may be told the same thing twice.
type Handler interface {
	ServiceHandler
	EndpointSliceHandler
	NodeHandler
	ServiceCIDRHandler
}

// ServiceHandler receives every Service, the ignored ones too.
type ServiceHandler interface {
	OnServiceUpdate(*model.Service)
	OnServiceDelete(model.Name)
	// OnServicesSynced follows the updates of the first full list.
	OnServicesSynced()
}

// EndpointSliceHandler receives EndpointSlices.
type EndpointSliceHandler interface {
	OnEndpointSliceUpdate(*model.EndpointSlice)
	OnEndpointSliceDelete(model.Name)
	// OnEndpointSlicesSynced follows the updates of the first full list.
	OnEndpointSlicesSynced()
}

// NodeHandler receives the proxy's own Node.
type NodeHandler interface {
	// OnNodeUpdate is given nil when the Node is deleted.
	OnNodeUpdate(*model.Node)
	// OnNodeSynced follows the first list, whether or not the Node exists.
	OnNodeSynced()
}

// ServiceCIDRHandler receives the ranges that ClusterIPs are taken from. A
// server may not offer them, so nothing waits for this handler.
type ServiceCIDRHandler interface {
	// OnServiceCIDRsUpdate is given the ranges of all ServiceCIDRs, sorted.
	OnServiceCIDRsUpdate([]netip.Prefix)
}

// Batcher is an optional interface of a [Handler]. A source that learns of many
// changes at once delivers them inside Batch, so that they take effect together.
type Batcher interface {
	Batch(deliver func())
}

// InBatch runs deliver, inside h's Batch if h is a [Batcher].
func InBatch(h Handler, deliver func()) {
	if b, ok := h.(Batcher); ok {
		b.Batch(deliver)
	} else {
		deliver()
	}
}
