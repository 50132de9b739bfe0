package proxier

import (
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers/conntrack"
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
	s, status := balancer(1, n.b), make(chan conntrack.Status, 1)
	n.Proxier.kernel = slowKernel{n.kernel, func() {
		n.want(s.ClusterIP, "b")
		go func() {
			n.View.CatchUp()
			status <- n.View.Lookup(model.Frontend{Addr: s.ClusterIP[lab.IPv4], Protocol: model.TCP, Port: 80}, n.b.IP.At(lab.IPv4, lab.PodPort))
		}()
		time.Sleep(50 * time.Millisecond) // for a worker that does not wait to go wrong
	}}
	n.apply(s)
	if got := <-status; got != conntrack.Serving {
		t.Errorf("the new endpoint has status %d, want serving", got)
	}
}
