package scenario

import (
	"slices"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/nftproxy/nftproxy/test/lab"
)

// pools is a case about which endpoints are in node1's Cluster and Local pools.
func pools(name string, cluster, local Result, endpoints ...lab.Endpoint) Case {
	return Case{
		Name:    name,
		Service: lab.Service{ExternalLocal: true, Endpoints: endpoints},
		Rows: []Row{
			{From: Pod, To: ClusterIP | NodePort, Want: cluster},
			{From: Outside, To: LoadBalancerIP, Want: local},
		},
	}
}

// withSlices returns c with each of its slices edited.
func (c Case) withSlices(edit func(*discoveryv1.EndpointSlice)) Case {
	c.Edit = func(o *Objects) {
		for _, slice := range o.Slices {
			edit(slice)
		}
	}
	return c
}

// withSlicePerEndpoint returns c with its endpoints spread over many slices.
func (c Case) withSlicePerEndpoint() Case {
	c.Edit = func(o *Objects) {
		var split []*discoveryv1.EndpointSlice
		for _, slice := range o.Slices {
			for i := range slice.Endpoints {
				part := slice.DeepCopy()
				part.Name, part.Endpoints = part.Name+"-"+string(rune('a'+i)), part.Endpoints[i:i+1]
				split = append(split, part)
			}
		}
		o.Slices = split
	}
	return c
}

func (c Case) with(rows ...Row) Case {
	c.Rows = slices.Concat(c.Rows, rows)
	return c
}

type ep = lab.Endpoint

var conditionCases = []Case{
	pools("only ready endpoints are used", direct("a1"), direct("a1"),
		ep{Pod: "a1"}, ep{Pod: "a2", State: lab.Draining}, ep{Pod: "b1", State: lab.NotReady}, ep{Pod: "b2", State: lab.Terminated}),
	pools("draining endpoints are the last resort", direct("a1", "b1"), direct("a1"),
		ep{Pod: "a1", State: lab.Draining}, ep{Pod: "a2", State: lab.NotReady}, ep{Pod: "b1", State: lab.Draining}, ep{Pod: "b2", State: lab.Terminated}),
	pools("draining here, ready elsewhere", direct("b1"), direct("a1"),
		ep{Pod: "a1", State: lab.Draining}, ep{Pod: "b1"}),
	pools("unready here, draining elsewhere", direct("b1"), dropped,
		ep{Pod: "a1", State: lab.NotReady}, ep{Pod: "b1", State: lab.Draining}),
	pools("nothing serves", rejected, rejected,
		ep{Pod: "a1", State: lab.NotReady}, ep{Pod: "b1", State: lab.Terminated}),
	{
		Name:    "draining here, ready elsewhere, internal Local",
		Service: lab.Service{InternalLocal: true, Endpoints: []ep{{Pod: "a1", State: lab.Draining}, {Pod: "b1"}}},
		Rows: []Row{
			{From: Pod, To: ClusterIP, Want: direct("a1")},
			{From: Outside, To: NodePort, Want: masqueraded("b1")},
		},
	},
}

var hintCases = []Case{
	pools("zone hints", direct("a1", "b2"), direct("a1", "a2"),
		ep{Pod: "a1", ForZone: zone1}, ep{Pod: "a2", ForZone: zone2}, ep{Pod: "b1", ForZone: zone2}, ep{Pod: "b2", ForZone: zone1}).
		with(Row{From: RemotePod, To: ClusterIP, Want: direct("a2", "b1")}),
	pools("zone hints, one missing", direct("a1", "b1", "b2"), direct("a1"),
		ep{Pod: "a1", ForZone: zone1}, ep{Pod: "b1", ForZone: zone2}, ep{Pod: "b2"}),
	pools("zone hints, none for this zone", direct("a1", "b1"), direct("a1"),
		ep{Pod: "a1", ForZone: zone2}, ep{Pod: "b1", ForZone: "zone3"}),
	pools("zone hints, missing from an unready endpoint", direct("a1"), direct("a1"),
		ep{Pod: "a1", ForZone: zone1}, ep{Pod: "b1", ForZone: zone2}, ep{Pod: "b2", State: lab.NotReady}),
	pools("zone hints, for this zone only on a draining endpoint", direct("b1"), direct("a1"),
		ep{Pod: "a1", ForZone: zone1, State: lab.Draining}, ep{Pod: "b1", ForZone: zone2}),
	pools("zone hints, all draining", direct("a1", "b1"), direct("a1"),
		ep{Pod: "a1", ForZone: zone1, State: lab.Draining}, ep{Pod: "b1", ForZone: zone2, State: lab.Draining}),
	pools("node hints come before zone hints", direct("b1"), direct("a1"),
		ep{Pod: "a1", ForNode: node2, ForZone: zone1}, ep{Pod: "b1", ForNode: node1, ForZone: zone2}).
		with(Row{From: RemotePod, To: ClusterIP, Want: direct("a1")}),
	pools("node hints, one missing", direct("a1", "a2"), direct("a1", "a2"),
		ep{Pod: "a1", ForNode: node1, ForZone: zone1}, ep{Pod: "a2", ForZone: zone1}, ep{Pod: "b1", ForNode: node2, ForZone: zone2}),
	pools("node hints, none for this node", direct("b1"), dropped,
		ep{Pod: "b1", ForNode: node2, ForZone: zone1}, ep{Pod: "b2", ForNode: node2, ForZone: zone2}),
	{
		Name:    "zone hints, external Cluster",
		Service: lab.Service{Endpoints: []ep{{Pod: "a1", ForZone: zone2}, {Pod: "b1", ForZone: zone1}}},
		Rows:    []Row{{From: Outside, To: everywhere, Want: masqueraded("b1")}},
	},
}

var sliceCases = []Case{
	pools("several slices, with an endpoint in two", direct("a1", "a2", "b1"), direct("a1", "a2"), ready("a1", "a2", "b1", "a1")...).
		withSlicePerEndpoint(),
	pools("no conditions", direct("a1", "b1"), direct("a1"), ready("a1", "b1")...).
		withSlices(func(s *discoveryv1.EndpointSlice) { s.Endpoints[0].Conditions = discoveryv1.EndpointConditions{} }),
	pools("no node name", direct("a1"), dropped, ready("a1")...).
		withSlices(func(s *discoveryv1.EndpointSlice) { s.Endpoints[0].NodeName = nil }),
	pools("only the first address counts", direct("a1"), direct("a1"), ready("a1", "a2")...).
		withSlices(func(s *discoveryv1.EndpointSlice) {
			s.Endpoints[0].Addresses = append(s.Endpoints[0].Addresses, s.Endpoints[1].Addresses...)
			s.Endpoints = s.Endpoints[:1]
		}),
	pools("port names that match nothing", rejected, rejected, ready("a1")...).
		withSlices(func(s *discoveryv1.EndpointSlice) {
			for i, p := range s.Ports {
				s.Ports[i].Name = new("not-" + *p.Name)
			}
		}),
	pools("port names of another protocol", rejected, rejected, ready("a1")...).
		withSlices(func(s *discoveryv1.EndpointSlice) {
			p := s.Ports
			p[0].Name, p[1].Name, p[2].Name = p[1].Name, p[2].Name, p[0].Name
		}),
	pools("ports without a number", rejected, rejected, ready("a1")...).
		withSlices(func(s *discoveryv1.EndpointSlice) {
			for i := range s.Ports {
				s.Ports[i].Port = nil
			}
		}),
	pools("slices without the Service's name", rejected, rejected, ready("a1")...).
		withSlices(func(s *discoveryv1.EndpointSlice) { s.Labels = nil }),
	pools("slices in another namespace", rejected, rejected, ready("a1")...).
		withSlices(func(s *discoveryv1.EndpointSlice) { s.Namespace = "kube-system" }),
	pools("slices of a headless Service", rejected, rejected, ready("a1")...).
		withSlices(func(s *discoveryv1.EndpointSlice) { s.Labels["service.kubernetes.io/headless"] = "" }),
}
