package proxier

import (
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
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

func TestAWorkerSeesWhatAHugeChangeIsWritingWithoutWaiting(t *testing.T) {
	n := newNode(t)
	other, huge := balancer(1, n.a), balancer(2, lab.AbsentEndpoints(10_000)...)
	n.apply(other)
	upcoming := func(s lab.Service) *ruleset.FrontendRules {
		return n.View.CatchUpOn(model.Frontend{Addr: s.ClusterIP[lab.IPv4], Protocol: model.TCP, Port: 80})
	}
	n.loop.passEvery = 1
	n.kernel.afterUpdate = func() {
		n.kernel.afterUpdate = func() {
			n.kernel.afterUpdate = nil
			// This is the loop's goroutine, so a call that waited would never return.
			if upcoming(other) != nil {
				t.Error("the other Service counts as half written")
			}
			if rules := upcoming(huge); rules == nil || len(rules.Port.Serving) != len(huge.Endpoints) {
				t.Error("the huge Service's new endpoints are not shown")
			}
		}
	}
	n.apply(huge)
	if n.kernel.afterUpdate != nil || upcoming(huge) != nil {
		t.Error("the change took one part, or still counts as under way")
	}
}
