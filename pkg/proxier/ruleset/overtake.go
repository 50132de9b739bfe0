package ruleset

import (
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// One Service's change is never spread over turns, and the largest take seconds to write. So between two parts of
// such a step, the loop lets small changes overtake it. They form a step of their own, which is written and finished
// while the large one waits.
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

// CanBeOvertaken reports whether [Step.LetPass] may be called, after the part that [Step.Deltas] has just yielded.
func (step *Step) CanBeOvertaken() bool { return step.midway && !step.overtaking }

// LetPass calls commit with a turn's worth of the smallest waiting changes, if there are any. commit must write and
// finish that step, or fail. The settings must be those with which the large step was prepared.
func (step *Step) LetPass(commit func(small *Step) error) error {
	s := step.state
	names := step.overtakers()
	if len(names) == 0 {
		return nil
	}
	if !step.overtaken {
		s.chains = step.interimChains() // the first part has written them
		step.overtaken = true
	}

	step.holdFeatures(+1)
	small := s.prepare(names) // without a call of begin, which would free the large step's ids
	small.overtaking = true
	err := commit(small)
	step.holdFeatures(-1)

	// The small step may have changed which features are in use once the large one is finished.
	step.chains = buildChains(step.settings, s.uses.features.after(step.uses.features))

	// Meanwhile the kernel has rules for a step that is not finished. Should it fail, the next must not keep them.
	s.chainsInDoubt = true
	return err
}

// overtakers returns the Services that may pass the step, as many of the smallest as fit in a turn.
func (step *Step) overtakers() []model.Name {
	s := step.state
	s.settle()
	tiedToStep := sets.New[model.Name]()
	for _, c := range step.Changes {
		tiedToStep.Insert(c.Name)
		tiedToStep.Insert(s.heirs(c.Name, c.New)...)
	}
	exchanging := sets.New(s.exchanging()...)
	names := s.fitting(s.smallestFirst(tiedToStep.Union(exchanging)))

	// The Services that exchange frontends pass all together, or not at all.
	together := exchanging.UnsortedList()
	if !tiedToStep.HasAny(together...) && len(s.fitting(together)) == len(together) {
		names = append(names, together...)
	}
	return names
}

// holdFeatures counts the step's new users of features as installed if sign is +1, and takes that back if it is -1.
func (step *Step) holdFeatures(sign int32) {
	for f, n := range step.uses.features {
		if n > 0 {
			step.state.uses.features.add(f, sign*n)
		}
	}
}
