package ruleset

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

var ipv4Only = model.PerFamily[bool]{true, false}

func ip(a, b byte, n int) netip.Addr { return netip.AddrFrom4([4]byte{a, b, byte(n >> 8), byte(n)}) }

func service(n int) *model.Service {
	return &model.Service{
		Name: model.Name{Namespace: "ns", Name: fmt.Sprint("s", n)}, ClusterIPs: []netip.Addr{ip(10, 96, n)},
		Ports: []model.ServicePort{{Protocol: model.TCP, Port: 80}},
	}
}

func planOf(svc *model.Service, node string, pods ...int) *plan.Plan {
	s := &model.EndpointSlice{Ports: []model.SlicePort{{Protocol: model.TCP, Port: 8080}}}
	for _, n := range pods {
		s.Endpoints = append(s.Endpoints, model.Endpoint{Addr: ip(10, 244, n), Node: "far", Ready: true, Serving: true})
	}
	return plan.Build(svc, []*model.EndpointSlice{s}, plan.Node{Name: node, Families: ipv4Only, ExternalIPs: true})
}

func span(from, to int) (list []int) {
	for n := from; n < to; n++ {
		list = append(list, n)
	}
	return list
}

func newState() *State {
	s := NewState()
	s.Configure(&Settings{Families: ipv4Only})
	s.Prepare().Finish()
	return s
}

// install puts plans in, and returns what that changes.
func install(s *State, plans ...*plan.Plan) *rule.Delta {
	for _, p := range plans {
		s.Put(p.Service.Name, p)
	}
	step := s.Prepare()
	d, _ := step.Delta()
	step.Finish()
	return d
}

func TestAChangeWritesOnlyWhatDiffers(t *testing.T) {
	s := newState()
	install(s, planOf(service(1), "n", span(10, 60)...))
	for _, c := range []struct {
		name     string
		pods     []int
		elements int
	}{
		{"nothing", span(10, 60), 0},
		{"replace the first", span(11, 61), 2},
		{"add one that sorts first", append(span(11, 61), 1), 1},
		{"remove one from the middle", append(span(11, 30), append(span(31, 61), 1)...), 3},
	} {
		if d := install(s, planOf(service(1), "n", c.pods...)); d.Elements() != c.elements || len(d.PutChains) > 0 {
			t.Errorf("%s: %d elements and %d chains, want %d and none", c.name, d.Elements(), len(d.PutChains), c.elements)
		}
	}
}

func TestArrangeKeepsSlots(t *testing.T) {
	pool := rapid.Map(rapid.SliceOfDistinct(rapid.IntRange(1, 20), rapid.ID), func(pods []int) []netip.AddrPort {
		return planOf(service(1), "n", pods...).Ports[0].Cluster
	})
	rapid.Check(t, func(t *rapid.T) {
		before, after := rapid.Permutation(pool.Draw(t, "before")).Draw(t, "order"), pool.Draw(t, "after")
		slots := arrange(after, before)
		if !slices.Equal(slices.SortedFunc(slices.Values(slots), netip.AddrPort.Compare), after) {
			t.Fatalf("slots %v do not hold the pool", slots)
		}
		for slot, target := range before[:min(len(before), len(after))] {
			if slices.Contains(after, target) && slots[slot] != target {
				t.Fatalf("%v left slot %d", target, slot)
			}
		}
	})
}

func TestChainsAndSetsDoNotGrowWithServices(t *testing.T) {
	objects := func(services int) int {
		s := newState()
		for n := range services {
			svc := service(n)
			if n%10 == 0 {
				svc.Balance = model.BalanceSourceHash
			}
			s.Put(svc.Name, planOf(svc, "n", span(0, 2+n%10*3)...))
		}
		total := 0
		for part := range s.Prepare().Everything() {
			total += len(part.PutChains) + len(part.AddSets)
		}
		return total
	}
	if few, many := objects(10), objects(1000); few != many {
		t.Errorf("%d objects for 10 Services, and %d for 1000", few, many)
	}
}

func TestAContestedAddressHasOneOwnerInAnyOrder(t *testing.T) {
	shared := []netip.Addr{ip(203, 0, 1)}
	balancer, older, first, last := service(4), service(3), service(1), service(2)
	balancer.LoadBalancerIPs, balancer.Created = shared, 9
	older.ExternalIPs, older.Created = shared, 1
	first.ExternalIPs, first.Created = shared, 5
	last.ExternalIPs, last.Created = shared, 5
	ranking := []*model.Service{balancer, older, first, last}

	rapid.Check(t, func(t *rapid.T) {
		s := newState()
		for _, svc := range rapid.Permutation(ranking).Draw(t, "order") {
			install(s, planOf(svc, "n", 1))
		}
		for i, winner := range ranking {
			for _, svc := range ranking[i:] {
				p := s.Installed(svc.Name)
				owns := p.Route(model.Frontend{Addr: shared[0], Port: 80, Protocol: model.TCP}) != nil
				if owns != (svc == winner) || len(p.Routes)+len(p.Problems()) != 2 {
					t.Fatalf("%s should win, but %s has routes %v and problems %v", winner.Name, svc.Name, p.Routes, p.Problems())
				}
			}
			s.Put(winner.Name, nil)
			install(s)
		}
	})
}

func TestAnExternalIPYieldsToAClusterIPOnEveryPort(t *testing.T) {
	s, thief, owner := newState(), service(1), service(2)
	thief.ExternalIPs, thief.Ports[0].Port = owner.ClusterIPs, 443
	routes := func() int { return len(s.Installed(thief.Name).Routes) }
	install(s, planOf(thief, "n", 1))
	before := routes()
	install(s, planOf(owner, "n", 1))
	during, problems := routes(), s.Installed(thief.Name).Problems()
	s.Put(owner.Name, nil)
	install(s)
	if before != 2 || during != 1 || routes() != 2 || len(problems) != 1 || !strings.Contains(problems[0].Message, "ns/s2") {
		t.Errorf("routes %d, %d, %d, with problems %v", before, during, routes(), problems)
	}
}

func TestPastTheHashBudgetAllNodesCoarsenAlike(t *testing.T) {
	hashed := func(n int, node string) *plan.Plan {
		svc := service(n)
		// The first Service's pool is empty on one of the nodes.
		svc.Balance, svc.InternalLocal = model.BalanceSourceHash, n == 0
		return planOf(svc, node, span(0, 10)...)
	}
	var tables [][]netip.AddrPort
	for _, node := range []string{"near", "far"} {
		s := newState()
		s.demand.budget = 8 * 1024
		table := func() []netip.AddrPort { return s.Installed(service(1).Name).Routes[0].slots[mainLane] }
		problems := func() int { return len(s.Installed(service(1).Name).Problems()) }

		for n := 1; n <= 8; n++ {
			install(s, hashed(n, node))
		}
		fine := table()
		if len(fine) != 1024 || problems() != 0 {
			t.Errorf("within the budget: %d buckets and %d problems", len(fine), problems())
		}
		if install(s, hashed(0, node)); len(table()) != 512 || problems() != 1 {
			t.Errorf("past the budget: %d buckets and %d problems", len(table()), problems())
		}
		tables = append(tables, table())
		s.Put(service(0).Name, nil)
		if install(s); !slices.Equal(table(), fine) || problems() != 0 {
			t.Errorf("within the budget again: %d buckets and %d problems", len(table()), problems())
		}
	}
	if !slices.Equal(tables[0], tables[1]) {
		t.Error("the nodes' tables differ")
	}
}

func TestAServiceThatBreaksTheHashBudgetAloneCoarsensAlone(t *testing.T) {
	s, modest, greedy := newState(), service(1), service(2)
	modest.Balance, greedy.Balance, s.demand.budget = model.BalanceSourceHash, model.BalanceSourceHash, 8*1024
	for n := range 15 {
		greedy.ExternalIPs = append(greedy.ExternalIPs, ip(203, 0, n))
	}
	install(s, planOf(modest, "n", 1, 2), planOf(greedy, "n", 1, 2))
	buckets := func(svc *model.Service) int { return len(s.Installed(svc.Name).Routes[0].slots[mainLane]) }
	if buckets(modest) != 1024 || buckets(greedy) != 64 {
		t.Errorf("tables of %d and %d buckets, want 1024 and 64", buckets(modest), buckets(greedy))
	}
}

// The names and types here are the stored format: later versions find a node's
// affinity records and frontends by them.
func TestStoredFormat(t *testing.T) {
	s, svc := newState(), service(1)
	svc.Affinity = time.Hour
	s.Put(svc.Name, planOf(svc, "n", 1))
	var text strings.Builder
	for part := range s.Prepare().Everything() {
		if err := rule.Write(&text, part, 1); err != nil {
			t.Fatal(err)
		}
	}
	for _, want := range []string{
		"map clients.ns.s1.80.tcp.cluster.8080 {\n\t\ttype ipv4_addr : ipv4_addr\n\t\tflags dynamic,timeout\n",
		"set frontends.1 {\n\t\ttype ipv4_addr . inet_proto . inet_service\n",
	} {
		if !strings.Contains(text.String(), want) {
			t.Errorf("the ruleset lacks %q", want)
		}
	}
}

func TestNoNameIsOneThatKubeProxyDeletesOrNftMisreads(t *testing.T) {
	s, svc := newState(), service(1)
	svc.Name, svc.Affinity = model.Name{Namespace: "affinity-x", Name: "a/b\"; flush ruleset " + strings.Repeat("x", 300)}, time.Hour
	s.Put(svc.Name, planOf(svc, "n", 1))
	var names []string
	for part := range s.Prepare().Everything() {
		for _, c := range part.PutChains {
			names = append(names, c.Object.Name)
		}
		for _, c := range part.AddSets {
			names = append(names, c.Object.Name)
		}
		for _, e := range part.Add {
			if c := e.Object.Comment; len(c) > 128 || strings.ContainsAny(c, "\"; ") {
				t.Errorf("comment %q", c)
			}
		}
	}
	for _, name := range names {
		kind, _, _ := strings.Cut(name, "-")
		if len(name) > 200 || strings.ContainsAny(name, "/\"; ") || slices.Contains([]string{"affinity", "service", "endpoint"}, kind) {
			t.Errorf("name %q", name)
		}
	}
}
