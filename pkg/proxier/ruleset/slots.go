package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// slots is a table, which gives each number from 0 to N-1 a member of a pool.
type slots struct {
	members plan.Backends
	// order holds indexes into members. Nil gives each one slot, in turn.
	order []uint16
}

func (s slots) len() int {
	if s.order == nil {
		return len(s.members)
	}
	return len(s.order)
}

func (s slots) index(slot int) int {
	if s.order == nil {
		return slot
	}
	return int(s.order[slot])
}

func (s slots) target(slot int) netip.AddrPort { return s.members[s.index(slot)].Target() }

// arrange gives one slot to each of the chosen members, which are sorted, and leaves as many
// as it can where they were before. moved holds the new index of each old member, or -1.
func arrange(members plan.Backends, chosen []uint16, before slots, moved []int) slots {
	const empty = plan.MaxPool
	order, placed := slices.Repeat([]uint16{empty}, len(chosen)), make([]bool, len(chosen))
	for slot := range min(before.len(), len(order)) {
		if member := moved[before.index(slot)]; member >= 0 {
			if i, found := slices.BinarySearch(chosen, uint16(member)); found {
				order[slot], placed[i] = chosen[i], true
			}
		}
	}
	next, inOrder := 0, len(order) == len(members)
	for slot := range order {
		if order[slot] == empty {
			for placed[next] {
				next++
			}
			order[slot], placed[next] = chosen[next], true
		}
		inOrder = inOrder && int(order[slot]) == slot
	}
	if inOrder {
		order = nil
	}
	return slots{members, order}
}
