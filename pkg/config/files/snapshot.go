package files

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Snapshot is the objects of a set of manifests at one time. It never changes.
type Snapshot struct {
	// Warnings name what was read but is not used, each with its place.
	Warnings []string

	paths   []string
	files   map[string]*file
	objects map[key]*object
}

func (s *Snapshot) add(f *file) error {
	s.files[f.path] = f
	s.Warnings = append(s.Warnings, f.warnings...)
	if f.empty {
		s.Warnings = append(s.Warnings, f.path+": the file is empty")
	}
	for i := range f.objects {
		o := &f.objects[i]
		if first := s.objects[o.key]; first == nil {
			s.objects[o.key] = o
		} else if !o.equal(first) {
			return fmt.Errorf("%s: %s differs from the one at %s: remove or rename one of them", o.at, o.key, first.at)
		}
	}
	return nil
}

// warnOfEndpoints warns of each Endpoints object whose Service has no EndpointSlice. A cluster would mirror it into a
// slice, but nothing does that for manifests.
func (s *Snapshot) warnOfEndpoints() {
	unsliced := map[model.Name]*object{}
	for _, o := range s.objects {
		if o.kind == endpointsKind {
			unsliced[o.name] = o
		}
	}
	for _, o := range s.objects {
		if o.Slice != nil {
			delete(unsliced, model.Name{Namespace: o.name.Namespace, Name: o.Slice.Service})
		}
	}
	for _, name := range slices.SortedFunc(maps.Keys(unsliced), model.Name.Compare) {
		o := unsliced[name]
		s.Warnings = append(s.Warnings, fmt.Sprintf("%s: %s is not read: write an EndpointSlice in its place", o.at, o.key))
	}
}

// Deliver tells h everything, and that it is synced. Of the Nodes, it tells only the named one.
func (s *Snapshot) Deliver(h config.Handler, nodeName string) {
	s.deliverChanges(new(Snapshot), h, nodeName)
	for _, resource := range model.RequiredResources {
		h.OnSynced(resource)
	}
}

// Node returns any Node, or nil if there is none of that name.
func (s *Snapshot) Node(name string) *model.Node {
	if o := s.objects[key{nodeKind, model.Name{Name: name}}]; o != nil {
		return o.Node
	}
	return nil
}

// Nodes returns all Nodes.
func (s *Snapshot) Nodes() (nodes []*model.Node) {
	for _, o := range s.objects {
		if o.Node != nil {
			nodes = append(nodes, o.Node)
		}
	}
	return nodes
}

// Describe returns the pod, node and zone of a Service's endpoints.
func (s *Snapshot) Describe(service model.Name) map[netip.Addr]model.EndpointInfo {
	infos := map[netip.Addr]model.EndpointInfo{}
	for _, o := range s.objects {
		if o.Slice != nil && o.name.Namespace == service.Namespace && o.Slice.Service == service.Name {
			maps.Copy(infos, o.infos)
		}
	}
	return infos
}

// deliverChanges tells h, in one batch, how s differs from old.
func (s *Snapshot) deliverChanges(old *Snapshot, h config.Handler, nodeName string) {
	deliver := func(o config.Object) {
		if o.Resource != model.Nodes || o.Name.Name == nodeName {
			o.Deliver(h)
		}
	}
	h.Batch(func() {
		for _, o := range s.missing(old) {
			deliver(config.Object{Resource: o.Resource, Name: o.Name})
		}
		for _, o := range s.objects {
			if !o.equal(old.objects[o.key]) {
				deliver(o.Object)
			}
		}
	})
}

// keepEmptied keeps the objects of old whose files have become empty, and returns an error if there are any. A failed
// "kubectl get > file" leaves an empty file, and that must not delete every Service.
func (s *Snapshot) keepEmptied(old *Snapshot) error {
	var paths []string
	for _, o := range s.missing(old) {
		if f := s.files[o.at.path]; f != nil && f.empty {
			s.objects[o.key] = o
			paths = append(paths, f.path)
		}
	}
	if paths == nil {
		return nil
	}
	return fmt.Errorf("%s: the file is empty, so its last objects stay; to remove them, write {kind: List, items: []} to it",
		slices.Min(paths))
}

// missing returns the objects of old that s lacks.
func (s *Snapshot) missing(old *Snapshot) []*object {
	var gone []*object
	for id, o := range old.objects {
		if s.objects[id] == nil {
			gone = append(gone, o)
		}
	}
	return gone
}
