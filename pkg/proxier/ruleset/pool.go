package ruleset

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// pool is the kernel's one copy of a list of endpoints. All frontends of a Service that have those endpoints and the
// same protocol lead to it, so a NodePort or a load balancer address costs no second copy.
//
// The endpoints are the pool's members. The kernel holds them as a table, whose slots are numbered from 0 to N-1
// without gaps. (This is no nftables table: it is N elements of a map that all pools share.) The pool's id tells its
// elements from those of other pools. A frontend maps to a [handle], which packs that id and the table's rough size
// into 32 bits. For a Service with two pods:
//
//	pools      10.96.0.10 . tcp . 80  ->  handle: id 7, size 2
//	backends   id 7 . tcp . slot 0    ->  10.244.1.5 . 8080
//	           id 7 . tcp . slot 1    ->  10.244.2.7 . 8080
//
// The rules load the handle, draw a random slot below the size, and DNAT to what that slot holds. There are three
// variations on this:
//
//   - A hashed pool has many slots for each member, called buckets, and the hash of the client's address picks one.
//   - A weighted pool has one table for each weight, and a tree that chooses among them: see weights.go.
//   - A shared table serves Service ports that have the same pods but different target ports. Its slots hold only
//     addresses, and the map target-ports gives the port. Hashed and weighted pools can have shared tables too.
//
// A pool is never modified once its Service is compiled. A change of endpoints makes a new pool, which takes over the
// id of the old one if it can (see [ServiceRules.predecessors]), and leaves the members in their slots (see
// [arrange]). So replacing one pod rewrites one element. [Step.Deltas] gives the order in which that is written.
type pool struct {
	// slots is the pool's table. In a weighted pool it only lists the members, and the tables are in more.tiers.
	slots
	id       handle // zero if none was free
	protocol model.Protocol
	hashed   bool
	more     *poolDetails // nil for most
}

// poolDetails holds what only shared and weighted pools need, so that the many plain ones stay small.
type poolDetails struct {
	// ports is set if the tables are shared. It is sorted by from.
	ports []targetPort

	// tiers has a table for each weight. Some may be empty, since a tier keeps its number when others go. One id can
	// name tiersPerID tables, so a pool with more than that has moreIDs. root is the way into the tree of forks.
	tiers   []slots
	moreIDs []handle
	root    handle
	forks   []fork
}

// targetPort maps the port that a client dials, a Service port or a NodePort, to the endpoints' port.
type targetPort struct{ from, to uint16 }

// The methods from here to table accept a nil pool, which has no elements.

func (p *pool) details() poolDetails {
	if p == nil || p.more == nil {
		return poolDetails{}
	}
	return *p.more
}

func (p *pool) ports() []targetPort { return p.details().ports }
func (p *pool) forks() []fork       { return p.details().forks }

func (p *pool) idCount() int {
	if p == nil {
		return 0
	}
	return 1 + len(p.details().moreIDs)
}

func (p *pool) tableCount() int {
	if p == nil {
		return 0
	}
	return max(len(p.details().tiers), 1)
}

func (p *pool) table(number int) slots {
	switch {
	case number >= p.tableCount():
		return slots{}
	case p.forks() == nil:
		return p.slots
	}
	return p.more.tiers[number]
}

func (p *pool) family() model.Family { return model.FamilyOf(p.members[0].Addr) }

func (p *pool) idAt(i int) handle {
	if i == 0 {
		return p.id
	}
	return p.more.moreIDs[i-1]
}

func (p *pool) kind() (kind tableKind) {
	if p.hashed {
		kind |= hashedTable
	}
	if p.ports() != nil {
		kind |= sharedTable
	}
	return kind
}

// tableID is the first part of the keys of a table's slots.
func (p *pool) tableID(number int) handle {
	return p.idAt(number/tiersPerID) | handle(number%tiersPerID)<<tierShift
}

func (p *pool) tableHandle(number int) handle {
	return p.tableID(number) | handle(p.kind()) | classOf(p.table(number).len())
}

// handle returns the handle that frontends map to. Each frontend adds its own flags.
func (p *pool) handle() handle {
	if p.forks() != nil {
		return p.id | isWeighted
	}
	return p.tableHandle(0)
}

// target returns the value of a slot, or the zero value past the end of the table. In a shared table its port is
// zero.
func (p *pool) target(table slots, slot int) netip.AddrPort {
	switch {
	case slot >= table.len():
		return netip.AddrPort{}
	case p.more != nil && p.more.ports != nil:
		return netip.AddrPortFrom(table.target(slot).Addr(), 0)
	}
	return table.target(slot)
}

func findPort(ports []targetPort, from uint16) (to uint16, found bool) {
	i, found := slices.BinarySearchFunc(ports, from, func(p targetPort, from uint16) int { return cmp.Compare(p.from, from) })
	if !found {
		return 0, false
	}
	return ports[i].to, true
}

// canReplace reports whether p can take over an old pool's id, and so be written as a difference to it. While that is
// under way, a packet meets some elements of each pool, and must still get an endpoint that one of the two would give
// it. That rules out three cases:
//
//   - The tables are of different kinds, and so are in different maps.
//   - Hashed tables differ in size, so that a bucket's number stands for other clients.
//   - A target port changes, which could pair an old address with the new port.
func (p *pool) canReplace(old *pool) bool {
	if p.kind() != old.kind() || p.hashed && p.len() != old.len() {
		return false
	}
	return !slices.ContainsFunc(p.ports(), func(port targetPort) bool {
		to, found := findPort(old.ports(), port.from)
		return found && to != port.to
	})
}

// fill gives p an id and its tables. old is the pool that it replaces, or nil.
//
// It reports false if ids have run out. If there is none for the pool itself, p.id stays zero. If there are none for
// its tiers or forks, the pool works, but all members with a weight get equal shares.
func (p *pool) fill(old *pool, free *ids) bool {
	if old != nil {
		p.id = old.id
	} else if id := free.pools.take(); id != 0 {
		p.id = borrowed | id
	}
	if p.id == 0 {
		return false
	}
	even := !slices.ContainsFunc(p.members, func(b plan.Backend) bool { return b.Weight != p.members[0].Weight })
	if p.hashed || even && old == nil {
		return true // newPool has made its table
	}

	// moved holds, for each member of the old pool, its index in the new one, or -1 if it has left.
	var moved []int
	if old != nil {
		moved = old.members.Match(p.members)
	}
	complete := true
	if !even {
		if tiers := tiersOf(p.members); len(tiers) > 1 {
			complete = p.fillTiers(tiers, old, moved, free)
		}
	}
	if p.forks() == nil {
		chosen := make([]uint16, 0, len(p.members))
		for i, b := range p.members {
			if b.Weight > 0 {
				chosen = append(chosen, uint16(i))
			}
		}
		p.slots = arrange(p.members, chosen, old.table(0), moved)
	}
	return complete
}

// fillTiers makes p a weighted pool, reusing the old pool's ids and slots. If ids run out, it leaves p as it is and
// reports false.
func (p *pool) fillTiers(tiers []tier, old *pool, moved []int, free *ids) bool {
	// was holds, for each member, the number of the old table that it was in, or -1.
	was := slices.Repeat([]int{-1}, len(p.members))
	for number := range old.tableCount() {
		table := old.table(number)
		for slot := range table.len() {
			if member := moved[table.index(slot)]; member >= 0 {
				was[member] = number
			}
		}
	}
	tables := numberTiers(tiers, was)
	more := &poolDetails{ports: p.ports(), tiers: make([]slots, tables), forks: make([]fork, len(tiers)-1)}
	for i := 1; i*tiersPerID < len(more.tiers); i++ {
		if i < old.idCount() {
			more.moreIDs = append(more.moreIDs, old.idAt(i))
		} else {
			more.moreIDs = append(more.moreIDs, borrowed|free.pools.take())
		}
	}
	for i := range more.forks {
		if i < len(old.forks()) {
			more.forks[i].id = old.forks()[i].id
		} else {
			more.forks[i].id = free.forks.take()
		}
	}
	if slices.Contains(more.moreIDs, borrowed) || more.forks[len(more.forks)-1].id == 0 {
		return false
	}

	for _, t := range tiers {
		more.tiers[t.number] = arrange(p.members, t.members, old.table(t.number), moved)
	}
	p.more = more
	more.root = p.buildTree(tiers, more.forks)
	return true
}
