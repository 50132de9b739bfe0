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

// coarseness is how often the tables that do not fit are halved.
const coarseness = 3

// hashBudget decides which Services of one family get coarse tables. It goes by
// what all nodes see alike, so that they all decide alike.
//
// While all tables fit, none is coarse. Otherwise the oldest Services get full
// tables until the budget is spent. Each is then charged for two endpoints or
// more, so that one which scales up and down moves nobody else's clients.
type hashBudget struct {
	limit, needed int
	charges       map[model.Name]charge
	coarse        map[model.Name]bool
	// current is set while coarse follows from charges.
	current bool
}

type charge struct {
	created int64
	buckets int
}

// need returns what a Service is charged, for at least some endpoints. That is a table for each
// frontend, though they share one: a node that charged less than an older version does would
// give some Services finer tables, and send their clients elsewhere.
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

func (b *hashBudget) pastBudget() map[model.Name]bool {
	oldestFirst := slices.SortedFunc(maps.Keys(b.charges), func(x, y model.Name) int {
		return cmp.Or(cmp.Compare(b.charges[x].created, b.charges[y].created), x.Compare(y))
	})
	past, spent := map[model.Name]bool{}, 0
	for _, name := range oldestFirst {
		// One Service that wants much of the budget must not take it from many.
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

// hashTables builds the tables of one Service. Only addresses decide, so a client
// reaches the same pod on every port, and the ports can share a table.
type hashTables struct {
	coarse model.PerFamily[bool]
	built  []slots
}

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
