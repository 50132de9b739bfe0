package proxier

import (
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/proxier/admit"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestLastGoodRulesKeepNothingThatTheServiceGaveUp(t *testing.T) {
	n := newNode(t)
	old := balancer(1, n.a)
	old.Ports = []lab.Port{{NodePort: 30080}}
	n.apply(old)

	// Its address and its NodePort are free, and go to a Service that would lose a contest.
	heir := balancer(2, n.b)
	heir.LoadBalancerIP, heir.Ports = old.LoadBalancerIP, old.Ports
	old.LoadBalancerIP, old.Ports, old.Endpoints = lab.IPs{}, nil, []lab.Endpoint{n.b}
	n.put(old, heir)
	n.refuse(old, "backends")
	n.mustSync(t)

	n.want(old.ClusterIP, "a")
	n.want(heir.LoadBalancerIP, "b")
	if owner := n.View.Match(model.NodePort(model.IPv4, model.TCP, 30080)).Service(); owner.Name != heir.Name {
		t.Errorf("the NodePort belongs to %s", owner)
	}
	n.wantProblem(old, admit.ReasonRefused, "last good rules")
}

func TestEndpointsThatAreNotReadyCountTowardsNoLimit(t *testing.T) {
	n := newNode(t)
	s := balancer(1, n.a)
	n.put(s)
	slice, _ := convert.EndpointSlice(s.Slice(lab.IPv4))
	slice.Endpoints = append(slice.Endpoints, make([]model.Endpoint, plan.MaxPool)...)
	n.Tracker.OnEndpointSliceUpdate(slice)
	n.mustSync(t)
	n.want(s.ClusterIP, "a")
	if problems := n.View.Summary().Problems; len(problems) > 0 {
		t.Errorf("problems %v", problems)
	}
}

func TestRefusedServicesHoldUpNoOther(t *testing.T) {
	n := newNode(t)
	const refused = 200
	good := balancer(refused, n.a)
	n.kernel.refuse = func(e rule.Change[rule.Element]) bool { return e.Service.Name != good.Name }
	n.apply(good)
	for i := range refused {
		n.put(balancer(i, n.a))
	}
	n.mustSync(t)

	// A round of retries is due at the same time as a change.
	n.loop.retryAt = time.Now()
	good.Endpoints = []lab.Endpoint{n.b}
	before := n.kernel.updates
	n.apply(good)
	n.want(good.ClusterIP, "b")
	if tries := n.kernel.updates - before; tries < 2 || tries > 2+retryBatch {
		t.Errorf("the sync took %d transactions", tries)
	}

	n.kernel.refuse = nil
	for range refused / retryBatch {
		n.mustSync(t)
	}
	if degraded := len(n.loop.planner.Degraded()); degraded != retryBatch {
		t.Errorf("%d Services are degraded after the round, want the first %d", degraded, retryBatch)
	}
}

func TestAFailedUpdateNeedsNoRoomForALoad(t *testing.T) {
	for name, fault := range map[string]fault{"at once": failsOutright, "midway": failsLater} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			s := balancer(1, n.a)
			n.apply(s)

			n.kernel.fault, s.Endpoints = fault, []lab.Endpoint{n.b}
			large := balancer(2, lab.AbsentEndpoints(3000)...)
			n.put(s, large)
			if n.sync(t.Context()) == nil {
				t.Fatal("the sync did not fail")
			}
			n.want(s.ClusterIP, "a")

			n.kernel.fault = noFault
			n.mustSync(t)
			n.want(s.ClusterIP, "b")
			if n.kernel.loads != 1 {
				t.Errorf("%d loads", n.kernel.loads)
			}
		})
	}
}

func TestNewOptionsCountOnlyOnceTheyApply(t *testing.T) {
	n := newNode(t)
	n.apply(balancer(1, n.a))
	before := n.health.Snapshot().LastSync

	o := defaultOptions()
	o.MasqueradeAll = true
	n.Tracker.Reset()
	applied := n.Configure(o, AnyHost)
	n.mustSync(t)
	select {
	case <-applied:
		t.Fatal("the options count as applied before the new source has listed")
	default:
	}
	if now := n.health.Snapshot().LastSync; !now.Equal(before) {
		t.Errorf("the last sync moved from %v to %v", before, now)
	}

	n.listed()
	n.mustSync(t)
	<-applied
	if !n.View.Host().MasqueradeAll {
		t.Error("the options did not apply")
	}
}

// keepsRules is a kernel that refuses every update on behalf of one Service.
type keepsRules struct {
	Kernel
	service model.Name
}

func (k keepsRules) Update(*rule.Delta) error {
	return &rule.Refusal{Service: k.service, Err: errInjected}
}

func TestARefusedDeletionDoesNotStopSyncs(t *testing.T) {
	n := newNode(t)
	gone, next := balancer(1, n.a), balancer(2, n.b)
	n.apply(gone)

	name := model.Name{Namespace: "default", Name: gone.Name}
	n.Proxier.kernel = keepsRules{n.kernel, name}
	n.Tracker.OnServiceDelete(name)
	n.apply(next)
	n.want(next.ClusterIP, "b")
	n.want(gone.ClusterIP, "")
}
