package objects

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// Plan reports on a Service for a user who may not ask the nodes. It plans the Service with the daemon's code, for a
// dual-stack node that has no name or zone.
func Plan(in Input) *Report {
	r := &Report{Name: in.name()}
	r.addEvents(in)
	service := convert.Service(in.Service)
	if service.Ignored != "" {
		r.Verdict, r.Findings = ignored, []screen.Finding{{Seen: service.Ignored}}
		return r
	}
	if in.Target.IsName() && !slices.ContainsFunc(service.Ports, in.asks) {
		ports := screen.Distinct(service.Ports, portName)
		r.Verdict, r.Findings = unknown, []screen.Finding{{Seen: "spec.ports has no such port; it has " + list(ports)}}
		return r
	}

	// Which endpoints a Local policy leaves depends on the node. So the plan is made without such policies, and
	// addNotes describes them.
	anywhere := *service
	anywhere.InternalLocal, anywhere.ExternalLocal = false, false
	input := plan.Input{Service: &anywhere, Node: plan.Node{Families: model.PerFamily[bool]{true, true}, ExternalIPs: true}}
	infos := map[netip.Addr]model.EndpointInfo{}
	for _, object := range in.Slices {
		slice, _ := convert.EndpointSlice(&object) // the warnings are about values that the API server does not accept
		input.Slices = append(input.Slices, slice)
		maps.Copy(infos, convert.DescribeEndpoints(&object))
	}
	planned, why := plan.Explain(input)
	served := r.addPorts(in, planned, why, infos)
	r.checkPods(in)
	for _, problem := range planned.Problems {
		r.Findings = append(r.Findings, screen.Finding{Seen: problem.Message})
	}
	r.addNotes(service, why)

	switch {
	case !served && len(r.Findings) > 0:
		r.Verdict = failing
	case len(r.Findings) > 0:
		r.Verdict = limited
	default:
		r.Verdict = ok
	}
	r.Unchecked = append(r.Unchecked,
		"the nodes: their rules, configuration, firewalls and routes, topology hints, and whether the endpoints answer",
		"that takes the rights to list nodes and to exec into the proxy's pods; ask someone who has them for: "+
			fmt.Sprintf("kubectl nftproxy explain %s --probe", target.Target{Name: service.Name}))
	return r
}

func portName(p model.ServicePort) string { return fmt.Sprintf("%d/%s", p.Port, p.Protocol) }

// addPorts lists the endpoints, those that are not used first. It reports whether any port has a usable one.
func (r *Report) addPorts(in Input, planned *plan.Plan, why *plan.Reasons, infos map[netip.Addr]model.EndpointInfo) (served bool) {
	var used []Endpoint
	for _, port := range planned.Ports {
		if !in.asks(port.ServicePort) || !in.Target.HasFamily(port.Family) {
			continue
		}
		endpoint := func(address netip.AddrPort, unused string) Endpoint {
			return Endpoint{portName(port.ServicePort), address, infos[address.Addr()].Pod, infos[address.Addr()].Node, unused}
		}
		for _, address := range port.Cluster.Targets() {
			used = append(used, endpoint(address, ""))
		}
		var reasons []string
		for _, e := range why.Excluded {
			if e.Port == port.ServicePort && model.FamilyOf(e.Target.Addr()) == port.Family {
				r.Endpoints = append(r.Endpoints, endpoint(e.Target, e.Reason))
				reasons = append(reasons, e.Reason)
			}
		}
		served = served || port.HasEndpoints
		if port.HasEndpoints {
			continue
		}
		seen := fmt.Sprintf("connections to port %s are rejected in %s, since no endpoint is usable", portName(port.ServicePort), port.Family)
		if len(reasons) > 0 {
			seen += ": " + list(reasons)
		}
		r.Findings = append(r.Findings, screen.Finding{Seen: seen})
	}
	r.Endpoints = append(r.Endpoints, used...)
	return served
}

func (r *Report) addNotes(service *model.Service, why *plan.Reasons) {
	var notes, nodes []string
	for _, note := range why.Notes {
		notes = append(notes, note.Text)
	}
	for _, e := range why.Unmatched {
		notes = append(notes, fmt.Sprintf("EndpointSlice %s: %s", e.Slice, e.Reason))
	}
	for _, e := range r.Endpoints {
		if e.Unused == "" && e.Node != "" {
			nodes = append(nodes, e.Node)
		}
	}
	const local = "spec.%sTrafficPolicy is Local, so %s are dropped on every node but: %s"
	if service.InternalLocal {
		notes = append(notes, fmt.Sprintf(local, "internal", "connections to the ClusterIP", cmp.Or(list(nodes), "none")))
	}
	if service.ExternalLocal {
		notes = append(notes, fmt.Sprintf(local, "external", "outside clients' connections", cmp.Or(list(nodes), "none")))
	}
	if service.Restricted {
		notes = append(notes, fmt.Sprint("spec.loadBalancerSourceRanges admits only ", screen.List(service.SourceRanges, 5)))
	}
	r.Notes = append(slices.Compact(notes), r.Notes...)
}

// addEvents lists the Service's events, the latest first. Every node sends the same event, so only the latest copy is
// kept.
func (r *Report) addEvents(in Input) {
	if in.EventsErr != nil {
		r.Unchecked = append(r.Unchecked, fmt.Sprint("the events: ", in.EventsErr))
	}
	var all []Event
	for _, e := range in.Events {
		all = append(all, Event{cmp.Or(e.LastTimestamp.Time, e.EventTime.Time, e.CreationTimestamp.Time), e.Type, e.Reason, e.Message})
	}
	slices.SortStableFunc(all, func(a, b Event) int { return b.Time.Compare(a.Time) })
	for _, alike := range screen.GroupBy(all, func(e Event) [2]string { return [2]string{e.Reason, e.Message} }) {
		r.Events = append(r.Events, alike[0])
	}
}

// Unknown returns the report on a target that no Service has. services are those of the namespace that was searched, or
// of the whole cluster if namespace is empty.
func Unknown(t target.Target, namespace string, services []v1.Service) *Report {
	seen := "no Service has it"
	if namespace != "" {
		seen = fmt.Sprintf("no Service in namespace %s has it", namespace)
	}
	if t.IsName() && len(services) > 0 {
		nearest := slices.MinFunc(services, func(a, b v1.Service) int {
			return target.Edits(t.Name.Name, a.Name) - target.Edits(t.Name.Name, b.Name)
		})
		seen += "; the nearest is " + nearest.Name
	}
	r := &Report{Name: t.String(), Verdict: unknown, Findings: []screen.Finding{{Seen: seen}}}
	if t.IsAddressAndPort() {
		r.Unchecked = []string{"whether that is a node's address; ask for a NodePort by its number alone"}
	}
	return r
}
