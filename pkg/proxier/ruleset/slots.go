package ruleset

import (
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// slots gives each number from 0 to N-1 a member of a pool. A backend's weight
// is its share of the slots.
type slots struct {
	pool plan.Backends
	// order holds indexes into pool. Nil gives each backend one slot, in turn.
	order []uint16
}

func (s slots) len() int {
	if s.order == nil {
		return len(s.pool)
	}
	return len(s.order)
}

func (s slots) index(slot int) int {
	if s.order == nil {
		return slot
	}
	return int(s.order[slot])
}

func (s slots) target(slot int) netip.AddrPort { return s.pool[s.index(slot)].Target() }

// arrange returns the order that gives each backend its share of at most
// maxSlots, and leaves as many slots as it can as they were before.
func arrange(pool plan.Backends, maxSlots int, before slots) []uint16 {
	owed, total := shares(pool, maxSlots)
	if before.len() == 0 && total == len(pool) && !slices.Contains(owed, 0) {
		return nil
	}
	const empty = plan.MaxPool
	order := slices.Repeat([]uint16{empty}, total)
	moved := before.pool.Match(pool)
	for slot := range min(before.len(), total) {
		if i := moved[before.index(slot)]; i >= 0 && owed[i] > 0 {
			order[slot] = uint16(i)
			owed[i]--
		}
	}
	next, inTurn := 0, total == len(pool)
	for slot := range order {
		if order[slot] == empty {
			for owed[next] == 0 {
				next++
			}
			order[slot] = uint16(next)
			owed[next]--
		}
		inTurn = inTurn && int(order[slot]) == slot
	}
	if inTurn {
		return nil
	}
	return order
}

// shares returns the fewest slots for each backend that are in the ratio of their
// weights. If those are too many, it comes as near as it can.
func shares(pool plan.Backends, maxSlots int) (counts []int, total int) {
	divisor, sum := 0, 0
	for _, b := range pool {
		divisor = gcd(int(b.Weight), divisor)
		sum += int(b.Weight)
	}
	counts = make([]int, len(pool))
	for i, b := range pool {
		counts[i] = int(b.Weight) / divisor
		if sum/divisor > maxSlots && b.Weight > 0 {
			counts[i] = 1 + int(b.Weight)*(maxSlots-len(pool))/sum
		}
		total += counts[i]
	}
	return counts, total
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
