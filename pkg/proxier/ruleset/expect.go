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
// covers the routes that keep accepts, and the elements that p shares.
func (p *Program) Expectations(keep func(*Route) bool) iter.Seq[Expectation] {
	return func(yield func(Expectation) bool) {
		for i := range p.Routes {
			if !keep(&p.Routes[i]) {
				continue
			}
			for _, e := range p.Routes[i].expectations() {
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

func (r *Route) expectations() (list []Expectation) {
	f, flags := r.Frontend.Frontend, r.flags(nil)
	for _, set := range allSets(f.Family()) {
		if slices.Equal(set.Key, frontendKey) && !slices.ContainsFunc(flags, func(e rule.Element) bool { return e.Set == set }) {
			list = append(list, Expectation{rule.Element{Set: set, Frontend: f}, f.Family(), true})
		}
	}
	for _, d := range sides {
		pastTheEnd := rule.Element{Set: pools[d].backendsOf(f.IsNodePort()), Frontend: f, Number: uint32(r.slots(d).len())}
		list = append(list, Expectation{pastTheEnd, f.Family(), true})
	}
	w := writer{yield: func(d *rule.Delta) bool {
		for _, c := range d.Add {
			list = append(list, Expectation{Element: c.Object, Family: c.Family})
		}
		return true
	}}
	w.route(f, nil, r)
	w.endPartAt(0)
	return list
}
