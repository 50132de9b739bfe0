package doctor

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Refusal is a feature whose rules the kernel does not take.
type Refusal struct {
	Feature string
	// Essential is set if no Service works without it.
	Essential bool
	Modules   string
	Err       error
}

// tryFeatures offers the kernel a rule for each module, in transactions that try
// never commits. The daemon does the same when a load fails.
func tryFeatures(try func(*rule.Delta) error, families model.PerFamily[bool]) (refusals []Refusal) {
	for _, family := range model.FamiliesIn(families) {
		for _, module := range ruleset.Modules(family) {
			if slices.ContainsFunc(refusals, func(r Refusal) bool { return r.Modules == module.Name }) {
				continue
			}
			if err := try(module.Probe); err != nil {
				refusals = append(refusals, Refusal{module.Need.String(), module.Need == ruleset.ForFamily, module.Name, err})
			}
		}
	}
	return refusals
}
