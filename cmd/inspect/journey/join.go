package journey

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Watch asks for a trace on a node other than the client's. Source and To are the addresses that the connections had
// when they left the client's node, after DNAT and masquerading.
type Watch struct {
	Node     string
	Source   netip.Addr
	To       netip.AddrPort
	Protocol model.Protocol
}

// Sighting is the result of a [Watch]: that node's report, or the reason why there is none.
type Sighting struct {
	Report *Report
	Error  string
}

// Story joins the report of the client's node with what other nodes saw at the same time. It does no I/O. The caller
// calls [Story.Tell], runs the watches that Tell asks for, and calls it again with their sightings.
//
// For example, n1 reports that connections left for a pod on n2, and that nothing came back:
//
//  1. Tell asks for a watch on n2.
//  2. n2 reports that the pod answered, and that the reply was routed to n3. Tell asks for a watch on n3.
//  3. n3 reports that it dropped the reply as invalid, having never seen the request. Tell concludes that the route is
//     asymmetric.
type Story struct {
	Sightings map[Watch]Sighting
	// NodeOf names the node that has an address, as its own or a pod's. It may return "".
	NodeOf func(netip.Addr) string
}

// Tell takes the report of the client's node. It returns that report joined with the sightings so far, and the watches
// that are still needed to explain its failures.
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

// isOpenQuestion reports whether the request left the client's node, and the cause of a fault may lie on another node.
func (p *Path) isOpenQuestion() bool {
	settledHere := []Outcome{Answered, Diverted, ReplyDropped, Lost}
	return p.Source.IsValid() && (p.Waiting || !slices.Contains(settledHere, p.Outcome))
}

// follow adds to p what the endpoint's node saw. If it needs a watch that has not been run, it returns that watch.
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
	// The endpoint's node traces for longer than the client's, so it may report connections that the client's node did
	// not see. If only one or two failed, they may have been lost by chance on the way there, and the answered
	// connections be other ones. So with so few, the return path is blamed only if both nodes counted the same number.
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

// conclude replaces p's result with that of the endpoint's node. That node traced a bare address and does not know the
// pod's name, so the command that needs the name is made here.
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
		// The third node gets the reply, but never saw the request. Only an asymmetric route explains that.
		p.Result = seen.Report.Paths[0].Result
		p.Hops = append(p.Hops, Hop{third.Node, p.Summary})
		p.Outcome, p.Causes = ReplyDropped, nil
		p.Fix = fmt.Sprintf("the route is asymmetric: have %s send to %s by way of %s; %s shows its route",
			w.Node, w.Source, firstNode, showRoute)
	}
	return Watch{}
}
