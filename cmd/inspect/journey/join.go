package journey

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Watch is a trace on another node, of a path as it left the first.
type Watch struct {
	Node     string
	Source   netip.Addr
	To       netip.AddrPort
	Protocol model.Protocol
}

// Sighting is what came of a [Watch]: a report, or else why there is none.
type Sighting struct {
	Report *Report
	Error  string
}

// Story joins the report of the client's node with what other nodes saw at the same time.
type Story struct {
	Sightings map[Watch]Sighting
	// NodeOf names the node that has an address, as its own or a pod's. It may return "".
	NodeOf func(netip.Addr) string
}

// Tell returns the joined report, and the watches that would take it further.
func (s Story) Tell(first Report) (joined *Report, wanted []Watch) {
	joined = &first
	joined.Paths = slices.Clone(first.Paths)
	for i := range joined.Paths {
		p := &joined.Paths[i]
		w := Watch{Node: cmp.Or(p.Node, s.NodeOf(p.To().Addr())), Source: p.Source, To: p.To(), Protocol: p.Protocol}
		if w.Node == "" || w.Node == first.Node || !p.isOpenQuestion() {
			continue
		}
		if next := s.follow(p, first.Node, w); next.Node != "" && !slices.Contains(wanted, next) {
			wanted = append(wanted, next)
		}
		if p.Outcome == Answered { // the other node had nothing to add
			p.Hops = nil
			p.Waiting = p.Waiting && s.Sightings[w].Report == nil
		}
	}
	joined.Sort()
	return joined, wanted
}

// isOpenQuestion reports whether the path left the node, and something beyond may be wrong.
func (p *Path) isOpenQuestion() bool {
	settledHere := []Outcome{Answered, Diverted, ReplyDropped, Lost}
	return p.Source.IsValid() && (p.Waiting || !slices.Contains(settledHere, p.Outcome))
}

// follow adds what the endpoint's node saw. It returns the watch that is lacking, if one is.
func (s Story) follow(p *Path, firstNode string, w Watch) (lacking Watch) {
	seen, watched := s.Sightings[w]
	if !watched {
		return w
	}
	p.Hops = []Hop{{firstNode, p.Summary}}
	hop := func(node, summary string) { p.Hops = append(p.Hops, Hop{node, summary}) }
	allLost := p.Outcome == Unanswered && !p.Partial
	switch {
	case seen.Report == nil:
		hop(w.Node, "the node could not be asked: "+seen.Error)
		if len(p.Causes) > 0 {
			p.Fix = "kubectl describe node " + w.Node
		}
		return Watch{}
	case len(seen.Report.Paths) == 0:
		hop(w.Node, "none of them came through netfilter")
		if allLost {
			p.Summary = "they left " + firstNode + ", and never came through netfilter on " + w.Node
			p.Causes = []string{
				"the network between the nodes drops them, as a security group or a closed tunnel port would",
				"a route on " + firstNode + " leads elsewhere", "an eBPF program on " + w.Node + " takes them first",
			}
			p.Fix = screen.OnNode(firstNode, "tracepath -n "+w.To.Addr().String())
		}
		return Watch{}
	}

	there := seen.Report.Paths[0]
	// The other node listens for longer. Of very few connections, it may have seen others, and these been lost by chance.
	const several = 3
	sawThese := there.Count == p.Count || p.Count >= several
	sameFault := there.Outcome == p.Outcome && (p.Outcome == Refused || p.Outcome == Stalled)
	switch {
	case (there.Outcome == Answered || there.Outcome == Lossy) && allLost && sawThese:
		return s.followReply(p, firstNode, w, there)
	case there.Outcome == Answered:
		hop(w.Node, "those that arrived were answered")
	case sameFault, there.Outcome == Lossy && p.Outcome != Answered:
		// The endpoint's node only confirms the fault. The client's node keeps its result, which has the pod's name.
		hop(w.Node, there.Summary)
	default:
		hop(w.Node, there.Summary)
		p.conclude(there.Result)
	}
	return Watch{}
}

// conclude takes another node's result. That node knew the endpoint only by its address.
func (p *Path) conclude(r Result) {
	p.Result = r
	if r.Outcome == Unanswered && p.Pod != "" {
		p.Fix = screen.Sockets(p.Service.Namespace, p.Pod)
	}
}

// followReply is for a reply that left the endpoint's node, and never reached the client's.
func (s Story) followReply(p *Path, firstNode string, w Watch, there Path) (lacking Watch) {
	summary := "answered, and the reply left"
	if there.ReplyHop.IsValid() {
		summary += " for next hop " + there.ReplyHop.String()
	}
	showRoute := screen.OnNode(w.Node, "ip route get "+w.Source.String())
	p.Result = Result{
		Outcome: ReplyDropped,
		Summary: fmt.Sprintf("the reply left %s, and never reached %s", w.Node, firstNode),
		Causes:  []string{"the route back leads elsewhere", "the network between the nodes drops it"},
		Fix:     showRoute,
	}
	third := w
	third.Node = s.NodeOf(there.ReplyHop)
	if third.Node == "" || third.Node == firstNode || third.Node == w.Node {
		p.Hops = append(p.Hops, Hop{w.Node, summary})
		return Watch{}
	}

	p.Hops = append(p.Hops, Hop{w.Node, fmt.Sprintf("%s, which is node %s and not %s", summary, third.Node, firstNode)})
	seen, watched := s.Sightings[third]
	if !watched {
		return third
	}
	if seen.Report != nil && len(seen.Report.Paths) > 0 && seen.Report.Paths[0].Outcome == OneWay {
		// The request did not come this way, and the reply does, so nothing else can explain it.
		p.Result = seen.Report.Paths[0].Result
		p.Hops = append(p.Hops, Hop{third.Node, p.Summary})
		p.Outcome, p.Causes = ReplyDropped, nil
		p.Fix = fmt.Sprintf("the route is asymmetric: have %s send to %s by way of %s; %s shows its route",
			w.Node, w.Source, firstNode, showRoute)
	}
	return Watch{}
}
