package main

import (
	"fmt"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	nodeName      = "node-0"
	nodes         = 100
	endpointPort  = 9090
	firstWitness  = 20000
	firstNodePort = 30000
	threeHours    = 10800 // the API's default affinity timeout
)

// endpointRange holds the address of every endpoint.
var endpointRange = lab.Prefixes{netip.MustParsePrefix("10.128.0.0/10"), netip.MustParsePrefix("fd00:128::/64")}

// workload is what the API server holds. No address is ever used twice, so
// where a connection arrives shows which version of which Service it met.
type workload struct {
	shape  shape
	family lab.Family
	// The subject and the bulk are what the shape asks for. The subject undergoes
	// every kind of change, for which it is a load balancer and has a witness port.
	subject *service
	bulk    []*service
	// Canaries are plain and have one endpoint, so the first connection after a change shows it.
	canaries []*service
	// deleted are the Services that the last trial left for the next to put back.
	deleted []lab.Object

	made struct{ services, endpoints, ranges, nodePorts int }
}

func newWorkload(s shape) *workload {
	w := &workload{shape: s}
	if s.has(ipv6) {
		w.family = lab.IPv6
	}
	w.subject = w.shaped(0)
	w.subject.LoadBalancerIP = lab.LoadBalancerIP(0).Only(w.family)
	w.subject.head, w.subject.witness = 1, firstWitness
	for i := 1; i < s.services; i++ {
		w.bulk = append(w.bulk, w.shaped(i))
	}
	for range churnUpdates / canaryEvery {
		w.canaries = append(w.canaries, w.plain(1, 1, lab.TCP))
	}
	return w
}

func (w *workload) plain(endpoints, portCount int, protocol lab.Protocol) *service {
	svc := &service{family: w.family, head: min(endpoints, perSlice)}
	svc.Name = fmt.Sprint("service-", w.made.services)
	svc.ClusterIP = lab.ClusterIP(w.made.services).Only(w.family)
	w.made.services++
	svc.Endpoints = w.pool(endpoints)
	svc.Ports = lab.ManyPorts(portCount)
	for i := range svc.Ports {
		svc.Ports[i].Protocol, svc.Ports[i].TargetPort = protocol, endpointPort
	}
	return svc
}

// shaped makes the ith Service with the shape's traits.
func (w *workload) shaped(i int) *service {
	protocol := lab.TCP
	if i%20 == 19 || w.shape.has(flows) {
		protocol = lab.UDP
	}
	svc := w.plain(w.shape.endpoints, max(w.shape.traits[ports], 1), protocol)
	svc.Annotations = map[string]string{}
	for _, t := range traits {
		if w.shape.has(t) {
			w.give(svc, t, i)
		}
	}
	return svc
}

func (w *workload) give(svc *service, t trait, i int) {
	switch t {
	case affinity:
		svc.AffinitySeconds = threeHours
	case timeouts:
		svc.AffinitySeconds = int32(600 + i%80_000)
	case ranges:
		svc.LoadBalancerIP = lab.LoadBalancerIP(i).Only(w.family)
		svc.SourceRanges = append(w.strangers(max(w.shape.traits[ranges], 1)-1), lab.ClusterCIDR[w.family].String())
	case local:
		svc.LoadBalancerIP = lab.LoadBalancerIP(i).Only(w.family)
		svc.ExternalLocal, svc.HealthCheckNodePort = true, w.nodePort()
		svc.Endpoints[len(svc.Endpoints)-1].Node = nodeName
	case nodePorts:
		for p := range svc.Ports {
			svc.Ports[p].NodePort = w.nodePort()
		}
	case hashed:
		svc.Annotations[model.BalanceAnnotation] = string(model.BalanceSourceHash)
	case counted:
		svc.Annotations[model.MetricsAnnotation] = "true"
	case weighted:
		svc.head, svc.headWeight = 1, "5"
	case split:
		canary := &svc.Endpoints[len(svc.Endpoints)-1]
		canary.Pod, svc.Annotations[model.SplitAnnotation] = "canary-"+canary.Pod, "canary-=5"
	case slowStart:
		svc.Annotations[model.SlowStartAnnotation] = "1h"
	case balancers:
		svc.LoadBalancerIP = lab.LoadBalancerIP(i).Only(w.family)
		w.give(svc, nodePorts, i)
	case contested:
		svc.ExternalIP = lab.ExternalIP(0).Only(w.family)
	case ports, ipv6, flows: // these come before the Service is made
	}
}

func (w *workload) nodePort() uint16 {
	w.made.nodePorts++
	return uint16(firstNodePort + w.made.nodePorts)
}

// strangers makes n source ranges of eight lengths, which neither touch each other nor hold the client.
func (w *workload) strangers(n int) (cidrs []string) {
	for range n {
		w.made.ranges++
		addr := lab.ParseIPs("11.0.0.0", "2001:db8:c::").Add(w.made.ranges << 8)[w.family]
		cidrs = append(cidrs, netip.PrefixFrom(addr, addr.BitLen()-w.made.ranges%8).String())
	}
	return cidrs
}

// pool makes n endpoints that nothing has had before.
func (w *workload) pool(n int) []lab.Endpoint {
	first := lab.IPs{endpointRange[lab.IPv4].Addr(), endpointRange[lab.IPv6].Addr()}
	pool := make([]lab.Endpoint, n)
	for i := range pool {
		w.made.endpoints++
		node := w.made.endpoints % nodes
		pool[i] = lab.Endpoint{
			IP: first.Add(w.made.endpoints), Pod: fmt.Sprintf("workload-7d9c8b6f54-%05x", w.made.endpoints),
			Node: fmt.Sprint("node-", node), Zone: fmt.Sprint("zone-", node%3),
		}
	}
	return pool
}

// otherNodes makes the Nodes that endpoints name. The pod that has every endpoint answers for them too.
func otherNodes() (objects []lab.Object) {
	for i := 1; i < nodes; i++ {
		objects = append(objects, &v1.Node{
			TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("node-", i)},
			Status:     v1.NodeStatus{Addresses: []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: fmt.Sprint("10.191.0.", i)}}},
		})
	}
	return objects
}

// replace gives svc a new endpoint in place of its first, and returns the slice.
func (w *workload) replace(svc *service) lab.Object {
	return svc.setHead(append(w.pool(1), svc.Endpoints[1:svc.head]...))
}

func (w *workload) shapedServices() []*service { return append([]*service{w.subject}, w.bulk...) }

func (w *workload) all() []*service { return slices.Concat(w.canaries, w.shapedServices()) }

func (w *workload) objects() (objects []lab.Object) {
	for _, svc := range w.all() {
		objects = append(objects, svc.objects()...)
	}
	return objects
}

func targetsOf(services []*service, node lab.IPs) (targets []target) {
	for _, svc := range services {
		targets = append(targets, svc.targets(node)...)
	}
	return targets
}

// exposed makes the Services whose NodePorts the data path's rounds use.
func (w *workload) exposed() (services []*service) {
	for i := range 20 {
		svc := w.plain(w.shape.endpoints, 1, lab.TCP)
		w.give(svc, nodePorts, i)
		services = append(services, svc)
	}
	return services
}

// bystander makes a load balancer with one trait.
func (w *workload) bystander(t trait) []lab.Object {
	svc := w.plain(2, 1, lab.TCP)
	svc.Annotations = map[string]string{}
	w.give(svc, balancers, w.shape.services)
	w.give(svc, t, w.shape.services)
	return svc.objects()
}

func (w *workload) pathTargets(exposed []*service, node lab.IPs) map[path][]target {
	tcp := w.sample(lab.TCP)
	targets := map[path][]target{viaClusterIP: tcp, thereAndBack: tcp, overUDP: w.sample(lab.UDP), toNoService: straightToPods(tcp)}
	for _, svc := range exposed {
		targets[viaNodePort] = append(targets[viaNodePort], svc.targets(node)[1])
	}
	return targets
}

// sample returns 100 ClusterIPs of one protocol, if there are any. They are spread
// evenly, since in iptables mode a Service's place in the list decides its cost.
func (w *workload) sample(protocol lab.Protocol) (targets []target) {
	services := slices.DeleteFunc(w.shapedServices(), func(svc *service) bool { return svc.Ports[0].Protocol != protocol })
	const n = 100
	for i := 0; i < n && len(services) > 0; i++ {
		svc := services[i*len(services)/n]
		targets = append(targets, svc.at(svc.ClusterIP)[0])
	}
	return targets
}
