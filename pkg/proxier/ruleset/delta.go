package ruleset

import (
	"iter"
	"net/netip"
	"reflect"
	"slices"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

type (
	chainChange   = rule.Change[*rule.Chain]
	setChange     = rule.Change[*rule.Set]
	elementChange = rule.Change[rule.Element]
)

// partSize is about the number of elements in one part, which is one nftables transaction. The kernel holds a lock
// during a transaction, which stalls other programs' writes, and this size keeps that to a few milliseconds.
//
// Once a part has this size, it ends before the next pool or frontend. It ends within a pool or a frontend only if it
// grows to twice this size.
const partSize = 2048

// NeedsLoad reports whether the step moves the rules to another table, or adds or removes an IP family. [Step.Deltas]
// cannot do that, so the caller must load [Step.Everything].
func (step *Step) NeedsLoad() bool {
	before := step.state.installedSettings
	return before.Table() != step.settings.Table() || before.Families != step.settings.Families
}

// Deltas yields what the step changes, one part at a time. Each part is one transaction, and its memory is reused for
// the next.
//
// A large change takes many parts, and packets arrive between any two of them. So an element is added before anything
// leads to it, and is deleted only when nothing leads to it any more. The order is:
//
//  1. The rules for features that no Service had before, such as source hashing.
//  2. Affinity timeouts, so that the first client of a new frontend gets the right one.
//  3. The new and changed elements of pools.
//  4. The frontends. Each one switches from its old pool to its new one within a single part.
//  5. The deletion of the pools and slots that the frontends have left.
//  6. The set of ClusterIPs. The rules reject traffic to a ClusterIP's unused ports, so a new one must not be listed
//     before its frontends are there.
//  7. The node's own sets, and last the deletion of the rules that no Service needs any more.
//
// For example, a pool has the slots [a b c d], and the pod b goes. Step 3 writes d to slot 1, step 4 has the
// frontends draw from three slots, and step 5 deletes slot 3. No draw finds an empty slot at any time.
//
// A small change does all of this in one part. Ranging over Deltas again gives parts with the same elements, on which
// [Step.Undo] relies.
func (step *Step) Deltas() iter.Seq[*rule.Delta] {
	return func(yield func(*rule.Delta) bool) {
		s := step.state
		chains := s.chains
		put := func(d *rule.Delta, next []chainChange) {
			d.PutChains, d.DeleteChains = changedChains(chains, next)
			chains = next
		}
		// Until the last part, the kernel has elements of both versions, and so needs the rules of both.
		interim := sync.OnceValue(step.interimChains)
		w := writer{yield: func(d *rule.Delta) bool {
			put(d, interim())
			step.written += d.Elements()
			return yield(d)
		}}
		step.midway = true
		// A packet that is inside the chains during a commit goes on with the old rules, but finds the new elements.
		// Suppose that the first hashed Service came in one transaction with the rules for hashing. Such a packet
		// would find the Service but no rule to translate it. Conntrack would record that, and the client's
		// retransmissions would stay untranslated too. So new rules get a transaction of their own, before any
		// element.
		if step.addsFeatures {
			w.endPartAt(0)
		}

		step.sharedElements(&w, timeouts)
		w.services(step.Changes)
		// What follows is worked out from all Services' rules, so no other step may change those any more.
		step.midway = false
		step.sharedElements(&w, clusterIPs)
		step.nodeElements(&w)
		if step.overtaken {
			chains = s.chains // as the last step that passed has left them
		}
		put(&w.Delta, step.chains)
		if !w.stopped && !w.Empty() {
			yield(&w.Delta)
		}
	}
}

// interimChains returns chains with the rules for the features that are in use either before or after the step.
func (step *Step) interimChains() []chainChange {
	features := step.state.uses.features
	if !step.changesFeatures() {
		return step.chains
	}
	return buildChains(step.settings, append(features.after(nil), features.after(step.uses.features)...))
}

// withUnknownRules gives each chain a dummy rule that no real chain has. [changedChains] then finds that all of them
// differ, and has each one written again or deleted.
func withUnknownRules(chains []chainChange) []chainChange {
	for i, c := range chains {
		chains[i].Object = &rule.Chain{Name: c.Object.Name, Hook: c.Object.Hook, Rules: []rule.Rule{nil}}
	}
	return chains
}

// changedChains returns the chains of after that are new or have other rules, and those of before that after lacks.
func changedChains(before, after []chainChange) (changed, gone []chainChange) {
	// Most steps keep the very same slice, which saves comparing the rules.
	if len(before) > 0 && &before[0] == &after[0] {
		return nil, nil
	}
	type key struct {
		family model.Family
		name   string
	}
	old := map[key]*rule.Chain{}
	for _, c := range before {
		old[key{c.Family, c.Object.Name}] = c.Object
	}
	for _, c := range after {
		k := key{c.Family, c.Object.Name}
		if !reflect.DeepEqual(c.Object, old[k]) {
			changed = append(changed, c)
		}
		delete(old, k)
	}
	for _, c := range before {
		if k := (key{c.Family, c.Object.Name}); old[k] != nil {
			gone = append(gone, chainChange{Object: &rule.Chain{Name: k.name, Hook: c.Object.Hook}, Family: c.Family})
			delete(old, k)
		}
	}
	return changed, gone
}

// services writes the changes of the Services' own elements, which are steps 3 to 5 of [Step.Deltas].
func (w *writer) services(changes []Change) {
	for _, c := range changes {
		w.pools(c.Old, c.New, true)
	}
	w.frontends(changes)
	for _, c := range changes {
		w.pools(c.Old, c.New, false)
	}
}

// frontends writes the frontends that change.
//
// A frontend can pass from one Service to another within a step. It is then written as one change, from the old
// owner's elements to the new owner's, so that it is never missing. To that end, the frontends that Services give up
// are collected first, and those that nobody has taken are deleted at the end.
func (w *writer) frontends(changes []Change) {
	released := map[model.Frontend]*FrontendRules{}
	var order []model.Frontend
	for _, c := range changes {
		c.Frontends(func(f model.Frontend, before, after *FrontendRules) {
			if after == nil {
				released[f] = before
				order = append(order, f)
			}
		})
	}
	for _, c := range changes {
		c.Frontends(func(f model.Frontend, before, after *FrontendRules) {
			if after == nil {
				return
			}
			w.endPartAt(partSize)
			if previous := released[f]; previous != nil {
				before = previous
				delete(released, f)
			}
			w.frontend(f, before, after)
		})
	}
	for _, f := range order {
		w.endPartAt(partSize)
		w.frontend(f, released[f], nil)
	}
}

// sharedElements writes those elements of one set that get their first user, or lose their last.
func (step *Step) sharedElements(w *writer, set *rule.Set) {
	added, removed := step.state.uses.elements.transitions(step.uses.elements)
	write := func(list []sharedElement, to *[]elementChange) {
		// The list comes from a map, and Undo needs the same parts each time.
		slices.SortFunc(list, sharedElement.compare)
		for _, e := range list {
			if c := e.change(); c.Object.Set == set {
				w.endPartAt(partSize)
				*to = append(*to, c)
			}
		}
	}
	write(added, &w.Add)
	write(removed, &w.Delete)
}

// Everything yields the whole ruleset as it is after the step, for a load into empty sets. The first part has all
// sets and chains, and the others have elements. Their order does not matter, as no packet meets them before the load
// is complete. The memory of a part is reused for the next.
func (step *Step) Everything() iter.Seq[*rule.Delta] {
	return func(yield func(*rule.Delta) bool) {
		all := step.services()
		skeleton := rule.Delta{Table: step.settings.Table(), PutChains: step.chains}
		w := writer{yield: yield}
		for _, family := range model.FamiliesIn(step.settings.Families) {
			for _, set := range allSets(family) {
				skeleton.AddSets = append(skeleton.AddSets, setChange{Object: set, Family: family})
			}
			for _, e := range fixedElements(family) {
				w.Add = append(w.Add, elementChange{Object: e, Family: family})
			}
		}
		if !yield(&skeleton) {
			return
		}
		w.replaceList(nil, step.settings.elements())
		for _, p := range all {
			w.replaceList(nil, p.healthElements())
			w.pools(nil, p, true)
			for i := range p.Frontends {
				w.endPartAt(partSize)
				w.frontend(p.Frontends[i].Key(), nil, &p.Frontends[i])
			}
		}
		shared := step.state.uses.elements.after(step.uses.elements)
		slices.SortFunc(shared, sharedElement.compare)
		for _, e := range shared {
			w.endPartAt(partSize)
			w.Add = append(w.Add, e.change())
		}
		w.endPartAt(0)
	}
}

// Whole returns all parts of [Step.Everything] in one, for printing.
func (step *Step) Whole() *rule.Delta {
	all := &rule.Delta{Table: step.settings.Table()}
	for part := range step.Everything() {
		all.AddSets = append(all.AddSets, part.AddSets...)
		all.PutChains = append(all.PutChains, part.PutChains...)
		all.Add = append(all.Add, part.Add...)
	}
	return all
}

// services returns the rules of every Service as they are after the step.
func (step *Step) services() []*ServiceRules {
	s := step.state
	all := make([]*ServiceRules, 0, max(len(s.installed), len(step.Changes)))
	for _, c := range step.Changes {
		if c.New != nil {
			all = append(all, c.New)
		}
	}
	byName := func(c Change, name model.Name) int { return c.Name.Compare(name) }
	for name, p := range s.installed {
		if _, changed := slices.BinarySearchFunc(step.Changes, name, byName); !changed {
			all = append(all, p)
		}
	}
	return all
}

// writer collects the elements to add and delete, and yields them in parts.
type writer struct {
	rule.Delta
	yield   func(*rule.Delta) bool
	stopped bool // the consumer wants no more parts

	oldMemberships, newMemberships []rule.Element // scratch
}

// endPartAt yields the current part if it has at least that many elements, and starts the next. A call marks a point
// at which it is safe for packets to meet the change half done.
func (w *writer) endPartAt(elements int) {
	if w.Elements() >= elements {
		if !w.stopped {
			w.stopped = !w.yield(&w.Delta)
		}
		w.Delta = rule.Delta{Delete: w.Delete[:0], Add: w.Add[:0]}
	}
}

// elementDiff is one of the two passes that turn the old version of a pool or a frontend into the new. The adding
// pass walks the elements of the new version, and the deleting pass those of the old. In either pass, "own" is the
// version that is walked, and "other" the one that it is compared with:
//
//	the other version has      adding pass                 deleting pass
//	no such key                adds the element            deletes the element
//	the key, another value     replaces the old element    does nothing
//	the very same element      does nothing                does nothing
//
// Between the passes the kernel has the keys of both versions, so that is when frontends switch over.
type elementDiff struct {
	*writer
	family model.Family
	adding bool
}

// write takes an element whose key the other version lacks. The adding pass adds it, and the deleting pass deletes
// it.
func (d elementDiff) write(e rule.Element) {
	c := elementChange{Object: e, Family: d.family}
	if d.adding {
		d.Add = append(d.Add, c)
	} else {
		d.Delete = append(d.Delete, c)
	}
}

// replace takes a key that the two versions map to different values. The adding pass deletes the old element and adds
// the new one, in the same part. That leaves nothing for the deleting pass to do.
func (d elementDiff) replace(other, own rule.Element) {
	if d.adding {
		d.Delete = append(d.Delete, elementChange{Object: other, Family: d.family})
		d.write(own)
	}
}

// onlyPort returns the target of an element that maps to a port and no address.
func onlyPort(port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.Addr{}, port) }

// frontend writes the change of one frontend. before is nil for a new frontend and after for a deleted one, and the
// two may belong to different Services.
//
// A frontend can have thousands of source ranges and affinity tokens, which may take several parts. So the new ones
// are added first. Then its few other elements, the memberships, all change within one part. Then the old ranges and
// tokens are deleted.
func (w *writer) frontend(f model.Frontend, before, after *FrontendRules) {
	if w.stopped {
		return
	}
	deleting, adding := elementDiff{w, f.Family(), false}, elementDiff{w, f.Family(), true}
	adding.ranges(after, before)
	var coming, going [len(poolRoles)]memberTokens
	for _, role := range poolRoles {
		oldPool, newPool := before.stickyBackends(role), after.stickyBackends(role)
		coming[role], going[role] = tokensOnlyIn(newPool, oldPool), tokensOnlyIn(oldPool, newPool)
		adding.tokens(f, role, coming[role], going[role])
	}

	w.oldMemberships = before.memberships(w.oldMemberships[:0])
	w.newMemberships = after.memberships(w.newMemberships[:0])
	// An element with a counter is written anew if the frontend passes to another Service, which resets the counter.
	stays := func(e rule.Element, others []rule.Element) bool {
		return slices.Contains(others, e) && (!e.Set.Counters || before.Service() == after.Service())
	}
	for _, e := range w.oldMemberships {
		if !stays(e, w.newMemberships) {
			deleting.write(e)
		}
	}
	for _, e := range w.newMemberships {
		if !stays(e, w.oldMemberships) {
			adding.write(e)
		}
	}

	deleting.ranges(before, after)
	for _, role := range poolRoles {
		deleting.tokens(f, role, going[role], coming[role])
	}
}

// ranges writes the source ranges that own admits and other does not.
func (d elementDiff) ranges(own, other *FrontendRules) {
	for _, r := range own.ranges() {
		if _, found := slices.BinarySearchFunc(other.ranges(), r, netip.Prefix.Compare); !found {
			d.endPartAt(2 * partSize)
			d.write(rule.Element{Set: Allowed, Frontend: own.Key(), Range: r})
		}
	}
}

// tokens writes the affinity tokens of the endpoints that only the own version has. An endpoint that comes can have the
// same token as one that goes, since a token is a hash.
func (d elementDiff) tokens(f model.Frontend, role poolRole, own, other memberTokens) {
	next := 0 // the first of the other's tokens that is not below the own one
	for i := range own.sorted {
		d.endPartAt(2 * partSize)
		e := rule.Element{Set: tokenMaps[role], Frontend: f, Token: own.token(i), Target: own.target(i)}
		for next < len(other.sorted) && other.token(next) < e.Token {
			next++
		}
		if next == len(other.sorted) || other.token(next) != e.Token {
			d.write(e)
			continue
		}
		old := e
		old.Target = other.target(next)
		d.replace(old, e)
	}
}
