//go:build soak || e2e

package soak

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	// mayMoveAfter is the silence after which nftproxy moves sessions on purpose.
	mayMoveAfter = 5 * time.Second
	// idleFor separates the packets of an idle session, so that a node can be set aside for long between two.
	idleFor = 9 * time.Second
	// lull is how long only denied clients ask for the Services of a member that is sealed.
	lull = 9 * time.Second
	// hangsAfter is when a client gives up on a connection to a pod that has vanished.
	hangsAfter = 40 * time.Second
)

// kind is a sort of client, and the worst trouble among the endpoints that it could be given.
type kind struct {
	client, trouble string
	// chancy says that any proxy loses some of these, by luck.
	chancy bool
}

type count struct {
	made, lost int
	examples   []example // the first few losses
}

type example struct {
	began, ended time.Time
	outcome      lab.Outcome
	members      []string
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
				if c.from == s.Client && a.inLull(g) {
					return
				}
				probe.To = frontend(g.plain, c.port)
				if o := c.from.Send(probe); c.name != "" {
					k := a.kindOf(c.name, g.names(), began)
					k.chancy = k.chancy || probe.Timeout < time.Second // a busy machine is enough
					a.count(s, k, o.Verdict != lab.Answered, began, o, g.names()...)
				}
			})
		})
	}
	for _, g := range a.groups {
		plain, sticky := frontend(g.plain, lab.ServicePort), frontend(g.sticky, lab.ServicePort)
		a.keepSession(ctx, s, g, "UDP session", time.Second/2, s.Client.DialUDP(plain).Ask)
		a.keepSession(ctx, s, g, "idle UDP session", idleFor, s.Client.DialUDP(plain).Ask)
		a.keepSession(ctx, s, g, "sticky client", time.Second/2, func() lab.Outcome { return s.Client.Probe(lab.TCP, sticky) })
		a.keepSession(ctx, s, g, "idle sticky client", idleFor, func() lab.Outcome { return s.B.Probe(lab.TCP, sticky) })
		a.repeat(ctx, time.Second, func(int) { a.holdConnection(ctx, s, g) })
	}
}

func (a *arena) inLull(g group) bool {
	since := time.Now().Add(-lull)
	return slices.ContainsFunc(g.members, func(m lab.Member) bool {
		return slices.ContainsFunc(a.chronicle.during(m.Name, since, time.Now()), func(s spell) bool {
			return s.trouble == sealing && s.from.After(since)
		})
	})
}

// keepSession counts a session as lost when another pod answers it, unless its own has died or was silent for long.
func (a *arena) keepSession(ctx context.Context, s *side, g group, name string, every time.Duration, ask func() lab.Outcome) {
	var pod string
	var answered time.Time
	a.repeat(ctx, every, func(int) {
		if a.inLull(g) {
			return
		}
		asked := time.Now()
		o := ask()
		if o.Verdict != lab.Answered {
			return
		}
		ends := func(s spell) bool { return s.is(fatal) || s.is(silent) && s.to.Sub(s.from) > mayMoveAfter }
		if pod != "" && !slices.ContainsFunc(a.chronicle.during(pod, answered.Add(-lag), time.Now()), ends) {
			k := a.kindOf(name, []string{pod}, answered)
			k.chancy = false
			a.count(s, k, o.Pod != pod, answered, o, pod)
		}
		pod, answered = o.Pod, asked
	})
}

// holdConnection uses one TCP connection once a second, until it breaks. Only a pod that vanishes
// may break it, and then it counts as lost if the client is left hanging.
func (a *arena) holdConnection(ctx context.Context, s *side, g group) {
	began, conn := time.Now(), s.Client.DialTCP(frontend(g.plain, lab.ServicePort))
	defer conn.Close()
	pod := conn.Await(5 * time.Second).Pod
	vanished := func(by time.Time) bool {
		return slices.ContainsFunc(a.chronicle.during(pod, began, by), func(s spell) bool { return s.trouble == vanishing })
	}
	for pod != "" && ctx.Err() == nil {
		asked, o := time.Now(), conn.Ask()
		// TCP outlasts both silence and a router's errors.
		waiting := func() bool { return o.Verdict == lab.Dropped || errors.Is(o.Err, syscall.EHOSTUNREACH) }
		for waiting() && (time.Since(asked) < hangsAfter || !vanished(time.Now().Add(-hangsAfter))) {
			if ctx.Err() != nil {
				return
			}
			o = conn.Await(time.Second)
		}
		broken := o.Pod != pod
		if broken && vanished(time.Now()) {
			a.count(s, kind{"held TCP", vanishing.name, true}, waiting(), asked, o, pod)
		} else {
			a.count(s, kind{client: "held TCP", trouble: "any other"}, broken, asked, o, pod)
		}
		if broken {
			return
		}
		time.Sleep(time.Second)
		for ctx.Err() == nil && a.inLull(g) {
			time.Sleep(time.Second)
		}
	}
}

func (a *arena) kindOf(client string, members []string, since time.Time) kind {
	worst := len(troubles)
	for _, m := range members {
		for _, s := range a.chronicle.during(m, since, time.Now()) {
			if s.is(lossy) {
				s.trouble = loss
			}
			worst = min(worst, slices.Index(troubles, s.trouble))
		}
	}
	if worst == len(troubles) {
		return kind{client: client, trouble: "none"}
	}
	t := troubles[worst]
	return kind{client, t.name, t.is(silent | lossy | fatal)}
}

// count takes the outcome of what a client began at some time, with one of some members.
func (a *arena) count(s *side, k kind, lost bool, began time.Time, o lab.Outcome, members ...string) {
	const maxExamples = 3
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.counts[k]
	c.made++
	if lost {
		c.lost++
	}
	if lost && len(c.examples) < maxExamples {
		c.examples = append(c.examples, example{began, time.Now(), o, members})
	}
	s.counts[k] = c
}
