// Package relay serves TCP NodePorts on 127.0.0.1 and ::1 from user space.
//
// The kernel can translate loopback traffic only with route_localnet, which
// also lets neighbours reach whatever listens on the node's loopback, and has no
// IPv6 equivalent.
package relay

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/metrics"
	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset"
	"github.com/nftproxy/nftproxy/pkg/proxier/workers"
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

// target says where a NodePort's connections go.
type target struct {
	Service   model.Name
	Endpoints plan.Backends
	Affinity  time.Duration // zero without ClientIP affinity
}

// Worker implements [workers.Worker].
type Worker struct {
	metrics  *metrics.Metrics
	warn     workers.Warn
	slots    chan struct{} // holds one value for each open connection
	warnFull rate.Sometimes

	// For the sync loop only, and for Close once that has ended.
	settings  *ruleset.Settings
	nodePorts ruleset.RulesByFrontend
	listeners map[model.Frontend]listener
}

type listener struct {
	port *bind.Port
	pool *pool
}

// New returns a worker that listens nowhere yet.
func New(m *metrics.Metrics, warn workers.Warn) *Worker {
	// Half of the descriptors are left to the rest of the proxy.
	limit := min(maxConnections, bind.Descriptors()/2/descriptorsEach)
	return &Worker{
		metrics: m, warn: warn, slots: make(chan struct{}, limit), warnFull: rate.Sometimes{Interval: time.Minute},
		nodePorts: ruleset.RulesByFrontend{}, listeners: map[model.Frontend]listener{},
	}
}

// Run implements [workers.Worker]. The ports stay open until Close, so that an upgrade can hand them over.
func (*Worker) Run(context.Context) {}

// Close frees the ports. Open connections go on until they or the process end.
func (w *Worker) Close() {
	for nodePort := range w.listeners {
		w.set(nodePort, target{})
	}
}

// Apply implements [workers.Worker].
func (w *Worker) Apply(c *workers.Commit) {
	changed := w.nodePorts.FollowNodePorts(c.Changes)
	if c.Settings != w.settings {
		w.settings = c.Settings
		changed = slices.AppendSeq(changed, maps.Keys(w.nodePorts))
	}
	for _, nodePort := range changed {
		var t target
		if rules := w.nodePorts[nodePort]; rules != nil && w.settings.Relay[nodePort.Family()] {
			t = target{rules.Service(), rules.Port.Backends(rules.Pool(w.settings.RelayOrigin())), rules.Affinity()}
		}
		w.set(nodePort, t)
	}
}

// set relays a TCP NodePort on the loopback address of its family or, without
// endpoints, frees that port. Open connections keep their endpoint.
func (w *Worker) set(nodePort model.Frontend, t target) {
	// The API server forbids endpoints with these addresses. One that got in could make the relay connect to
	// itself.
	t.Endpoints = slices.DeleteFunc(slices.Clone(t.Endpoints), func(b plan.Backend) bool {
		return b.Addr.IsLoopback() || b.Addr.IsUnspecified()
	})
	l, open := w.listeners[nodePort]
	switch {
	case nodePort.Protocol != model.TCP:
	case len(t.Endpoints) > 0 && open:
		l.pool.set(t)
	case len(t.Endpoints) > 0:
		w.listeners[nodePort] = w.listen(nodePort, &pool{target: t})
	case open:
		l.port.Close()
		delete(w.listeners, nodePort)
	}
}

// listen opens a NodePort on loopback. If the port is taken, package bind keeps trying, and the Service is warned
// once.
func (w *Worker) listen(nodePort model.Frontend, p *pool) listener {
	family := nodePort.Family()
	report := bind.OncePerService(p.service, func(service model.Name, err error) {
		w.warn(service, model.Problem{Reason: "FailedToRelayLocalhostNodePort", Message: err.Error() + "; retrying"})
	})
	return listener{pool: p, port: bind.Open(netip.AddrPortFrom(model.Localhost[family], nodePort.Port), bind.Config{
		Serve: func(l *net.TCPListener) {
			w.metrics.AddRelayListeners(family, 1)
			defer w.metrics.AddRelayListeners(family, -1)
			w.accept(l, p)
		},
		Failed: func(err error) {
			w.metrics.RelayBindFailed(family)
			report(err)
		},
	})}
}

func (w *Worker) accept(l *net.TCPListener, p *pool) {
	for {
		client, err := l.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			klog.V(2).InfoS("Cannot accept a localhost NodePort connection", "service", p.service(), "err", err)
			time.Sleep(acceptRetry)
		default:
			w.admit(client, p)
		}
	}
}

func (w *Worker) admit(client *net.TCPConn, p *pool) {
	select {
	case w.slots <- struct{}{}:
		go func() {
			forward(client, p)
			<-w.slots
		}()
	default:
		w.warnFull.Do(func() {
			klog.InfoS("Refusing localhost NodePort connections: too many are open",
				"service", p.service(), "limit", cap(w.slots))
		})
		reset(client)
	}
}
