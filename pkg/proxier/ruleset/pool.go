package ruleset

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// pool is the kernel's one copy of some endpoints. All frontends of a Service that
// have those endpoints and the same protocol lead to it.
type pool struct {
	// slots is its table or, if it has tiers, only lists its members.
	slots
	id       handle // zero if none was free
	protocol model.Protocol
	hashed   bool
	more     *poolDetails // nil for most
}

type poolDetails struct {
	// ports is set if the frontends have different target ports. The tables then hold only addresses.
	ports []targetPort

	// tiers has a table for each weight, and may have gaps. Each id has room
	// for a few, so a pool with many has moreIDs.
	tiers   []slots
	moreIDs []handle
	root    handle
	forks   []fork
}

// targetPort leads from a Service port or a NodePort to the endpoints' port.
type targetPort struct{ from, to uint16 }

// The methods from here to table take nil for a pool with no elements.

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

// handle is what a frontend leads to, but for the frontend's own flags.
func (p *pool) handle() handle {
	if p.forks() != nil {
		return p.id | isWeighted
	}
	return p.tableHandle(0)
}

// target returns the value of a slot, or the zero value past the end of the table.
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

// canReplace reports whether p can take over an old pool's id and be written as a difference. That
// is so if a packet which meets some elements of each still gets an endpoint that one of them gives.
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
// It reports false if there were no ids for the weights, or for the pool itself.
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

func (p *pool) fillTiers(tiers []tier, old *pool, moved []int, free *ids) bool {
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
