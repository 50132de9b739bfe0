//go:build soak || e2e

package soak

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	fleetSize, podsPerService = 60, 3
	// closedMembers drop all that is sent to the node itself, from before the proxies start.
	closedMembers = 3
	// plainMember is neither closed nor under default-deny.
	plainMember = fleetSize - 2
	// unnoticedFor is how long a pod that has vanished stays in the API.
	unnoticedFor = 3 * time.Second
)

// arena has nftproxy on one node and kube-proxy on another. Their clients use the same fleet.
type arena struct {
	*testing.T
	fleet     *lab.Fleet
	sides     [2]*side
	groups    []group
	closed    []string // the names of the closedMembers
	guarded   []string // of those whose pods are under default-deny, from before the proxies start
	chronicle chronicle
	running   sync.WaitGroup

	// troubled has a lock for each member, so that a trouble that is mended late delays the next.
	troubled [fleetSize]sync.Mutex
	mu       sync.Mutex
	pods     map[string]netip.Addr // of each member; invalid while the API has none
}

// side is one proxy, and what became of its clients.
type side struct {
	*lab.Rig
	log string // of its earlier processes

	mu     sync.Mutex
	counts map[kind]count
}

// group is some members, and Services of their pods.
type group struct {
	members       []lab.Member
	plain, sticky lab.Service
}

// sideBySide fails if nftproxy sets aside a node that answers, or loses what kube-proxy keeps.
func sideBySide(t *testing.T, seed uint64, length time.Duration) {
	t.Logf("-seed=%d", seed)
	a := newArena(t)
	ctx, stop := context.WithTimeout(t.Context(), length+lab.Patience)
	defer a.running.Wait()
	defer stop()
	for _, s := range a.sides {
		a.startClients(ctx, s)
	}
	a.noteStalls(ctx)
	a.play(drawHistory(seed, fleetSize, length))
	stop()
	a.running.Wait()
	log := a.readLog()
	a.judgeVerdicts(log)
	a.judgeLosses(log)
}

func newArena(t *testing.T) *arena {
	ours := lab.NewRigOn(t, cluster.Start(t))
	theirs := ours.Peer(ours.Store)
	a := &arena{T: t, fleet: ours.Lab.AddFleet(fleetSize, 3), chronicle: chronicle{spells: map[string][]spell{}}}
	a.pods = map[string]netip.Addr{}
	for _, m := range a.fleet.Members {
		a.pods[m.Name] = m.PodIP
	}
	a.sides = [2]*side{{Rig: ours, counts: map[kind]count{}}, {Rig: theirs, counts: map[kind]count{}}}
	ours.Store.Apply(a.fleet.Objects()...)
	for members := range slices.Chunk(a.fleet.Members, podsPerService) {
		g := group{members, lab.FleetService(members...), lab.FleetService(members...)}
		g.sticky.AffinitySeconds = 3600
		ours.Apply(g.plain, g.sticky)
		a.groups = append(a.groups, g)
	}
	for i := range closedMembers {
		m := a.fleet.Members[i*podsPerService]
		a.closed = append(a.closed, m.Name)
		for _, fault := range []lab.Fault{lab.NoPing, lab.No10250, lab.No10256} {
			a.fleet.Inject(fault, m.IP)
		}
	}
	for i := 1; i < fleetSize; i += 2 {
		m := a.fleet.Members[i]
		a.fleet.Deny(m, a.denied(true)...)
		a.guarded = append(a.guarded, m.Name)
	}
	ours.Start("--v=2")
	theirs.StartProgram(lab.KubeProxy, lab.NFTablesMode)
	ours.AwaitKnownNodes(fleetSize - closedMembers)
	for _, s := range a.sides {
		for _, g := range a.groups {
			s.Client.AwaitPod(lab.TCP, frontend(g.sticky, lab.ServicePort), g.names()...)
		}
	}
	return a
}

func frontend(s lab.Service, port uint16) netip.AddrPort { return s.ClusterIP.At(lab.IPv4, port) }

func (g group) names() (names []string) {
	for _, m := range g.members {
		names = append(names, m.Name)
	}
	return names
}

// deny keeps each side's pod c from a member's pod, and perhaps the node's own probes too.
func (a *arena) deny(m lab.Member, probesToo bool) (allow func()) {
	if slices.Contains(a.guarded, m.Name) {
		return func() {} // it denies both for good
	}
	return a.fleet.Deny(m, a.denied(probesToo)...)
}

func (a *arena) denied(probesToo bool) (clients []*lab.Host) {
	for _, s := range a.sides {
		clients = append(clients, s.C.Host)
		if probesToo {
			clients = append(clients, s.Node.Host)
		}
	}
	return clients
}

// vanish silences a member's pod for good. The API loses it a little later, and gets another in the end.
func (a *arena) vanish(m lab.Member) []func() {
	a.fleet.Inject(lab.Silent, m.PodIP)
	time.Sleep(unnoticedFor)
	a.publishPod(m.Name, netip.Addr{})
	time.Sleep(unnoticedFor) // the trouble lasts until the proxies have followed, even if the history ends first
	return []func(){func() {
		m.PodIP = a.fleet.StartPod(m.Name)
		if slices.Contains(a.guarded, m.Name) {
			a.fleet.Deny(m, a.denied(true)...)
		}
		a.publishPod(m.Name, m.PodIP)
	}}
}

func (a *arena) publishPod(member string, addr netip.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.pods[member] = addr
	g := a.groups[slices.IndexFunc(a.groups, func(g group) bool { return slices.Contains(g.names(), member) })]
	var endpoints []lab.Endpoint
	for _, m := range g.members {
		if pod := a.pods[m.Name]; pod.IsValid() {
			endpoints = append(endpoints, lab.Endpoint{IP: lab.IPs{pod}, Node: m.Name, Zone: m.Zone})
		}
	}
	g.plain.Endpoints, g.sticky.Endpoints = endpoints, endpoints
	a.sides[0].Apply(g.plain, g.sticky)
}

func (a *arena) play(history []episode) {
	var playing sync.WaitGroup
	defer playing.Wait()
	began := time.Now()
	for _, e := range history {
		time.Sleep(time.Until(began.Add(e.start)))
		switch e.trouble {
		case restart:
			a.restartProxies()
		case closeAll:
			playing.Go(func() { a.afflict(lab.Member{Name: everybody}, closeAll, e.end-e.start) })
		default:
			playing.Go(func() { a.afflictMember(e) })
		}
	}
}

func (a *arena) restartProxies() {
	defer a.chronicle.begin(everybody, restart, time.Now())()
	for _, s := range a.sides {
		s.Proxy.Kill()
		s.log += s.Proxy.Log()
		s.Proxy.Relaunch()
	}
}

func (a *arena) afflictMember(e episode) {
	a.troubled[e.member].Lock()
	defer a.troubled[e.member].Unlock()
	m := a.fleet.Members[e.member]
	a.mu.Lock()
	m.PodIP = a.pods[m.Name]
	a.mu.Unlock()
	// Mending a second firewall would open the first.
	if slices.Contains(a.closed, m.Name) && strings.HasPrefix(e.name, policy.name) {
		e.trouble = policy
	}
	a.afflict(m, e.trouble, e.end-e.start)
	time.Sleep(rest)
}

func (a *arena) afflict(m lab.Member, t *trouble, length time.Duration) {
	began := time.Now()
	defer a.chronicle.begin(m.Name, t, began)()
	mends := t.inject(a, m)
	time.Sleep(length - time.Since(began))
	for _, mend := range mends {
		mend()
	}
}

// repeat calls f with 0, 1, 2 and so on, until ctx ends.
func (a *arena) repeat(ctx context.Context, every time.Duration, f func(int)) {
	a.running.Go(func() {
		ticker := time.NewTicker(every)
		defer ticker.Stop()
		for i := 0; ctx.Err() == nil; i++ {
			f(i)
			select {
			case <-ticker.C:
			case <-ctx.Done():
			}
		}
	})
}

// noteStalls records when a busy machine holds this process up.
func (a *arena) noteStalls(ctx context.Context) {
	const tick, noticeable = 20 * time.Millisecond, 150 * time.Millisecond
	last := time.Now()
	a.repeat(ctx, tick, func(int) {
		if time.Since(last) > noticeable {
			a.chronicle.begin(everybody, stall, last)()
		}
		last = time.Now()
	})
}
