package ruleset

import (
	"cmp"
	"net/netip"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// sharedElement is an element that several frontends may need at once, so that its users have to be counted. If
// seconds is zero, it is the ClusterIP addr. Otherwise it is the affinity timeout of a sticky id, and addr only gives
// the family.
type sharedElement struct {
	addr        netip.Addr
	id, seconds uint32
}

func (e sharedElement) change() elementChange {
	element := rule.Element{Set: clusterIPs, Frontend: model.Frontend{Addr: e.addr}}
	if e.seconds != 0 {
		element = rule.Element{Set: timeouts, ID: e.id, Number: e.seconds}
	}
	return elementChange{Object: element, Family: model.FamilyOf(e.addr)}
}

func (e sharedElement) compare(o sharedElement) int {
	return cmp.Or(e.addr.Compare(o.addr), cmp.Compare(e.id, o.id), cmp.Compare(e.seconds, o.seconds))
}

// uses counts the users of shared elements and of features. The [State] has the totals, and a [Step] the differences.
type uses struct {
	elements counts[sharedElement]
	features counts[feature]
}

func newUses() uses { return uses{counts[sharedElement]{}, counts[feature]{}} }

// add counts what a Service uses: n is 1 for rules that come, and -1 for rules that go.
func (u uses) add(p *ServiceRules, n int32) {
	for _, pool := range p.allPools() {
		u.addPool(pool, n)
	}
	var counted *plan.Sources // all ports of a family share one, which is counted once
	for i := range p.frontends() {
		r := &p.Frontends[i]
		family := r.Family()
		if r.Kind == plan.ClusterIP {
			u.elements.add(sharedElement{addr: r.Addr}, n)
		}
		if p.Plan.Counted {
			u.features.add(feature{family: family, kind: counting}, n)
		}
		for _, id := range r.recordedIDs() {
			seconds := int(r.Affinity().Seconds())
			u.elements.add(sharedElement{family.Unspecified(), id, uint32(seconds)}, n)
			u.features.add(feature{family, affinityTimeout, seconds, id % timeoutGroups}, n)
		}
		if r.IsNodePort() && r.Affinity() > 0 {
			u.features.add(feature{family: family, kind: stickyNodePort}, n)
		}
		if r.isLocalNodePort() {
			u.features.add(feature{family: family, kind: localNodePort}, n)
		}
		if sources := r.Sources(); sources != nil && sources != counted {
			counted = sources
			u.features.add(feature{family: family, kind: restricting}, n)
			for _, prefix := range sources.Allowed {
				u.features.add(feature{family: family, kind: rangeLength, n: prefix.Bits()}, n)
			}
		}
	}
}

// addPool counts the rules that a pool needs. Those for plain tables are always there.
func (u uses) addPool(p *pool, n int32) {
	if forks := p.forks(); forks != nil {
		u.features.add(feature{family: p.family(), kind: forking, n: depth(forks)}, n)
	}
	if p.kind() == plainTable {
		return
	}
	size := feature{family: p.family(), kind: tableFeatures[p.kind()], n: 1}
	if !p.hashed {
		u.features.add(size, n) // a packet whose draws all miss takes slot 0, as from a table of size 1
	}
	for number := range p.tableCount() {
		if slots := p.table(number).len(); slots > 0 {
			size.n = sizes[classOf(slots)]
			u.features.add(size, n)
		}
	}
}

// counts maps keys to their number of users, or to changes of that number. A key whose count is zero is deleted.
type counts[K comparable] map[K]int32

func (c counts[K]) add(key K, n int32) {
	n += c[key]
	if n == 0 {
		delete(c, key)
	} else {
		c[key] = n
	}
}

// plus returns c with changes applied. It may reuse either map.
func (c counts[K]) plus(changes counts[K]) counts[K] {
	if len(c) == 0 {
		return changes
	}
	for key, n := range changes {
		c.add(key, n)
	}
	return c
}

// transitions returns the keys that changes bring into and out of use.
func (c counts[K]) transitions(changes counts[K]) (added, removed []K) {
	for key, n := range changes {
		if c[key] == 0 {
			added = append(added, key)
		} else if c[key]+n == 0 {
			removed = append(removed, key)
		}
	}
	return added, removed
}

// after returns the keys that are in use once changes apply.
func (c counts[K]) after(changes counts[K]) []K {
	keys, _ := c.transitions(changes)
	for key, n := range c {
		if n+changes[key] > 0 {
			keys = append(keys, key)
		}
	}
	return keys
}
