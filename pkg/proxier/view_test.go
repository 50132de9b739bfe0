package proxier

import (
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/test/lab"
)

// slowKernel calls a function between a commit and its answer.
type slowKernel struct {
	Kernel
	committed func()
}

func (k slowKernel) Update(d *rule.Delta) error {
	defer k.committed()
	return k.Kernel.Update(d)
}

func TestAWorkerThatCatchesUpSeesWhatPacketsSee(t *testing.T) {
	n := newNode(t)
	n.apply(balancer(1, n.a))
	s := balancer(1, n.b)
	n.Proxier.kernel = slowKernel{n.kernel, func() {
		n.want(s.ClusterIP, "b")
		if n.View.committing.Load() == nil {
			t.Error("CatchUp would return while packets see rules that the view does not")
		}
	}}
	n.apply(s)
	n.View.CatchUp()
	route := n.View.Match(model.Frontend{Addr: s.ClusterIP[lab.IPv4], Protocol: model.TCP, Port: 80})
	if _, serving := route.Port.Serving.Index(n.b.IP.At(lab.IPv4, lab.PodPort)); !serving {
		t.Errorf("the view has %v", route.Port.Serving)
	}
}

func TestAHugeChangeKeepsOnlyItsOwnFlowsWaiting(t *testing.T) {
	n := newNode(t)
	other, huge := balancer(1, n.a), balancer(2, lab.AbsentEndpoints(10_000)...)
	n.apply(other)
	caughtUp := func(s lab.Service) bool {
		return n.View.TryCatchUp(model.Frontend{Addr: s.ClusterIP[lab.IPv4], Protocol: model.TCP, Port: 80})
	}
	n.loop.passEvery = 1
	n.kernel.afterUpdate = func() {
		n.kernel.afterUpdate = func() {
			n.kernel.afterUpdate = nil
			// This is the loop's goroutine, so a call that waited would never return.
			if !caughtUp(other) || caughtUp(huge) {
				t.Errorf("caught up with the other Service: %v, and with the huge one: %v", caughtUp(other), caughtUp(huge))
			}
		}
	}
	n.apply(huge)
	if n.kernel.afterUpdate != nil || !caughtUp(huge) {
		t.Error("the change took one part, or still counts as under way")
	}
}
