// Package bind opens the proxy's listening ports. It retries a port that another process holds, passes sockets on in
// an upgrade, and limits how many connections clients can keep open.
package bind

import (
	"context"
	"math"
	"net"
	"net/netip"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// retries paces the attempts to bind. The first come quickly, because a process that is exiting frees its ports soon.
var retries = wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Cap: 5 * time.Second, Steps: math.MaxInt}

// Config says how to use a port. Its functions are called on the port's own goroutine, with no lock held.
type Config struct {
	// DualStack makes either wildcard address cover both families.
	DualStack bool
	// Serve is called once, when the port is bound. It should return when the
	// listener is closed.
	Serve func(*net.TCPListener)
	// Failed is called after each failed bind.
	Failed func(error)
}

// OncePerService returns a [Config.Failed] that calls report once for each Service that owns the port. If the port
// passes to another Service, that one is told of the failure too. owner returns the zero name for a port that is
// closing.
func OncePerService(owner func() model.Name, report func(model.Name, error)) func(error) {
	var told model.Name
	return func(err error) {
		if service := owner(); service != told && service != (model.Name{}) {
			told = service
			report(service, err)
		}
	}
}

// Name says what a port was asked to listen on.
type Name struct {
	Network string
	Addr    netip.AddrPort
}

// Port is a listening socket, or a goroutine that keeps trying to bind one.
type Port struct {
	Name
	cancel context.CancelFunc

	mu       sync.Mutex
	listener *net.TCPListener
}

// Open listens on addr, and keeps trying until Close. It does not block, and a
// free port takes connections by the time it returns.
func Open(addr netip.AddrPort, c Config) *Port {
	network := "tcp"
	if !c.DualStack {
		network = model.PerFamily[string]{"tcp4", "tcp6"}[model.FamilyOf(addr.Addr())]
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &Port{Name: Name{network, addr}, cancel: cancel}
	listener, err := p.listen(ctx)
	go func() {
		if err != nil {
			c.Failed(err)
			listener = p.retry(ctx, c.Failed)
		}
		if listener != nil {
			c.Serve(listener)
		}
	}()
	return p
}

// retry returns nil if the port is closed first.
func (p *Port) retry(ctx context.Context, failed func(error)) (listener *net.TCPListener) {
	_ = retries.DelayFunc().Until(ctx, false, true, func(ctx context.Context) (done bool, err error) {
		listener, err = p.listen(ctx)
		if err != nil && ctx.Err() == nil {
			failed(err)
		}
		return err == nil, nil
	})
	return listener
}

func (p *Port) listen(ctx context.Context) (*net.TCPListener, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	p.listener = takeAdopted(p.Name)
	if p.listener == nil {
		var config net.ListenConfig
		config.SetMultipathTCP(false) // it costs a second socket, and no client of ours wants it
		listener, err := config.Listen(ctx, p.Network, p.Addr.String())
		if err != nil {
			return nil, err
		}
		p.listener = listener.(*net.TCPListener)
	}
	register(p)
	return p.listener, nil
}

// Close frees the port before it returns. Accepted connections stay open.
func (p *Port) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cancel()
	if p.listener != nil {
		p.listener.Close()
		unregister(p)
	}
}
