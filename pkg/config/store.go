package config

import (
	"k8s.io/client-go/tools/cache"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// store is a reflector's store that passes objects on to the handler. It keeps only their names, so that after a new
// list it can report as deleted the objects that the list lacks.
type store struct {
	resource
	handler Handler
	names   map[model.Name]struct{} // nil until the first list
	// replaced is called after each list has been delivered.
	replaced func()
}

var _ cache.TransformingStore = (*store)(nil)

// Transformer converts each object of a streaming list as it arrives. The reflector holds them all until the list is
// complete, and the API objects would take far more memory.
func (s *store) Transformer() cache.TransformFunc {
	return func(object any) (any, error) { return s.convert(object), nil }
}

// Replace delivers a whole list of converted objects.
func (s *store) Replace(items []any, _ string) error {
	names := make(map[model.Name]struct{}, len(items))
	s.handler.Batch(func() {
		for _, item := range items {
			o := item.(*Object)
			names[o.Name] = struct{}{}
			o.Deliver(s.handler)
		}
		for name := range s.names {
			if _, ok := names[name]; !ok {
				s.remove(name)
			}
		}
	})
	if s.names == nil {
		s.handler.OnSynced(s.name)
	}
	s.names = names
	s.replaced()
	return nil
}

func (s *store) Add(object any) error { return s.Update(object) }

func (s *store) Update(object any) error {
	o := s.convert(object)
	o.Deliver(s.handler)
	s.names[o.Name] = struct{}{}
	return nil
}

func (s *store) Delete(object any) error {
	s.remove(s.convert(object).Name)
	return nil
}

func (s *store) remove(name model.Name) {
	(&Object{Resource: s.name, Name: name}).Deliver(s.handler)
	delete(s.names, name)
}

func (*store) Resync() error { return nil }
