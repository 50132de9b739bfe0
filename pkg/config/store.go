package config

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// converted is an object in its compact form, on its way to the handler. It is a
// runtime.Object, so that a list can hold it in place of the API object.
type converted struct {
	name    model.Name
	deliver func()
}

func (*converted) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (c *converted) DeepCopyObject() runtime.Object { return c } // it never changes

// store is a reflector's store that passes objects on to the handler. It keeps only
// their names, to tell which ones a new list lacks.
type store struct {
	resource
	handler Handler
	names   map[model.Name]struct{} // nil until the first list
	// replaced follows each list.
	replaced func()
}

var _ cache.TransformingStore = (*store)(nil)

// Transformer converts the objects of a streaming list, which the reflector
// collects until the list is whole.
func (s *store) Transformer() cache.TransformFunc {
	return func(object any) (any, error) { return s.convert(object), nil }
}

// Replace delivers a whole list of converted objects.
func (s *store) Replace(items []any, _ string) error {
	names := make(map[model.Name]struct{}, len(items))
	InBatch(s.handler, func() {
		for _, item := range items {
			c := item.(*converted)
			names[c.name] = struct{}{}
			c.deliver()
		}
		for name := range s.names {
			if _, ok := names[name]; !ok {
				s.remove(name)
			}
		}
		call(s.changed)
	})
	if s.names == nil {
		call(s.synced)
	}
	s.names = names
	call(s.replaced)
	return nil
}

func (s *store) Add(object any) error { return s.Update(object) }

func (s *store) Update(object any) error {
	c := s.convert(object)
	c.deliver()
	s.names[c.name] = struct{}{}
	call(s.changed)
	return nil
}

func (s *store) Delete(object any) error {
	name := s.convert(object).name
	s.remove(name)
	delete(s.names, name)
	call(s.changed)
	return nil
}

func (*store) Resync() error { return nil }

func call(optional func()) {
	if optional != nil {
		optional()
	}
}
