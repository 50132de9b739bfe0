package proxier

import (
	"errors"
	"slices"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/nft"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// inheritAffinity copies session affinity records into our maps, so that clients keep their pods. The records come
// from kube-proxy, from the table of another mode or version, and from the maps of stored format 1 (see
// docs/architecture.md).
//
// It acts only for the first load into a table, which calls it twice. The call before the new rules serve keeps
// clients from moving. The call after picks up the records that the old rules wrote in between.
func (p *Proxier) inheritAffinity(step *ruleset.Step) {
	settings := p.loop.planner.Settings()
	if p.loop.table == settings.Table() {
		return
	}
	var records []rule.Record
	err := p.kernel.AddrRecords(ruleset.Format1MapPrefix, func(old nft.AddrRecord) {
		if r, ok := ruleset.RecordOfFormat1(old.Set, old.Key, old.Value, old.Left); ok {
			records = append(records, r)
		}
	})
	other := rule.SharedTable
	if settings.Table() == other {
		other = rule.OwnTable
	}
	for _, family := range model.FamiliesIn(settings.Families) {
		for _, set := range ruleset.ClientMaps(family) {
			err = errors.Join(err, p.kernel.Elements(rule.Table{Name: other, Family: family}, set, func(e rule.Element) {
				records = append(records, rule.Record{Object: e, Family: family})
			}))
		}
	}
	if p.inheritedAffinity != nil {
		records = append(records, step.Inherit(p.inheritedAffinity())...)
	}
	records = slices.DeleteFunc(records, func(r rule.Record) bool { return !settings.Families[r.Family] })
	if err := errors.Join(err, p.kernel.AddRecords(settings.Table(), records)); err != nil {
		klog.ErrorS(err, "Cannot take over all affinity records, so some clients may get another endpoint")
	}
}
