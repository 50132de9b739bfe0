package flows

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Report answers the flows command.
type Report struct {
	Node   string `json:"node"`
	Target string `json:"target,omitempty"`
	// Unknown is set if no Service has the target.
	Unknown  bool      `json:"unknown,omitempty"`
	Services []Service `json:"services"`
	// Note says why some pods are not named.
	Note string `json:"note,omitempty"`
}

// Describer fetches the pod, node and zone of a Service's endpoints.
type Describer func(context.Context, model.Name) (map[netip.Addr]model.EndpointInfo, error)

// NamePods names the endpoints of the Services that are printed first. Each costs a request to the API server.
func (r *Report) NamePods(ctx context.Context, describe Describer) {
	const maxNamed = 10 // the default burst of the daemon's client
	for i, s := range r.inOrder() {
		if i == maxNamed {
			r.Note = fmt.Sprintf("pods are named for the first %d Services; give another as the target", maxNamed)
			return
		}
		infos, err := describe(ctx, s.Name)
		if err != nil {
			r.Note = fmt.Sprintf("pods are not named: %v", err)
			return
		}
		for i := range s.Endpoints {
			e := &s.Endpoints[i]
			e.Pod, e.Node = infos[e.Address.Addr()].Pod, infos[e.Address.Addr()].Node
		}
	}
}

func (r *Report) inOrder() []Service {
	return slices.SortedStableFunc(slices.Values(r.Services), func(a, b Service) int { return b.weight() - a.weight() })
}

// Facts returns what the plugin compares between nodes: the endpoints that are silent or have left. The counts are left
// out, since each node has its own traffic.
func (r *Report) Facts() (f screen.Facts) {
	for _, s := range r.Services {
		for _, e := range s.Endpoints {
			if e.Left || e.Silent {
				f.Add(s.Name, e.Address, e.Left)
			}
		}
	}
	return f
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

// weight orders endpoints for printing. Those with a fault are heaviest, and then those with most connections.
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
	open, unanswered := 0, 0
	for _, s := range r.Services {
		open += s.Open
		unanswered += s.Unanswered
	}
	out.Block(screen.Row{screen.Heading.Textf("%s on node %s: %d open, %d unanswered",
		cmp.Or(r.Target, "all Services"), r.Node, open, unanswered)})

	shown, more := screen.Cut(r.inOrder(), screen.Limit(maxServices, all), "Services")
	var rows []screen.Row
	for _, s := range shown {
		rows = append(rows, s.rows(screen.Limit(maxEndpoints, all))...)
	}
	out.Table(append(rows, more...), "SERVICE", "ENDPOINT", "POD", "NODE", "OPEN", "UNANSWERED", "CLOSED")
	if r.Note != "" {
		out.Block(screen.Row{screen.Faint.Text(r.Note)})
	}
}

func (s Service) rows(limit int) (rows []screen.Row) {
	name := s.Name.String()
	endpoints := slices.SortedStableFunc(slices.Values(s.Endpoints), func(a, b Endpoint) int { return byWeight(b, a) })
	shown, more := screen.Cut(endpoints, limit, "endpoints", screen.Blank)
	for _, e := range shown {
		row := screen.Plain.Row(name, fmt.Sprintf("%s/%s", e.Address, e.Protocol), cmp.Or(e.Pod, "-"), cmp.Or(e.Node, "-"),
			fmt.Sprint(e.Open), fmt.Sprint(e.Unanswered), fmt.Sprint(e.Closed))
		if e.Remark() != "" {
			row[len(row)-1] = screen.Plain.Textf("%-*d", len("CLOSED"), e.Closed)
			row = append(row, screen.Doubt.Text(e.Remark()))
		}
		rows = append(rows, row)
		name = ""
	}
	return append(rows, more...)
}
