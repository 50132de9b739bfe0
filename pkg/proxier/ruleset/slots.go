package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// slots is a table of a [pool]: it gives each slot from 0 to N-1 one of the members.
type slots struct {
	members plan.Backends
	// order holds, for each slot, an index into members. Nil means that slot i has member i, which saves memory.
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

// arrange builds a table with one slot for each of the chosen members, which are sorted indexes into members.
//
// A member keeps the slot that it had in the table before, so that the kernel's element need not be written. Those
// that are new, or whose old slot is past the new end, fill the gaps. moved holds the new index of each old member,
// or -1.
func arrange(members plan.Backends, chosen []uint16, before slots, moved []int) slots {
	// No member has this index.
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
