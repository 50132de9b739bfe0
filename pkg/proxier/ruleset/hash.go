package ruleset

import (
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/buckets"
)

// HashBudget bounds the buckets of all source-hash tables in one family, unless
// the endpoints alone are more.
const HashBudget = 1 << 20

// coarsest is enough halvings to bring any table down to its pool's size.
const coarsest = 10

// A squeeze is a step in fitting all tables into the budget. The first halves
// only the tables of Services that take over an eighth of it, so that one such
// Service does not move everybody's clients. Each later one halves all.
type squeeze int

// hashNeed holds the buckets that one Service needs in a family, by coarseness.
// It is worked out from what all nodes see alike, and not from this node's
// pools, so that every node settles on the same tables.
type hashNeed [coarsest + 1]int

func needOf(p *plan.Plan, family model.Family) (need hashNeed) {
	tables := 0
	for i := range p.Ports {
		for _, f := range p.Ports[i].Frontends {
			for _, l := range lanes {
				if _, in := lanePool(f, l); in && f.Family() == family {
					tables++
				}
			}
		}
	}
	for c := range need {
		need[c] = tables * tableSize(int(p.Endpoints[family]), c)
	}
	return need
}

func (need hashNeed) coarseness(s squeeze, budget int) int {
	c := max(int(s)-1, 0)
	for s > 0 && c < coarsest && need[c] > budget/8 {
		c++
	}
	return c
}

// hashDemand holds the buckets that all hashed Services need, under each squeeze.
type hashDemand struct {
	budget int
	totals model.PerFamily[[coarsest + 2]int]
}

func (d *hashDemand) add(p *plan.Plan, sign int) {
	if p == nil || !p.Hashed {
		return
	}
	for _, family := range model.Families {
		need := needOf(p, family)
		for s := range d.totals[family] {
			d.totals[family][s] += sign * need[need.coarseness(squeeze(s), d.budget)]
		}
	}
}

// squeeze returns the gentlest that fits each family into the budget.
func (d *hashDemand) squeeze() (s model.PerFamily[squeeze]) {
	for _, family := range model.Families {
		for s[family] <= coarsest && d.totals[family][s[family]] > d.budget {
			s[family]++
		}
	}
	return s
}

// coarseness returns how often a Service's tables are halved.
func (d *hashDemand) coarseness(p *plan.Plan, s model.PerFamily[squeeze]) (c model.PerFamily[int]) {
	for _, family := range model.Families {
		if p.Hashed {
			c[family] = needOf(p, family).coarseness(s[family], d.budget)
		}
	}
	return c
}

func tableSize(endpoints, coarseness int) int {
	if endpoints <= 1 {
		return endpoints
	}
	return buckets.Size(endpoints, coarseness)
}

// hashSlots gives each bucket its endpoint. Only addresses decide, so a client
// reaches the same pod on every port.
func hashSlots(pool []netip.AddrPort, coarseness int) []netip.AddrPort {
	if len(pool) <= 1 {
		return pool
	}
	addrs := make([]netip.Addr, len(pool))
	for i, target := range pool {
		addrs[i] = target.Addr()
	}
	table := buckets.Table(addrs, buckets.Size(len(pool), coarseness))
	slots := make([]netip.AddrPort, len(table))
	for slot, i := range table {
		slots[slot] = pool[i]
	}
	return slots
}
