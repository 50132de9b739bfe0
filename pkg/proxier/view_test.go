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
		if n.View.committing.TryRLock() {
			t.Error("CatchUp would return while packets see rules that the view does not")
			n.View.committing.RUnlock()
		}
	}}
	n.apply(s)
	n.View.CatchUp()
	route := n.View.Match(model.Frontend{Addr: s.ClusterIP[lab.IPv4], Protocol: model.TCP, Port: 80})
	if _, serving := route.Port.Serving.Index(n.b.IP.At(lab.IPv4, lab.PodPort)); !serving {
		t.Errorf("the view has %v", route.Port.Serving)
	}
}
