package deadnodes

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var (
	start     = time.Unix(1000, 0)
	somePod   = netip.MustParseAddr("10.244.0.1")
	silence   = evidence{witnesses: 5, remoteWitness: true}
	anyAnswer = answer{From: netip.AddrPortFrom(somePod, ping)}
)

func nameOf(i int) string { return fmt.Sprint("node-", i) }

func nodeOf(i int) *model.Node {
	ips := []netip.Addr{netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)})}
	return &model.Node{Name: nameOf(i), Zone: fmt.Sprint("zone-", i%3), IPs: ips, Addresses: ips}
}

// podOf returns a node's only pod.
func podOf(i int) endpoint {
	return endpoint{netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}), model.Name{Namespace: "shop", Name: "web"}}
}

// censusOf has the nodes from 0, which is this one, to size-1.
func censusOf(size int) census {
	c := census{nodes: map[string][]endpoint{}}
	for i := range size {
		c.nodes[nameOf(i)] = []endpoint{podOf(i)}
	}
	return c
}

// ledgerOf returns a ledger whose nodes have all answered at their health port, as have their pods.
func ledgerOf(size int) *ledger {
	l := newLedger()
	l.takeCensus(nameOf(0), censusOf(size), start)
	var nodes []*model.Node
	for i := range size {
		nodes = append(nodes, nodeOf(i))
	}
	l.noteList(nodes, true, start)
	for _, p := range l.peers {
		l.answeredCall(p, roll{answer{From: netip.AddrPortFrom(p.ips[0], healthPort)}, p.pods, p.pods}, start)
	}
	return l
}

// begin suspects a node, and returns its check.
func (l *ledger) begin(t *testing.T, i int, now time.Time) check {
	t.Helper()
	l.suspect(nameOf(i), []suspicion{{endpoint: podOf(i)}}, now)
	checks := l.beginAll(now)
	if len(checks) == 0 || checks[0].name != nameOf(i) {
		t.Fatalf("node %d is not the first to be checked", i)
	}
	return checks[0]
}

func (l *ledger) beginAll(now time.Time) []check {
	checks, _ := l.beginChecks(now)
	for _, c := range checks {
		l.noteEndpoints(map[string][]endpoint{c.name: c.pods}, now)
	}
	return checks
}

func (l *ledger) wantAside(t *testing.T, names ...string) {
	t.Helper()
	aside, _ := l.aside()
	if got := slices.Sorted(maps.Keys(aside)); !slices.Equal(got, names) {
		t.Errorf("set aside %v, want %v", got, names)
	}
}

func TestFindings(t *testing.T) {
	for name, c := range map[string]struct {
		evidence
		want finding
	}{
		"it answers":                    {evidence{answer: anyAnswer}, alive},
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

func TestWhatIsKnownOfANodeCanGoOutOfDate(t *testing.T) {
	trap := &model.Service{ExternalIPs: nodeOf(1).IPs, Ports: []model.ServicePort{{Protocol: model.TCP, Port: healthPort}}}
	for name, change := range map[string]func(*ledger){
		"a Service takes its port":   func(l *ledger) { l.capture(model.Name{}, trap, start) },
		"its Node has a new address": func(l *ledger) { l.noteNode(nameOf(1), nodeOf(99), start) },
		"its endpoints are gone":     func(l *ledger) { l.takeCensus(nameOf(0), censusOf(1), start) },
	} {
		t.Run(name+" during the check", func(t *testing.T) {
			l := ledgerOf(3)
			c := l.begin(t, 1, start)
			change(l)
			if found := l.conclude(c, silence, start); found != unknown {
				t.Errorf("the node was found %v", found)
			}
		})
		t.Run(name+" afterwards", func(t *testing.T) {
			l := ledgerOf(3)
			l.conclude(l.begin(t, 1, start), silence, start)
			l.wantAside(t, nameOf(1))
			change(l)
			l.wantAside(t)
		})
	}
}

func TestANodeThatMissesCallsForLongIsNoLongerKnown(t *testing.T) {
	l := ledgerOf(3)
	p, now := l.peers[nameOf(1)], start
	for ; p.known.IsValid() && now.Before(start.Add(time.Hour)); now = p.callAt {
		l.missedCall(p, now)
	}
	// Until the control plane notices a death, a client may still come and need the knowledge.
	if after := now.Sub(start); after < time.Minute || after > 3*time.Minute {
		t.Errorf("it was known for %v more", after)
	}
	if l.suspect(p.name, []suspicion{{endpoint: podOf(1)}}, now) {
		t.Error("it can still be suspected")
	}
}

func TestASilentNodeIsFetchedOnlyWhileItMayHaveMoved(t *testing.T) {
	for answeredBefore, want := range map[bool]int{true: 7, false: 1} {
		l, fetches := ledgerOf(3), 0
		p := l.peers[nameOf(1)]
		if !answeredBefore {
			p.known = target{}
		}
		p.forget(start)
		for now := start; now.Before(start.Add(time.Hour)); now = p.callAt {
			l.missedCall(p, now)
			if !p.fetchAt.IsZero() {
				fetches++
				l.noteNode(p.name, nodeOf(1), now)
			}
		}
		if fetches != want {
			t.Errorf("it answered before: %v; %d requests in an hour, want %d", answeredBefore, fetches, want)
		}
	}
}

func TestEveryOutageLapses(t *testing.T) {
	l := ledgerOf(3)
	c := l.begin(t, 1, start)
	l.conclude(c, silence, start)
	if c.lapsed(time.Minute) || !c.lapsed(3*time.Minute) {
		t.Error("the outage does not last for about two minutes")
	}
	l.noteFailedFetch(c.name, start)
	if c.lapsed(3*time.Minute) || !c.lapsed(11*time.Minute) {
		t.Error("without an API server, it does not last for about ten")
	}
	l.noteNode(c.name, nil, start)
	l.wantAside(t, c.name)
	if !c.lapsed(3 * time.Minute) {
		t.Error("that the Node is deleted does not count as an answer")
	}
}

func TestWhenTheSessionsOfAnEndpointMove(t *testing.T) {
	const never, afterFiveSeconds = 0, 8
	pod, neighbour := podOf(1), podOf(99)
	for name, c := range map[string]struct {
		sticky        bool // the first complaint
		asked         endpoint
		askedAt, want int // in rounds
	}{
		"no session waits":                {want: never},
		"a sticky client waits":           {sticky: true, want: afterFiveSeconds},
		"a UDP session waits":             {asked: pod, askedAt: 6, want: afterFiveSeconds},
		"an idle UDP session wakes up":    {asked: pod, askedAt: 30, want: 30 + waitingRounds},
		"a session waits for another pod": {asked: neighbour, askedAt: 6, want: never},
	} {
		l := ledgerOf(3)
		l.suspect(nameOf(1), []suspicion{{pod, complaint{sticky: c.sticky}}}, start)
		check := l.beginAll(start)[0]
		l.conclude(check, silence, start)
		moved := never
		for round := 1; round < 100 && moved == never; round++ {
			check.noteSilentRound(round, map[int][]netip.Addr{c.askedAt: {c.asked.addr}}[round])
			aside, _ := l.aside()
			if l.outagesOf(aside).Of(&model.Endpoint{Addr: pod.addr, Node: check.name}) == model.LongOutage {
				moved = round
			}
		}
		if moved != c.want {
			t.Errorf("%s: they move in round %d, want %d", name, moved, c.want)
		}
	}
}

func TestANodeThatWasSilentInVainMustAnswerACallAgain(t *testing.T) {
	known := netip.AddrPortFrom(nodeOf(1).IPs[0], healthPort)
	for name, c := range map[string]struct {
		afterOutage bool
		evidence
		stillKnown bool
	}{
		"it answers where it did": {false, evidence{answer: answer{From: known}}, true},
		"it answers elsewhere":    {false, evidence{answer: anyAnswer}, false},
		"it rejects":              {false, evidence{answer: answer{From: known, Rejected: true}}, false},
		"it answers very late":    {false, evidence{answer: answer{From: known, RoundTrip: 4 * time.Second}}, false},
		"its pods answer":         {false, evidence{replied: true}, false},
		"it is back":              {true, evidence{answer: answer{From: known}}, false},
		"its outage lapses":       {true, evidence{}, false},
	} {
		l := ledgerOf(3)
		check := l.begin(t, 1, start)
		if c.afterOutage {
			l.conclude(check, silence, start)
		}
		if l.conclude(check, c.evidence, start); check.peer.known.IsValid() != c.stillKnown {
			t.Errorf("%s: it is known at %v", name, check.peer.known)
		}
	}
}

func TestAFirewallDoesNotUseUpTheWitnesses(t *testing.T) {
	l := ledgerOf(60)
	for i := 2; i < 60; i++ {
		l.conclude(l.begin(t, i, start), evidence{replied: true}, start)
	}
	witnesses := l.witnesses("zone-1", start.Add(time.Minute))
	if len(witnesses) != 1+maxWitnesses || slices.ContainsFunc(witnesses, func(w check) bool { return !w.known.IsValid() }) {
		t.Errorf("%d witnesses, or one has no target", len(witnesses))
	}
}

func TestThisNodeSufficesAsAWitnessOnlyIfThereIsNoOther(t *testing.T) {
	for size, want := range map[int]finding{2: dead, 3: unknown} {
		l := ledgerOf(size)
		if found := l.conclude(l.begin(t, 1, start), evidence{witnesses: 1}, start); found != want {
			t.Errorf("among %d nodes: %v, want %v", size, found, want)
		}
	}
}

func TestNothingIsSetAsideWhileMostNodesLookDead(t *testing.T) {
	l := ledgerOf(5)
	first := l.begin(t, 1, start)
	l.conclude(first, silence, start)
	l.conclude(l.begin(t, 2, start), silence, start)
	l.wantAside(t, nameOf(1), nameOf(2))
	l.conclude(l.begin(t, 3, start), silence, start)
	l.wantAside(t)
	l.conclude(first, evidence{answer: anyAnswer}, start)
	l.wantAside(t, nameOf(2), nameOf(3))
}

func TestAZoneIsSweptOnceThreeOfItsNodesAreDead(t *testing.T) {
	l := ledgerOf(30)
	for _, i := range []int{1, 2, 4, 7} { // all but node 2 are in zone 1
		if checks, _ := l.beginChecks(start); len(checks) > 0 {
			t.Fatalf("%d checks before node %d died", len(checks), i)
		}
		l.conclude(l.begin(t, i, start), silence, start)
	}
	checks, _ := l.beginChecks(start)
	if len(checks) != 7 || slices.ContainsFunc(checks, func(c check) bool { return c.zone != "zone-1" }) {
		t.Errorf("%d checks, want the other 7 of the zone", len(checks))
	}
	for _, w := range l.witnesses("zone-1", start) {
		if w.zone == "zone-1" || w.name == nameOf(2) {
			t.Errorf("%s is a witness", w.name)
		}
	}
}

// killThree has three nodes of zone 1 fail clients, and returns the checks of the sweep.
func (l *ledger) killThree(t *testing.T) []check {
	t.Helper()
	for _, i := range []int{1, 4, 7} {
		l.conclude(l.begin(t, i, start), silence, start)
	}
	return l.beginAll(start)
}

func TestNodesWithoutAZoneAreNotSwept(t *testing.T) {
	l := ledgerOf(30)
	for _, p := range l.peers {
		p.zone = ""
	}
	if swept := l.killThree(t); len(swept) > 0 {
		t.Errorf("%d checks", len(swept))
	}
}

func TestAVetoStopsAndUndoesASweep(t *testing.T) {
	l := ledgerOf(30)
	swept := l.killThree(t)
	early, firewalled, late := swept[0], swept[1], swept[2]
	l.conclude(early, silence, start)
	l.conclude(firewalled, evidence{replied: true}, start)
	if found := l.conclude(late, silence, start); found != unknown {
		t.Errorf("after the veto, a swept node was found %v", found)
	}
	l.missedCall(firewalled.peer, start)
	l.wantAside(t, nameOf(1), nameOf(4), nameOf(7))

	firewalled.called = start
	l.answeredCall(firewalled.peer, roll{answer: anyAnswer}, start)
	if l.firewalled("zone-1", start) {
		t.Error("the veto outlasts the firewall")
	}
}

func TestAReplacedMachineIsFetchedFirst(t *testing.T) {
	l, later := ledgerOf(300), start.Add(time.Minute)
	for _, c := range l.killThree(t) {
		l.conclude(c, silence, start)
		c.refetch(start)
	}
	l.noteEndpoints(map[string][]endpoint{nameOf(1): {}}, later.Add(-time.Second)) // no sign of a new machine
	l.noteEndpoints(map[string][]endpoint{nameOf(7): {podOf(999)}}, later)
	if r := l.nextRequest(later); r.name != nameOf(7) {
		t.Errorf("the next request is for %s", r.name)
	}
	l.noteFailedFetch(nameOf(7), later)
	if r := l.nextRequest(later); r.name == nameOf(7) {
		t.Error("its failure holds up the others")
	}
}

func TestAllNodesTogetherCannotSwampOne(t *testing.T) {
	for _, size := range []int{3, 500, 5000} {
		l, checks := ledgerOf(size), 0
		const seconds = 100
		for now := start; now.Before(start.Add(seconds * time.Second)); now = now.Add(250 * time.Millisecond) {
			l.suspect(nameOf(1), []suspicion{{endpoint: podOf(1)}}, now)
			begun, _ := l.beginChecks(now)
			for _, c := range begun {
				l.conclude(c, evidence{answer: answer{From: c.known}}, now)
				checks++
			}
		}
		if got, want := checks*size/seconds, min(size, 500); got != want {
			t.Errorf("%d nodes check one %d times a second, want %d", size, got, want)
		}
	}
}

func TestADistantNodeGetsLonger(t *testing.T) {
	l := ledgerOf(3)
	far := l.peers[nameOf(1)]
	far.answered(answer{From: far.known, RoundTrip: 600 * time.Millisecond}, start)
	if far.callAt.After(start.Add(time.Second)) {
		t.Error("its distance is not measured again soon")
	}
	if far, near := l.begin(t, 1, start).window(), l.begin(t, 2, start).window(); far != 1800*time.Millisecond || near != minWindow {
		t.Errorf("the far node gets %v, and the near one %v", far, near)
	}
}

func TestWhichNodesAreRequested(t *testing.T) {
	alone := newLedger()
	alone.takeCensus(nameOf(0), censusOf(1), start)
	if r := alone.nextRequest(start); r != (nodeRequest{}) {
		t.Errorf("a node that is alone requests %+v", r)
	}

	l := newLedger()
	l.takeCensus(nameOf(0), censusOf(2), start)
	if r := l.nextRequest(start); r != (nodeRequest{due: start}) {
		t.Errorf("the first request is %+v, want a list at once", r)
	}
	l.noteList(nil, false, start)
	if r := l.nextRequest(start); r.name == "" {
		t.Errorf("after a list was refused, the request is %+v, want one Node", r)
	}

	l = ledgerOf(1000)
	if r := l.nextRequest(start); r != (nodeRequest{}) {
		t.Errorf("while all is well, the request is %+v", r)
	}
	l.takeCensus(nameOf(0), censusOf(1001), start)
	if r := l.nextRequest(start); r.name != nameOf(1000) || !l.listAt.IsZero() {
		t.Errorf("for one new node, the request is %+v", r)
	}
	l.takeCensus(nameOf(0), censusOf(1100), start)
	if l.nextRequest(start); !l.listAt.After(start) {
		t.Error("for 100 new nodes, no list is planned, or every daemon would ask at once")
	}
}

func TestANewAPIServerIsLookedForOnlyWhereTheyAreNodes(t *testing.T) {
	stranger := netip.MustParseAddr("192.0.2.1")
	for other, want := range map[netip.Addr]bool{nodeOf(1).IPs[0]: true, stranger.Next(): false} {
		l, c := ledgerOf(3), censusOf(3)
		c.apiServers = []netip.Addr{other, stranger}
		if l.takeCensus(nameOf(0), c, start); l.newAPIServer != want {
			t.Errorf("beside %v, Nodes are listed again: %v", other, l.newAPIServer)
		}
	}
}

func TestAnAddressOfTwoNodesIsNeithers(t *testing.T) {
	l, twin := ledgerOf(3), nodeOf(2)
	twin.Addresses = append(twin.Addresses, nodeOf(1).IPs[0])
	l.noteNode(twin.Name, twin, start)
	l.indexOwners()
	slice := &model.EndpointSlice{Endpoints: []model.Endpoint{
		{Addr: nodeOf(1).IPs[0], Ready: true}, {Addr: twin.IPs[0], Ready: true}, {Addr: somePod, Node: "unready"},
	}}
	if got := maps.Collect(l.owners.locate([]*model.EndpointSlice{slice})); len(got) != 1 || got[twin.Name].addr != twin.IPs[0] {
		t.Errorf("the endpoints are on %v", got)
	}
}
