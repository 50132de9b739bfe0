package scenario

import (
	"fmt"

	"github.com/nftproxy/nftproxy/test/lab"
)

// udpChanges happen to a Service while clients keep sending to it, each from one port.
var udpChanges = []struct {
	name          string
	before, after *lab.Service // nil if there is no Service
	newPodPort    bool
	unanswered    bool // at first
	want          Result
	kubeProxy     Result // where it differs
}{
	{name: "the endpoint is replaced", before: with(ep{Pod: "a1"}), after: with(ep{Pod: "b1"}), want: direct("b1")},
	{name: "the endpoint turns unready", before: with(ep{Pod: "a1"}), after: with(ep{Pod: "a1", State: lab.NotReady}, ep{Pod: "b1"}), want: direct("b1")},
	{name: "the endpoint drains", before: with(ep{Pod: "a1"}), after: with(ep{Pod: "a1", State: lab.Draining}, ep{Pod: "b1"}), want: direct("a1")},
	{name: "endpoints are added", before: with(ep{Pod: "a1"}), after: with(ready("a1", "a2", "b1", "b2")...), want: direct("a1")},
	{name: "the first endpoint appears", before: with(), after: with(ep{Pod: "b1"}), want: direct("b1")},
	{name: "the Service appears", unanswered: true, after: with(ep{Pod: "b1"}), want: direct("b1")},
	{name: "the Service appears where a host answered", after: with(ep{Pod: "b1"}), want: direct("b1")},
	{name: "the target port changes", before: with(ep{Pod: "a1"}), after: with(ep{Pod: "a1"}), newPodPort: true, want: direct("a1")},
	{name: "the last endpoint goes", before: with(ep{Pod: "a1"}), after: with(), want: rejected, kubeProxy: direct("a1")},
	{name: "the Service goes", before: with(ep{Pod: "a1"}), want: untouched, kubeProxy: direct("a1")},
}

func with(endpoints ...ep) *lab.Service { return &lab.Service{Endpoints: endpoints} }

// flow is a UDP client that keeps its source port, and so its conntrack entry.
type flow struct {
	name  string
	conn  *lab.Conn
	decoy *lab.Server // nil if nothing answers at first
}

func udpFlows(w *world) {
	// A flow rests until the last round of checks. Had it expired by then, it would choose its endpoint anew.
	for _, n := range w.lab.Nodes {
		n.KeepUDPFlows()
	}
	w.start()
	var checks []func()
	for _, change := range udpChanges {
		s := w.service(Case{})
		if change.before != nil {
			s.Endpoints = change.before.Endpoints
			w.apply(s)
		}
		to := everywhere
		if !change.unanswered && (change.before == nil || change.after == nil) {
			to = external // no decoy can be reached in the ServiceCIDR
		}
		flows := w.openFlows(s, to, !change.unanswered)

		// A decoy's answer that crosses the deletion of its flow starts the flow
		// again in reverse. kube-proxy does not look for that. nftproxy does, but
		// on a busy machine a decoy can answer after it has stopped looking.
		for _, f := range flows {
			if f.decoy != nil && change.want.Forwarded() {
				f.decoy.Mute()
			}
		}
		if change.newPodPort {
			s.Ports[1].TargetPort = lab.PodPort
		}
		if change.after == nil {
			w.delete(s)
		} else {
			s.Endpoints = change.after.Endpoints
			w.apply(s)
		}
		if change.before == nil && w.isKubeProxy() {
			// It scans only when slices change, and the LB IP may arrive after they do.
			s.Endpoints = append(ready("b1"), ep{Pod: "b2", State: lab.NotReady})
			w.apply(s)
		}

		want := change.want
		if w.isKubeProxy() && change.kubeProxy.Verdict != "" {
			want = change.kubeProxy
		}
		check := func() { w.awaitFlows(change.name, flows, want, s.Ports[1].TargetPort) }
		check()
		checks = append(checks, check)
	}
	// The flows that had to stay have now been through many scans.
	for _, check := range checks {
		check()
	}
}

func (w *world) openFlows(s lab.Service, destinations Destination, answered bool) (flows []flow) {
	w.Helper()
	for _, from := range members(anywhere) {
		for _, to := range members(destinations) {
			for _, f := range lab.Families {
				addr := w.address(s, to, f)
				opened := flow{name: fmt.Sprintf("the flow from %v to %v %s", from, to, addr), conn: w.client(from).DialUDP(addr)}
				if answered {
					opened.decoy = w.decoy(w.owner(to), addr)
					opened.conn.AskWithin(answerTimeout)
				} else {
					opened.conn.AskWithin(0)
				}
				flows = append(flows, opened)
			}
		}
	}
	return flows
}

// awaitFlows takes no notice of masquerading, which the tables check.
func (w *world) awaitFlows(when string, flows []flow, want Result, podPort uint16) {
	w.Helper()
	for _, f := range flows {
		lab.Eventually(w, f.name+" after "+when, func() error {
			switch o := f.conn.AskWithin(dropTimeout); {
			case want.Verdict != lab.Answered:
				return o.Want(want.Verdict)
			case want.Forwarded() && o.Verdict == lab.Answered && o.Port != podPort:
				return fmt.Errorf("%v on port %d, want %d", o, o.Port, podPort)
			default:
				return o.WantPod(want.Pool...)
			}
		})
	}
}
