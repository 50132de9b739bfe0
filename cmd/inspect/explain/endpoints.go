package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// endpointTable lays out the endpoints of one Service.
type endpointTable struct {
	limits
	traffic map[model.Frontend]*Traffic
	// These say which optional columns to show. A column is left out if no endpoint has a value for it.
	pods, connections bool
}

func (p printer) endpoints(s *Service) {
	t := endpointTable{limits: p.limits, traffic: s.trafficIndex()}
	for _, e := range s.Traffic {
		t.pods = t.pods || e.Pod+e.Node+e.Zone != ""
		t.connections = t.connections || e.Open+e.Unanswered > 0
	}
	var rows []screen.Row
	addGroup := func(name string, group []screen.Row) {
		if len(group) > 0 {
			group[0][0] = screen.Plain.Text(name)
		}
		rows = append(rows, group...)
	}
	traffic := s.poolTraffic()
	pools, morePools := screen.Cut(s.Pools, p.pools, "pools")
	for _, pool := range pools {
		addGroup(pool.Name,
			slices.Concat(t.usedRows(pool, traffic[pool.Name]), t.unusedRows(pool.Unused, pool.Protocol)))
	}
	rows = append(rows, morePools...)
	addGroup("(none)", slices.Concat(t.unusedRows(s.Unmatched, 0), t.strangerRows(s)))

	header := []string{"POOL", "ENDPOINT"}
	if t.pods {
		header = append(header, "POD", "NODE", "ZONE")
	}
	if t.connections {
		header = append(header, "OPEN", "UNANSWERED")
	}
	p.Table(rows, append(header, "USED")...)
}

func (t endpointTable) row(place string, e *Traffic, use screen.Cell) screen.Row {
	texts := []string{"", place}
	if t.pods {
		texts = append(texts, cmp.Or(e.Pod, "-"), cmp.Or(e.Node, "-"), cmp.Or(e.Zone, "-"))
	}
	if t.connections {
		texts = append(texts, fmt.Sprint(e.Open), fmt.Sprint(e.Unanswered))
	}
	return append(screen.Plain.Row(texts...), use)
}

// usedRows lists the endpoints in use. The faulty ones come first, so that they stay visible when a long list is cut.
func (t endpointTable) usedRows(pool Pool, traffic []*Traffic) []screen.Row {
	var faulty, sound []screen.Row
	for i, e := range traffic[:len(pool.Endpoints)] {
		words := []string{"yes"}
		if pool.Weights != nil {
			words[0] = fmt.Sprintf("yes, with weight %g: %g%% of new connections", pool.Weights[i], pool.Percents[i])
		}
		if e.Silent {
			words = append(words, e.Remark())
		}
		if e.Refusals > 0 {
			words = append(words, "refused "+model.Count(e.Refusals, "connection"))
		}
		if e.Probe != "" {
			words = append(words, "probe: "+e.Result.String())
		}
		if !e.fails() && e.Refusals == 0 && e.Repeats == 0 && !e.Stalls && len(e.Unresolved) == 0 {
			sound = append(sound, t.row(e.Address.String(), e, screen.Good.Text(strings.Join(words, "; "))))
		} else {
			faulty = append(faulty, t.row(e.Address.String(), e, screen.Bad.Text(strings.Join(words, "; "))))
		}
	}
	faulty, moreFaulty := screen.Cut(faulty, t.unused, "that fail", screen.Blank)
	sound, moreSound := screen.Cut(sound, t.used, "in use", screen.Blank)
	return slices.Concat(faulty, moreFaulty, sound, moreSound)
}

// unusedRows lists the endpoints that get no connections, grouped by reason. Each group is cut short by itself, so that
// a hundred pods that are not ready do not hide one with another fault.
func (t endpointTable) unusedRows(unused []Unused, protocol model.Protocol) (rows []screen.Row) {
	byReason := screen.GroupBy(unused, func(e Unused) string { return e.Reason })
	byReason, moreReasons := screen.Cut(byReason, t.lines, "reasons", screen.Blank)
	for _, alike := range byReason {
		shown, more := screen.Cut(alike, t.unused, "for that reason", screen.Blank)
		for _, e := range shown {
			address := e.address()
			place := address.String()
			if e.Slice != "" {
				place = e.IP.String() + " in " + e.Slice
			} else if e.Node != "" && !t.pods {
				place += " on " + e.Node
			}
			traffic := cmp.Or(t.traffic[model.FrontendAt(address, protocol)], &Traffic{Endpoint: flows.Endpoint{Pod: e.Pod, Node: e.Node}})
			use := "no: " + e.Reason
			if traffic.Probe != "" {
				use += "; probe: " + traffic.Result.String()
			}
			rows = append(rows, t.row(place, traffic, screen.Doubt.Text(use)))
		}
		rows = append(rows, more...)
	}
	return append(rows, moreReasons...)
}

// strangerRows lists the addresses that hold connections to the Service, but are in none of its pools.
func (t endpointTable) strangerRows(s *Service) (rows []screen.Row) {
	for _, e := range s.Traffic {
		remark := cmp.Or(e.Remark(), "older rules chose it")
		if len(s.Intercepted) > 0 {
			remark = "another program, or older rules, chose it"
		}
		if !e.Listed {
			rows = append(rows, t.row(e.Address.String(), &e, screen.Doubt.Text("no: "+remark)))
		}
	}
	rows, more := screen.Cut(rows, t.unused, "that hold connections", screen.Blank)
	return append(rows, more...)
}
