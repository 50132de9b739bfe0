//go:build soak || e2e

package soak

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// trouble is a kind of fault of one node, or of its pod.
type trouble struct {
	name           string
	shortest, most time.Duration
	traits         trait
	inject         func(*arena, lab.Member) []func()
}

// trait says what a trouble excuses.
type trait uint8

const (
	// silent nodes answer nobody. They may be set aside, and after mayMoveAfter their sessions may move.
	silent trait = 1 << iota
	// seemsSilent nodes are alive, but nothing shows that for longer than a check. They may be set aside, at no cost to any client.
	seemsSilent
	// lossy troubles lose connections under any proxy, by luck.
	lossy
	// fatal troubles end the pod's process, and with it its sessions.
	fatal
)

func (t *trouble) is(some trait) bool { return t.traits&some != 0 }

const second = time.Second

// troubles starts with those that cost clients the most.
var troubles = []*trouble{
	{name: "death, told by a router", shortest: 8 * second, most: 20 * second, traits: silent, inject: everything(lab.Unreachable)},
	death,
	vanishing,
	loss,
	{name: "policy, loss", shortest: 5 * second, most: 20 * second, traits: lossy, inject: func(a *arena, m lab.Member) []func() {
		return append(loss.inject(a, m), a.deny(m, true))
	}},
	{name: "pause", shortest: second, most: 3 * second, traits: silent, inject: everything(lab.Silent)},
	{name: "crashing pod", shortest: 2 * second, most: 12 * second, traits: fatal, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.fleet.Inject(lab.Refusing, m.PodIP)}
	}},
	{name: "long delay", shortest: 5 * second, most: 20 * second, traits: seemsSilent, inject: everything(lab.Distant)},
	{name: "delay", shortest: 5 * second, most: 20 * second, inject: everything(lab.Delayed)},
	{name: "slow server", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.fleet.Inject(lab.Delayed, m.PodIP)}
	}},
	policy,
	{name: "policy, both ports closed", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.deny(m, true), a.fleet.Inject(lab.No10250, m.IP), a.fleet.Inject(lab.No10256, m.IP)}
	}},
	{name: "policy, one port open", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.deny(m, true), a.fleet.Inject(lab.NoPing, m.IP), a.fleet.Inject(lab.No10256, m.IP)}
	}},
	// A pod that is under default-deny goes on denying probes, and any other goes on answering them.
	{name: "policy, node closed", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.deny(m, false), a.fleet.Inject(lab.Silent, m.IP)}
	}},
	sealing,
}

var (
	death     = &trouble{name: "death", shortest: 8 * second, most: 20 * second, traits: silent, inject: everything(lab.Silent)}
	vanishing = &trouble{name: "vanishing pod", shortest: 12 * second, most: 20 * second, traits: fatal, inject: (*arena).vanish}
	loss      = &trouble{name: "loss", shortest: 5 * second, most: 20 * second, traits: lossy, inject: everything(lab.Lossy)}
	policy    = &trouble{name: "policy", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.deny(m, true)}
	}}
	// sealing closes a node and its pod to all probes at once. It comes with a lull, since one reply to any client shows life.
	sealing = &trouble{name: "policy, all probes lost", shortest: lull + 3*second, most: 20 * second, traits: seemsSilent,
		inject: func(a *arena, m lab.Member) []func() {
			return []func(){a.deny(m, true), a.fleet.Inject(lab.Silent, m.IP)}
		}}
	// These are troubles of no member, and the chronicle has them under everybody.
	restart = &trouble{name: "restart of both proxies"}
	stall   = &trouble{name: "stall of the test"}
)

// closeAll is a new firewall around all nodes. It is the trouble of no one member, and costs no client anything.
var closeAll = &trouble{name: "firewall around all nodes", inject: func(a *arena, _ lab.Member) []func() {
	var nodes []netip.Addr
	for _, m := range a.fleet.Members {
		nodes = append(nodes, m.IP)
	}
	return []func(){a.fleet.Inject(lab.Closed, nodes...)}
}}

func everything(fault lab.Fault) func(*arena, lab.Member) []func() {
	return func(a *arena, m lab.Member) []func() { return []func(){a.fleet.Inject(fault, lab.Addrs(m)...)} }
}

// episode is a trouble as it is planned.
type episode struct {
	*trouble
	member     int
	start, end time.Duration
}

const (
	newTroubleEvery            = 1500 * time.Millisecond
	restartEvery               = 3 * time.Minute
	closeAllEvery, closeAllFor = 100 * time.Second, 15 * time.Second
	// rest separates the troubles of one node, so that two pauses do not add up to a death.
	rest = 4 * time.Second
)

// drawHistory depends on its arguments alone. The troubles come in shuffled rounds, so a short history has them all.
func drawHistory(seed uint64, members int, length time.Duration) (history []episode) {
	random := rand.New(rand.NewPCG(seed, 0))
	freeAt := make([]time.Duration, members)
	// A restart forgets the nodes that are set aside, and a death under default-deny is noticed only by luck. So begin
	// with one that is sure to be noticed and to end before the first restart, or a short run might show no return.
	first := episode{death, plainMember, 0, min(length, 12*second)}
	history = append(history, first)
	freeAt[first.member] = first.end + rest
	var round []int
	for at := time.Duration(0); at < length; at += newTroubleEvery {
		if len(round) == 0 {
			round = random.Perm(len(troubles))
		}
		member := random.IntN(members)
		for freeAt[member] > at {
			member = random.IntN(members)
		}
		t := troubles[round[0]]
		round = round[1:]
		end := min(length, at+t.shortest+time.Duration(random.Int64N(int64(t.most-t.shortest))))
		history = append(history, episode{t, member, at, end})
		freeAt[member] = end + rest
	}
	for at := min(restartEvery, length*2/3); at < length; at += restartEvery {
		history = append(history, episode{trouble: restart, start: at})
	}
	for at := min(closeAllEvery, length*4/5); at < length; at += closeAllEvery {
		history = append(history, episode{trouble: closeAll, start: at, end: min(length, at+closeAllFor)})
	}
	slices.SortStableFunc(history, func(a, b episode) int { return cmp.Compare(a.start, b.start) })
	return history
}

// spell is when an episode really took place, at the widest.
type spell struct {
	*trouble
	from, to time.Time // to is zero while it lasts
}

func (s spell) String() string {
	return fmt.Sprintf("%s to %s: %s", s.from.Format(clock), s.to.Format(clock), s.name)
}

// clock is how the proxies' logs give the time.
const clock = "15:04:05.000"

// everybody stands in the chronicle for all members.
const everybody = "everybody"

// chronicle holds each member's spells.
type chronicle struct {
	mu     sync.Mutex
	spells map[string][]spell
}

func (c *chronicle) begin(member string, t *trouble, from time.Time) (end func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := len(c.spells[member])
	c.spells[member] = append(c.spells[member], spell{trouble: t, from: from})
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.spells[member][i].to = time.Now()
	}
}

// with is during for the spells that have one of some traits.
func (c *chronicle) with(some trait, member string, from, to time.Time) []spell {
	return slices.DeleteFunc(c.during(member, from, to), func(s spell) bool { return !s.is(some) })
}

// story tells what befell some members, and everybody, between two times.
func (c *chronicle) story(from, to time.Time, members ...string) string {
	var text strings.Builder
	for _, member := range append(slices.Clip(members), everybody) {
		for _, s := range c.during(member, from, to) {
			fmt.Fprintf(&text, "\n  %s, %v", member, s)
		}
	}
	return text.String()
}

// during returns a member's spells that overlap a time. One that still lasts ends now.
func (c *chronicle) during(member string, from, to time.Time) (overlapping []spell) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.spells[member] {
		if s.to.IsZero() {
			s.to = time.Now()
		}
		if s.from.Before(to) && s.to.After(from) {
			overlapping = append(overlapping, s)
		}
	}
	return overlapping
}
