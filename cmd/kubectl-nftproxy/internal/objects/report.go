// Package objects says what the API's objects alone show of a Service. It does no I/O.
//
// The daemon has no right to read pods, so the plugin checks a Service's selector and targetPorts itself: see [Check].
// For a user who may not ask the nodes, it also works out the usable endpoints: see [Plan].
package objects

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/cmd/inspect/target"
)

// Input is the objects of one Service.
type Input struct {
	Target  target.Target
	Service *v1.Service
	// Pods are those that it selects. If there are none, OtherPods has the namespace's.
	Pods, OtherPods []v1.Pod
	PodsErr         error

	// The rest is only for [Plan].
	Slices    []discoveryv1.EndpointSlice
	Events    []v1.Event
	EventsErr error
}

// Verdict has the values of the verdicts in package explain, which the plugin cannot import as it builds only for
// Linux.
type Verdict string

// The verdicts.
const (
	ok      Verdict = "ok"
	limited Verdict = "limited"
	failing Verdict = "failing"
	ignored Verdict = "ignored"
	unknown Verdict = "unknown"
)

// Report is about one Service, or about a target that none has.
type Report struct {
	Name string `json:"name"`
	// Verdict is set only if the nodes were not asked.
	Verdict   Verdict          `json:"verdict,omitempty"`
	Findings  []screen.Finding `json:"findings,omitempty"`
	Endpoints []Endpoint       `json:"endpoints,omitempty"`
	Events    []Event          `json:"events,omitempty"`
	Notes     []string         `json:"notes,omitempty"`
	Unchecked []string         `json:"unchecked,omitempty"`
}

// Endpoint is an endpoint of one port.
type Endpoint struct {
	Port    string         `json:"port"`
	Address netip.AddrPort `json:"address"`
	Pod     string         `json:"pod,omitempty"`
	Node    string         `json:"node,omitempty"`
	// Unused says why it gets no connections.
	Unused string `json:"unused,omitempty"`
}

// Event is an event of the Service. The latest comes first.
type Event struct {
	Time    time.Time `json:"time"`
	Type    string    `json:"type"`
	Reason  string    `json:"reason"`
	Message string    `json:"message"`
}

// IsBad reports whether the command should exit with status 2.
func (r *Report) IsBad() bool { return r.Verdict == failing || r.Verdict == unknown }

// Print writes the report for people.
func (r *Report) Print(out *screen.Screen, all bool) {
	style := map[Verdict]screen.Style{ok: screen.Good, failing: screen.Bad, unknown: screen.Bad}[r.Verdict]
	rows := []screen.Row{{screen.Heading.Textf("== %s, by the API's objects", r.Name)}}
	label := cmp.Or(style, screen.Doubt).Text(strings.ToUpper(string(cmp.Or(r.Verdict, "found"))))
	for _, f := range r.Findings {
		rows = append(rows, f.Rows(label)...)
		label = screen.Doubt.Text("also")
	}
	if r.Verdict == ok {
		rows = append(rows, screen.Row{label, screen.Plain.Text("every port has a usable endpoint")})
	}
	out.Block(rows...)

	rows = nil
	endpoints, more := screen.Cut(r.Endpoints, screen.Limit(15, all), "endpoints", screen.Blank)
	for _, e := range endpoints {
		use := screen.Good.Text("yes")
		if e.Unused != "" {
			use = screen.Doubt.Text("no: " + e.Unused)
		}
		rows = append(rows, append(screen.Plain.Row(e.Port, e.Address.String(), cmp.Or(e.Pod, "-"), cmp.Or(e.Node, "-")), use))
	}
	out.Table(append(rows, more...), "PORT", "ENDPOINT", "POD", "NODE", "USABLE")

	rows = nil
	events, more := screen.Cut(r.Events, screen.Limit(5, all), "events")
	for _, e := range events {
		rows = append(rows, screen.Plain.Row(e.Time.UTC().Format(time.RFC3339), e.Type, e.Reason, e.Message))
	}
	out.Table(append(rows, more...), "EVENT", "TYPE", "REASON", "MESSAGE")

	rows = nil
	for _, note := range r.Notes {
		rows = append(rows, screen.Row{screen.Heading.Text("note"), screen.Plain.Text(note)})
	}
	for _, text := range r.Unchecked {
		rows = append(rows, screen.Row{screen.Heading.Text("not checked"), screen.Faint.Text(text)})
	}
	out.Block(rows...)
}

// list names the first few of some texts, in sorted order and each once.
func list(texts []string) string {
	return screen.List(slices.Compact(slices.Sorted(slices.Values(texts))), 5)
}
