package relay

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

// maxClients bounds a pool's affinity records. Clients are on this host, so
// there is seldom more than one.
const maxClients = 1024

// pool chooses endpoints for one listener. It is never empty.
type pool struct {
	mu      sync.Mutex
	target  target
	clients map[netip.Addr]record
}

// record is a client's affinity. It holds the time of the last connection and not of expiry, so that a change of
// the Service's timeout applies to existing records.
type record struct {
	endpoint netip.AddrPort
	used     time.Time
}

func (p *pool) service() model.Name {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.target.Service
}

// set replaces the target. It forgets the clients of an endpoint that has left, so they do not return if it does.
func (p *pool) set(t target) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t.Affinity == 0 || t.Service != p.target.Service {
		p.clients = nil
	}
	endpoints := t.Endpoints.Targets()
	maps.DeleteFunc(p.clients, func(_ netip.Addr, r record) bool {
		return p.expired(r) || !slices.Contains(endpoints, r.endpoint)
	})
	p.target = t
}

// pick chooses the endpoint of a new connection.
func (p *pool) pick(client netip.Addr) netip.AddrPort {
	p.mu.Lock()
	defer p.mu.Unlock()
	r, known := p.clients[client]
	if !known || p.expired(r) {
		r.endpoint = draw(p.target.Endpoints)
	}
	if p.target.Affinity > 0 && (known || p.makeRoom()) {
		p.clients[client] = record{r.endpoint, time.Now()}
	}
	return r.endpoint
}

// draw chooses at random, by weight.
func draw(backends plan.Backends) (chosen netip.AddrPort) {
	total := 0.0
	for _, b := range backends {
		total += float64(b.Weight)
		if rand.Float64()*total < float64(b.Weight) {
			chosen = b.Target()
		}
	}
	return chosen
}

func (p *pool) expired(r record) bool { return time.Since(r.used) >= p.target.Affinity }

// makeRoom reports whether another client can be recorded.
func (p *pool) makeRoom() bool {
	if p.clients == nil {
		p.clients = map[netip.Addr]record{}
	}
	if len(p.clients) >= maxClients {
		maps.DeleteFunc(p.clients, func(_ netip.Addr, r record) bool { return p.expired(r) })
	}
	return len(p.clients) < maxClients
}
