package relay

import (
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

func addresses(n int) (addrs []netip.Addr) {
	for addr := netip.MustParseAddr("10.0.0.1"); len(addrs) < n; addr = addr.Next() {
		addrs = append(addrs, addr)
	}
	return addrs
}

func stickyTarget() target {
	to := target{Service: web, Affinity: time.Minute}
	for _, addr := range addresses(4) {
		to.Endpoints = append(to.Endpoints, backends(netip.AddrPortFrom(addr, 80))...)
	}
	return to
}

func (p *pool) pickAll(clients []netip.Addr) (picks []netip.AddrPort) {
	for _, client := range clients {
		picks = append(picks, p.pick(client))
	}
	return picks
}

// With 64 clients, chance cannot pass for affinity.
func TestAffinity(t *testing.T) {
	change := func(p *pool, edit func(*target)) {
		to := stickyTarget()
		edit(&to)
		p.set(to)
	}
	clients := addresses(64)
	for _, c := range []struct {
		name  string
		event func(*pool)
		kept  bool
	}{
		{"just before the timeout", func(*pool) { time.Sleep(time.Minute - 1) }, true},
		{"after the timeout", func(*pool) { time.Sleep(time.Minute) }, false},
		{"refreshed by each connection", func(p *pool) {
			time.Sleep(time.Minute - 1)
			p.pickAll(clients)
			time.Sleep(time.Minute - 1)
		}, true},
		{"endpoints reordered", func(p *pool) { change(p, func(t *target) { slices.Reverse(t.Endpoints) }) }, true},
		{"timeout raised", func(p *pool) {
			change(p, func(t *target) { t.Affinity = time.Hour })
			time.Sleep(30 * time.Minute)
		}, true},
		{"timeout raised too late", func(p *pool) {
			time.Sleep(time.Minute)
			change(p, func(t *target) { t.Affinity = time.Hour })
		}, false},
		{"timeout lowered", func(p *pool) {
			change(p, func(t *target) { t.Affinity = time.Second })
			time.Sleep(time.Second)
		}, false},
		{"switched off", func(p *pool) { change(p, func(t *target) { t.Affinity = 0 }) }, false},
		{"another Service has the port", func(p *pool) { change(p, func(t *target) { t.Service = api }) }, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := &pool{target: stickyTarget()}
				before := p.pickAll(clients)
				c.event(p)
				if kept := slices.Equal(before, p.pickAll(clients)); kept != c.kept {
					t.Errorf("kept = %v, want %v", kept, c.kept)
				}
			})
		})
	}
}

func TestAClientMovesOnceAndStaysMoved(t *testing.T) {
	p, clients := &pool{target: stickyTarget()}, addresses(64)
	before := p.pickAll(clients)
	gone, without := before[0], stickyTarget()
	without.Endpoints = slices.DeleteFunc(without.Endpoints, func(b plan.Backend) bool { return b.Target() == gone })
	p.set(without)
	during := p.pickAll(clients)
	for i := range clients {
		if moved := during[i] != before[i]; moved != (before[i] == gone) {
			t.Errorf("%s left, and a client of %s went to %s", gone, before[i], during[i])
		}
	}
	p.set(stickyTarget())
	if !slices.Equal(during, p.pickAll(clients)) {
		t.Error("clients moved when the endpoint came back")
	}
}

func TestAFullAffinityTableStillServes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, clients := &pool{target: stickyTarget()}, addresses(maxClients+64)
		if slices.Contains(p.pickAll(clients), netip.AddrPort{}) || len(p.clients) != maxClients {
			t.Errorf("want every client served and %d recorded; %d are", maxClients, len(p.clients))
		}
		time.Sleep(time.Minute)
		if late := clients[maxClients:]; !slices.Equal(p.pickAll(late), p.pickAll(late)) {
			t.Error("expired records did not make room")
		}
	})
}
