// Package relay serves TCP NodePorts on 127.0.0.1 and ::1 from user space.
//
// The kernel can translate loopback traffic only with route_localnet, which
// also lets neighbours reach whatever listens on the node's loopback, and has no
// IPv6 equivalent.
package relay

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
)

const (
	// acceptRetry is the wait after a failed accept, which means that
	// descriptors or memory have run out.
	acceptRetry = 250 * time.Millisecond
	// maxConnections bounds the memory that local clients can take.
	maxConnections = 8192
	// A connection has two sockets and two pipes.
	descriptorsEach = 6
)

// Target says where a NodePort's connections go.
type Target struct {
	Service   model.Name
	Endpoints plan.Backends
	Affinity  time.Duration // zero without ClientIP affinity
}

// Relay holds the listeners. Its methods may be called from any goroutine, and
// do not block.
type Relay struct {
	metrics  *metrics.Metrics
	failed   func(model.Name, error)
	slots    chan struct{} // holds one value for each open connection
	warnFull rate.Sometimes

	mu        sync.Mutex
	listeners map[netip.AddrPort]listener
}

type listener struct {
	port *bind.Port
	pool *pool
}

// New returns a relay with no listeners. A port that cannot be bound is
// retried, and reported to failed once for each Service, on another goroutine.
func New(m *metrics.Metrics, failed func(service model.Name, err error)) *Relay {
	// Half of the descriptors are left to the rest of the proxy.
	limit := min(maxConnections, bind.Descriptors()/2/descriptorsEach)
	return &Relay{
		metrics:   m,
		failed:    failed,
		slots:     make(chan struct{}, limit),
		warnFull:  rate.Sometimes{Interval: time.Minute},
		listeners: map[netip.AddrPort]listener{},
	}
}

// Set relays a frontend's port on the loopback address of its family. Without
// endpoints it is the same as Delete. Frontends other than TCP are ignored, and
// open connections keep their endpoint.
func (r *Relay) Set(frontend model.Frontend, target Target) {
	if frontend.Protocol != model.TCP {
		return
	}
	addr := netip.AddrPortFrom(model.Localhost[frontend.Family()], frontend.Port)
	// The API forbids these addresses, and they could lead back to a relay.
	target.Endpoints = slices.DeleteFunc(slices.Clone(target.Endpoints), func(b plan.Backend) bool {
		return b.Addr.IsLoopback() || b.Addr.IsUnspecified()
	})

	r.mu.Lock()
	defer r.mu.Unlock()
	l, open := r.listeners[addr]
	switch {
	case len(target.Endpoints) > 0 && open:
		l.pool.set(target)
	case len(target.Endpoints) > 0:
		r.listeners[addr] = r.listen(addr, &pool{target: target})
	case open:
		l.port.Close()
		delete(r.listeners, addr)
	}
}

// Delete frees a frontend's port, if it was relayed. Open connections go on.
func (r *Relay) Delete(frontend model.Frontend) { r.Set(frontend, Target{}) }

// Close frees every port. Open connections go on until they or the process
// end, so that a relay can be replaced without losing one.
func (r *Relay) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range r.listeners {
		l.port.Close()
	}
	clear(r.listeners)
}

func (r *Relay) listen(addr netip.AddrPort, p *pool) listener {
	family := model.FamilyOf(addr.Addr())
	report := bind.OncePerService(p.service, r.failed)
	return listener{pool: p, port: bind.Open(addr, bind.Hooks{
		Serve: func(l *net.TCPListener) {
			r.metrics.AddRelayListeners(family, 1)
			defer r.metrics.AddRelayListeners(family, -1)
			r.accept(l, p)
		},
		Failed: func(err error) {
			r.metrics.RelayBindFailed(family)
			report(err)
		},
	})}
}

func (r *Relay) accept(l *net.TCPListener, p *pool) {
	for {
		client, err := l.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			klog.V(2).InfoS("Cannot accept a localhost NodePort connection", "service", p.service(), "err", err)
			time.Sleep(acceptRetry)
		default:
			r.admit(client, p)
		}
	}
}

func (r *Relay) admit(client *net.TCPConn, p *pool) {
	select {
	case r.slots <- struct{}{}:
		go func() {
			forward(client, p)
			<-r.slots
		}()
	default:
		r.warnFull.Do(func() {
			klog.InfoS("Refusing localhost NodePort connections: too many are open",
				"service", p.service(), "limit", cap(r.slots))
		})
		reset(client)
	}
}
