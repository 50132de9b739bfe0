package bind

import (
	"errors"
	"math"
	"net"
	"net/http"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
	"k8s.io/utils/lru"
)

const (
	// maxClients bounds the memory of one kind of server, at about 25 KiB each.
	maxClients = 256
	// One kind of server may use 1/clientShare of the process's file descriptors. There are four kinds (health,
	// metrics, healthCheckNodePorts and queries), so together they use at most a quarter.
	clientShare = 16
)

// Descriptors returns how many files the process may have open.
func Descriptors() int {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only for a bad argument
	return int(min(limit.Cur, math.MaxInt32))
}

// Clients limits the open connections of one kind of HTTP server. At the limit, a new connection closes the one that
// has been quiet for longest. If new ones had to wait instead, idle clients could keep the kubelet's probes out.
type Clients struct{ open *lru.Cache }

// NewClients returns a limit that several servers may share.
func NewClients() *Clients {
	limit := min(maxClients, max(Descriptors()/clientShare, 1))
	return &Clients{lru.NewWithEvictionFunc(limit, func(conn lru.Key, _ any) { conn.(net.Conn).Close() })}
}

// NewServer returns a server that no slow or silent client can tie up.
func (c *Clients) NewServer(handler http.Handler) *http.Server {
	return &http.Server{
		Handler:           handler,
		ConnState:         c.track,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      time.Minute,
		IdleTimeout:       90 * time.Second,
		MaxHeaderBytes:    32 << 10,
		ErrorLog:          klog.NewStandardLogger("WARNING"),
	}
}

// Serve starts an HTTP server for just this port. stop frees the port, and also closes the connections that clients
// keep alive there.
func (c *Clients) Serve(addr netip.AddrPort, handler http.Handler, config Config) (stop func()) {
	server := c.NewServer(handler)
	config.Serve = func(l *net.TCPListener) {
		if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) && !errors.Is(err, net.ErrClosed) {
			klog.ErrorS(err, "HTTP server stopped", "address", addr)
		}
	}
	port := Open(addr, config)
	return func() {
		port.Close()
		server.Close()
	}
}

func (c *Clients) track(conn net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		c.open.Add(conn, nil)
	case http.StateActive, http.StateIdle:
		c.open.Get(conn) // makes it the most recent
	case http.StateClosed, http.StateHijacked:
		c.open.Remove(conn)
	}
}
