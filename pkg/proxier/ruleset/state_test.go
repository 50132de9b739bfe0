package ruleset

import (
	"fmt"
	"maps"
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
	return plan.Build(inputOf(svc, node, pods...))
}

func inputOf(svc *model.Service, node string, pods ...int) plan.Input {
	s := &model.EndpointSlice{Ports: []model.SlicePort{{Protocol: model.TCP, Port: 8080}}}
	for _, n := range pods {
		s.Endpoints = append(s.Endpoints, model.Endpoint{Addr: ip(10, 244, n), Node: "far", Ready: true, Serving: true})
	}
	return plan.Input{Service: svc, Slices: []*model.EndpointSlice{s}, Node: plan.Node{Name: node, Families: ipv4Only, ExternalIPs: true}}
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
	all := new(rule.Delta)
	for d := range step.Deltas() {
		all.AddSets, all.PutChains = append(all.AddSets, d.AddSets...), append(all.PutChains, d.PutChains...)
		all.Add, all.Delete = append(all.Add, d.Add...), append(all.Delete, d.Delete...)
	}
	step.Finish()
	return all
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
		{"pass a power of two", append(span(11, 76), 1), 17},
		{"come back", append(span(11, 61), 1), 17},
		{"remove one from the middle", append(span(11, 30), append(span(31, 61), 1)...), 3},
	} {
		if d := install(s, planOf(service(1), "n", c.pods...)); d.Elements() != c.elements || len(d.PutChains) > 0 {
			t.Errorf("%s: %d elements and %d chains, want %d and none", c.name, d.Elements(), len(d.PutChains), c.elements)
		}
	}
}

func TestALargeChangeComesInSmallPartsThatCanBeUndone(t *testing.T) {
	s := newState()
	install(s, planOf(service(1), "n", span(0, 20_000)...))
	s.Put(service(1).Name, planOf(service(1), "n", span(15_000, 30_000)...))
	step, written, parts := s.Prepare(), map[rule.Element]int{}, 0
	count := func(d *rule.Delta) {
		for _, e := range d.Add {
			written[e.Object]++
		}
		for _, e := range d.Delete {
			written[e.Object]--
		}
	}
	for d := range step.Deltas() {
		if d.Elements() > 2*partSize+2 {
			t.Errorf("a part has %d elements", d.Elements())
		}
		parts++
		if parts <= 3 {
			count(d)
		}
	}
	for _, d := range step.Undo(3) {
		count(d)
	}
	maps.DeleteFunc(written, func(_ rule.Element, n int) bool { return n == 0 })
	if parts < 5 || len(written) > 0 {
		t.Errorf("%d parts, and %d elements are not as before", parts, len(written))
	}
}

// No test can hold a packet inside the chains during a commit, so this one looks at the transactions.
func TestRulesComeBeforeTheElementsThatNeedThem(t *testing.T) {
	s, svc := newState(), service(1)
	install(s, planOf(svc, "n", 1, 2))
	hashed := *svc
	hashed.Balance = model.BalanceSourceHash
	s.Put(svc.Name, planOf(&hashed, "n", 1, 2))

	var parts []string
	for d := range s.Prepare().Deltas() {
		parts = append(parts, fmt.Sprintf("chains=%t elements=%t", len(d.PutChains) > 0, d.Elements() > 0))
	}
	if want := []string{"chains=true elements=false", "chains=false elements=true"}; !slices.Equal(parts, want) {
		t.Errorf("the transactions have %q, want %q", parts, want)
	}
}

// A node is drained while another tenant's large Services are still coming in.
func TestManySmallChangesWaitForLittleOfABacklog(t *testing.T) {
	const ordinary = 1000
	s := newState()
	put := func(first, count int, pods []int) {
		for n := first; n < first+count; n++ {
			s.Put(service(n).Name, planOf(service(n), "n", pods...))
		}
	}
	put(0, ordinary, span(0, 50))
	s.Prepare().Finish()
	put(5000, 30, span(0, 10_000))
	s.PrepareTurn().Finish()

	put(0, ordinary, span(1, 51))
	written := 0
	for waiting := ordinary; waiting > 0; {
		step := s.PrepareTurn()
		for d := range step.Deltas() {
			written += d.Elements()
		}
		step.Finish()
		for _, c := range step.Changes {
			if c.Old != nil {
				waiting--
			}
		}
	}
	if written > 3*turnSize {
		t.Errorf("the small changes waited for %d elements", written)
	}
}

// wideSticky has an affinity token for each of its ports and pods.
func wideSticky(n, ports int, pods []int) *plan.Plan {
	return plan.Build(wideStickyInput(n, ports, pods))
}

func wideStickyInput(n, ports int, pods []int) plan.Input {
	in := inputOf(service(n), "n", pods...)
	in.Service.Affinity, in.Service.Ports, in.Slices[0].Ports = time.Hour, nil, nil
	for port := range uint16(ports) {
		name := fmt.Sprint("p", port)
		in.Service.Ports = append(in.Service.Ports, model.ServicePort{Name: name, Protocol: model.TCP, Port: 1 + port})
		in.Slices[0].Ports = append(in.Slices[0].Ports, model.SlicePort{Name: name, Protocol: model.TCP, Port: 8000 + port})
	}
	return in
}

func TestASmallChangeToALargeServiceGoesBeforeLargeChanges(t *testing.T) {
	s := newState()
	install(s, wideSticky(1, 50, span(0, 2000)))
	// These are older and smaller Services, of which each needs a turn to itself.
	for n := 2; n < 10; n++ {
		s.Put(service(n).Name, wideSticky(n, 40, span(0, 1000)))
	}
	s.PrepareTurn().Finish()

	next := wideSticky(1, 50, span(1, 2001))
	s.Put(next.Service.Name, next)
	for range 2 { // one goes to the oldest
		s.PrepareTurn().Finish()
	}
	if s.Installed(next.Service.Name).Plan != next {
		t.Error("the change of one pod is still waiting")
	}
}

func TestARolloutDoesNotKeepALargeChangeWaiting(t *testing.T) {
	for _, pods := range []int{10, 2000} {
		s := newState()
		rolling, other, large := service(1).Name, service(2).Name, service(3).Name
		install(s, wideSticky(1, 50, span(0, pods)))
		s.Put(other, planOf(service(2), "n", 1))
		for turn := range 4 {
			s.Put(rolling, wideSticky(1, 50, span(turn+1, pods+turn+1)))
			if turn == 1 {
				s.Put(large, wideSticky(3, 40, span(0, 1000)))
			}
			s.PrepareTurn().Finish()
		}
		if s.Installed(large) == nil {
			t.Errorf("the large Service still waits behind a rollout of %d pods", pods)
		}
	}
}

// The Service is as large as one may be.
func BenchmarkReplaceAPodOfAHugeStickyService(b *testing.B) {
	s := newState()
	plans := []*plan.Plan{wideSticky(1, 100, span(0, 10_000)), wideSticky(1, 100, span(1, 10_001))}
	install(s, plans[1])
	for i := 0; b.Loop(); i++ {
		install(s, plans[i%2])
	}
}

func TestChainsAndSetsDoNotGrowWithServices(t *testing.T) {
	objects := func(services, timeouts int) int {
		s := newState()
		for n := range services {
			svc := service(n)
			svc.Affinity = time.Duration(n%(timeouts+1)) * time.Second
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
	if few, many := objects(10, 1), objects(1000, timeoutGroups); few != many {
		t.Errorf("%d objects for 10 Services, and %d for 1000", few, many)
	}
	if few, many := objects(100, timeoutGroups+1), objects(1000, 1000); few != many {
		t.Errorf("%d objects for %d affinity timeouts, and %d for 1000", few, timeoutGroups+1, many)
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
				owns := p.Frontend(model.Frontend{Addr: shared[0], Port: 80, Protocol: model.TCP}) != nil
				if owns != (svc == winner) || len(p.Frontends)+len(p.Problems()) != 2 {
					t.Fatalf("%s should win, but %s has routes %v and problems %v", winner.Name, svc.Name, p.Frontends, p.Problems())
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
	routes := func() int { return len(s.Installed(thief.Name).Frontends) }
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

func TestPastTheHashBudgetTheNewestAreCoarseOnAllNodes(t *testing.T) {
	hashed := func(n, pods int, node string) *plan.Plan {
		svc := service(n)
		// The first Service's pool is empty on one of the nodes.
		svc.Balance, svc.InternalLocal, svc.Created = model.BalanceSourceHash, n == 0, int64(n)
		return planOf(svc, node, span(0, pods)...)
	}
	for _, node := range []string{"near", "far"} {
		s := newState()
		s.budgets[model.IPv4].limit = 8 * 1024
		want := func(when, sizes string) {
			var got []int
			for n := 7; n <= 9; n++ {
				p := s.Installed(service(n).Name)
				got = append(got, p.Frontends[0].pools[defaultPool].len(), len(p.Problems()))
			}
			if fmt.Sprint(got) != sizes {
				t.Errorf("%s, the newest Services have buckets and problems %v, want %s", when, got, sizes)
			}
		}
		for n := 2; n <= 9; n++ {
			install(s, hashed(n, 10, node))
		}
		want("within the budget", "[1024 0 1024 0 1024 0]")
		install(s, hashed(0, 10, node), hashed(1, 2, node))
		want("past the budget", "[1024 0 128 1 128 1]")

		for _, pods := range []int{1, 2, 0, 64} {
			s.Put(service(1).Name, hashed(1, pods, node))
			if changes := s.Prepare().Changes; len(changes) != 1 {
				t.Errorf("scaling to %d changes %d Services", pods, len(changes))
			}
			install(s)
		}
		s.Put(service(0).Name, nil)
		s.Put(service(1).Name, nil)
		install(s)
		want("within the budget again", "[1024 0 1024 0 1024 0]")
	}
}

func TestAServiceThatBreaksTheHashBudgetAloneCoarsensAlone(t *testing.T) {
	s, modest, greedy := newState(), service(1), service(2)
	modest.Balance, greedy.Balance, s.budgets[model.IPv4].limit = model.BalanceSourceHash, model.BalanceSourceHash, 8*1024
	for n := range 15 {
		greedy.ExternalIPs = append(greedy.ExternalIPs, ip(203, 0, n))
	}
	install(s, planOf(modest, "n", 1, 2), planOf(greedy, "n", 1, 2))
	buckets := func(svc *model.Service) int { return s.Installed(svc.Name).Frontends[0].pools[defaultPool].len() }
	if buckets(modest) != 1024 || buckets(greedy) != 128 {
		t.Errorf("tables of %d and %d buckets, want 1024 and 128", buckets(modest), buckets(greedy))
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
		if err := rule.Print(&text, part, 1); err != nil {
			t.Fatal(err)
		}
	}
	for _, want := range []string{
		"map clients {\n\t\ttype ipv4_addr . classid : classid\n",
		"map overflow-clients {\n\t\ttypeof numgen random mod 1 . meta priority : meta priority\n",
		"set frontends.1 {\n\t\ttype ipv4_addr . inet_proto . inet_service\n",
	} {
		if !strings.Contains(text.String(), want) {
			t.Errorf("the ruleset lacks %q", want)
		}
	}

	client, endpoint := netip.MustParseAddr("fd00::1"), netip.MustParseAddr("fd00::2")
	r, _ := RecordOfFormat1("clients.ns.s1.80.tcp.cluster.8080", client, endpoint, time.Minute)
	if got, want := r.Object.String(), "2337007152 . 64af:93af : ac80:3a6e"; got != want || r.Object.ID != s.Prepare().Changes[0].New.Frontends[0].StickyIDs()[0] {
		t.Errorf("a record is %s, want %s with the id of its pool", got, want)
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
