package healthcheck

import (
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	"github.com/nftproxy/nftproxy/pkg/healthcheck/bind"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Services serves the healthCheckNodePorts. Its methods may be called from any
// goroutine, and do not block.
type Services struct {
	node   *Node
	failed func(model.Name, error)

	mu        sync.Mutex
	addresses model.PerFamily[[]netip.Addr]
	numbers   map[model.Name]uint16
	ports     map[uint16]*servicePort
}

// servicePort is one port number. Listeners belong to the number rather than to
// a Service, so a port can change hands whichever Service is updated first.
type servicePort struct {
	claims    []claim // by name; the first one is answered for
	listeners map[netip.Addr]*listener
}

type claim struct {
	service        model.Name
	families       []model.Family
	localEndpoints int
}

// listener has a server of its own, so that closing it also ends the
// connections that probers keep alive on its address.
type listener struct {
	port   *bind.Port
	server *http.Server
}

// NewServices returns a set of servers that listen nowhere until SetAddresses.
// An address that cannot be bound is retried, and reported to failed once for
// each Service, on another goroutine.
func NewServices(node *Node, failed func(service model.Name, err error)) *Services {
	return &Services{
		node:    node,
		failed:  failed,
		numbers: map[model.Name]uint16{},
		ports:   map[uint16]*servicePort{},
	}
}

// Set serves a Service's health on port in the given families. localEndpoints
// counts the distinct addresses of its ready endpoints on this node. Port zero
// is the same as Delete.
func (s *Services) Set(service model.Name, port uint16, families []model.Family, localEndpoints int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.numbers[service] != port {
		s.release(service)
	}
	if port == 0 {
		return
	}
	s.numbers[service] = port
	p := s.ports[port]
	if p == nil {
		p = &servicePort{listeners: map[netip.Addr]*listener{}}
		s.ports[port] = p
	}
	p.drop(service)
	p.claims = append(p.claims, claim{service, slices.Clone(families), localEndpoints})
	slices.SortFunc(p.claims, func(a, b claim) int { return a.service.Compare(b.service) })
	s.reconcile(port)
}

// Delete stops serving a Service's health, if it was served.
func (s *Services) Delete(service model.Name) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.release(service)
}

// SetAddresses moves every port to the given addresses. The unspecified address
// is its family's wildcard, and a family with no address is not served.
func (s *Services) SetAddresses(addresses model.PerFamily[[]netip.Addr]) {
	for _, family := range model.Families {
		if wildcard := family.Unspecified(); slices.Contains(addresses[family], wildcard) {
			addresses[family] = []netip.Addr{wildcard} // any other would clash with it
			continue
		}
		addresses[family] = slices.DeleteFunc(slices.Clone(addresses[family]), func(a netip.Addr) bool {
			return a.Is6() && a.IsLinkLocalUnicast() && a.Zone() == "" // cannot be bound
		})
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.EqualFunc(s.addresses[:], addresses[:], slices.Equal) {
		return
	}
	s.addresses = addresses
	for port := range s.ports {
		s.reconcile(port)
	}
}

// Close forgets every Service and frees its port.
func (s *Services) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for service := range s.numbers {
		s.release(service)
	}
}

func (s *Services) release(service model.Name) {
	if port, ok := s.numbers[service]; ok {
		delete(s.numbers, service)
		s.ports[port].drop(service)
		s.reconcile(port)
	}
}

func (p *servicePort) drop(service model.Name) {
	p.claims = slices.DeleteFunc(p.claims, func(c claim) bool { return c.service == service })
}

// reconcile makes a port's listeners match its first claim.
func (s *Services) reconcile(port uint16) {
	p := s.ports[port]
	var wanted []netip.Addr
	if len(p.claims) == 0 {
		delete(s.ports, port)
	} else {
		for _, family := range p.claims[0].families {
			wanted = append(wanted, s.addresses[family]...)
		}
	}
	// Close first: a wildcard and a single address exclude each other.
	maps.DeleteFunc(p.listeners, func(addr netip.Addr, l *listener) bool {
		if slices.Contains(wanted, addr) {
			return false
		}
		l.port.Close()
		l.server.Close()
		return true
	})
	for _, addr := range wanted {
		if p.listeners[addr] == nil {
			p.listeners[addr] = s.listen(netip.AddrPortFrom(addr, port))
		}
	}
}

func (s *Services) listen(addr netip.AddrPort) *listener {
	server := newServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { s.answer(w, addr.Port()) }))
	var told model.Name // a Service that inherits the port must hear of it too
	return &listener{server: server, port: bind.Open(addr, bind.Hooks{
		Serve: func(l *net.TCPListener) { serve(server, l) },
		Failed: func(err error) {
			if c, ok := s.owner(addr.Port()); ok && c.service != told {
				told = c.service
				s.failed(c.service, err)
			}
		},
	})}
}

func (s *Services) owner(port uint16) (claim, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.ports[port]; p != nil {
		return p.claims[0], true
	}
	return claim{}, false
}

// serviceAnswer is the body of an answer on a healthCheckNodePort.
type serviceAnswer struct {
	Service struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"service"`
	LocalEndpoints      int  `json:"localEndpoints"`
	ServiceProxyHealthy bool `json:"serviceProxyHealthy"`
}

func (s *Services) answer(w http.ResponseWriter, port uint16) {
	c, _ := s.owner(port) // a port that is closing has no endpoints
	a := serviceAnswer{LocalEndpoints: c.localEndpoints, ServiceProxyHealthy: s.node.Snapshot().Live}
	a.Service.Namespace, a.Service.Name = c.service.Namespace, c.service.Name
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(a.LocalEndpoints))
	reply(w, a.LocalEndpoints > 0 && a.ServiceProxyHealthy, a)
}
