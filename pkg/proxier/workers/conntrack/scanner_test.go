package conntrack

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/conntrack"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// fakeTable takes as long as a test says, and fails when it says.
type fakeTable struct {
	mu         sync.Mutex
	mayHaveAny bool // for every endpoint
	flows      map[uint32]flow
	reading    time.Duration
	waiting    time.Duration // for a processor
	failures   int
	dumps      int
}

func (f *fakeTable) dump(visit func(flow) error) error {
	time.Sleep(f.reading + f.waiting)
	f.mu.Lock()
	f.dumps++
	failing, flows := f.dumps <= f.failures, slices.Collect(maps.Values(f.flows))
	f.mu.Unlock()
	if failing {
		return errors.New("injected failure")
	}
	for _, flow := range flows {
		if err := visit(flow); err != nil {
			return err
		}
	}
	return nil
}

func (f *fakeTable) Get(old flow) (flow, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if now, ok := f.flows[old.ID]; ok {
		return now, nil
	}
	return flow{}, errGone
}

func (f *fakeTable) Delete(old flow) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.flows, old.ID)
	return nil
}

func (f *fakeTable) spent() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Duration(f.dumps) * f.reading
}

func (f *fakeTable) mayHave(netip.Addr) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.mayHaveAny
}

func (*fakeTable) Close() {}

// add adds n flows that go from clusterIP to podB.
func (f *fakeTable) add(protocol model.Protocol, n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.flows = map[uint32]flow{}
	for id := range uint32(n) {
		f.flows[id] = flow{
			Protocol: protocol, Destination: clusterIP.in(model.IPv4), Target: podB.in(model.IPv4),
			State: conntrack.Unanswered, ID: id,
		}
	}
}

// after lets time pass, and returns how many flows are left and how many dumps there were.
func (f *fakeTable) after(d time.Duration) (flows, dumps int) {
	time.Sleep(d)
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.flows), f.dumps
}

// withFake runs a test on a fake clock, with a worker whose tables are all f.
func withFake(t *testing.T, f *fakeTable, test func(*testing.T, *Worker, *state)) {
	synctest.Test(t, func(t *testing.T) {
		m, _ := newMetrics()
		services := newState()
		w := newWorker(services, m, func(scope) table { return f })
		start(t, w)
		test(t, w, services)
	})
}

var udp4, tcp4 = scope{model.IPv4, model.UDP}, scope{model.IPv4, model.TCP}

func TestAScanIsImmediateAndCatchesAPacketInFlight(t *testing.T) {
	f := &fakeTable{}
	withFake(t, f, func(t *testing.T, w *Worker, services *state) {
		if _, dumps := f.after(time.Hour); dumps != 0 {
			t.Errorf("%d dumps before any request", dumps)
		}
		services.set(udp4.frontend(clusterIP), podA)
		f.add(model.UDP, 1)
		w.scanners[scope{model.IPv4, model.UDP}].request()
		if flows, _ := f.after(0); flows != 0 {
			t.Error("the stale flow was not deleted at once")
		}
		f.add(model.UDP, 1) // it met the old rules
		if flows, _ := f.after(time.Second); flows != 0 {
			t.Error("the late flow was not deleted within a second")
		}
		if _, dumps := f.after(time.Hour); dumps != 2 {
			t.Errorf("%d dumps in all, want 2", dumps)
		}
	})
}

func TestAFlowToAnEndpointJustCommittedStays(t *testing.T) {
	f := &fakeTable{}
	withFake(t, f, func(t *testing.T, w *Worker, services *state) {
		services.set(udp4.frontend(clusterIP), podA)
		services.committed = func() { services.set(udp4.frontend(clusterIP), podA, podB) }
		f.add(model.UDP, 1)
		w.scanners[scope{model.IPv4, model.UDP}].request()
		if flows, dumps := f.after(time.Hour); flows != 1 || dumps == 0 {
			t.Errorf("%d flows are left after %d dumps, want the one", flows, dumps)
		}
	})
}

func TestAFlowOfAHalfWrittenServiceIsJudgedByBothVersions(t *testing.T) {
	f := &fakeTable{}
	withFake(t, f, func(t *testing.T, w *Worker, services *state) {
		services.set(udp4.frontend(clusterIP), podA)
		services.setUpcoming(udp4.frontend(clusterIP), podB)
		f.add(model.UDP, 1)
		w.scanners[udp4].request()
		if flows, _ := f.after(time.Minute); flows != 1 {
			t.Error("the flow was deleted, though its pod may just have joined the Service")
		}
		services.setUpcoming(udp4.frontend(clusterIP))
		if flows, _ := f.after(time.Second); flows != 0 {
			t.Error("the flow is left, though the commit was undone")
		}

		// In a rollout, one long commit follows another.
		services.setUpcoming(udp4.frontend(clusterIP), podA)
		f.add(model.UDP, 1)
		w.scanners[udp4].request()
		if flows, _ := f.after(time.Second); flows != 0 {
			t.Error("a flow is left whose pod neither version has")
		}
	})
}

func TestScansAreRateLimited(t *testing.T) {
	for _, c := range []struct {
		protocol         model.Protocol
		reading, waiting time.Duration
		perMinute        int
	}{
		{model.UDP, 0, 0, 120},
		{model.UDP, time.Second, 0, 10},
		{model.TCP, 0, 0, 60},
		{model.TCP, 0, 500 * time.Millisecond, 60},
		{model.TCP, 100 * time.Millisecond, 0, 12},
		{model.TCP, 2 * time.Second, 0, 5},
	} {
		f := &fakeTable{reading: c.reading, waiting: c.waiting}
		withFake(t, f, func(t *testing.T, w *Worker, _ *state) {
			for range 6000 {
				w.scanners[scope{model.IPv4, c.protocol}].request()
				time.Sleep(10 * time.Millisecond)
			}
			if _, dumps := f.after(0); dumps < c.perMinute-1 || dumps > c.perMinute+1 {
				t.Errorf("%s dumps that take %v: %d in a minute of churn, want %d", c.protocol, c.reading, dumps, c.perMinute)
			}
		})
	}
}

func TestARetiredFrontendOutlastsFailuresAndIsThenForgotten(t *testing.T) {
	f := &fakeTable{failures: 3}
	withFake(t, f, func(t *testing.T, w *Worker, _ *state) {
		f.add(model.UDP, 1)
		w.Retire(udp4.frontend(clusterIP))
		if flows, dumps := f.after(time.Minute); flows != 0 || dumps != 4 {
			t.Errorf("%d flows after %d dumps, want 0 after 4", flows, dumps)
		}
		f.add(model.UDP, 1) // another program has the address now
		w.scanners[scope{model.IPv4, model.UDP}].request()
		if flows, _ := f.after(time.Minute); flows != 1 {
			t.Error("a flow that is not ours was deleted")
		}
	})
}

func TestTCPAttemptsGetHalfASecondHoweverManyThereAre(t *testing.T) {
	const attempts = 2*maxAttempts + 1
	f := &fakeTable{}
	withFake(t, f, func(t *testing.T, w *Worker, _ *state) {
		f.add(model.TCP, attempts)
		w.Retire(tcp4.frontend(clusterIP))
		if flows, _ := f.after(499 * time.Millisecond); flows != attempts {
			t.Errorf("%d attempts were deleted early", attempts-flows)
		}
		if flows, _ := f.after(time.Millisecond); flows != attempts-maxAttempts {
			t.Errorf("the first scan deleted %d attempts, want %d", attempts-flows, maxAttempts)
		}
		if flows, _ := f.after(time.Minute); flows != 0 {
			t.Errorf("%d attempts are left", flows)
		}
	})
}

func TestOnlyAnEndpointThatMayLeaveAClientWaitingCostsAScan(t *testing.T) {
	for _, wantScan := range []bool{false, true} {
		f := &fakeTable{mayHaveAny: wantScan}
		withFake(t, f, func(t *testing.T, w *Worker, _ *state) {
			w.scanners[tcp4].requestFor([]netip.Addr{podA.in(model.IPv4).Addr()})
			if _, dumps := f.after(time.Minute); (dumps > 0) != wantScan {
				t.Errorf("the endpoint may have flows: %v, and there were %d scans", wantScan, dumps)
			}
		})
	}
}

func TestAServiceThatGoesJustAfterItsEndpointsLeavesNoFlow(t *testing.T) {
	f := &fakeTable{mayHaveAny: true}
	withFake(t, f, func(t *testing.T, w *Worker, _ *state) {
		s := w.scanners[udp4]
		s.request()
		f.after(time.Millisecond) // the scanner now pauses
		f.add(model.UDP, 1)
		s.requestFor([]netip.Addr{podB.in(model.IPv4).Addr()})
		s.requestFor(nil, udp4.frontend(clusterIP))
		if flows, _ := f.after(time.Minute); flows != 0 {
			t.Error("the flow is left")
		}
	})
}
