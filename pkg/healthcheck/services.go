package healthcheck

import (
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
	node    *Node
	failed  func(model.Name, error)
	clients *bind.Clients

	mu        sync.Mutex
	addresses model.PerFamily[[]netip.Addr]
	numbers   map[model.Name]uint16
	ports     map[uint16]*servicePort
}

// servicePort is one port number. Listeners belong to the number rather than to
// a Service, so a port can change hands whichever Service is updated first.
type servicePort struct {
	claims    []claim               // the Services with this port, by name; answers are about the first
	listeners map[netip.Addr]func() // the function that stops each listener
}

type claim struct {
	service model.Name
	model.HealthCheck
}

// familyFor returns the family whose endpoints are reported to a prober. That is the prober's own, unless the Service
// is single-stack.
func (c claim) familyFor(prober model.Family) model.Family {
	if own := model.FamiliesIn(c.Families); len(own) == 1 {
		return own[0]
	}
	return prober
}

// NewServices returns a set of servers that listen nowhere until SetAddresses.
// An address that cannot be bound is retried, and reported to failed once for
// each Service, on another goroutine.
func NewServices(node *Node, failed func(service model.Name, err error)) *Services {
	return &Services{
		node:    node,
		failed:  failed,
		clients: bind.NewClients(),
		numbers: map[model.Name]uint16{},
		ports:   map[uint16]*servicePort{},
	}
}

// Set serves a Service's health check, or stops that if it has none.
func (s *Services) Set(service model.Name, check model.HealthCheck) {
	s.mu.Lock()
	defer s.mu.Unlock()
	port := check.Port
	if s.numbers[service] != port {
		s.release(service)
	}
	if port == 0 {
		return
	}
	s.numbers[service] = port
	p := s.ports[port]
	if p == nil {
		p = &servicePort{listeners: map[netip.Addr]func(){}}
		s.ports[port] = p
	}
	p.drop(service)
	p.claims = append(p.claims, claim{service, check})
	slices.SortFunc(p.claims, func(a, b claim) int { return a.service.Compare(b.service) })
	s.reconcile(port)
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
		wanted = listenAddresses(p.claims[0].Families, s.addresses)
	}
	// Close first: a wildcard and a single address exclude each other.
	for addr, stop := range p.listeners {
		if !slices.Contains(wanted, addr) {
			stop()
			delete(p.listeners, addr)
		}
	}
	for _, addr := range wanted {
		if p.listeners[addr] == nil {
			p.listeners[addr] = s.listen(netip.AddrPortFrom(addr, port))
		}
	}
}

// listenAddresses returns the NodePort addresses of both families, or none if the Service's own families have none.
// Even a single-stack Service answers in both, because Kubernetes' e2e tests ask for its health at every node IP.
func listenAddresses(families model.PerFamily[bool], nodePorts model.PerFamily[[]netip.Addr]) []netip.Addr {
	for _, family := range model.FamiliesIn(families) {
		if len(nodePorts[family]) > 0 {
			return slices.Concat(nodePorts[:]...)
		}
	}
	return nil
}

func (s *Services) listen(addr netip.AddrPort) (stop func()) {
	answer := func(w http.ResponseWriter, _ *http.Request) { s.answer(w, addr) }
	owner := func() model.Name { return s.owner(addr.Port()).service }
	return s.clients.Serve(addr, http.HandlerFunc(answer), bind.Config{Failed: bind.OncePerService(owner, s.failed)})
}

// owner returns the zero claim for a port that is closing.
func (s *Services) owner(port uint16) claim {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.ports[port]; p != nil {
		return p.claims[0]
	}
	return claim{}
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

func (s *Services) answer(w http.ResponseWriter, addr netip.AddrPort) {
	c := s.owner(addr.Port())
	family := c.familyFor(model.FamilyOf(addr.Addr()))
	a := serviceAnswer{
		LocalEndpoints:      int(c.LocalReady[family]),
		ServiceProxyHealthy: s.node.Snapshot().forwarding(family),
	}
	a.Service.Namespace, a.Service.Name = c.service.Namespace, c.service.Name
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(a.LocalEndpoints))
	reply(w, a.LocalEndpoints > 0 && a.ServiceProxyHealthy, a)
}
