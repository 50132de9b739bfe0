package main

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	nodeName     = "node-0"
	nodes        = 100
	endpointPort = 9090
	servicePort  = 80

	mixedServices = 5000
	// With fewer, the churn's writes to one slice could overtake each other.
	fewestServices = 100
	// The limits of the address plan, and of one EndpointSlice.
	mostServices, mostEndpoints, largestPool = 100_000, 2_000_000, 1000

	hashedServices, hashedPool = 100, 10
)

// endpointRange holds the address of every endpoint.
var endpointRange = lab.Prefixes{netip.MustParsePrefix("10.128.0.0/10"), netip.MustParsePrefix("fd00:128::/64")}

// A variant is what sets a cluster apart from plain IPv4 ClusterIP Services.
type variant string

const (
	plain   variant = ""
	hashed  variant = "+hashed"  // has 100 more Services, which are hashed and counted
	counted variant = "+counted" // counts every Service's connections
	mixed   variant = "mixed"
)

// shape describes a cluster.
type shape struct {
	services, endpoints int
	variant             variant
}

var shapePattern = regexp.MustCompile(`^([1-9]\d{0,6})x([1-9]\d{0,6})(\+hashed|\+counted)?$`)

func parseShape(text string) (shape, error) {
	if variant(text) == mixed {
		return shape{services: mixedServices, variant: mixed}, nil
	}
	parts := shapePattern.FindStringSubmatch(text)
	if parts == nil {
		return shape{}, fmt.Errorf("size %q is not like 10000x2, 10000x2+hashed, 10000x2+counted or mixed", text)
	}
	s := shape{variant: variant(parts[3])}
	s.services, _ = strconv.Atoi(parts[1]) // the pattern admits only small numbers
	s.endpoints, _ = strconv.Atoi(parts[2])
	if s.services < fewestServices || s.services > mostServices || s.endpoints > largestPool || s.services*s.endpoints > mostEndpoints {
		return shape{}, fmt.Errorf("size %s is outside the limits: %d to %d Services, %d endpoints each, %d in all",
			text, fewestServices, mostServices, largestPool, mostEndpoints)
	}
	return s, nil
}

func (s shape) String() string {
	if s.variant == mixed {
		return string(mixed)
	}
	return fmt.Sprintf("%dx%d%s", s.services, s.endpoints, s.variant)
}

// MarshalText lets a shape be a JSON key.
func (s shape) MarshalText() ([]byte, error) { return []byte(s.String()), nil } //nolint:unparam // the interface has it

// UnmarshalText undoes MarshalText.
func (s *shape) UnmarshalText(text []byte) (err error) {
	*s, err = parseShape(string(text))
	return err
}

// workload is what the API server holds. No address is ever used twice, so
// where a connection arrives shows which version of which Service it met.
type workload struct {
	shape shape
	// bulk is what the shape asks for, and extras are the hashed Services.
	bulk, extras []*lab.Service
	// Canaries have one endpoint, so the first connection after a change shows it.
	canaries []*lab.Service
	// guest comes and goes. Its slice stays.
	guest *lab.Service

	services, endpoints int // how many were ever made
}

func newWorkload(s shape) *workload {
	w := &workload{shape: s}
	for i := range s.services {
		w.bulk = append(w.bulk, w.bulkService(i))
	}
	for s.variant == hashed && len(w.extras) < hashedServices {
		svc := w.service(hashedPool)
		svc.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash), model.MetricsAnnotation: "true"}
		w.extras = append(w.extras, svc)
	}
	for range churnUpdates / canaryEvery {
		w.canaries = append(w.canaries, w.service(1))
	}
	w.guest = w.service(fewEndpoints)
	return w
}

func (w *workload) bulkService(i int) *lab.Service {
	svc := w.service(w.shape.endpoints)
	if i%20 == 19 {
		svc.Ports[0].Protocol = lab.UDP
	}
	switch w.shape.variant {
	case counted:
		svc.Annotations = map[string]string{model.MetricsAnnotation: "true"}
	case mixed:
		w.diversify(svc, i)
	}
	return svc
}

// diversify makes svc the ith Service of the mixed cluster, whose pool sizes
// follow Zipf's law.
func (w *workload) diversify(svc *lab.Service, i int) {
	svc.ClusterIP = lab.ClusterIP(i)
	svc.Endpoints = w.pool(min(mixedServices/(i+1), largestPool))
	switch i % 10 {
	case 1:
		svc.Ports[0].NodePort = uint16(30000 + i/10)
	case 2:
		svc.LoadBalancerIP = lab.LoadBalancerIP(i)
		svc.SourceRanges = append(lab.ClusterCIDR.Strings(), "203.0.113.0/24", "2001:db8:c::/48")
	case 3:
		svc.AffinitySeconds = 10800
	}
}

func (w *workload) service(endpoints int) *lab.Service {
	i := w.services
	w.services++
	return &lab.Service{
		Name: fmt.Sprint("service-", i), ClusterIP: lab.ClusterIP(i).Only(lab.IPv4), Endpoints: w.pool(endpoints),
		Ports: []lab.Port{{Name: "main", Protocol: lab.TCP, Port: servicePort, TargetPort: endpointPort}},
	}
}

// pool makes n endpoints that nothing has had before.
func (w *workload) pool(n int) []lab.Endpoint {
	first := lab.IPs{endpointRange[lab.IPv4].Addr(), endpointRange[lab.IPv6].Addr()}
	pool := make([]lab.Endpoint, n)
	for i := range pool {
		w.endpoints++
		node := w.endpoints % nodes
		pool[i] = lab.Endpoint{
			IP: first.Add(w.endpoints), Pod: fmt.Sprintf("workload-7d9c8b6f54-%05x", w.endpoints),
			Node: fmt.Sprint("node-", node), Zone: fmt.Sprint("zone-", node%3),
		}
	}
	return pool
}

// replace gives svc a new endpoint in place of its first, and returns its IPv4 slice.
func (w *workload) replace(svc *lab.Service) lab.Object {
	fresh := w.pool(1)[0]
	fresh.IP[lab.IPv6] = svc.Endpoints[0].IP[lab.IPv6] // that slice is not written
	svc.Endpoints = append([]lab.Endpoint{fresh}, svc.Endpoints[1:]...)
	return svc.Slice(lab.IPv4)
}

func (w *workload) all() []*lab.Service { return slices.Concat(w.canaries, w.bulk, w.extras) }

func (w *workload) objects() []lab.Object {
	objects := w.guest.Slices()
	for _, svc := range w.all() {
		objects = append(objects, svc.Objects()...)
	}
	return objects
}

// target is an address to connect to, and the pool that must receive it.
type target struct {
	to       netip.AddrPort
	protocol lab.Protocol
	pool     []lab.Endpoint
}

func (t target) holds(addr netip.Addr) bool {
	return slices.ContainsFunc(t.pool, func(e lab.Endpoint) bool { return e.IP[lab.FamilyOf(addr)] == addr })
}

func clusterIPOf(svc *lab.Service) target {
	return target{svc.ClusterIP.At(lab.IPv4, servicePort), svc.Ports[0].Protocol, svc.Endpoints}
}

// targets lists every address of every Service, the canaries' first.
func (w *workload) targets(node lab.IPs) (targets []target) {
	for _, svc := range w.all() {
		port := svc.Ports[0]
		for _, f := range lab.Families {
			for _, to := range []netip.AddrPort{svc.ClusterIP.At(f, port.Port), svc.LoadBalancerIP.At(f, port.Port), node.At(f, port.NodePort)} {
				if to.IsValid() && to.Port() != 0 {
					targets = append(targets, target{to, port.Protocol, svc.Endpoints})
				}
			}
		}
	}
	return targets
}

// sample returns 100 TCP ClusterIPs, spread evenly over the bulk, since
// in iptables mode a Service's place in the list decides its cost.
func (w *workload) sample() (targets []target) {
	tcp := slices.DeleteFunc(slices.Clone(w.bulk), func(svc *lab.Service) bool { return svc.Ports[0].Protocol != lab.TCP })
	const n = 100
	for i := range n {
		targets = append(targets, clusterIPOf(tcp[i*len(tcp)/n]))
	}
	return targets
}
