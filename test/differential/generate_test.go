//go:build e2e

package differential

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	thisNode, otherNode = "node1", "node2"
	thisZone, otherZone = "zone1", "zone2"
)

// generator makes all random choices, so that a seed gives one cluster.
type generator struct {
	*rand.Rand
	net      *network // for its addresses, which are the same in every network
	firewall bool
}

func pick[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

func (g generator) oneIn(n int) bool { return g.IntN(n) == 0 }

// settings are the proxies' flags.
type settings struct {
	mode              string
	detector          []string
	masqueradeAll     bool
	nodePortAddresses []string
}

// detectors are the ways to recognise pods. Seeds take them in turn, so that a short run has them all.
var detectors = [][]string{
	nil,
	{"--cluster-cidr=" + lab.ClusterCIDR.String()},
	{"--cluster-cidr=" + lab.ClusterCIDR[lab.IPv4].String()},
	{"--detect-local-mode=NodeCIDR"},
	{"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=" + lab.PodBridge},
	{"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=" + lab.PodInterfacePrefix},
}

// modes take turns, each for one round of the detectors.
var modes = []string{lab.NFTablesMode, lab.IPTablesMode}

func (g generator) settings(seed uint64) settings {
	return settings{
		mode:          modes[seed/uint64(len(detectors))%uint64(len(modes))],
		detector:      detectors[seed%uint64(len(detectors))],
		masqueradeAll: g.oneIn(4),
		nodePortAddresses: pick(g,
			nil, []string{"0.0.0.0/0", "::/0"}, []string{"192.168.0.0/24", "fd00::/64"}, g.net.node.SecondIP.Prefixes().Strings(),
			[]string{"192.168.0.0/24"}, []string{"fd00::/64"}),
	}
}

func (s settings) flags() []string {
	flags := []string{s.mode, "--iptables-min-sync-period=0", fmt.Sprint("--masquerade-all=", s.masqueradeAll)}
	flags = append(flags, s.detector...)
	for _, cidr := range s.nodePortAddresses {
		flags = append(flags, "--nodeport-addresses="+cidr)
	}
	return flags
}

// service has two EndpointSlices in each family, whose target ports can differ.
type service struct {
	lab.Service
	id     int
	second []lab.Endpoint
	// secondPort is the target port of the second slice.
	secondPort uint16
	// plain differs from this Service only in its addresses and in having no
	// affinity. It shows the pool, of which a client with affinity sees one member.
	plain *service
}

func (s service) objects() []lab.Object {
	other := s.Service
	other.Endpoints, other.Ports = s.second, slices.Clone(s.Ports)
	for i := range other.Ports {
		other.Ports[i].TargetPort = s.secondPort
	}
	objects := s.Objects()
	for _, slice := range other.Slices() {
		slice.SetName(slice.GetName() + "-second")
		objects = append(objects, slice)
	}
	return objects
}

// Every Service is probed at these ports, whether it has them or not.
const firstPort, secondPort = 80, 53

// nodePort is the first of the three that belong to a Service; the last is for health checks.
func nodePort(id int) uint16 { return uint16(30000 + 3*id) }

// services returns n Services. Called again, it gives new states of the same ones.
func (g generator) services(n int) []service {
	services := make([]service, n)
	for id := range services {
		if id%4 != 3 {
			services[id] = g.service(id)
			continue
		}
		s := services[id-1].at(id)
		s.AffinitySeconds, s.plain = 600, &services[id-1]
		services[id] = s
	}
	return services
}

func (g generator) service(id int) service {
	s := service{secondPort: pick[uint16](g, lab.PodPort, lab.OtherPodPort)}
	protocols := []lab.Protocol{lab.TCP, lab.TCP, lab.UDP, lab.UDP, lab.SCTP}
	for _, port := range []uint16{firstPort, secondPort}[:1+g.IntN(2)] {
		s.Ports = append(s.Ports, lab.Port{Name: fmt.Sprint("port-", port), Protocol: pick(g, protocols...), Port: port})
	}
	// Any valid address will do, until [service.at] gives the Service its own.
	some := lab.ClusterIP(0)
	if g.oneIn(2) {
		s.ExternalIP = some
	}
	if !g.oneIn(3) {
		s.LoadBalancerIP, s.SourceRanges = some, g.sourceRanges()
		if g.oneIn(8) {
			s.IPMode = "Proxy"
		}
	}
	if !g.oneIn(3) {
		for i := range s.Ports {
			s.Ports[i].NodePort = 1
		}
	}
	external := s.ExternalIP == some || s.LoadBalancerIP == some || s.Ports[0].NodePort != 0
	s.InternalLocal, s.ExternalLocal = g.oneIn(3), external && g.oneIn(2)

	endpoints := g.endpoints()
	cut := g.IntN(len(endpoints) + 1)
	overlap := g.IntN(cut + 1) // an endpoint can be in both slices
	s.Endpoints, s.second = endpoints[:cut], endpoints[max(overlap, cut-1):]
	return s.at(id)
}

// at gives a Service the name and addresses of id. Its families follow from id
// too, because the API does not let them change.
func (s service) at(id int) service {
	s.id, s.Name, s.ClusterIP = id, fmt.Sprint("service-", id), lab.ClusterIP(id)
	if id%8 == 1 || id%8 == 4 {
		s.ClusterIP = s.ClusterIP.Only(lab.Family(id % 2))
	}
	if s.ExternalIP != (lab.IPs{}) {
		s.ExternalIP = lab.ExternalIP(id)
	}
	if s.LoadBalancerIP != (lab.IPs{}) {
		s.LoadBalancerIP = lab.LoadBalancerIP(id)
		if s.ExternalLocal {
			s.HealthCheckNodePort = nodePort(id) + 2
		}
	}
	s.Ports = slices.Clone(s.Ports)
	for i := range s.Ports {
		if s.Ports[i].NodePort != 0 {
			s.Ports[i].NodePort = nodePort(id) + uint16(i)
		}
	}
	return s
}

func (g generator) sourceRanges() (ranges []string) {
	if g.oneIn(2) {
		return nil
	}
	// Some of these overlap, and some touch.
	choices := slices.Concat(
		g.net.outside.IP.Prefixes().Strings(), g.net.node.IP.Prefixes().Strings(), g.net.node.PodCIDR.Strings(), lab.ClusterCIDR.Strings(),
		[]string{"192.168.0.0/25", "192.168.0.128/25", "fd00::/121", "fd00::80/121", "203.0.113.0/24", "2001:db8:ff::/48"})
	if g.oneIn(6) {
		ranges = append(ranges, pick(g, "0.0.0.0/0", "::/0"))
	}
	for _, i := range g.Perm(len(choices))[:1+g.IntN(4)] {
		ranges = append(ranges, choices[i])
	}
	return ranges
}

func (g generator) endpoints() (endpoints []lab.Endpoint) {
	states := pick(g,
		[]lab.State{lab.Ready},
		[]lab.State{lab.Ready, lab.Ready, lab.NotReady, lab.Draining, lab.Terminated},
		[]lab.State{lab.Ready, lab.Draining},
		[]lab.State{lab.Draining, lab.Draining, lab.NotReady, lab.Terminated})
	zoneHints, nodeHints := g.oneIn(3), g.oneIn(4)
	candidates := g.net.endpoints
	if g.firewall {
		// A firewall treats a client's own pod, and the host, unlike other endpoints. They get pools of
		// their own, so that all connections on one path are answered, or none.
		others := candidates[2:]
		candidates = pick(g, candidates[:1], candidates[1:2], others, others, others)
	}
	for _, i := range g.Perm(len(candidates))[:g.IntN(len(candidates)+1)] {
		e := candidates[i].In(pick(g, states...))
		if zoneHints && !g.oneIn(10) {
			e.ForZone = pick(g, thisZone, otherZone)
		}
		if nodeHints && !g.oneIn(10) {
			e.ForNode = pick(g, thisNode, otherNode)
		}
		if g.oneIn(10) {
			e.IP = e.IP.Only(pick(g, lab.Families...))
		}
		endpoints = append(endpoints, e)
	}
	return endpoints
}
