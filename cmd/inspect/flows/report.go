package flows

import (
	"cmp"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
)

// Report answers the flows command.
type Report struct {
	Node   string `json:"node"`
	Target string `json:"target,omitempty"`
	// Unknown is set if no Service has the target.
	Unknown  bool      `json:"unknown,omitempty"`
	Services []Service `json:"services"`
}

// Remark says what is wrong with an endpoint, or is empty.
func (e Endpoint) Remark() string {
	switch {
	case e.Left:
		return "has left the Service, and still holds connections"
	case e.Silent:
		return "does not answer"
	case e.Untranslated:
		return "not translated: relayed, taken by another program, or older than the rules"
	}
	return ""
}

func (e Endpoint) weight() int {
	const remarkable = 1 << 30
	if e.Left || e.Silent {
		return remarkable + e.Open + e.Unanswered
	}
	return e.Open + e.Unanswered
}

func (s Service) weight() int { return slices.MaxFunc(s.Endpoints, byWeight).weight() }

func byWeight(a, b Endpoint) int { return cmp.Compare(a.weight(), b.weight()) }

// Print writes the report for people: what is wrong first, and then the busiest.
func (r *Report) Print(out *screen.Screen, all bool) {
	const maxServices, maxEndpoints = 20, 10
	if r.Unknown {
		out.Block(screen.Row{screen.Bad.Text("UNKNOWN"),
			screen.Plain.Textf("no Service on node %s has %s; nftproxy explain lists the nearest", r.Node, r.Target)})
		return
	}
	blank := screen.Plain.Text("")
	open, unanswered := 0, 0
	rows := []screen.Row{screen.Header("SERVICE", "ENDPOINT", "OPEN", "UNANSWERED", "CLOSED")}
	services := slices.SortedStableFunc(slices.Values(r.Services), func(a, b Service) int { return b.weight() - a.weight() })
	for i, s := range services {
		open += s.Open
		unanswered += s.Unanswered
		if i >= maxServices && !all {
			continue
		}
		name := screen.Plain.Text(s.Name.String())
		for j, e := range slices.SortedStableFunc(slices.Values(s.Endpoints), func(a, b Endpoint) int { return byWeight(b, a) }) {
			if j == maxEndpoints && !all {
				rows = append(rows,
					screen.Row{blank, screen.Faint.Textf("and %d more endpoints (--all lists them)", len(s.Endpoints)-j)})
				break
			}
			row := screen.Row{
				name, screen.Plain.Textf("%s/%s", e.Address, e.Protocol),
				screen.Plain.Textf("%d", e.Open), screen.Plain.Textf("%d", e.Unanswered), screen.Plain.Textf("%d", e.Closed),
			}
			if e.Remark() != "" {
				row[len(row)-1] = screen.Plain.Textf("%-*d", len("CLOSED"), e.Closed)
				row = append(row, screen.Doubt.Text(e.Remark()))
			}
			rows, name = append(rows, row), blank
		}
	}
	if len(services) > maxServices && !all {
		rows = append(rows,
			screen.Row{screen.Faint.Textf("and %d more Services (--all lists them)", len(services)-maxServices)})
	}
	out.Block(screen.Row{screen.Heading.Textf("%s on node %s: %d open, %d unanswered",
		cmp.Or(r.Target, "all Services"), r.Node, open, unanswered)})
	if len(services) > 0 {
		out.Block(rows...)
	}
}
