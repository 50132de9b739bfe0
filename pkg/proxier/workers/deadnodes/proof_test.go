package deadnodes

import (
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func podIn(namespace string, i int) endpoint {
	return endpoint{podOf(i).addr, model.Name{Namespace: namespace}}
}

func byRegular(e endpoint) suspicion { return suspicion{e, complaint{regular: true}} }

// silenceOf is what a check finds if every client that it knows of still waits.
func silenceOf(c check) evidence {
	e := silence
	e.missed = slices.Collect(maps.Keys(c.missed))
	return e
}

func TestWhoseSilenceProvesADeath(t *testing.T) {
	shop, bank, gone := podIn("shop", 1), podIn("bank", 2), podIn("shop", 3)
	hostNetwork := endpoint{addr: nodeOf(1).IPs[0]}
	type pods = []endpoint
	for name, c := range map[string]struct {
		port                 uint16
		endpoints, answering pods
		waiting              suspicion
		want                 finding
	}{
		"a pod that answered probes":        {ping, pods{shop, bank}, pods{bank}, suspicion{endpoint: shop}, dead},
		"a pod that answered the client":    {ping, pods{shop, bank}, nil, byRegular(shop), dead},
		"a pod that answered neither":       {ping, pods{shop, bank}, nil, suspicion{endpoint: shop}, unknown},
		"a pod that is out of service":      {ping, pods{shop}, pods{gone}, suspicion{endpoint: shop}, unknown},
		"an endpoint that no policy covers": {ping, pods{hostNetwork}, nil, suspicion{endpoint: hostNetwork}, dead},
		"a port, and one of two tenants":    {healthPort, pods{shop, bank}, pods{shop}, byRegular(shop), unknown},
		"a port, and two tenants":           {healthPort, pods{shop, bank}, pods{bank}, byRegular(shop), dead},
		"a port, and the only tenant":       {healthPort, pods{shop}, pods{shop}, suspicion{endpoint: shop}, dead},
	} {
		l := ledgerOf(3)
		p := l.peers[nameOf(1)]
		l.answeredCall(p, roll{answer{From: netip.AddrPortFrom(p.ips[0], c.port)}, c.endpoints, c.answering}, start)
		l.suspect(p.name, []suspicion{c.waiting}, start)
		checks, _ := l.beginChecks(start)
		l.noteEndpoints(map[string][]endpoint{p.name: c.endpoints}, start)
		if found := l.conclude(checks[0], silenceOf(checks[0]), start); found != c.want {
			t.Errorf("%s: %v, want %v", name, found, c.want)
		}
	}
}

func TestANewPolicyIsLearnedWhileTheNodeAnswers(t *testing.T) {
	l := ledgerOf(3)
	p := l.peers[nameOf(1)]
	p.called, p.answering = start, nil
	l.suspect(p.name, []suspicion{byRegular(podOf(1))}, start)
	c := l.beginAll(start)[0]
	l.conclude(c, evidence{answer: answer{From: c.known}}, start)
	if p.callAt.After(start.Add(5 * time.Second)) {
		t.Error("its pods are not probed again soon")
	}
	later := start.Add(2 * time.Second)
	c = l.begin(t, 1, later)
	if found := l.conclude(c, silenceOf(c), later); found != unknown {
		t.Errorf("the client that is denied by now had it found %v", found)
	}
}

// A client loses one packet just after a check. Much later a firewall closes the node, whose pods deny probes.
func TestOneLostPacketDoesNotCountLater(t *testing.T) {
	l := ledgerOf(3)
	l.peers[nameOf(1)].answering = nil
	c := l.begin(t, 1, start)
	answered := evidence{answer: answer{From: c.known}}
	l.conclude(c, answered, start)

	soon := start.Add(minRecheck / 2)
	l.suspect(c.name, []suspicion{byRegular(podOf(1))}, soon)
	checks, next := l.beginChecks(soon)
	if len(checks) > 0 || !next.Equal(start.Add(minRecheck)) {
		t.Fatalf("%d checks at once, and the next at %v", len(checks), next)
	}
	l.conclude(l.beginAll(next)[0], answered, next)

	later := start.Add(10 * time.Second)
	c = l.begin(t, 1, later)
	if found := l.conclude(c, silenceOf(c), later); found != unknown {
		t.Errorf("the node was found %v", found)
	}
}

func TestRegularsCountOnceAndAreBounded(t *testing.T) {
	var r regulars
	visitOf := func(i int) visit { return visit{client: podOf(i).addr} }
	const last = 3 * maxRegulars
	for i := range last + 1 {
		r.add(visitOf(i))
	}
	if r.take(visitOf(0)) || !r.take(visitOf(last-1)) || r.take(visitOf(last-1)) {
		t.Error("an old visit is kept, or a recent one does not count exactly once")
	}
}

func TestWhichPodsAreProbed(t *testing.T) {
	l := ledgerOf(2)
	sliceOf := func(namespace string, addrs ...netip.Addr) *model.EndpointSlice {
		s := &model.EndpointSlice{Name: model.Name{Namespace: namespace}}
		for _, addr := range addrs {
			s.Endpoints = append(s.Endpoints, model.Endpoint{Addr: addr, Node: nameOf(1), Ready: true})
		}
		return s
	}
	addr := func(i int) netip.Addr { return podOf(i).addr }
	want := func(all []*model.EndpointSlice, pods ...endpoint) {
		t.Helper()
		l.takeCensus(nameOf(0), l.owners.count(all, nameOf(0), l.chosen), start)
		if got := l.peers[nameOf(1)].pods; !slices.Equal(got, pods) {
			t.Errorf("%v are probed, want %v", got, pods)
		}
	}
	all := []*model.EndpointSlice{
		sliceOf("host", nodeOf(1).IPs[0]), sliceOf("shop", addr(1), addr(2), addr(3), addr(4)), sliceOf("bank", addr(5)),
	}
	want(all, podIn("shop", 1), podIn("shop", 3), podIn("bank", 5))

	shop := model.Name{Namespace: "shop"}
	if all[1] = sliceOf("shop", addr(4), addr(3), addr(1)); l.outdatesCensus(shop, all[1:2]) {
		t.Error("the loss of a pod that is not probed costs a census")
	}
	want(all, podIn("shop", 1), podIn("shop", 3), podIn("bank", 5))
	if all[1] = sliceOf("shop", addr(4), addr(3)); !l.outdatesCensus(shop, all[1:2]) {
		t.Error("the loss of a pod that is probed goes unnoticed")
	}
	want(all, podIn("shop", 3), podIn("shop", 4), podIn("bank", 5))
}
