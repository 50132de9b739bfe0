package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// candidate is an endpoint of one Service port.
type candidate struct {
	*model.Endpoint
	port  uint16
	slice *model.EndpointSlice
}

func (c candidate) target() netip.AddrPort { return netip.AddrPortFrom(c.Addr, c.port) }
func (c candidate) draining() bool         { return c.Serving && c.Terminating }

func (c candidate) usable() bool { return c.Ready || c.draining() }

// rank decides which entry counts if several slices list the same address and port, as they do while an endpoint
// moves between slices. The lowest wins. Not terminating matters most, then being ready, then serving.
func (c candidate) rank() int {
	rank := 0
	for _, worse := range [...]bool{c.Terminating, !c.Ready, !c.Serving} {
		rank *= 2
		if worse {
			rank++
		}
	}
	return rank
}

// portKey is what joins a Service port with the ports of its slices.
type portKey struct {
	name     string
	protocol model.Protocol
}

// offer is one port of a slice.
type offer struct {
	slice *model.EndpointSlice
	port  uint16
}

// indexOffers groups the ports of all slices by name and protocol. A Service can have thousands of ports, and each
// would otherwise have to search all ports of all slices.
func indexOffers(family model.Family, endpointSlices []*model.EndpointSlice) map[portKey][]offer {
	offers := map[portKey][]offer{}
	for _, s := range endpointSlices {
		if s.Family != family || len(s.Endpoints) == 0 {
			continue
		}
		for _, sp := range s.Ports {
			key := portKey{sp.Name, sp.Protocol}
			offers[key] = append(offers[key], offer{s, sp.Port})
		}
	}
	return offers
}

// gather lists the endpoints of one Service port, sorted and without duplicates.
func gather(offers []offer) []candidate {
	var all []candidate
	for _, o := range offers {
		all = slices.Grow(all, len(o.slice.Endpoints))
		for i := range o.slice.Endpoints {
			all = append(all, candidate{&o.slice.Endpoints[i], o.port, o.slice})
		}
	}
	slices.SortFunc(all, func(a, b candidate) int {
		if order := a.target().Compare(b.target()); order != 0 {
			return order
		}
		return cmp.Or(a.rank()-b.rank(), a.slice.Name.Compare(b.slice.Name), cmp.Compare(a.Node, b.Node))
	})
	return slices.CompactFunc(all, func(a, b candidate) bool { return a.target() == b.target() })
}

// A selector returns why a pool leaves an endpoint out, or "" if it is in.
type selector func(candidate) string

func everyone(candidate) string { return "" }

func ready(c candidate) string {
	switch {
	case c.Ready:
		return ""
	case c.draining():
		return "conditions.terminating is true, and other endpoints are ready"
	}
	return "conditions.ready is false"
}

func draining(c candidate) string {
	switch {
	case c.draining():
		return ""
	case c.Terminating:
		return "conditions.terminating is true and conditions.serving is false"
	}
	return ready(c)
}

// readyElseDraining narrows a selector to the ready endpoints. If it admits none of those, it is narrowed to the
// draining ones instead: those that are terminating but still serving.
func readyElseDraining(all []candidate, in selector) selector {
	condition := draining
	if slices.ContainsFunc(all, func(c candidate) bool { return c.Ready && in(c) == "" }) {
		condition = ready
	}
	return func(c candidate) string { return cmp.Or(in(c), condition(c)) }
}

// clusterPool selects the Cluster pool from the endpoints that alive admits. It follows node hints if it can, and
// else zone hints. If all endpoints that are hinted for this zone are on dead nodes or drained, the hints are
// ignored, and other zones get the traffic.
func clusterPool(all []candidate, node Node, alive selector) selector {
	nodes := func(h *model.Hints) []string { return h.Nodes }
	if hinted := byHint(all, alive, nodes, node.Name, "hints.forNodes does not name this node"); hinted != nil {
		return hinted
	}
	zones := func(h *model.Hints) []string { return h.Zones }
	if hinted := byHint(all, alive, zones, node.Zone, "hints.forZones does not name this node's zone"); hinted != nil {
		return hinted
	}
	return readyElseDraining(all, alive)
}

// byHint returns a selector for the ready endpoints whose hint names us, which is this node or its zone. It returns
// nil if the hints must be ignored, because a ready endpoint has none, or because no live one names us. kube-proxy
// has the same conditions: see topologyModeFromHints in
// https://github.com/kubernetes/kubernetes/blob/060f4ce5120aefffb53073187f54768702fc1b02/pkg/proxy/topology.go.
func byHint(all []candidate, alive selector, names func(*model.Hints) []string, us, reason string) selector {
	named := false
	for _, c := range all {
		if !c.Ready {
			continue
		}
		if c.Hints == nil || len(names(c.Hints)) == 0 {
			return nil
		}
		named = named || alive(c) == "" && slices.Contains(names(c.Hints), us)
	}
	if !named || us == "" {
		return nil
	}
	return func(c candidate) string {
		if c.Ready && !slices.Contains(names(c.Hints), us) {
			return reason
		}
		return cmp.Or(alive(c), ready(c))
	}
}

func (b *builder) onThisNode(c candidate) string {
	if c.Node != b.Node.Name {
		return NotOnThisNode
	}
	return ""
}
