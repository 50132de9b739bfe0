package proxier

import (
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/test/lab"
)

// A step that is overdue cannot be taken while objects are being listed. An alarm
// for it would ring at once, and so would the one that the next sync sets.
func TestNoAlarmIsSetDuringAList(t *testing.T) {
	n := newNode(t)
	s := balancer(1, n.a)
	service := convert.Service(s.Object())
	service.SlowStart = time.Hour
	for _, endpoints := range [][]lab.Endpoint{{n.a}, {n.a, n.b}} {
		s.Endpoints = endpoints
		n.put(s)
		n.Tracker.OnServiceUpdate(service)
		n.mustSync(t)
	}
	if !n.loop.alarm.Stop() {
		t.Fatal("the slow start has set no alarm")
	}

	n.Tracker.Batch(func() { n.mustSync(t) })
	if n.loop.alarm.Stop() {
		t.Error("a sync that could plan nothing has set an alarm")
	}
	n.mustSync(t)
	if !n.loop.alarm.Stop() {
		t.Error("the slow start does not go on after the list")
	}
}
