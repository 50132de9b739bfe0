//go:build e2e

package differential

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// decoy answers wherever a packet ends up that the proxy left alone.
const decoy = "decoy"

// captor is the pod that a neighbour's DNAT rules lead to.
const captor = "captor"

// Indexes into a network's sources.
const (
	fromEndpoint = iota
	fromBridgedPod
	fromRemotePod
	fromNode
	fromOutside
)

// network is the lab of one proxy.
type network struct {
	t         *testing.T
	lab       *lab.Lab
	node      *lab.Node
	outside   *lab.Host
	endpoints []lab.Endpoint
	sources   []source
	captor    *lab.Pod
	program   lab.Program
	proxy     *lab.Proxy
	decoys    map[netip.AddrPort]bool
}

type source struct {
	name string
	host *lab.Host
	ip   lab.IPs
	// remote sources reach the proxy only at its node's addresses.
	remote bool
}

// newNetwork puts every endpoint behind the proxy's node, whatever node its
// slice names, so that an answer comes back with or without masquerading.
func newNetwork(t *testing.T, program lab.Program) *network {
	n := &network{t: t, lab: lab.New(t), program: program, decoys: map[netip.AddrPort]bool{}}
	n.node = n.lab.AddNode(thisNode)
	n.outside = n.lab.AddClient("outside", n.node)

	first := n.node.AddPod("local1")
	n.endpoints = lab.Endpoints(first, n.node.AddHostPod("host"), n.node.AddPod("local2"))
	for _, claim := range [][2]string{{"remote1", otherNode}, {"remote2", otherNode}, {"nowhere", ""}} {
		e := n.node.AddPod(claim[0]).Endpoint()
		e.Node = claim[1]
		n.endpoints = append(n.endpoints, e)
	}

	n.captor = n.node.AddPod(captor)
	bridged, far := n.node.AddBridgedPod("bridged"), n.lab.AddNode(otherNode).AddPod("far")
	n.sources = []source{
		fromEndpoint:   {name: "a pod that can be an endpoint", host: first.Host, ip: first.IP},
		fromBridgedPod: {name: "a bridged pod", host: bridged.Host, ip: bridged.IP},
		fromRemotePod:  {name: "a pod on another node", host: far.Host, ip: far.IP, remote: true},
		fromNode:       {name: "the node", host: n.node.Host, ip: n.node.SecondIP},
		fromOutside:    {name: "outside", host: n.outside, ip: n.outside.IP},
	}
	return n
}

type destination string

const (
	clusterIP      destination = "ClusterIP"
	externalIP     destination = "externalIP"
	loadBalancerIP destination = "load balancer"
	primaryNodeIP  destination = "NodePort"
	secondNodeIP   destination = "NodePort on a second address"
)

func (d destination) onNode() bool { return d == primaryNodeIP || d == secondNodeIP }

// path is a kind of connection, which can be made in any network.
type path struct {
	service *service
	source  int // an index into sources
	to      destination
	family  lab.Family
	port    lab.Port
}

// paths lists a Service's paths from a source, at addresses that it has and at those that it lacks.
func (n *network) paths(s *service, source int) (paths []path) {
	ports := s.Ports
	if len(ports) == 1 {
		ports = []lab.Port{ports[0], {Protocol: ports[0].Protocol, Port: secondPort}}
	}
	for _, to := range []destination{clusterIP, externalIP, loadBalancerIP, primaryNodeIP, secondNodeIP} {
		for _, f := range lab.Families {
			for _, port := range ports {
				if to.onNode() || !n.sources[source].remote {
					paths = append(paths, path{s, source, to, f, port})
				}
			}
		}
	}
	return paths
}

func (n *network) address(p path) netip.AddrPort {
	id := p.service.id
	ips := map[destination]lab.IPs{
		clusterIP: lab.ClusterIP(id), externalIP: lab.ExternalIP(id), loadBalancerIP: lab.LoadBalancerIP(id),
		primaryNodeIP: n.node.IP, secondNodeIP: n.node.SecondIP,
	}[p.to]
	switch {
	case !p.to.onNode():
		return ips.At(p.family, p.port.Port)
	case p.port.Port == firstPort:
		return ips.At(p.family, nodePort(id))
	}
	return ips.At(p.family, nodePort(id)+1)
}

func (n *network) describe(p path) string {
	return fmt.Sprintf("%s from %s to %s (%s)", p.port.Protocol, n.sources[p.source].name, n.address(p), p.to)
}

// addDecoy tells an untouched packet from one that was dropped or rejected.
func (n *network) addDecoy(addr netip.AddrPort, onNode bool) {
	if n.decoys[addr] {
		return
	}
	n.decoys[addr] = true
	host := n.node.Host
	if !onNode {
		host = n.lab.Gateway
		host.AddAddr(addr.Addr())
	}
	host.Serve(decoy, addr)
}
