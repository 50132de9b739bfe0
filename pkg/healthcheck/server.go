package healthcheck

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"sync"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
)

// Server is the health or the metrics server. It is safe for concurrent use.
type Server struct {
	name    string
	handler http.Handler

	mu   sync.Mutex
	addr netip.AddrPort
	stop func()
}

// NewServer returns a server that listens nowhere yet. The name is for messages.
func NewServer(name string, handler http.Handler) *Server {
	return &Server{name: name, handler: handler, stop: func() {}}
}

// Listen moves the server to addr, or stops it if that is not valid. A wildcard
// address covers both families. A failed bind is retried at least every five
// seconds. The first failure goes to fatal or, if that is nil, to the log.
func (s *Server) Listen(addr netip.AddrPort, fatal func(error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if addr != s.addr {
		s.stop()
		s.addr = addr
		s.start(fatal)
	}
}

// Close frees the port.
func (s *Server) Close() { s.Listen(netip.AddrPort{}, nil) }

// WhileClosed calls f with the port free, and takes it again if f says so.
func (s *Server) WhileClosed(f func() (reopen bool)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stop()
	if f() {
		s.start(nil)
	}
}

func (s *Server) start(fatal func(error)) {
	if !s.addr.IsValid() {
		return
	}
	klog.V(1).InfoS("Serving HTTP", "server", s.name, "address", s.addr)
	var first sync.Once
	s.stop = bind.NewClients().Serve(s.addr, s.handler, bind.Config{DualStack: true, Failed: func(err error) {
		first.Do(func() {
			if fatal != nil {
				fatal(fmt.Errorf("start the %s server: %w", s.name, err))
			} else {
				klog.ErrorS(err, "Cannot listen, and will keep trying", "server", s.name)
			}
		})
	}})
}

// reply answers a probe, and returns the status code that it sent.
func reply[Body any](w http.ResponseWriter, ok bool, body Body) int {
	code := http.StatusServiceUnavailable
	if ok {
		code = http.StatusOK
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(body) // fails only if the prober has gone
	return code
}
