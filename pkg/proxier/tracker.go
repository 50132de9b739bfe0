package proxier

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// maxTriggers bounds the triggers that are kept while syncs fail.
const maxTriggers = 1 << 16

// Objects is a Service, or nil, and the EndpointSlices that name it.
type Objects struct {
	Service *model.Service
	Slices  []*model.EndpointSlice // never modified in place
}

// trigger is an EndpointSlice's last-change-trigger-time annotation: when the pod or Service changed. The time from
// then until the commit is reported as the network programming latency.
type trigger struct {
	family model.Family
	at     time.Time
}

// Tracker holds the cluster's objects, and notes which Services have changed
// since the loop last looked. It implements [config.Handler].
type Tracker struct {
	metrics *metrics.Metrics
	started time.Time
	changed func()            // called when there is something to take
	onNode  func(*model.Node) // called at once, since health does not wait for a sync

	mu           sync.Mutex
	objects      map[model.Name]Objects
	slices       map[model.Name]*model.EndpointSlice // those in objects, by their own names
	node         *model.Node                         // the last one known, so that deleting it changes no rule
	serviceCIDRs map[string][]netip.Prefix

	synced   map[model.Resource]bool // the required resources that have been listed
	batches  int                     // how many calls of Batch are running
	mustWake bool                    // a call of changed has been put off
	dirty    map[model.Name]struct{}
	triggers []trigger
}

func newTracker(m *metrics.Metrics, changed func(), onNode func(*model.Node)) *Tracker {
	return &Tracker{
		metrics: m, started: time.Now(), changed: changed, onNode: onNode,
		objects: map[model.Name]Objects{}, slices: map[model.Name]*model.EndpointSlice{}, dirty: map[model.Name]struct{}{},
		serviceCIDRs: map[string][]netip.Prefix{}, synced: map[model.Resource]bool{},
	}
}

// edit runs change under the lock, and change reports whether it altered anything. If so, edit wakes the loop. While
// the tracker is not settled, the wake-up is put off until the edit that settles it.
func (t *Tracker) edit(change func() bool) {
	t.mu.Lock()
	changed := change()
	t.mustWake = t.mustWake || changed
	wake := t.mustWake && t.settled()
	t.mustWake = t.mustWake && !wake
	t.mu.Unlock()
	if wake {
		t.changed()
	}
}

// listed reports whether every required resource has been listed once.
func (t *Tracker) listed() bool { return len(t.synced) == len(model.RequiredResources) }

// settled reports whether the objects are complete: all are listed, and no batch is half delivered.
func (t *Tracker) settled() bool { return t.listed() && t.batches == 0 }

func (t *Tracker) store(name model.Name, o Objects) {
	t.dirty[name] = struct{}{}
	if o.Service == nil && len(o.Slices) == 0 {
		delete(t.objects, name)
	} else {
		t.objects[name] = o
	}
}

// OnServiceUpdate implements config.Handler.
func (t *Tracker) OnServiceUpdate(svc *model.Service) { t.setService(svc.Name, svc) }

// OnServiceDelete implements config.Handler.
func (t *Tracker) OnServiceDelete(name model.Name) { t.setService(name, nil) }

func (t *Tracker) setService(name model.Name, svc *model.Service) {
	t.metrics.ServiceChanged()
	t.edit(func() bool {
		o := t.objects[name]
		if reflect.DeepEqual(o.Service, svc) {
			return false
		}
		t.metrics.ServiceChangesPending.Inc()
		t.store(name, Objects{svc, o.Slices})
		return true
	})
}

// OnEndpointSliceUpdate implements config.Handler.
func (t *Tracker) OnEndpointSliceUpdate(s *model.EndpointSlice) {
	t.metrics.EndpointChanges.Inc()
	t.edit(func() bool {
		old := t.slices[s.Name]
		if reflect.DeepEqual(old, s) {
			return false
		}
		t.removeSlice(old)
		if s.Service == "" {
			return old != nil
		}
		owner := model.Name{Namespace: s.Name.Namespace, Name: s.Service}
		o := t.objects[owner]
		t.store(owner, Objects{o.Service, append(slices.Clip(o.Slices), s)})
		t.slices[s.Name] = s
		t.metrics.EndpointChangesPending.Inc()

		// Skip a trigger from before our start, or one that we have seen: its age is not our latency.
		at := time.Unix(0, s.Triggered)
		if at.After(t.started) && (old == nil || old.Triggered != s.Triggered) && len(t.triggers) < maxTriggers {
			t.triggers = append(t.triggers, trigger{s.Family, at})
		}
		return true
	})
}

// OnEndpointSliceDelete implements config.Handler.
func (t *Tracker) OnEndpointSliceDelete(name model.Name) {
	t.metrics.EndpointChanges.Inc()
	t.edit(func() bool {
		old := t.slices[name]
		if old != nil {
			t.removeSlice(old)
			t.metrics.EndpointChangesPending.Inc()
		}
		return old != nil
	})
}

func (t *Tracker) removeSlice(s *model.EndpointSlice) {
	if s == nil {
		return
	}
	owner := model.Name{Namespace: s.Name.Namespace, Name: s.Service}
	o := t.objects[owner]
	rest := slices.DeleteFunc(slices.Clone(o.Slices), func(other *model.EndpointSlice) bool { return other == s })
	t.store(owner, Objects{o.Service, rest})
	delete(t.slices, s.Name)
}

// OnNodeUpdate implements config.Handler.
func (t *Tracker) OnNodeUpdate(node *model.Node) {
	t.onNode(node)
	t.edit(func() bool {
		if node == nil || reflect.DeepEqual(t.node, node) {
			return false
		}
		t.node = node
		return true
	})
}

// OnServiceCIDRUpdate implements config.Handler.
func (t *Tracker) OnServiceCIDRUpdate(name string, ranges []netip.Prefix) {
	t.edit(func() bool {
		changed := !slices.Equal(t.serviceCIDRs[name], ranges)
		t.serviceCIDRs[name] = ranges
		if len(ranges) == 0 {
			delete(t.serviceCIDRs, name)
		}
		return changed
	})
}

// OnSynced implements config.Handler.
func (t *Tracker) OnSynced(resource model.Resource) {
	if slices.Contains(model.RequiredResources[:], resource) {
		t.edit(func() bool {
			t.synced[resource] = true
			return true
		})
	}
}

// Batch implements config.Handler.
func (t *Tracker) Batch(deliver func()) {
	t.countBatch(+1)
	defer t.countBatch(-1)
	deliver()
}

func (t *Tracker) countBatch(n int) {
	t.edit(func() bool {
		t.batches += n
		return false
	})
}

// Reset forgets all objects, before another source delivers its own. The rules stay as they are until that source has
// listed everything.
func (t *Tracker) Reset() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for name := range t.objects {
		t.dirty[name] = struct{}{}
	}
	clear(t.objects)
	clear(t.slices)
	clear(t.serviceCIDRs)
	clear(t.synced)
	t.node = nil
}

// replan marks Services as changed.
func (t *Tracker) replan(names []model.Name) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, name := range names {
		t.dirty[name] = struct{}{}
	}
}

// replanOutages marks as changed the Services with an endpoint on a node whose outage has begun, changed or ended.
func (t *Tracker) replanOutages(before, after *model.Outages) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.slices {
		if slices.ContainsFunc(s.Endpoints, func(e model.Endpoint) bool { return before.Of(&e) != after.Of(&e) }) {
			t.dirty[model.Name{Namespace: s.Name.Namespace, Name: s.Service}] = struct{}{}
		}
	}
}

// named is the objects under one name.
type named struct {
	name model.Name
	Objects
}

// take returns the Services that have changed since the last call. It first shows the Node and the ServiceCIDRs to
// replanAll, and returns all Services if that reports true. While the tracker is not settled it reports false, and
// the loop is woken once it is.
func (t *Tracker) take(replanAll func(*model.Node, []netip.Prefix) bool) (changed []named, triggers []trigger, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.settled() {
		t.mustWake = true
		return nil, nil, false
	}
	if replanAll(t.node, model.SortedPrefixes(slices.Collect(maps.Values(t.serviceCIDRs))...)) {
		for name := range t.objects {
			t.dirty[name] = struct{}{}
		}
	}
	changed = make([]named, 0, len(t.dirty))
	for name := range t.dirty {
		changed = append(changed, named{name, t.objects[name]})
	}
	triggers, t.triggers, t.dirty = t.triggers, nil, map[model.Name]struct{}{}
	t.metrics.ServiceChangesPending.Set(0)
	t.metrics.EndpointChangesPending.Set(0)
	return changed, triggers, true
}

// get returns the objects under a name, and whether they await a sync.
func (t *Tracker) get(name model.Name) (o Objects, pending bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, pending = t.dirty[name]
	return t.objects[name], pending
}

func (t *Tracker) ownNode() *model.Node {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.node
}

// progress returns how many Services await a sync, and whether all watches have synced.
func (t *Tracker) progress() (pending int, synced bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.dirty), t.listed()
}

// Slices returns all EndpointSlices that name a Service.
func (t *Tracker) Slices() []*model.EndpointSlice {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.slices))
}

// Objects returns a Service, or nil, and the EndpointSlices that name it.
func (t *Tracker) Objects(name model.Name) (*model.Service, []*model.EndpointSlice) {
	o, _ := t.get(name)
	return o.Service, o.Slices
}
