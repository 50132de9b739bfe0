package healthcheck

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"

	"k8s.io/klog/v2"

	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
)

// Serve serves handler on addr until ctx ends, and then returns nil with the
// port free. A wildcard address covers both families. A failed bind is logged
// and retried at least every five seconds or, with hardFail, returned. The name
// says in messages which server this is.
func Serve(ctx context.Context, name string, addr netip.AddrPort, handler http.Handler, hardFail bool) error {
	server := bind.NewClients().NewServer(handler)
	defer server.Close()

	fatal := make(chan error, 1)
	var report sync.Once
	port := bind.OpenDualStack(addr, bind.Hooks{
		Serve: func(listener *net.TCPListener) {
			klog.V(1).InfoS("Serving HTTP", "server", name, "address", addr)
			serve(server, listener)
		},
		Failed: func(err error) {
			report.Do(func() {
				if hardFail {
					fatal <- fmt.Errorf("start the %s server: %w", name, err)
				} else {
					klog.ErrorS(err, "Cannot listen, and will keep trying", "server", name)
				}
			})
		},
	})
	defer port.Close()

	select {
	case <-ctx.Done():
		return nil
	case err := <-fatal:
		return err
	}
}

func serve(server *http.Server, listener net.Listener) {
	err := server.Serve(listener)
	if !errors.Is(err, http.ErrServerClosed) && !errors.Is(err, net.ErrClosed) {
		klog.ErrorS(err, "HTTP server stopped", "address", listener.Addr())
	}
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
