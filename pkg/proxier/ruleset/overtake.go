package ruleset

import (
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// One Service's change is never spread over turns, and the largest take seconds to write. So between two parts of
// such a step, the loop lets smaller changes overtake it. They form a step of their own, which is written and finished
// while the large one waits. That step can itself be overtaken.
//
// That is safe because Services have no elements in common, with these exceptions:
//
//   - A frontend can pass from one Service to another. Both then go in one step, so neither overtakes if
//     the large step has one of them.
//   - The ids that the large step has taken do not count as used yet. The small step goes on from where the large one
//     stopped taking ids, and so never comes to them.
//   - The chains have the rules of every feature that some Service uses. While the small step is written, the large
//     step's new features count as used, so that their rules stay.
//   - Several Services can have one ClusterIP. The large step works out its changes to that set only at its end, when
//     it can no longer be overtaken.

// maxLead is how many elements the overtakers of a step may write beyond what the step itself has. The kernel takes
// them in about a second.
const maxLead = 10 * turnSize

// CanBeOvertaken reports whether [Step.LetPass] may be called, after the part that [Step.Deltas] has just yielded.
func (step *Step) CanBeOvertaken() bool { return step.midway }

// LetPass lets waiting changes overtake the step, the smallest first. It calls absorb to hear of more, which may put
// new plans but must keep the settings. It calls commit with each turn, which must write and finish it, or fail.
//
// One ordinary turn always passes, so that small changes never wait long. Any other passes only if the step
// [Step.yieldsTo] it.
func (step *Step) LetPass(absorb func(), commit func(*Step) error) error {
	s := step.state
	absorb()
	for first := true; ; first = false {
		s.settle()
		turn, left := s.nextTurn(s.smallestFirst(step.tied()), false)
		if len(turn.names) == 0 {
			return nil
		}
		if !first || turn.cost > turnSize {
			if !step.yieldsTo(turn) {
				return nil
			}
			step.yielded += turn.cost
		}
		if err := step.pass(turn, commit); err != nil || len(left) == 0 {
			return err
		}
		// New changes are not taken after a short turn. A trickle of tiny ones would always go before those that are
		// left, and so keep this loop going.
		if turn.cost > turnSize/2 {
			absorb()
		}
	}
}

// tied returns the Services that cannot change until the step, and those that it overtakes, are finished.
func (step *Step) tied() sets.Set[model.Name] {
	names := sets.New[model.Name]()
	for open := step; open != nil; open = open.overtakes {
		for _, c := range open.Changes {
			names.Insert(c.Name)
			names.Insert(step.state.heirs(c.Name, c.New).UnsortedList()...)
		}
	}
	return names
}

// yieldsTo reports whether a turn should go before the rest of the step. One of the two has to wait for the other, and
// that wait is shorter if the one with less to write goes first.
//
// A stream of such turns must not keep a step from ending. So once they and their own overtakers are [maxLead] ahead
// of it, the step has to catch up before the next.
func (step *Step) yieldsTo(turn bundle) bool {
	return step.yielded <= step.written+maxLead && turn.cost <= step.size()-step.written
}

// pass has a turn written in the middle of the step.
func (step *Step) pass(turn bundle, commit func(*Step) error) error {
	s := step.state
	if !step.overtaken {
		s.chains = step.interimChains() // the first part has written them
		step.overtaken = true
	}

	step.holdFeatures(+1)
	small := s.prepare(turn.names) // without a call of begin, which would free the large step's ids
	err := commit(small)
	step.holdFeatures(-1)
	step.yielded += small.yielded

	// The small step may have changed which features are in use once the large one is finished.
	step.chains = buildChains(step.settings, s.uses.features.after(step.uses.features))

	// Meanwhile the kernel has rules for a step that is not finished. Should it fail, the next must not keep them.
	s.chainsInDoubt = true
	return err
}

// holdFeatures counts the step's new users of features as installed if sign is +1, and takes that back if it is -1.
func (step *Step) holdFeatures(sign int32) {
	for f, n := range step.uses.features {
		if n > 0 {
			step.state.uses.features.add(f, sign*n)
		}
	}
}
