package trace

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/cmd/inspect/probe"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// largeSegment is the smallest TCP payload for which a loss is blamed on the MTU. IPv6 requires an MTU of 1280, and
	// real links have at least that, so smaller segments fit everywhere.
	largeSegment = 1200
	// A path is lossy if at least minRepeated of its connections, and at least that percentage, repeated a packet.
	minRepeated, minRepeatedPercent = 2, 10
)

// place is where connections go after any DNAT.
type place struct {
	protocol model.Protocol
	address  netip.AddrPort
}

func placeOf(p journey.Path) place { return place{p.Protocol, p.To()} }

// placeTotals sums up all traced connections to one place.
type placeTotals struct {
	connections, answered int
	// largest is the size of the largest acknowledged segment: the clients', and then the endpoint's.
	largest [2]int
}

// paths judges each connection, and groups those that ended alike. It first sums up all connections to each place,
// since those tell chance from a lasting fault. For example, if 3 of 100 connections to a pod go unanswered, the likely
// cause is packet loss, and not a firewall that blocks the pod.
func (j judge) paths(list []*connection, data streams) []journey.Path {
	each, exchanges := make([]journey.Path, len(list)), make([]exchange, len(list))
	totals := map[place]placeTotals{}
	for i, c := range list {
		each[i] = j.path(c)
		r := totals[placeOf(each[i])]
		r.connections++
		if each[i].Outcome == journey.Answered {
			r.answered++
			exchanges[i] = data.exchange(c)
		}
		for way, p := range exchanges[i].ways {
			r.largest[way] = max(r.largest[way], p.largest)
		}
		totals[placeOf(each[i])] = r
	}

	type groupKey struct {
		destination netip.AddrPort
		place
		masqueraded bool
		summary     string
	}
	paths, index := []journey.Path{}, map[groupKey]int{}
	for i, p := range each {
		e := exchanges[i]
		if stall, stalled := j.stall(p, e, totals[placeOf(p)]); stalled {
			p.Result = stall
		}
		key := groupKey{p.Destination, placeOf(p), p.Masqueraded, p.Summary}
		if _, seen := index[key]; !seen {
			p.Count, index[key] = 0, len(paths)
			paths = append(paths, p)
		}
		group := &paths[index[key]]
		group.Count++
		group.Waiting = group.Waiting || e.waiting
		if list[i].repeated || e.ways[0].repeated || e.ways[1].repeated {
			group.Repeated++
		}
	}
	for i, p := range paths {
		j.weighLoss(&paths[i], totals[placeOf(p)])
	}
	return paths
}

// stall reports a connection in which a segment was retransmitted and never acknowledged. It does not if a segment at
// least as large got through in the same direction, in any connection to that place: the loss is then put down to
// chance.
func (j judge) stall(p journey.Path, e exchange, r placeTotals) (_ journey.Result, stalled bool) {
	for way, sender := range []string{"client", "endpoint"} {
		switch size := e.ways[way].stuck; {
		case size <= r.largest[way]:
		case size >= largeSegment:
			peer := []netip.Addr{p.To().Addr(), p.Client}[way]
			return journey.Result{
				Outcome: journey.Stalled,
				Summary: fmt.Sprintf("the handshake worked, but the %s's large segments go unanswered", sender),
				Causes:  append(slices.Clip(probe.StallCauses), "heavy packet loss"),
				Fix:     j.onNode("tracepath -n " + peer.String()),
			}, true
		default:
			return journey.Result{
				Outcome: journey.Stalled,
				Summary: fmt.Sprintf("the handshake worked, but the %s's data goes unanswered", sender),
				Causes: []string{
					"a firewall on the way sees only one direction, because the route is asymmetric",
					"the peer has gone since", "heavy packet loss",
				},
				Fix: "kubectl nftproxy doctor",
			}, true
		}
	}
	return journey.Result{}, false
}

// weighLoss rewrites the result of a path that shows packet loss. That is an answered path in which many connections
// repeated a packet, or an unanswered one whose endpoint answered other connections.
func (j judge) weighLoss(p *journey.Path, r placeTotals) {
	switch {
	case p.Outcome == journey.Answered && p.Repeated >= minRepeated && 100*p.Repeated >= minRepeatedPercent*p.Count:
		p.Result = journey.Result{
			Outcome: journey.Lossy,
			Summary: fmt.Sprintf("answered, but %d%% of the connections (%d of %d) had to repeat a packet",
				100*p.Repeated/p.Count, p.Repeated, p.Count),
			Causes: probe.LossCauses,
		}
	case p.Outcome == journey.Unanswered && r.answered > 0:
		p.Partial = true
		p.Summary += fmt.Sprintf(", for %d%% of the connections to that endpoint", 100*p.Count/r.connections)
		p.Causes = append(slices.Clip(probe.LossCauses), "a policy that stops only some clients")
	default:
		return
	}
	p.Fix = j.onNode("mtr -n -r -c 50 " + p.To().Addr().String())
}
