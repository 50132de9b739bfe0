package model

import "net/netip"

// Outage says how long a node has been silent, and so which traffic leaves it.
type Outage uint8

// The stages of an outage.
const (
	NoOutage Outage = iota
	// ShortOutage may be only a pause, as in a live migration. New connections and DNS flows avoid the node. Other
	// UDP flows, and clients with affinity, stay with their endpoints there.
	ShortOutage
	// LongOutage moves those to other endpoints too. An endpoint gets to this stage only if some client is waiting
	// for it.
	LongOutage
)

// Outages holds the nodes that are set aside, because they do not answer. It is never modified, and nil holds none.
type Outages struct {
	ByName map[string]Outage
	// ByAddress is for endpoints that have no nodeName, such as the API servers'.
	ByAddress map[netip.Addr]Outage
	// Abandoned holds the endpoints of those nodes that have reached [LongOutage].
	Abandoned map[netip.Addr]bool
}

// Of returns the outage of an endpoint.
func (o *Outages) Of(e *Endpoint) Outage {
	if o == nil {
		return NoOutage
	}
	outage := o.ByName[e.Node]
	if e.Node == "" {
		outage = o.ByAddress[e.Addr]
	}
	if outage != NoOutage && o.Abandoned[e.Addr] {
		return LongOutage
	}
	return outage
}
