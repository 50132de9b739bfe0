package model

import "net/netip"

// Outage says how long a node has been silent, and so which traffic leaves it.
type Outage uint8

// The stages of an outage.
const (
	NoOutage Outage = iota
	// ShortOutage may be a pause, as in a live migration. New connections and DNS
	// avoid the node, while UDP sessions and sticky clients wait for it.
	ShortOutage
	// LongOutage moves those too.
	LongOutage
)

// Outages holds the nodes that are set aside. It is never modified, and nil holds none.
type Outages struct {
	ByName map[string]Outage
	// ByAddress is for endpoints that have no nodeName, such as the API servers'.
	ByAddress map[netip.Addr]Outage
}

// Of returns the outage of an endpoint's node.
func (o *Outages) Of(e *Endpoint) Outage {
	switch {
	case o == nil:
		return NoOutage
	case e.Node == "":
		return o.ByAddress[e.Addr]
	}
	return o.ByName[e.Node]
}
