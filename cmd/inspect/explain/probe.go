package explain

import (
	"context"
	"errors"
	"net"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Probe is what became of a connection from this node straight to an endpoint.
type Probe string

// The results of a probe.
const (
	Answered    Probe = "answered"
	Refused     Probe = "refused"
	Silent      Probe = "silent"
	NoRoute     Probe = "no-route"    // this node has none
	Unreachable Probe = "unreachable" // the next hop is down, or a router or a firewall said so
)

const (
	// probeTimeout leaves time to repeat a lost SYN once.
	probeTimeout = 2 * time.Second
	// maxProbes and concurrentProbes keep a command to eight seconds.
	maxProbes, concurrentProbes = 1024, 256
)

// Probe connects to the TCP and UDP endpoints that are used, or set aside.
func (r *Report) Probe(ctx context.Context) {
	var probes errgroup.Group
	probes.SetLimit(concurrentProbes)
	started := map[*Traffic]bool{}
	for i := range r.Services {
		s := &r.Services[i]
		pools := s.poolTraffic()
		for _, pool := range s.Pools {
			for _, t := range pools[pool.Name] {
				switch {
				case started[t]:
				case t.Protocol == model.SCTP:
					s.note("SCTP endpoints are not probed")
				case len(started) == maxProbes:
					s.note("only the first %d endpoints were probed", maxProbes)
				default:
					started[t] = true
					probes.Go(func() error {
						t.Probe = probe(ctx, t)
						return nil
					})
				}
			}
		}
	}
	_ = probes.Wait() // none fails
}

// probe has no result for a UDP endpoint that stays silent, as most do for an empty datagram.
func probe(ctx context.Context, t *Traffic) Probe {
	if host.RouteTo(t.Address.Addr()).Err != nil {
		return NoRoute
	}
	dialer := net.Dialer{Timeout: probeTimeout}
	conn, err := dialer.DialContext(ctx, strings.ToLower(t.Protocol.String()), t.Address.String())
	if err == nil {
		defer conn.Close()
	}
	isUDP := t.Protocol == model.UDP
	if err == nil && isUDP {
		err = exchangeDatagram(conn)
	}
	var netErr net.Error
	timedOut := errors.As(err, &netErr) && netErr.Timeout()
	switch {
	case err == nil:
		return Answered
	case errors.Is(err, unix.ECONNREFUSED):
		return Refused
	case errors.Is(err, unix.EHOSTUNREACH), errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EACCES),
		timedOut && host.RouteTo(t.Address.Addr()).Unresolved:
		return Unreachable
	case timedOut && !isUDP:
		return Silent
	}
	return ""
}

func exchangeDatagram(conn net.Conn) error {
	if err := conn.SetDeadline(time.Now().Add(probeTimeout)); err != nil {
		return err
	}
	if _, err := conn.Write(nil); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 1))
	return err
}
