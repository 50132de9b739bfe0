package ruleset

import (
	"iter"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Expectation is an element that the kernel must hold or, with Absent, a key
// that it must not.
type Expectation struct {
	rule.Element
	Family model.Family
	Absent bool
}

// Expectations lists what the kernel's sets must say if p is installed. It
// covers the frontends that keep accepts, and the elements that p shares.
func (p *ServiceRules) Expectations(keep func(*FrontendRules) bool) iter.Seq[Expectation] {
	return func(yield func(Expectation) bool) {
		for i := range p.Frontends {
			if !keep(&p.Frontends[i]) {
				continue
			}
			for _, e := range p.Frontends[i].expectations() {
				if !yield(e) {
					return
				}
			}
		}
		shared := newUses()
		shared.add(p, 1)
		for e := range shared.elements {
			if c := e.change(); !yield(Expectation{Element: c.Object, Family: c.Family}) {
				return
			}
		}
	}
}

func (r *FrontendRules) expectations() (list []Expectation) {
	f, memberships := r.Key(), r.memberships(nil)
	for _, set := range allSets(f.Family()) {
		if slices.Equal(set.Key, frontendKey) && !slices.ContainsFunc(memberships, func(e rule.Element) bool { return e.Set == set }) {
			list = append(list, Expectation{rule.Element{Set: set, Frontend: f}, f.Family(), true})
		}
	}
	for _, role := range poolRoles {
		pastTheEnd := rule.Element{Set: pools[role].backendsOf(f.IsNodePort()), Frontend: f, Number: uint32(r.slots(role).len())}
		list = append(list, Expectation{pastTheEnd, f.Family(), true})
	}
	w := writer{yield: func(d *rule.Delta) bool {
		for _, c := range d.Add {
			list = append(list, Expectation{Element: c.Object, Family: c.Family})
		}
		return true
	}}
	w.frontend(f, nil, r)
	w.endPartAt(0)
	return list
}
