package proxier

import (
	"maps"
	"slices"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Endpoints yields every endpoint of every slice, and holds no lock meanwhile.
func (t *Tracker) Endpoints(yield func(model.Endpoint) bool) {
	t.mu.Lock()
	all := slices.Collect(maps.Values(t.slices))
	t.mu.Unlock()
	for _, slice := range all {
		for _, e := range slice.Endpoints {
			if !yield(e) {
				return
			}
		}
	}
}
