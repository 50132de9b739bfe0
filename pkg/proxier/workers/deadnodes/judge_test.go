package deadnodes

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var start = time.Unix(1000, 0)

func TestFindings(t *testing.T) {
	for name, c := range map[string]struct {
		evidence
		want finding
	}{
		"it answers":                    {evidence{answered: true}, alive},
		"only its endpoints answer":     {evidence{replied: true, witnesses: 2}, vetoed},
		"no witness could be asked":     {evidence{}, unknown},
		"one of two nodes":              {evidence{witnesses: 1}, dead},
		"one of three nodes":            {evidence{witnesses: 2}, dead},
		"two of three nodes":            {evidence{witnesses: 2, silentWitnesses: 1}, isolated},
		"two of four nodes":             {evidence{witnesses: 3, silentWitnesses: 1}, dead},
		"this node cannot reach itself": {evidence{witnesses: 1, silentWitnesses: 1}, isolated},
	} {
		if got := c.finding(); got != c.want {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}

func ledgerOf(size int) *ledger {
	l := newLedger()
	l.size = size
	return l
}

func (l *ledger) find(node string, f finding) {
	l.begin(node, start)
	l.record(node, f, 0)
}

func TestNothingIsSetAsideWhileMostNodesLookDead(t *testing.T) {
	l := ledgerOf(5)
	want := func(at time.Time, nodes ...string) {
		t.Helper()
		if got := l.aside(at); !slices.Equal(got, nodes) {
			t.Errorf("set aside %v, want %v", got, nodes)
		}
	}
	l.find("b", dead)
	l.find("a", dead)
	l.find("c", vetoed)
	want(start, "a", "b")
	l.find("c", isolated)
	want(start)
	want(start.Add(doubtTime+time.Second), "a", "b")
	l.find("c", dead)
	want(start.Add(time.Hour))
	l.record("a", alive, 0)
	want(start, "b", "c")
}

func TestAllNodesTogetherCannotSwampOne(t *testing.T) {
	for _, size := range []int{3, 500, 5000} {
		l, checks := ledgerOf(size), 0
		const seconds = 100
		for now := start; now.Before(start.Add(seconds * time.Second)); now = now.Add(100 * time.Millisecond) {
			if l.due("busy", now) {
				l.begin("busy", now)
				l.record("busy", alive, 0)
				checks++
			}
			l.forget(now, func(string) bool { return true })
		}
		if got, want := checks*size/seconds, min(size, 500); got != want {
			t.Errorf("%d nodes check one %d times a second, want %d", size, got, want)
		}
	}
}

func TestANodeHasOneCheckAtATime(t *testing.T) {
	l, later := ledgerOf(3), start.Add(time.Hour)
	l.begin("checking", start)
	l.find("dead", dead)
	l.forget(later, func(string) bool { return false })
	if l.due("checking", later) || l.due("dead", later) {
		t.Error("a second check is due")
	}
}

func TestADistantNodeGetsLonger(t *testing.T) {
	l, later := ledgerOf(3), start.Add(time.Hour)
	for node, roundTrip := range map[string]time.Duration{"near": time.Millisecond, "far": 600 * time.Millisecond} {
		l.begin(node, start)
		l.record(node, alive, roundTrip)
	}
	l.forget(later, func(string) bool { return true })
	if len(l.nodes) != 1 || l.begin("far", later) != 1800*time.Millisecond || l.begin("near", later) != minWindow {
		t.Errorf("far has %+v, and near %+v", l.nodes["far"], l.nodes["near"])
	}
}

func TestSurvey(t *testing.T) {
	var endpoints []model.Endpoint
	addr := netip.MustParseAddr("10.0.0.0")
	suspects := map[netip.Addr]bool{}
	for i, node := range []string{"self", "", "a", "b", "c", "d", "e", "f"} {
		addr = addr.Next()
		endpoints = append(endpoints, model.Endpoint{Addr: addr, Node: node})
		suspects[addr] = i <= 2
	}
	s := indexNodes(slices.Values(endpoints), "self", suspects)
	if got := fmt.Sprint(s.suspects); got != "map[a:10.0.0.3]" || len(s.nodes) != 7 {
		t.Errorf("suspects %s among %v", got, s.nodes)
	}
	if w := s.witnesses("a"); len(w) != maxWitnesses+1 || slices.Contains(w, "a") || !slices.Contains(w, "self") {
		t.Errorf("witnesses %v", w)
	}

	if few := fewNodes(slices.Values(endpoints), "self"); len(few) != 7 {
		t.Errorf("would fetch %v", few)
	}
	for i := range smallCluster {
		endpoints = append(endpoints, model.Endpoint{Node: fmt.Sprint("node-", i)})
	}
	if few := fewNodes(slices.Values(endpoints), "self"); few != nil {
		t.Errorf("would fetch %d nodes of a large cluster", len(few))
	}
}
