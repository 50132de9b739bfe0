// Package journey holds the report of a trace, and joins the reports of several nodes into one: see [Story]. The
// kubectl plugin imports it, so it must build on any operating system.
package journey

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// AnyInvalid is the target of a trace of the packets that conntrack finds invalid.
const AnyInvalid = "invalid packets"

// Report says where the sampled connections went.
type Report struct {
	Node        string       `json:"node,omitempty"`
	Target      string       `json:"target"`
	From        []netip.Addr `json:"from,omitempty"`
	Seconds     float64      `json:"seconds"`
	Connections int          `json:"connections"`
	// Incomplete is set if the kernel's events overflowed, so that a packet may wrongly seem lost.
	Incomplete bool `json:"incomplete,omitempty"`
	// Paths has the failed paths before the answered ones.
	Paths []Path `json:"paths"`
}

// Outcome is what became of a connection.
type Outcome string

// The outcomes.
const (
	Answered     Outcome = "answered"
	Refused      Outcome = "refused"       // by the endpoint
	Rejected     Outcome = "rejected"      // with an ICMP error that only a firewall sends
	Stalled      Outcome = "stalled"       // the handshake worked, and data goes unanswered
	Lossy        Outcome = "lossy"         // answered, but only after repeats
	OneWay       Outcome = "one-way"       // dropped as invalid, since conntrack did not see the other direction
	Unanswered   Outcome = "unanswered"    // it got through this node, and nothing came back
	Dropped      Outcome = "dropped"       // or rejected, by a rule
	ReplyDropped Outcome = "reply-dropped" // the reply came, and did not get through this node
	Diverted     Outcome = "diverted"      // another program took it before the proxy could
	NoRoute      Outcome = "no-route"
	Lost         Outcome = "lost" // dropped by the kernel, and by no rule
)

// Path is a group of connections that went to the same destination and endpoint, and ended in the same way.
type Path struct {
	Count int `json:"count"`
	// Client is the source address of one of the connections, as an example.
	Client      netip.Addr     `json:"client"`
	Service     model.Name     `json:"service,omitzero"`
	Destination netip.AddrPort `json:"destination"`
	Protocol    model.Protocol `json:"protocol"`
	// Endpoint is set if the destination was translated.
	Endpoint    netip.AddrPort `json:"endpoint,omitzero"`
	Pod         string         `json:"pod,omitempty"`
	Node        string         `json:"node,omitempty"`
	Masqueraded bool           `json:"masqueraded"`
	// Source is the address that Client's request had when it left this node, after any masquerading. It is unset if
	// the request did not leave.
	Source netip.Addr `json:"source,omitzero"`
	// ReplyHop is the router to which this node sent the reply. It is unset if the client is on a directly attached
	// link.
	ReplyHop netip.Addr `json:"replyHop,omitzero"`
	// Repeated counts the TCP connections in which some packet was sent again.
	Repeated int `json:"repeated,omitempty"`
	// Waiting is set if a client sent data and none came back, or if the endpoint's data has a gap. This node cannot
	// tell a slow application from large replies that are lost on the way, but the endpoint's node can.
	Waiting bool `json:"waiting,omitempty"`
	// Partial is set if these connections went unanswered, while others to the same endpoint were answered.
	Partial bool `json:"partial,omitempty"`
	// Hops is set if the path was followed to other nodes. Result is then the conclusion from all of them.
	Hops []Hop `json:"hops,omitempty"`
	Result
}

// Result is how a path ends.
type Result struct {
	Outcome Outcome `json:"outcome"`
	Summary string  `json:"summary"`
	// Causes lists what could explain it, unless Summary names the one cause.
	Causes []string `json:"causes,omitempty"`
	// Fix is the remedy or, with Causes, the command that narrows them down.
	Fix string `json:"fix,omitempty"`
	// Rule is set if another program's rule is the cause.
	Rule *Rule `json:"rule,omitempty"`
}

// Rule is a rule or, without a handle, a chain's policy.
type Rule struct {
	Table  string `json:"table"`
	Chain  string `json:"chain"`
	Handle uint64 `json:"handle,omitempty"`
	Text   string `json:"text"`
}

// Hop is what one node saw of a path.
type Hop struct {
	Node    string `json:"node"`
	Summary string `json:"summary"`
}

// Sort puts the paths that failed first, and then the more common ones.
func (r *Report) Sort() {
	rank := func(p Path) int {
		if p.Outcome == Answered {
			return 1
		}
		return 0
	}
	slices.SortFunc(r.Paths, func(a, b Path) int {
		return cmp.Or(rank(a)-rank(b), b.Count-a.Count, a.Destination.Compare(b.Destination), a.Endpoint.Compare(b.Endpoint))
	})
}

// To returns where the path's packets went, translated or not.
func (p Path) To() netip.AddrPort { return cmp.Or(p.Endpoint, p.Destination) }

// Good reports whether some connections were traced, and all were answered. A trace of invalid packets is good if it
// found none. The report must be sorted.
func (r *Report) Good() bool {
	if len(r.Paths) == 0 {
		return r.Target == AnyInvalid
	}
	return r.Paths[0].Outcome == Answered
}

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
	if len(r.Paths) == 0 && r.Target == AnyInvalid {
		out.Block(screen.Row{screen.Plain.Text("No invalid packet was dropped on this node.")})
	} else if len(r.Paths) == 0 {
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
	if r.Good() && r.Target != AnyInvalid {
		out.Block(screen.Row{screen.Heading.Text("not checked"),
			screen.Faint.Text("what the application answered, and connections that were open before the trace began")})
	}
}

func (p Path) rows() []screen.Row {
	style := screen.Bad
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
		rows = append(rows, screen.Row{screen.Blank, screen.Plain.Text(decision)})
	}
	finding := screen.Finding{Seen: p.Summary, Causes: p.Causes}
	for i, hop := range p.Hops {
		finding.Seen = "on " + hop.Node + ": " + hop.Summary
		if i < len(p.Hops)-1 {
			rows = append(rows, screen.Row{screen.Blank, screen.Plain.Text(finding.Seen)})
		}
	}
	switch {
	case p.Outcome == Answered && p.Waiting:
		return append(rows, screen.Row{screen.Blank, screen.Doubt.Text(
			"the endpoint's data is late or missing; large replies may be lost before they reach this node")})
	case p.Outcome == Answered:
		return rows
	case len(p.Causes) > 0:
		finding.Next = p.Fix
		return append(rows, finding.Rows(screen.Blank)...)
	}
	return slices.Concat(rows, finding.Rows(screen.Blank), []screen.Row{{screen.Blank, screen.Heading.Text("fix: " + p.Fix)}})
}
