// Package bind listens on TCP ports that something else may hold for a while.
package bind

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"
)

// Retries start quickly, since a holder that is exiting lets go in a moment.
const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 5 * time.Second
)

// Hooks are called on the port's own goroutine, with no lock held.
type Hooks struct {
	// Serve is called once, when the port is bound. It should return when the
	// listener is closed.
	Serve func(*net.TCPListener)
	// Failed is called after each failed bind.
	Failed func(error)
}

// Port is a listener, or the effort to get one.
type Port struct {
	network string
	addr    netip.AddrPort
	closed  chan struct{}

	mu       sync.Mutex
	listener *net.TCPListener
}

// Open listens on addr in its own family only, and keeps trying until Close. It
// does not block, and a free port takes connections by the time it returns.
func Open(addr netip.AddrPort, hooks Hooks) *Port {
	if addr.Addr().Is4() {
		return open("tcp4", addr, hooks)
	}
	return open("tcp6", addr, hooks)
}

// OpenDualStack is like [Open], but either wildcard address covers both families.
func OpenDualStack(addr netip.AddrPort, hooks Hooks) *Port { return open("tcp", addr, hooks) }

func open(network string, addr netip.AddrPort, hooks Hooks) *Port {
	p := &Port{network: network, addr: addr, closed: make(chan struct{})}
	listener, err := p.listen()
	go func() {
		for wait := firstRetry; err != nil; wait = min(2*wait, lastRetry) {
			hooks.Failed(err)
			select {
			case <-p.closed:
				return
			case <-time.After(wait):
			}
			listener, err = p.listen()
		}
		if listener != nil {
			hooks.Serve(listener)
		}
	}()
	return p
}

// listen gives neither a listener nor an error once the port is closed.
func (p *Port) listen() (*net.TCPListener, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	select {
	case <-p.closed:
		return nil, nil
	default:
	}
	var config net.ListenConfig
	config.SetMultipathTCP(false) // it costs a second socket, and no client of ours wants it
	listener, err := config.Listen(context.Background(), p.network, p.addr.String())
	if err != nil {
		return nil, err
	}
	p.listener = listener.(*net.TCPListener)
	return p.listener, nil
}

// Close frees the port before it returns. Accepted connections stay open. It
// must be called only once.
func (p *Port) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	close(p.closed)
	if p.listener != nil {
		p.listener.Close()
	}
}
