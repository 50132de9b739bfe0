package trace

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Report says where the sampled connections went.
type Report struct {
	Node        string       `json:"node,omitempty"`
	Target      string       `json:"target"`
	From        []netip.Addr `json:"from,omitempty"`
	Seconds     float64      `json:"seconds"`
	Connections int          `json:"connections"`
	// Incomplete is set if the kernel's events overflowed, so that a packet may wrongly seem lost.
	Incomplete bool `json:"incomplete,omitempty"`
	// Paths has those that failed first.
	Paths []Path `json:"paths"`
}

// Outcome is what became of a connection.
type Outcome string

// The outcomes.
const (
	Answered     Outcome = "answered"
	Refused      Outcome = "refused"       // by the endpoint
	Unanswered   Outcome = "unanswered"    // it got through this node, and nothing came back
	Dropped      Outcome = "dropped"       // or rejected, by a rule
	ReplyDropped Outcome = "reply-dropped" // the reply came, and did not get through this node
	Diverted     Outcome = "diverted"      // another program took it before the proxy could
	NoRoute      Outcome = "no-route"
	Lost         Outcome = "lost" // dropped by the kernel, and by no rule
)

// Path is the connections that went the same way.
type Path struct {
	Count int `json:"count"`
	// Client is that of one of them.
	Client      netip.Addr     `json:"client"`
	Service     model.Name     `json:"service,omitzero"`
	Destination netip.AddrPort `json:"destination"`
	Protocol    model.Protocol `json:"protocol"`
	// Endpoint is set if the destination was translated.
	Endpoint    netip.AddrPort `json:"endpoint,omitzero"`
	Pod         string         `json:"pod,omitempty"`
	Node        string         `json:"node,omitempty"`
	Masqueraded bool           `json:"masqueraded"`
	Result
}

// Result is how a path ends.
type Result struct {
	Outcome Outcome `json:"outcome"`
	Summary string  `json:"summary"`
	Fix     string  `json:"fix,omitempty"`
	// Rule is set if another program's rule is the cause.
	Rule *Rule `json:"rule,omitempty"`

	ours step // set if the proxy's rule is
}

// Rule is a rule or, without a handle, a chain's policy.
type Rule struct {
	Table  string `json:"table"`
	Chain  string `json:"chain"`
	Handle uint64 `json:"handle,omitempty"`
	Text   string `json:"text"`
}

// paths groups connections by what became of them.
func (j judge) paths(list []*connection) []Path {
	paths, index := []Path{}, map[Path]int{}
	for _, c := range list {
		p := j.path(c)
		key := p
		key.Client, key.Rule = netip.Addr{}, nil
		if i, seen := index[key]; seen {
			paths[i].Count++
			continue
		}
		if p.ours != (step{}) {
			p.Summary += ": " + j.daemon.reason(p.Client, frontendOf(c.request.first))
			p.Fix = fmt.Sprintf("see nftproxy explain %s --from %s", p.Destination, p.Client)
		}
		index[key] = len(paths)
		paths = append(paths, p)
	}
	rank := func(p Path) int {
		if p.Outcome == Answered {
			return 1
		}
		return 0
	}
	slices.SortFunc(paths, func(a, b Path) int {
		return cmp.Or(rank(a)-rank(b), b.Count-a.Count, a.Destination.Compare(b.Destination), a.Endpoint.Compare(b.Endpoint))
	})
	return paths
}

// Good reports whether there were connections, and all were answered.
func (r *Report) Good() bool { return len(r.Paths) > 0 && r.Paths[0].Outcome == Answered }

// Print writes the report for people.
func (r *Report) Print(out *screen.Screen, all bool) {
	const maxPaths = 10
	subject := r.Target
	if r.Node != "" {
		subject += " on node " + r.Node
	}
	if len(r.From) > 0 {
		subject += ", from " + screen.List(r.From, len(r.From))
	}
	out.Block(screen.Row{screen.Heading.Textf("%s: %s traced in %gs",
		subject, model.Count(r.Connections, "connection"), r.Seconds)})
	if len(r.Paths) == 0 {
		out.Block(screen.Row{screen.Doubt.Text("No new connection came through this node. Trace on the client's node, while it connects.")})
	}
	if r.Incomplete {
		out.Block(screen.Row{screen.Doubt.Text("The kernel lost trace events, so a packet may wrongly seem lost.")})
	}
	shown, more := screen.Cut(r.Paths, screen.Limit(maxPaths, all), "paths")
	for _, p := range shown {
		out.Block(p.rows()...)
	}
	out.Block(more...)
}

func (p Path) rows() []screen.Row {
	style, blank := screen.Bad, screen.Plain.Text("")
	if p.Outcome == Answered {
		style = screen.Good
	}
	rows := []screen.Row{{
		style.Text(strings.ToUpper(string(p.Outcome))),
		screen.Heading.Textf("%d to %s/%s, as from %s", p.Count, p.Destination, p.Protocol, p.Client),
	}}
	if p.Endpoint.IsValid() && p.Outcome != Diverted {
		decision := "nftproxy chose " + screen.Endpoint(p.Endpoint, p.Pod, p.Node)
		if p.Service == (model.Name{}) {
			decision = "translated to " + p.Endpoint.String()
		}
		if p.Masqueraded {
			decision += "; masqueraded"
		}
		rows = append(rows, screen.Row{blank, screen.Plain.Text(decision)})
	}
	if p.Outcome != Answered {
		rows = append(rows,
			screen.Row{blank, screen.Plain.Text(p.Summary)}, screen.Row{blank, screen.Heading.Text("fix: " + p.Fix)})
	}
	return rows
}
