package lab

import (
	"encoding/json"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync"
)

// Store is where a proxy gets its objects: [Files], or an API server.
type Store interface {
	// Apply creates or replaces objects, their status included.
	Apply(objects ...Object)
	Delete(objects ...Object)
	// Flag returns the argument that points a proxy at the store.
	Flag() string
}

// Files is a Store for --from-files: one List, replaced atomically.
type Files struct {
	Path string

	t       TB
	draft   string
	mu      sync.Mutex
	objects map[string]json.RawMessage
}

// NewFiles returns a store that holds objects.
func NewFiles(t TB, objects ...Object) *Files {
	t.Helper()
	f := &Files{
		Path:    filepath.Join(t.TempDir(), "objects.json"),
		t:       t,
		draft:   filepath.Join(t.TempDir(), "draft"),
		objects: map[string]json.RawMessage{},
	}
	f.Apply(objects...)
	return f
}

// Flag implements Store.
func (f *Files) Flag() string { return "--from-files=" + f.Path }

// Apply implements Store.
func (f *Files) Apply(objects ...Object) {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, o := range objects {
		b, err := json.Marshal(o)
		Must(f.t, err)
		f.objects[keyOf(o)] = b
	}
	f.write()
}

// Delete implements Store.
func (f *Files) Delete(objects ...Object) {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, o := range objects {
		delete(f.objects, keyOf(o))
	}
	f.write()
}

func (f *Files) write() {
	f.t.Helper()
	list := []byte(`{"apiVersion":"v1","kind":"List","items":[`)
	for i, key := range slices.Sorted(maps.Keys(f.objects)) {
		if i > 0 {
			list = append(list, ",\n"...)
		}
		list = append(list, f.objects[key]...)
	}
	Must(f.t, os.WriteFile(f.draft, append(list, "]}\n"...), 0o644))
	Must(f.t, os.Rename(f.draft, f.Path))
}

func keyOf(o Object) string {
	return path.Join(o.GetObjectKind().GroupVersionKind().Kind, o.GetNamespace(), o.GetName())
}
