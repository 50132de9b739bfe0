//go:build soak || e2e

package soak

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	fleetSize, podsPerService = 60, 3
	// closedMembers drop all that is sent to the node itself, from before the proxies start.
	closedMembers = 3
	// mayMoveAfter is the silence after which nftproxy moves sessions on purpose.
	mayMoveAfter = 5 * time.Second
	// lag is how long nftproxy may act on a silence that has ended.
	lag = time.Second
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
	stalls    []spell // of this process
	running   sync.WaitGroup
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

// kind is a sort of client, and the worst trouble among the endpoints that it could be given.
type kind struct {
	client, trouble string
	// chancy says that any proxy loses some of these, by luck.
	chancy bool
}

type count struct{ made, lost int }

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
	a.judgeVerdicts()
	a.judgeLosses()
}

func newArena(t *testing.T) *arena {
	ours := lab.NewRigOn(t, cluster.Start(t))
	theirs := ours.Peer(ours.Store)
	a := &arena{T: t, fleet: ours.Lab.AddFleet(fleetSize, 3), chronicle: chronicle{spells: map[string][]spell{}}}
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
		a.deny(m, true)
		a.guarded = append(a.guarded, m.Name)
	}
	ours.Start()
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
	var clients []*lab.Host
	for _, s := range a.sides {
		clients = append(clients, s.C.Host)
		if probesToo {
			clients = append(clients, s.Node.Host)
		}
	}
	return a.fleet.Deny(m, clients...)
}

func (a *arena) play(history []episode) {
	var playing sync.WaitGroup
	defer playing.Wait()
	began := time.Now()
	for _, e := range history {
		time.Sleep(time.Until(began.Add(e.start)))
		if e.trouble == nil {
			for _, s := range a.sides {
				s.Proxy.Kill()
				s.log += s.Proxy.Log()
				s.Proxy.Relaunch()
			}
			continue
		}
		m := a.fleet.Members[e.member]
		// Mending a second firewall would open the first.
		if slices.Contains(a.closed, m.Name) && strings.HasPrefix(e.name, "policy") {
			e.trouble = &troubles[slices.IndexFunc(troubles, func(t trouble) bool { return t.name == "policy" })]
		}
		if e.trouble == &closeAll {
			m.Name = "all" // so that no client's losses are put down to it
		}
		a.chronicle.begin(m.Name, e.trouble)
		mends := e.inject(a, m)
		playing.Go(func() {
			time.Sleep(time.Until(began.Add(e.end)))
			for _, mend := range mends {
				mend()
			}
			a.chronicle.end(m.Name)
		})
	}
}

// repeat calls f with 0, 1, 2 and so on, until ctx ends.
func (a *arena) repeat(ctx context.Context, every time.Duration, f func(int)) {
	a.running.Go(func() {
		ticker := time.NewTicker(every)
		defer ticker.Stop()
		for i := 0; ctx.Err() == nil; i++ {
			f(i)
			<-ticker.C
		}
	})
}

// noteStalls records when a busy machine holds this process up. It is what delays packets, so
// a node that is meant to be slow is then silent for longer than nftproxy waits.
func (a *arena) noteStalls(ctx context.Context) {
	const tick, stall = 20 * time.Millisecond, 200 * time.Millisecond
	last := time.Now()
	a.repeat(ctx, tick, func(int) {
		now := time.Now()
		if now.Sub(last) > stall {
			a.stalls = append(a.stalls, spell{from: last, to: now})
		}
		last = now
	})
}

// heldUp reports whether a stall lengthened a member's delay just before a time.
func (a *arena) heldUp(member string, at time.Time) bool {
	since := at.Add(-lag)
	return slices.ContainsFunc(a.chronicle.during(member, since, at), func(s spell) bool { return s.name == "delay" }) &&
		slices.ContainsFunc(a.stalls, func(s spell) bool { return s.from.Before(at) && s.to.After(since) })
}

func (a *arena) startClients(ctx context.Context, s *side) {
	for _, c := range []struct {
		name      string
		from      *lab.Host
		probe     lab.Probe
		port      uint16
		perSecond time.Duration
	}{
		{"TCP, waits 10 s", s.Client, lab.Probe{Timeout: 10 * time.Second}, lab.ServicePort, 20},
		{"TCP, waits 0.5 s", s.Client, lab.Probe{Timeout: 500 * time.Millisecond}, lab.ServicePort, 20},
		{"DNS", s.Client, lab.Probe{Protocol: lab.UDP, Timeout: 5 * time.Second}, 53, 10},
		{"", s.C.Host, lab.Probe{Timeout: 1100 * time.Millisecond}, lab.ServicePort, 30}, // whom policies deny
	} {
		a.repeat(ctx, time.Second/c.perSecond, func(i int) {
			a.running.Go(func() {
				g, probe, began := a.groups[i%len(a.groups)], c.probe, time.Now()
				probe.To = frontend(g.plain, c.port)
				if o := c.from.Send(probe); c.name != "" {
					k := a.kindOf(c.name, g.names(), began)
					k.chancy = k.chancy || probe.Timeout < time.Second // a busy machine is enough
					s.count(k, o.Verdict != lab.Answered)
				}
			})
		})
	}
	for _, g := range a.groups {
		flow, held := s.Client.DialUDP(frontend(g.plain, lab.ServicePort)), s.Client.Hold(frontend(g.plain, lab.ServicePort))
		a.keepSession(ctx, s, "UDP session", flow.Ask)
		a.keepSession(ctx, s, "sticky client", func() lab.Outcome { return s.Client.Probe(lab.TCP, frontend(g.sticky, lab.ServicePort)) })
		a.repeat(ctx, time.Second, func(int) {
			o := held.Ask()
			// TCP outlasts both silence and a router's errors.
			for o.Verdict == lab.Dropped || errors.Is(o.Err, syscall.EHOSTUNREACH) {
				if ctx.Err() != nil {
					return
				}
				o = held.Await(time.Second)
			}
			s.count(kind{client: "held TCP", trouble: "any"}, o.Pod != held.First.Pod)
		})
	}
}

// keepSession counts a session as lost when another pod answers it, unless its own was silent for long.
func (a *arena) keepSession(ctx context.Context, s *side, name string, ask func() lab.Outcome) {
	var pod string
	var answered time.Time
	a.repeat(ctx, time.Second/2, func(int) {
		asked := time.Now()
		o := ask()
		if o.Verdict != lab.Answered {
			return
		}
		long := func(s spell) bool { return s.silent && s.to.Sub(s.from) > mayMoveAfter }
		if pod != "" && !slices.ContainsFunc(a.chronicle.during(pod, answered.Add(-lag), time.Now()), long) {
			k := a.kindOf(name, []string{pod}, answered)
			k.chancy = false
			s.count(k, o.Pod != pod)
		}
		pod, answered = o.Pod, asked
	})
}

func (a *arena) kindOf(client string, members []string, since time.Time) kind {
	worst := len(troubles)
	for _, m := range members {
		for _, s := range a.chronicle.during(m, since, time.Now()) {
			i := slices.IndexFunc(troubles, func(t trouble) bool { return t.name == s.name })
			if s.lossy {
				i = slices.IndexFunc(troubles, func(t trouble) bool { return t.lossy })
			}
			worst = min(worst, i)
		}
	}
	if worst == len(troubles) {
		return kind{client: client, trouble: "none"}
	}
	t := troubles[worst]
	return kind{client, t.name, t.silent || t.lossy}
}

func (s *side) count(k kind, lost bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.counts[k]
	c.made++
	if lost {
		c.lost++
	}
	s.counts[k] = c
}

var verdictLine = regexp.MustCompile(`(?m)^I(\d{4} \S+) .*"(Setting aside|A node is back).* node="([^"]+)".*`)

// judgeVerdicts compares nftproxy's log with what really happened.
func (a *arena) judgeVerdicts() {
	var aside, back []time.Duration
	for _, m := range verdictLine.FindAllStringSubmatch(a.sides[0].log+a.sides[0].Proxy.Log(), -1) {
		at, err := time.ParseInLocation("2006 0102 15:04:05.000000", fmt.Sprint(time.Now().Year(), " ", m[1]), time.Local)
		lab.Must(a, err)
		silences := func(since time.Time) []spell {
			return slices.DeleteFunc(a.chronicle.during(m[3], since, at), func(s spell) bool { return !s.silent })
		}
		if m[2] != "Setting aside" {
			if all := silences(time.Time{}); len(all) > 0 {
				back = append(back, at.Sub(all[len(all)-1].to))
			}
		} else if recent := silences(at.Add(-lag)); len(recent) > 0 {
			aside = append(aside, at.Sub(recent[0].from))
		} else if a.heldUp(m[3], at) {
			a.Logf("the test itself stalled, and so silenced a node: %s", m[0])
		} else {
			a.Errorf("a node that was answering was set aside: %s", m[0])
		}
	}
	if len(aside) == 0 || len(back) == 0 {
		a.Fatal("no node was set aside and taken back, so the run shows nothing")
	}
	slices.Sort(aside)
	slices.Sort(back)
	a.Logf("%d silent nodes were set aside, after a median of %v and at most %v", len(aside), aside[len(aside)/2], slices.Max(aside))
	a.Logf("they were back after a median of %v and at most %v", back[len(back)/2], slices.Max(back))
}

func (a *arena) judgeLosses() {
	ours, theirs := a.sides[0].counts, a.sides[1].counts
	byName := func(a, b kind) int { return cmp.Or(cmp.Compare(a.client, b.client), cmp.Compare(a.trouble, b.trouble)) }
	for _, k := range slices.SortedFunc(maps.Keys(ours), byName) {
		we, they := ours[k], theirs[k]
		report, allowed := a.Logf, float64(they.lost)
		if k.chancy {
			allowed += 4 * math.Sqrt(float64(we.lost+they.lost)) // standard deviations
		}
		if float64(we.lost) > allowed {
			report = a.Errorf
		}
		report("%-17s %-26s nftproxy lost %5d of %6d, kube-proxy %5d of %6d", k.client, k.trouble, we.lost, we.made, they.lost, they.made)
	}
}
