package doctor

import (
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Refusal is a module whose rules the kernel does not take.
type Refusal struct {
	ruleset.Module
	Err error
}

// tryFeatures offers the kernel a rule for each module, in transactions that try
// never commits. The daemon does the same when a load fails.
func tryFeatures(try func(*rule.Delta) error, families model.PerFamily[bool]) (refusals []Refusal) {
	for _, family := range model.FamiliesIn(families) {
		for _, module := range ruleset.Modules(family) {
			if slices.ContainsFunc(refusals, func(r Refusal) bool { return r.Name == module.Name }) {
				continue
			}
			if err := try(module.Probe); err != nil {
				refusals = append(refusals, Refusal{module, err})
			}
		}
	}
	return refusals
}
