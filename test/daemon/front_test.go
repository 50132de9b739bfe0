//go:build e2e

package daemon

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"path"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// front stands between the proxy and the API server, and can delay what is
// asked about one resource.
type front struct {
	url  string
	next http.Handler

	mu      sync.Mutex
	gates   map[string]*gate
	cancels map[string][]context.CancelFunc
}

// gate holds requests until open is closed.
type gate struct {
	arrived, open chan struct{}
	once          sync.Once
}

func newFront(r *lab.Rig, c *cluster.Cluster) *front {
	target, err := url.Parse(c.URL)
	r.Must(err)
	reverse := httputil.NewSingleHostReverseProxy(target)
	reverse.FlushInterval, reverse.ErrorLog = -1, log.New(io.Discard, "", 0)
	reverse.Transport, err = rest.TransportFor(c.RESTConfig())
	r.Must(err)
	listener, err := net.Listen("tcp", netip.AddrPortFrom(c.Addr.Addr(), 0).String())
	r.Must(err)

	f := &front{url: "http://" + listener.Addr().String(), next: reverse, gates: map[string]*gate{}, cancels: map[string][]context.CancelFunc{}}
	server := &http.Server{Handler: f}
	go func() { _ = server.Serve(listener) }() // until Close
	r.Cleanup(func() { server.Close() })
	return f
}

// hold ends the requests about a resource, and delays new ones until release.
// A watch that was delayed is then told that its place in history has expired.
func (f *front) hold(resource string) (arrived <-chan struct{}, release func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	g := &gate{arrived: make(chan struct{}), open: make(chan struct{})}
	f.gates[resource] = g
	for _, cancel := range f.cancels[resource] {
		cancel()
	}
	return g.arrived, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.gates, resource)
		close(g.open)
	}
}

func (f *front) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	resource := path.Base(request.URL.Path)
	ctx, cancel := context.WithCancel(request.Context())
	defer cancel()
	f.mu.Lock()
	g := f.gates[resource]
	f.cancels[resource] = append(f.cancels[resource], cancel)
	f.mu.Unlock()

	if g != nil {
		g.once.Do(func() { close(g.arrived) })
		select {
		case <-g.open:
		case <-ctx.Done():
			return
		}
		if request.URL.Query().Has("watch") {
			http.Error(w, "too old resource version", http.StatusGone)
			return
		}
	}
	f.next.ServeHTTP(w, request.WithContext(ctx))
}

// awaitRequest waits for a request to arrive at a gate.
func awaitRequest(r *lab.Rig, arrived <-chan struct{}) {
	r.Helper()
	select {
	case <-arrived:
	case <-time.After(lab.Patience):
		r.Fatal("the proxy has not asked the API server")
	}
}
