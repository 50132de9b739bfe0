package conntrack

import (
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
)

func TestADoubtAboutANodeCostsNoScan(t *testing.T) {
	m, _ := newMetrics()
	w := New(newState(), nil, m)
	s := w.scanners[scope{model.IPv4, model.UDP}]
	settings := ruleset.Settings{Families: model.PerFamily[bool]{true, true}}
	scans := func(next ruleset.Settings) bool {
		before := s.requested
		w.Apply(&workers.Commit{Settings: &next})
		return s.requested != before
	}
	if !scans(settings) {
		t.Error("the first settings cause no scan")
	}
	if settings.HearReplies = true; scans(settings) {
		t.Error("hearing replies causes a scan")
	}
	if settings.RouteLocalnet = true; !scans(settings) {
		t.Error("another change causes none")
	}
}
