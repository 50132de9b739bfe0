// Package convert turns API objects into the compact values of package model.
// It is the only code that reads their fields, labels and annotations.
package convert

import (
	"cmp"
	"sync"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func nameOf(meta *metav1.ObjectMeta) model.Name {
	return model.Name{Namespace: intern(meta.Namespace), Name: meta.Name}
}

func parseProtocol(p v1.Protocol) (model.Protocol, bool) {
	return model.ParseProtocol(string(cmp.Or(p, v1.ProtocolTCP)))
}

func isPort(n int32) bool { return 0 < n && n < 1<<16 }

// maxShared is above the number of nodes and namespaces of a large cluster.
const maxShared = 1 << 14

// shared interns values that many objects repeat, such as node names, to save memory. It forgets all of them when it
// is full, so that the names of deleted nodes and namespaces do not pile up.
type shared[K comparable, V any] struct {
	mu     sync.Mutex
	values map[K]V
}

func (s *shared[K, V]) get(key K, build func() V) V {
	s.mu.Lock()
	defer s.mu.Unlock()
	v, ok := s.values[key]
	if !ok {
		if s.values == nil || len(s.values) == maxShared {
			s.values = map[K]V{}
		}
		v = build()
		s.values[key] = v
	}
	return v
}

var sharedStrings shared[string, string]

func intern(s string) string {
	if s == "" {
		return ""
	}
	return sharedStrings.get(s, func() string { return s })
}
