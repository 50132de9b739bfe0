package scenario

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// record is what affinity is kept by: a client address and a Service port.
type record struct {
	from     Source
	family   lab.Family
	protocol lab.Protocol
}

// records has enough entries that chance cannot pass for affinity, or for its absence.
func records() (all []record) {
	for _, from := range members(Pod | BridgedPod | EndpointPod | Node | Outside | Stranger) {
		for _, f := range lab.Families {
			for _, protocol := range protocols {
				all = append(all, record{from, f, protocol})
			}
		}
	}
	return all
}

// choices maps each record to the pod that it is stuck to.
type choices map[record]string

func (w *world) connect(s lab.Service, r record, to Destination) string {
	w.Helper()
	c := w.path(s, r.from, to, r.family)
	c.Protocol = r.protocol
	o := c.connect()
	if o.Verdict != lab.Answered {
		w.Fatalf("%v to %v: %v", r, to, o)
	}
	return o.Pod
}

// stick connects each client to each address, and expects it to reach one pod.
func (w *world) stick(when string, s lab.Service, to Destination) choices {
	w.Helper()
	chosen := choices{}
	for _, r := range records() {
		var pods []string
		for _, to := range members(to) {
			pods = append(pods, w.connect(s, r, to))
		}
		chosen[r] = pods[0]
		if len(slices.Compact(slices.Clone(pods))) > 1 {
			w.Fatalf("%s: %v reached %v at %v, want one pod", when, r, pods, to)
		}
	}
	return chosen
}

// wantKept expects every client to be where it was, unless that was the pod gone.
func (w *world) wantKept(when string, before, after choices, gone string) {
	w.Helper()
	for r, pod := range before {
		if after[r] == gone || pod != gone && after[r] != pod {
			w.Errorf("%s: %v was at %s, and is at %s", when, r, pod, after[r])
		}
	}
}

func (r record) String() string { return fmt.Sprintf("%v (%v %s)", r.from, r.family, r.protocol) }

func affinity(w *world) {
	s := w.service(Case{Service: lab.Service{AffinitySeconds: 600, Endpoints: ready("a1", "a2", "b1")}})
	w.apply(s)
	w.start()
	first := w.stick("at first", s, everywhere)
	sameAsTCP := func(r record) bool { return first[r] == first[record{r.from, r.family, lab.TCP}] }
	if !slices.ContainsFunc(records(), func(r record) bool { return !sameAsTCP(r) }) {
		w.Errorf("the ports of a Service do not stick independently: %v", first)
	}

	s.Endpoints = ready("b2", "b1", "a2", "a1")
	w.apply(s)
	w.wantKept("after adding an endpoint", first, w.stick("with a new endpoint", s, everywhere), "")

	s.Endpoints[2].State = lab.NotReady
	w.apply(s)
	moved := w.stick("with a2 unready", s, everywhere)
	w.wantKept("after a2 turned unready", first, moved, "a2")

	s.Endpoints[2].State = lab.Ready
	w.apply(s)
	w.wantKept("after a2 came back", moved, w.stick("with a2 back", s, everywhere), "")

	s.AffinitySeconds = 0
	w.apply(s)
	w.want("without affinity", s, Row{From: Outside, To: everywhere, Want: masqueraded("a1", "a2", "b1", "b2")})

	affinityUnderLocalPolicy(w)
}

// affinityUnderLocalPolicy expects a record to count only if its pod is in the pool that applies.
func affinityUnderLocalPolicy(w *world) {
	s := w.service(Case{Service: lab.Service{AffinitySeconds: 600, ExternalLocal: true, Endpoints: ready("a1", "a2", "b1", "b2")}})
	w.apply(s)
	local := []string{"a1", "a2"}
	for _, r := range records() {
		internal, first := w.connect(s, r, ClusterIP), w.connect(s, r, NodePort)
		if r.from&(Outside|Stranger) == 0 || slices.Contains(local, internal) {
			if first != internal {
				w.Errorf("%v reached %s at the ClusterIP, and then %s at the NodePort", r, internal, first)
			}
		} else if !slices.Contains(local, first) {
			w.Errorf("%v reached %s at the NodePort, want a local pod", r, first)
		}
		for _, to := range members(external) {
			if pod := w.connect(s, r, to); pod != first {
				w.Errorf("%v reached %s at the NodePort, and then %s at the %v", r, first, pod, to)
			}
		}
	}
}

// affinityTimeout has to let time pass, since that is what it is about.
func affinityTimeout(w *world) {
	const timeout = 3 * time.Second
	spec := Case{Service: lab.Service{AffinitySeconds: int32(timeout.Seconds()), Endpoints: ready("a1", "a2", "b1")}}
	busy, idle := w.service(spec), w.service(spec)
	w.apply(busy, idle)
	w.start()

	idleFirst := w.stick("at first", idle, ClusterIP)
	// On an overloaded machine two rounds can take longer than the timeout. Records then rightly expire, so the
	// watch begins again.
	lab.Eventually(w, "clients that connect more often than the timeout", func() error {
		previousRound := time.Now()
		busyFirst := w.stick("at first", busy, ClusterIP)
		for end := time.Now().Add(timeout + timeout/10); time.Now().Before(end); {
			time.Sleep(timeout / 10)
			thisRound := time.Now()
			later := w.stick("later", busy, ClusterIP)
			if took := time.Since(previousRound); took >= timeout {
				return fmt.Errorf("two rounds took %v", took)
			}
			w.wantKept("while connecting often", busyFirst, later, "")
			previousRound = thisRound
		}
		return nil
	})
	if maps.Equal(idleFirst, w.stick("after the timeout", idle, ClusterIP)) {
		w.Errorf("no idle client moved after the timeout")
	}
}
