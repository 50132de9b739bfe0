package proxier

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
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
	old.LoadBalancerIP, old.Ports = lab.IPs{}, nil
	n.put(old, heir)
	huge := convert.EndpointSlice(old.Slice(lab.IPv4))
	huge.Endpoints = make([]model.Endpoint, plan.MaxEndpoints+1)
	n.Tracker.OnEndpointSliceUpdate(huge)
	n.mustSync(t)

	n.want(old.ClusterIP, "a")
	n.want(heir.LoadBalancerIP, "b")
	if owner := n.View.Route(model.NodePort(model.IPv4, model.TCP, 30080)).Service(); owner.Name != heir.Name {
		t.Errorf("the NodePort belongs to %s", owner)
	}
	n.wantProblem(old, ReasonOverLimit, "last good rules")
}

func TestTooManySourceRangesCloseOnlyTheLoadBalancer(t *testing.T) {
	n := newNode(t)
	s := balancer(1, n.a)
	n.apply(s)

	s.Endpoints, s.SourceRanges = []lab.Endpoint{n.b}, []string{"10.0.0.0/8"}
	for i := range share.ranges {
		s.SourceRanges = append(s.SourceRanges, netip.AddrFrom4([4]byte{172, 16, byte(i >> 8), byte(i)}).String()+"/32")
	}
	n.apply(s)
	n.want(s.ClusterIP, "b")
	n.want(s.LoadBalancerIP, "")
	n.wantProblem(s, ReasonOverLimit, "admit nobody")
}

func TestOneServiceCannotTakeTheRoomOfAll(t *testing.T) {
	n := newNode(t)
	s := balancer(1, n.a)
	n.put(s)
	svc, slice := convert.Service(s.Object()), convert.EndpointSlice(s.Slice(lab.IPv4))
	for i := range plan.MaxAddresses - 1 {
		svc.ExternalIPs = append(svc.ExternalIPs, netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}))
		slice.Endpoints = append(slice.Endpoints, model.Endpoint{Addr: netip.AddrFrom4([4]byte{10, 200, byte(i >> 8), byte(i)}), Ready: true})
	}
	n.Tracker.OnServiceUpdate(svc)
	n.Tracker.OnEndpointSliceUpdate(slice)
	n.mustSync(t)
	n.wantProblem(s, ReasonOverLimit, fmt.Sprintf("it would have too many pairs of frontend and endpoint, and the limit is %d", share.backends))
}

func TestTooManyAffinityMapsLeaveTheServiceWorking(t *testing.T) {
	n := newNode(t)
	s := balancer(1, n.a)
	s.AffinitySeconds = 60
	for i := range mostAffinityMaps + 1 {
		s.Ports = append(s.Ports, lab.Port{Name: fmt.Sprint("p", i), Port: uint16(80 + i)})
	}
	n.apply(s)
	n.want(s.ClusterIP, "a")
	n.wantProblem(s, ReasonOverLimit, "without affinity")
	if records := n.View.Inspect(model.Name{Namespace: "default", Name: s.Name}).Program.Records; len(records) > 0 {
		t.Errorf("%d affinity maps", len(records))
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
