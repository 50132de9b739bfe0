package ruleset

import "math/big"

// idSpace hands out the numbers from 1 to limit-1. It goes on from the last one and wraps around, instead of taking
// the lowest that is free. A packet inside the chains may still carry an id that a commit has just freed, and would
// reach another Service's pods if that id were reused at once.
//
// An id counts as used only once its step is finished, so a step that the kernel refuses has nothing to give back.
type idSpace struct {
	limit, last uint32
	used        big.Int // a bit for each id
	// left counts the ids that the step being prepared has not tried yet. It keeps take from going all the way round,
	// and handing one out twice.
	left uint32
	// count is the number of ids in the kernel, and taken the number that the step being prepared has taken.
	count, taken uint32
}

// begin starts a step. What an unfinished one took is free again.
func (s *idSpace) begin() { s.left, s.taken = s.limit-1, 0 }

func (s *idSpace) halfFull() bool { return s.count+s.taken >= s.limit/2 }

// take returns an id, shifted into its place in a handle, or zero if all are in use.
func (s *idSpace) take() handle {
	for s.left > 0 {
		s.left--
		s.last = s.last%(s.limit-1) + 1
		if s.used.Bit(int(s.last)) == 0 {
			s.taken++
			return handle(s.last << idShift)
		}
	}
	return 0
}

// mark records whether the kernel has an id.
func (s *idSpace) mark(h handle, used bool) {
	id := int(uint32(h>>idShift) % s.limit)
	if used {
		s.used.SetBit(&s.used, id, 1)
		s.count++
	} else {
		s.used.SetBit(&s.used, id, 0)
		s.count--
	}
}

// ids holds the numbers by which the rules refer to pools, to the forks of weighted pools, and to affinity records.
type ids struct {
	pools, forks idSpace
	sticky       stickyIDs
}

func newIDs() ids {
	return ids{idSpace{limit: maxPools}, idSpace{limit: maxForks}, newStickyIDs()}
}

// forTrial returns ids for compiling rules that will not be installed. Taking from them leaves the real ones alone.
func (all *ids) forTrial() *ids {
	trial := &ids{all.pools, all.forks, newStickyIDs()}
	trial.pools.begin()
	trial.forks.begin()
	return trial
}

func (all *ids) mark(service *ServiceRules, used bool) {
	for _, p := range service.allPools() {
		for i := range p.idCount() {
			all.pools.mark(p.idAt(i), used)
		}
		for _, f := range p.forks() {
			all.forks.mark(f.id, used)
		}
	}
}
