package ruleset

import (
	"cmp"
	"maps"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/buckets"
)

// HashBudget bounds the buckets of all full-sized source-hash tables in one family.
const HashBudget = 1 << 20

// coarseness is how many times a table is halved if it does not fit in the budget. Such a table is called coarse.
const coarseness = 3

// hashBudget decides which Services of one family get coarse tables. A table's size decides which pod a client
// reaches, so all nodes must decide alike. The budget therefore goes only by facts that are the same on every node: a
// Service's age, its frontends, and its usable endpoints in the whole cluster.
//
// While all tables fit, none is coarse. Otherwise the oldest Services get full tables until the budget is spent. In
// that ranking each Service is charged for at least two endpoints. A Service that scales between zero and a few pods
// then has a constant charge, and does not push other Services in and out of the budget.
type hashBudget struct {
	limit, needed int
	charges       map[model.Name]charge
	coarse        map[model.Name]bool
	// current is set if no charge has changed since coarse was worked out.
	current bool
}

type charge struct {
	created int64
	buckets int
}

// bucketsNeeded returns the buckets that a Service is charged for, counting at least atLeast endpoints.
//
// It charges one table for each frontend and pool, although frontends share tables in the kernel. That must not change.
// A node that charged less would give some Services finer tables than other nodes do during an upgrade, and so would
// send their clients to other pods.
func bucketsNeeded(p *plan.Plan, family model.Family, atLeast int) int {
	if p == nil || !p.Hashed {
		return 0
	}
	tables := 0
	for i := range p.Ports {
		for _, f := range p.Ports[i].Frontends {
			for _, role := range poolRoles {
				if _, has := poolOf(f, role); has && f.Family() == family {
					tables++
				}
			}
		}
	}
	endpoints := max(int(p.Usable[family]), atLeast)
	return tables * min(endpoints, 1) * buckets.Size(endpoints, 0)
}

func (b *hashBudget) put(name model.Name, family model.Family, old, next *plan.Plan) {
	b.needed += bucketsNeeded(next, family, 0) - bucketsNeeded(old, family, 0)
	var c charge
	if n := bucketsNeeded(next, family, 2); n > 0 {
		c = charge{next.Service.Created, n}
	}
	b.current = b.current && c == b.charges[name]
	if c.buckets == 0 {
		delete(b.charges, name)
	} else {
		b.charges[name] = c
	}
}

// settle calls changed for each Service whose tables change size.
func (b *hashBudget) settle(changed func(model.Name)) {
	over := b.needed > b.limit
	if over && b.current || !over && b.coarse == nil {
		return
	}
	before := b.coarse
	b.coarse, b.current = nil, over
	if over {
		b.coarse = b.pastBudget()
	}
	for name := range b.charges {
		if b.coarse[name] != before[name] {
			changed(name)
		}
	}
}

// pastBudget returns the Services that get coarse tables.
func (b *hashBudget) pastBudget() map[model.Name]bool {
	oldestFirst := slices.SortedFunc(maps.Keys(b.charges), func(x, y model.Name) int {
		return cmp.Or(cmp.Compare(b.charges[x].created, b.charges[y].created), x.Compare(y))
	})
	past, spent := map[model.Name]bool{}, 0
	for _, name := range oldestFirst {
		// A Service that wants over an eighth of the budget is coarse whatever its age, or it would displace many
		// others.
		greedy := b.charges[name].buckets > b.limit/8
		if !greedy {
			spent += b.charges[name].buckets
		}
		if greedy || spent > b.limit {
			past[name] = true
		}
	}
	return past
}

// hashTables builds the bucket tables of one Service. A table depends only on the endpoints' addresses, so a client
// reaches the same pod on every port, and ports with the same pods need it built only once.
type hashTables struct {
	coarse model.PerFamily[bool]
	built  []slots
}

// order returns the member of each bucket, as [slots] holds it.
func (h *hashTables) order(pool plan.Backends, maxSlots int) []uint16 {
	for _, t := range h.built {
		if slices.EqualFunc(t.members, pool, func(a, b plan.Backend) bool { return a.Addr == b.Addr }) {
			return t.order
		}
	}
	size := buckets.Size(len(pool), 0)
	if h.coarse[model.FamilyOf(pool[0].Addr)] {
		halvingsToFit := bits.Len(uint((size - 1) / maxSlots))
		size = buckets.Size(len(pool), max(coarseness, halvingsToFit))
	}
	addrs := make([]netip.Addr, len(pool))
	for i, b := range pool {
		addrs[i] = b.Addr
	}
	order := make([]uint16, size)
	for bucket, i := range buckets.Table(addrs, size) {
		order[bucket] = uint16(i)
	}
	h.built = append(h.built, slots{pool, order})
	return order
}
