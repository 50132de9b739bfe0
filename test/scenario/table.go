package scenario

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/nftproxy/nftproxy/test/lab"
)

// Table is a set of Services under one configuration.
type Table struct {
	Name  string
	Flags []string // added to those of [world.start]
	Cases []Case
	// Live makes the proxy reach the Services by updates, and not at start-up.
	Live bool
	// Stray waits for the rules about the ServiceCIDR.
	Stray bool
}

// Case is one Service. Unless it says otherwise, that is a dual-stack load
// balancer with an externalIP and NodePorts, for TCP, UDP and SCTP.
type Case struct {
	Name string
	// Service needs no name, addresses or ports, and its endpoints only a Pod.
	Service lab.Service
	Type    v1.ServiceType
	Only    []lab.Family   // the Service's families
	Edit    func(*Objects) // for what Service cannot say
	Rows    []Row
}

// Objects are the API objects of a Case.
type Objects struct {
	Service *v1.Service
	Slices  []*discoveryv1.EndpointSlice
}

// Row expects one result from each of some sources to each of some
// destinations, in each protocol and family.
type Row struct {
	From Source
	To   Destination
	Want Result
	Only []lab.Family
	// KubeProxy is its result where nftproxy differs on purpose.
	KubeProxy Result
}

var (
	ipv4 = []lab.Family{lab.IPv4}
	ipv6 = []lab.Family{lab.IPv6}
)

// Source is a set of clients. All but RemotePod send through node1.
type Source uint

// The sources.
const (
	Pod         Source = 1 << iota // on a routed link, and no endpoint
	BridgedPod                     // on the node's bridge
	EndpointPod                    // a1
	RemotePod                      // on node2
	Node                           // from its second address, which shows masquerading
	NodePrimary                    // from the address in its Node object
	NodeAsLB                       // from the load balancer's address, which the node is given
	Outside                        // 192.168.0.201, fd00::c9
	Stranger                       // 192.168.0.202, fd00::ca

	anywhere = Pod | Node | Outside
)

func (s Source) String() string {
	return names(s, "pod", "bridged pod", "endpoint pod", "remote pod", "node", "node's primary IP", "node as LB", "outside", "stranger")
}

// Destination is a set of addresses, most of them a Service's.
type Destination uint

// The destinations.
const (
	ClusterIP Destination = 1 << iota
	ExternalIP
	LoadBalancerIP
	NodePort         // on node1's primary address
	SecondNodePort   // on its second address
	LoopbackNodePort // on its loopback address
	RemoteNodePort   // on node2's primary address
	ForeignNodePort  // the same number, on the gateway
	ClusterIPOtherPort
	ExternalIPOtherPort
	LoadBalancerIPOtherPort
	ClusterIPPing
	UnusedClusterIP // in the ServiceCIDR

	external   = ExternalIP | LoadBalancerIP | NodePort
	everywhere = ClusterIP | external
)

func (d Destination) String() string {
	return names(d, "ClusterIP", "externalIP", "LB IP", "NodePort", "second NodePort", "loopback NodePort", "remote NodePort",
		"foreign NodePort", "ClusterIP's other port", "externalIP's other port", "LB IP's other port", "ClusterIP by ping", "unused ClusterIP")
}

// members splits a set into sets of one.
func members[T ~uint](set T) (each []T) {
	for bit := T(1); bit <= set; bit <<= 1 {
		if set&bit != 0 {
			each = append(each, bit)
		}
	}
	return each
}

func names[T ~uint](set T, all ...string) string {
	var in []string
	for i, name := range all {
		if set&(1<<i) != 0 {
			in = append(in, name)
		}
	}
	return strings.Join(in, ", ")
}

// Result is what becomes of new connections.
type Result struct {
	Verdict lab.Verdict
	Pool    []string // each of these pods answers some, and no other pod any
	// Masqueraded is not about a pod that reaches itself, which always is.
	Masqueraded bool
}

// Decoy is the Pool of connections that the proxy left alone: a server of that
// name waits at the original destination.
const Decoy = "decoy"

var (
	rejected  = Result{Verdict: lab.Rejected}
	dropped   = Result{Verdict: lab.Dropped}
	untouched = direct(Decoy)
)

// direct is a pool that sees the client's own address.
func direct(pods ...string) Result { return Result{Verdict: lab.Answered, Pool: pods} }

// masqueraded is a pool that sees an address of the node.
func masqueraded(pods ...string) Result {
	return Result{Verdict: lab.Answered, Pool: pods, Masqueraded: true}
}

// Forwarded reports whether the connections reach endpoints.
func (r Result) Forwarded() bool { return r.Verdict == lab.Answered && !slices.Contains(r.Pool, Decoy) }

func (r Result) String() string {
	switch {
	case r.Verdict != lab.Answered:
		return string(r.Verdict)
	case r.Masqueraded:
		return fmt.Sprint(r.Pool, ", masqueraded")
	}
	return fmt.Sprint(r.Pool, ", not masqueraded")
}

// ready returns the named pods as ready endpoints.
func ready(pods ...string) (endpoints []lab.Endpoint) {
	for _, pod := range pods {
		endpoints = append(endpoints, lab.Endpoint{Pod: pod})
	}
	return endpoints
}

func (table Table) play(w *world) {
	var before, after []lab.Object
	var checks []check
	for _, c := range table.Cases {
		s := w.service(c)
		after = append(after, w.objects(s, c.Edit)...)
		checks = append(checks, w.expand(c.Name, s, c.Rows)...)
		if c.Edit == nil { // an edit may touch fields that cannot be updated
			before = append(before, w.objects(plain(s), nil)...)
		}
	}
	if table.Live {
		w.put(before...)
		w.start(table.Flags...)
		w.put(after...)
		w.settle()
	} else {
		w.put(after...)
		w.start(table.Flags...)
	}
	if table.Stray {
		w.awaitServiceCIDR()
	}
	w.run(checks)
}

// plain returns a Service with the addresses of s, and nothing else in common.
func plain(s lab.Service) lab.Service {
	return lab.Service{
		Name: s.Name, ClusterIP: s.ClusterIP, ExternalIP: s.ExternalIP, LoadBalancerIP: s.LoadBalancerIP, Ports: s.Ports,
		Endpoints: ready("b2", "a2", "a1"),
	}
}
