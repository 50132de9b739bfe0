package traffic

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// wantShare returns an error unless a pod's share of new connections is within
// five standard deviations of the range from least to most.
func wantShare(r *lab.Rig, to netip.AddrPort, pod string, least, most float64) error {
	const n = 600
	got, from := 0.0, r.Client
	if to.Addr().IsLoopback() {
		from = r.Node.Host
	}
	for range n {
		o := from.Connect(lab.TCP, to)
		r.Must(o.Want(lab.Answered))
		if o.Pod == pod {
			got += 1.0 / n
		}
	}
	slack := func(share float64) float64 { return 5 * math.Sqrt(share*(1-share)/n) }
	if got < least-slack(least) || got > most+slack(most) {
		return fmt.Errorf("%s got %.3f of the connections to %v, want %.3f to %.3f", pod, got, to, least, most)
	}
	return nil
}

// canarySlices returns slices of their own for a pod of s, with a weight.
func canarySlices(s lab.Service, pod *lab.Pod, weight string) []lab.Object {
	s.Endpoints = lab.Endpoints(pod)
	objects := s.Slices()
	for _, o := range objects {
		o.SetName(o.GetName() + "-canary")
		o.SetAnnotations(map[string]string{model.WeightAnnotation: weight})
	}
	return objects
}

func TestWeights(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Store.Apply(slices.Concat(s.Objects(), canarySlices(s, r.B, "25"))...)
	r.Start()
	for _, to := range []netip.AddrPort{s.ClusterIP.At(lab.IPv4, lab.ServicePort), r.Node.IP.At(lab.IPv6, s.NodePort())} {
		r.Must(wantShare(r, to, "b", 0.2, 0.2))
	}
	r.Command("explain", "default/"+s.Name).Want(0, "with weight 25")

	to := s.ClusterIP.At(lab.IPv6, lab.ServicePort)
	syncAfter(r, func() { r.Store.Apply(canarySlices(s, r.B, "11")...) })
	r.Must(wantShare(r, to, "b", 11.0/111, 11.0/111))

	r.Store.Apply(canarySlices(s, r.B, "heavy")...)
	r.AwaitProblem(s, model.ReasonInvalidAnnotation)
	r.Must(wantShare(r, to, "b", 0.5, 0.5))
}

func TestTheLocalhostRelayFollowsWeights(t *testing.T) {
	r := lab.NewRig(t, "--proxy-mode=nftables", "--nodeport-addresses=localhost")
	s := lab.NewService(1, r.A)
	r.Store.Apply(slices.Concat(s.Objects(), canarySlices(s, r.B, "25"))...)
	r.Start()
	to := lab.Loopback.At(lab.IPv4, s.NodePort())
	lab.Eventually(t, "the relay", func() error { return r.Node.Connect(lab.TCP, to).Want(lab.Answered) })
	r.Must(wantShare(r, to, "b", 0.2, 0.2))
}

func TestSlowStart(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	s.Annotations = map[string]string{model.SlowStartAnnotation: "1h"}
	to := s.ClusterIP.At(lab.IPv4, lab.ServicePort)
	r.Apply(s)
	r.Start()

	s.Endpoints = lab.Endpoints(r.A, r.B)
	applyAndSync(r, s)
	r.Must(wantShare(r, to, "b", 1.0/11, 1.0/11))

	r.Proxy.Restart()
	r.Must(wantShare(r, to, "b", 0.5, 0.5))

	// With no further change, time alone brings a new pod to its full share.
	s.Annotations[model.SlowStartAnnotation] = "2s"
	s.Endpoints = lab.Endpoints(r.A, r.C)
	applyAndSync(r, s)
	lab.Eventually(t, "the end of the ramp", func() error {
		if left := r.Node.Ruleset().Matching("element").Matching(`"branches"`); len(left) > 0 {
			return fmt.Errorf("the pools still have weights: %v", left)
		}
		return nil
	})
	r.Must(wantShare(r, to, "c", 0.5, 0.5))
}

func TestWeightZeroDrains(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1)
	to := s.ClusterIP.At(lab.IPv4, lab.ServicePort)
	r.Store.Apply(slices.Concat(s.Objects(), canarySlices(s, r.B, "0"))...)
	r.Start()
	r.WantPod(r.Client, r.Frontends(s), "b") // as nothing else is left
	session := r.Client.DialUDP(to)
	r.Must(session.AskWithin(lab.Patience).WantPod("b"))

	s.Endpoints = lab.Endpoints(r.A)
	applyAndSync(r, s)
	r.Must(wantShare(r, to, "b", 0, 0))
	r.Must(session.AskWithin(lab.Patience).WantPod("b"))
	r.Command("explain", "default/"+s.Name).Want(0, "nftproxy/weight 0")
}

func TestSplit(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A, r.B, r.C)
	s.Endpoints[0].Pod, s.Endpoints[1].Pod, s.Endpoints[2].Pod = "web-6f7b9-aaaaa", "web-canary-5d8c4-bbbbb", "web-canary-5d8c4-ccccc"
	to := r.Node.IP.At(lab.IPv6, s.NodePort())
	r.Apply(s)
	r.Start()
	split := func(value string) {
		s.Annotations = map[string]string{model.SplitAnnotation: value}
		r.Store.Apply(s.Object()) // and not its slices, whose pods the proxy must know already
	}

	syncAfter(r, func() { split("web-canary-=20") })
	r.Must(wantShare(r, to, "a", 0.8, 0.8))
	r.Must(wantShare(r, s.ClusterIP.At(lab.IPv4, lab.ServicePort), "b", 0.1, 0.1))
	r.Command("explain", "default/"+s.Name).Want(0, "20% to web-canary-* (2 endpoints), 80% to the others (1 endpoint)")

	s.Endpoints[2].State = lab.NotReady
	applyAndSync(r, s)
	r.Must(wantShare(r, to, "b", 0.2, 0.2))

	s.Endpoints[0].State = lab.NotReady
	applyAndSync(r, s)
	r.Must(wantShare(r, to, "a", 0, 0))

	s.Endpoints[0].State = lab.Ready
	applyAndSync(r, s)
	split("web-canary-=200")
	r.AwaitProblem(s, model.ReasonInvalidAnnotation)
	r.Must(wantShare(r, to, "b", 0.5, 0.5))
}
