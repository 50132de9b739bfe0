package ruleset

import (
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/config/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/buckets"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// HashBudget bounds the buckets of all source-hash tables in one family, unless
// the endpoints alone are more.
const HashBudget = 1 << 20

// coarsest is enough halvings to bring any table down to its pool's size.
const coarsest = 8

// hashDemand holds the buckets that all hashed Services need, at each
// coarseness. It is worked out from what all nodes see alike, and not from this
// node's pools, so that every node settles on the same tables.
type hashDemand model.PerFamily[[coarsest + 1]int]

func (d *hashDemand) add(p *plan.Plan, sign int) {
	if p == nil || !p.Hashed {
		return
	}
	for i := range p.Ports {
		port, tables := &p.Ports[i], 0
		for _, f := range port.Frontends {
			if tables++; f.Local && f.Kind != plan.ClusterIP {
				tables++
			}
		}
		for c := range d[port.Family] {
			d[port.Family][c] += sign * tables * tableSize(int(p.Endpoints[port.Family]), c)
		}
	}
}

// coarseness returns the fewest halvings that fit each family into budget.
func (d *hashDemand) coarseness(budget int) (c model.PerFamily[int]) {
	for _, family := range model.Families {
		for c[family] < coarsest && d[family][c[family]] > budget {
			c[family]++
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
