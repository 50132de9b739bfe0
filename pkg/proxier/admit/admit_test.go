package admit

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

var (
	web      = model.Name{Namespace: "default", Name: "web"}
	ipv4Only = model.PerFamily[bool]{model.IPv4: true}
)

// stickyPlan is that of a load balancer with affinity, a source range and one endpoint.
func stickyPlan(endpoint string) *plan.Plan {
	svc := &model.Service{
		Name: web, Affinity: time.Hour, Ports: []model.ServicePort{{Protocol: model.TCP, Port: 80}},
		ClusterIPs:      []netip.Addr{netip.MustParseAddr("10.96.0.1")},
		LoadBalancerIPs: []netip.Addr{netip.MustParseAddr("203.0.113.1")},
		SourceRanges:    []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}, Restricted: true,
	}
	slice := &model.EndpointSlice{
		Ports:     []model.SlicePort{{Protocol: model.TCP, Port: 8080}},
		Endpoints: []model.Endpoint{{Addr: netip.MustParseAddr(endpoint), Ready: true, Serving: true}},
	}
	return plan.Build(plan.Input{Service: svc, Slices: []*model.EndpointSlice{slice}, Node: plan.Node{Families: ipv4Only}})
}

// rung is what a plan still has.
type rung struct {
	endpoint     string
	open, sticky bool
}

func rungOf(p *plan.Plan) rung {
	if len(p.Ports) == 0 {
		return rung{}
	}
	port := p.Ports[0]
	return rung{port.Cluster[0].Addr.String(), len(port.Sources.Allowed) > 0, p.Service.Affinity > 0}
}

func TestARefusedServiceStepsDownOneRungAtATime(t *testing.T) {
	const old, next = "10.244.0.1", "10.244.0.2"
	a := New()
	a.Configure(&ruleset.Settings{Families: ipv4Only})
	a.Propose(web, stickyPlan(old))
	a.Prepare().Finish()
	a.Propose(web, stickyPlan(next))

	for i, c := range []struct {
		refused *rule.Set
		want    rung
	}{
		{ruleset.Allowed, rung{endpoint: next, sticky: true}},
		{nil, rung{endpoint: next}},
		{nil, rung{endpoint: old, open: true, sticky: true}},
		{nil, rung{endpoint: old, open: true}},
		{nil, rung{}},
	} {
		stepped := a.Refuse(&rule.Refusal{Service: web, Set: c.refused, Err: errors.New("add an element")})
		if got := rungOf(a.Wanted(web)); !stepped || got != c.want {
			t.Fatalf("after refusal %d: got %+v, want %+v", i+1, got, c.want)
		}
	}
	if a.Refuse(&rule.Refusal{Service: web}) {
		t.Error("a Service without rules stepped down")
	}

	a.Retry(web)
	if got := rungOf(a.Wanted(web)); got != (rung{next, true, true}) || len(a.Degraded()) > 0 {
		t.Errorf("a retry proposes %+v, with %v degraded", got, a.Degraded())
	}
}

func TestAKernelWithoutHashingServesWithoutAffinity(t *testing.T) {
	a := New()
	a.Configure(&ruleset.Settings{Families: ipv4Only, NoHash: true})
	a.Propose(web, stickyPlan("10.244.0.1"))
	p := a.Wanted(web)
	if rungOf(p) != (rung{endpoint: "10.244.0.1", open: true}) || len(p.Problems) != 1 || p.Problems[0].Reason != ReasonNoHash {
		t.Errorf("got %+v, with the problems %v", rungOf(p), p.Problems)
	}
}
