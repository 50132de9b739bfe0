package daemon

import (
	"context"
	"net/http"
	"net/netip"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/healthcheck"
)

// server is the health or the metrics server. It is safe for concurrent use.
type server struct {
	jobs    *jobs
	name    string
	handler http.Handler

	mu   sync.Mutex
	addr netip.AddrPort
	stop func()
}

func newServer(j *jobs, name string, handler http.Handler) *server {
	return &server{jobs: j, name: name, handler: handler, stop: func() {}}
}

// listen moves the server to addr, or stops it if that is not valid. With
// hardFail, a port that is taken ends the daemon.
func (s *server) listen(addr netip.AddrPort, hardFail bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if addr != s.addr {
		s.stop()
		s.addr = addr
		s.start(hardFail)
	}
}

// whileClosed calls f with the port free.
func (s *server) whileClosed(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stop()
	f()
	s.start(false)
}

func (s *server) start(hardFail bool) {
	if addr := s.addr; addr.IsValid() && s.jobs.ctx.Err() == nil {
		s.stop = s.jobs.start(func(ctx context.Context) error {
			return healthcheck.Serve(ctx, s.name, addr, s.handler, hardFail)
		})
	}
}
