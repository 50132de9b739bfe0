package compare

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
)

// If the daemon renamed a field, nodes that differ in it would silently agree.
func TestTheDaemonHasTheComparedFields(t *testing.T) {
	types := map[string]any{
		"status": new(query.Status), "explain": new(explain.Report), "flows": new(flows.Report), "doctor": new(doctor.Report),
	}
	for _, c := range reports {
		for from, to := range c.odd {
			decoder := json.NewDecoder(strings.NewReader(strings.ReplaceAll(c.a, from, to)))
			decoder.DisallowUnknownFields()
			if err := decoder.Decode(types[c.name]); err != nil {
				t.Errorf("%s with %s: %v", c.name, to, err)
			}
		}
	}
}
