package ruleset

import (
	"math"
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

func TestOddsAreClose(t *testing.T) {
	for p := 0.5; p > 1.0/75_000; p *= 0.999 {
		if got := chance(oddsOf(p)); math.Abs(got/p-1) > 0.004 {
			t.Fatalf("the odds for %v give %v", p, got)
		}
	}
}

// follow adds the chance of each endpoint behind a handle to shares, as the rules would choose.
func (p *pool) follow(h handle, share float64, shares map[netip.AddrPort]float64) {
	for _, f := range p.forks() {
		if light := chance(h &^ idMask); f.id == h&idMask {
			p.follow(f.sides[lightSide], share*light, shares)
			p.follow(f.sides[heavySide], share*(1-light), shares)
		}
	}
	for number := range p.tableCount() {
		for slot := range p.table(number).len() {
			if p.tableHandle(number) == h {
				shares[p.table(number).target(slot)] += share / float64(p.table(number).len())
			}
		}
	}
}

func TestAPoolFollowsAnyHistoryOfWeights(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, svc := newState(), service(1)
		for range 4 {
			p := planOf(svc, "n", rapid.SliceOfNDistinct(rapid.IntRange(1, 90), rapid.SampledFrom([]int{1, 70}).Draw(t, "least"), 80, rapid.ID).Draw(t, "pods")...)
			members, most := p.Ports[0].Cluster, rapid.SampledFrom([]int{1, 3, 100}).Draw(t, "most")
			for i := range members {
				members[i].Weight = float32(rapid.IntRange(min(i, 1)^1, most).Draw(t, "weight"))
			}
			install(s, p)

			pool, got := s.Installed(svc.Name).pools[0], map[netip.AddrPort]float64{}
			if pool.forks() == nil {
				pool.follow(pool.handle(), 1, got)
			} else {
				pool.follow(pool.more.root, 1, got)
			}
			for i, want := range members.Shares() {
				if share := got[members[i].Target()]; math.Abs(share-want) > 0.02*want {
					t.Fatalf("%v with weight %v has a share of %v, want %v", members[i].Addr, members[i].Weight, share, want)
				}
			}
		}
	})
}

func TestServicesThatFindNoIDSaySo(t *testing.T) {
	s := newState()
	s.ids.pools.limit, s.ids.forks.limit = 4, 2
	weighted := func(n int) *plan.Plan {
		p := planOf(service(n), "n", 1, 2)
		p.Ports[0].Cluster[0].Weight = 5
		return p
	}
	install(s, weighted(1), weighted(2), planOf(service(3), "n", 1), planOf(service(4), "n", 1))
	for n, want := range map[int]struct{ pools, problems int }{1: {1, 0}, 2: {1, 1}, 3: {1, 0}, 4: {0, 1}} {
		if got := s.Installed(service(n).Name); len(got.pools) != want.pools || len(got.Problems()) != want.problems {
			t.Errorf("Service %d has %d pools and the problems %v", n, len(got.pools), got.Problems())
		}
	}

	s.Put(service(1).Name, nil)
	install(s)
	install(s, weighted(4))
	if got := s.Installed(model.Name{Namespace: "ns", Name: "s4"}); len(got.Problems()) > 0 {
		t.Errorf("the ids of a deleted Service are not free: %v", got.Problems())
	}
}

func TestAServiceWithManyPoolsLeavesIDsToOthers(t *testing.T) {
	s := newState()
	s.ids.pools.limit = 4 * fairPools
	huge := planOf(service(1), "n", 1)
	huge.Service.Ports = make([]model.ServicePort, 5*fairPools)
	for i := 1; i < len(huge.Service.Ports); i++ {
		port := planOf(service(1), "n", 1+i).Ports[0]
		port.Frontends[0].Port += uint16(i)
		huge.Ports = append(huge.Ports, port)
	}
	install(s, huge, planOf(service(2), "n", 1))
	first, second := s.Installed(service(1).Name), s.Installed(service(2).Name)
	if len(first.pools) != 2*fairPools || len(first.Problems()) != 1 || len(second.pools) != 1 {
		t.Errorf("%d and %d pools, and the problems %v", len(first.pools), len(second.pools), first.Problems())
	}
}
