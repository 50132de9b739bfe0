//go:build soak || e2e

package soak

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// trouble is a kind of fault of one node.
type trouble struct {
	name           string
	shortest, most time.Duration
	// silent says that the node answers nobody, and lossy that it loses connections under any proxy.
	silent, lossy bool
	inject        func(*arena, lab.Member) []func()
}

const second = time.Second

// troubles starts with those that cost clients the most.
var troubles = []trouble{
	{name: "death, told by a router", shortest: 8 * second, most: 20 * second, silent: true, inject: everything(lab.Unreachable)},
	{name: "death", shortest: 8 * second, most: 20 * second, silent: true, inject: everything(lab.Silent)},
	{name: "loss", shortest: 5 * second, most: 20 * second, lossy: true, inject: everything(lab.Lossy)},
	{name: "pause", shortest: second, most: 3 * second, silent: true, inject: everything(lab.Silent)},
	{name: "delay", shortest: 5 * second, most: 20 * second, inject: everything(lab.Delayed)},
	{name: "slow server", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.fleet.Inject(lab.Delayed, m.PodIP)}
	}},
	{name: "policy", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.deny(m, true)}
	}},
	{name: "policy, both ports closed", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.deny(m, true), a.fleet.Inject(lab.No10250, m.IP), a.fleet.Inject(lab.No10256, m.IP)}
	}},
	{name: "policy, one port open", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.deny(m, true), a.fleet.Inject(lab.NoPing, m.IP), a.fleet.Inject(lab.No10256, m.IP)}
	}},
	// A pod that is under default-deny goes on denying probes. Any other must go on
	// answering them: a node that falls silent together with its pods is a dead one.
	{name: "policy, node closed", shortest: 5 * second, most: 20 * second, inject: func(a *arena, m lab.Member) []func() {
		return []func(){a.deny(m, false), a.fleet.Inject(lab.Silent, m.IP)}
	}},
	{name: "policy, loss", shortest: 5 * second, most: 20 * second, lossy: true, inject: func(a *arena, m lab.Member) []func() {
		return append(everything(lab.Lossy)(a, m), a.deny(m, true))
	}},
}

// closeAll is a new firewall around all nodes. It is the trouble of no one member, and costs no client anything.
var closeAll = trouble{inject: func(a *arena, _ lab.Member) []func() {
	var nodes []netip.Addr
	for _, m := range a.fleet.Members {
		nodes = append(nodes, m.IP)
	}
	return []func(){a.fleet.Inject(lab.Closed, nodes...)}
}}

func everything(fault lab.Fault) func(*arena, lab.Member) []func() {
	return func(a *arena, m lab.Member) []func() { return []func(){a.fleet.Inject(fault, lab.Addrs(m)...)} }
}

// episode is one trouble of one member or, with no trouble, a restart of both proxies.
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
	var round []int
	for at := time.Duration(0); at < length; at += newTroubleEvery {
		if len(round) == 0 {
			round = random.Perm(len(troubles))
		}
		member := random.IntN(members)
		for freeAt[member] > at {
			member = random.IntN(members)
		}
		t := &troubles[round[0]]
		round = round[1:]
		end := min(length, at+t.shortest+time.Duration(random.Int64N(int64(t.most-t.shortest))))
		history = append(history, episode{t, member, at, end})
		freeAt[member] = end + rest
	}
	for at := min(restartEvery, length*2/3); at < length; at += restartEvery {
		history = append(history, episode{start: at})
	}
	for at := min(closeAllEvery, length*4/5); at < length; at += closeAllEvery {
		history = append(history, episode{trouble: &closeAll, start: at, end: min(length, at+closeAllFor)})
	}
	slices.SortStableFunc(history, func(a, b episode) int { return cmp.Compare(a.start, b.start) })
	return history
}

// spell is when an episode really took place, at the widest.
type spell struct {
	*trouble
	from, to time.Time // to is zero while it lasts
}

// chronicle holds each member's spells, in order.
type chronicle struct {
	mu     sync.Mutex
	spells map[string][]spell
}

func (c *chronicle) begin(member string, t *trouble) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spells[member] = append(c.spells[member], spell{trouble: t, from: time.Now()})
}

func (c *chronicle) end(member string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spells[member][len(c.spells[member])-1].to = time.Now()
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
