package retry

import (
	"net/netip"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

var (
	web   = model.Name{Namespace: "default", Name: "web"}
	start = time.Unix(1e9, 0)
)

func poolOf(weights ...float32) (pool plan.Backends) {
	for i, weight := range weights {
		pool = append(pool, plan.Backend{Addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(i + 1)}), Port: 80, Weight: weight})
	}
	return pool
}

func TestRetriesFollowTheWeights(t *testing.T) {
	l, pool := newLedger(), poolOf(100, 25, 0, 100)
	l.refused(web, pool[3].Target(), start)
	got := map[netip.AddrPort]int{}
	for seed := range uint32(10_000) {
		choice, _ := l.choose(pool, seed, start)
		got[choice]++
	}
	if light := got[pool[1].Target()]; len(got) != 2 || light < 1800 || light > 2200 {
		t.Errorf("the choices are %v", got)
	}
}

func TestTheEndpointThatRefusedLongestAgoIsChosen(t *testing.T) {
	l, pool := newLedger(), poolOf(100, 1, 100)
	l.refused(web, pool[1].Target(), start)
	l.refused(web, pool[0].Target(), start.Add(hopeless/2))
	l.refused(web, pool[2].Target(), start.Add(hopeless/2))
	if choice, found := l.choose(pool, 1, start.Add(hopeless-1)); found {
		t.Errorf("%v is chosen, though all have just refused", choice)
	}
	if choice, _ := l.choose(pool, 1, start.Add(2*hopeless)); choice != pool[1].Target() {
		t.Errorf("%v is chosen", choice)
	}
}

func TestOnlyALastingRefusalIsAnEvent(t *testing.T) {
	l, endpoint := newLedger(), poolOf(1)[0].Target()
	var events []time.Duration
	for after := time.Duration(0); after < 2*warningPause; after += time.Second {
		if l.refused(web, endpoint, start.Add(after)) != nil {
			events = append(events, after)
		}
	}
	if len(events) != 2 || events[0] != broken || events[1] != broken+warningPause {
		t.Errorf("events after %v", events)
	}
	l.sweep(start.Add(2*warningPause + remembered))
	if len(l.refusing) > 0 || !l.forget(web) || len(l.services) > 0 {
		t.Errorf("the ledger keeps %+v", l)
	}
}
