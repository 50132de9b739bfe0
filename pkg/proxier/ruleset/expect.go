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

// Expectations lists what the kernel's sets must hold if p is installed, so that explain can check them. It covers
// the frontends that keep accepts, their pools, and p's ClusterIPs and affinity timeouts.
func (p *ServiceRules) Expectations(keep func(*FrontendRules) bool) iter.Seq[Expectation] {
	return func(yield func(Expectation) bool) {
		expected := map[*pool]bool{nil: true}
		for i := range p.Frontends {
			r := &p.Frontends[i]
			if !keep(r) {
				continue
			}
			list := r.expectations()
			for _, pool := range r.pools {
				if !expected[pool] {
					expected[pool] = true
					list = append(list, pool.expectations()...)
				}
			}
			for _, e := range list {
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
		isMember := slices.ContainsFunc(memberships, func(e rule.Element) bool { return e.Set == set })
		if slices.Equal(set.Key, frontendKey) && !isMember {
			list = append(list, Expectation{rule.Element{Set: set, Frontend: f}, f.Family(), true})
		}
	}
	return append(list, additions(func(w *writer) { w.frontend(f, nil, r) })...)
}

func (p *pool) expectations() (list []Expectation) {
	for number := range p.tableCount() {
		pastTheEnd := rule.Element{
			Set: tableMaps[p.kind()], ID: uint32(p.tableID(number)), Frontend: model.Frontend{Protocol: p.protocol},
			Number: uint32(p.table(number).len()),
		}
		list = append(list, Expectation{pastTheEnd, p.family(), true})
	}
	return append(list, additions(func(w *writer) { w.pool(p, nil, true) })...)
}

// additions lists the elements that write adds.
func additions(write func(*writer)) (list []Expectation) {
	w := writer{yield: func(d *rule.Delta) bool {
		for _, c := range d.Add {
			list = append(list, Expectation{Element: c.Object, Family: c.Family})
		}
		return true
	}}
	write(&w)
	w.endPartAt(0)
	return list
}
