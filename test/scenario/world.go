package scenario

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/lab"
)

const (
	node1, zone1 = "node1", "zone1"
	node2, zone2 = "node2", "zone2"

	servicePort = 80
)

var protocols = []lab.Protocol{lab.TCP, lab.UDP, lab.SCTP}

// world is the network of one scenario. Pods a1 and a2 are on node1, b1 and b2
// on node2, and h1 and h2 use the host networks of those nodes.
type world struct {
	*testing.T
	target Target
	store  lab.Store
	stored map[string]lab.Object // to be deleted at the end

	lab               *lab.Lab
	node1, node2      *lab.Node
	pods              map[string]*lab.Pod
	outside, stranger *lab.Host
	decoys            map[netip.AddrPort]*lab.Server

	proxies []*lab.Proxy // of node1 and node2
	barrier lab.Service
}

func newWorld(t *testing.T, target Target) *world {
	w := &world{
		T: t, target: target, store: target.Store(t), stored: map[string]lab.Object{},
		lab: lab.New(t), pods: map[string]*lab.Pod{}, decoys: map[netip.AddrPort]*lab.Server{},
	}
	n1, n2 := w.lab.AddNode(node1), w.lab.AddNode(node2)
	n1.Zone, n2.Zone = zone1, zone2
	w.node1, w.node2 = n1, n2
	for _, p := range []*lab.Pod{
		n1.AddPod("a1"), n1.AddPod("a2"), n1.AddHostPod("h1"), n1.AddPod("client"), n1.AddBridgedPod("bridged"),
		n2.AddPod("b1"), n2.AddPod("b2"), n2.AddHostPod("h2"), n2.AddPod("remote"),
	} {
		w.pods[p.Name] = p
	}
	w.outside, w.stranger = w.lab.AddClient("outside", n1), w.lab.AddClient("stranger", n1)
	w.barrier = w.service(Case{Type: v1.ServiceTypeClusterIP, Service: lab.Service{Endpoints: ready("a1")}})
	w.barrier.Ports = []lab.Port{{Port: 1000}}

	w.store.Apply(n1.Object(), n2.Object())
	t.Cleanup(func() { w.store.Delete(slices.Collect(maps.Values(w.stored))...) })
	return w
}

func (w *world) isKubeProxy() bool { return w.target.Program == lab.KubeProxy }

// noClusterCIDR is a flag that start leaves out, as kube-proxy refuses it.
const noClusterCIDR = "--cluster-cidr="

// start runs the proxy on both nodes. A flag overrides the default of its name.
func (w *world) start(flags ...string) {
	w.Helper()
	args := []string{w.store.Flag(), "--proxy-mode=nftables"}
	if i := slices.Index(flags, noClusterCIDR); i >= 0 {
		flags = slices.Concat(flags[:i], flags[i+1:])
	} else {
		args = append(args, "--cluster-cidr="+lab.ClusterCIDR.String())
	}
	if w.isKubeProxy() {
		args = append(args, "--iptables-min-sync-period=0") // only to save time
	}
	for _, n := range w.lab.Nodes {
		w.proxies = append(w.proxies, n.LaunchProxy(w.target.Program, slices.Concat(args, flags)...))
	}
	for _, p := range w.proxies {
		p.AwaitReady()
	}
}

// awaitServiceCIDR waits for the rules about the ServiceCIDR, which a first sync need not have.
func (w *world) awaitServiceCIDR() {
	w.Helper()
	to := lab.ClusterIP(2*maxServices).At(lab.IPv4, servicePort)
	w.decoy(w.lab.Gateway, to)
	for _, p := range w.proxies {
		lab.Eventually(w, "the ServiceCIDR", func() error {
			err := p.Node.Send(lab.Probe{To: to, Timeout: dropTimeout}).Want(lab.Dropped)
			if err != nil && w.isKubeProxy() {
				p.Restart() // it would notice only at its next full sync
			}
			return err
		})
	}
}

// maxServices is how many Services fit in the NodePort range, at two ports each.
const maxServices = 1000

var lastService atomic.Int32

// service completes the Service of c, with addresses that no other scenario is using.
func (w *world) service(c Case) lab.Service {
	id := int(lastService.Add(1)) % maxServices
	s, nodePort := c.Service, uint16(30000+2*id)
	s.Name, s.ClusterIP, s.ExternalIP = fmt.Sprint("service-", id), lab.ClusterIP(id), lab.ExternalIP(id)
	switch c.Type {
	case v1.ServiceTypeClusterIP:
		nodePort = 0
	case "":
		s.LoadBalancerIP = lab.LoadBalancerIP(id)
		if s.ExternalLocal {
			s.HealthCheckNodePort = nodePort + 1
		}
	}
	for _, f := range c.Only {
		s.ClusterIP = s.ClusterIP.Only(f)
	}
	s.Ports = []lab.Port{
		{Name: "tcp", Protocol: lab.TCP, Port: servicePort, NodePort: nodePort, TargetPort: lab.PodPort},
		{Name: "udp", Protocol: lab.UDP, Port: servicePort, NodePort: nodePort, TargetPort: lab.OtherPodPort},
		{Name: "sctp", Protocol: lab.SCTP, Port: servicePort, NodePort: nodePort, TargetPort: lab.PodPort},
	}
	return s
}

// objects returns the API objects of s, with each endpoint where its pod is.
func (w *world) objects(s lab.Service, edit func(*Objects)) []lab.Object {
	s.Endpoints = slices.Clone(s.Endpoints)
	for i := range s.Endpoints {
		e := &s.Endpoints[i]
		at := w.pods[e.Pod].Endpoint()
		e.IP, e.Node, e.Zone = at.IP, at.Node, at.Zone
	}
	// A single-stack Service gets both slices too, and must ignore one.
	o := Objects{Service: s.Object()}
	for _, f := range lab.Families {
		o.Slices = append(o.Slices, s.Slice(f))
	}
	if edit != nil {
		edit(&o)
	}
	objects := []lab.Object{o.Service}
	for _, slice := range o.Slices {
		objects = append(objects, slice)
	}
	return objects
}

func keyOf(o lab.Object) string { return fmt.Sprintf("%T %s/%s", o, o.GetNamespace(), o.GetName()) }

// put stores objects, and does not wait for the proxies.
func (w *world) put(objects ...lab.Object) {
	w.Helper()
	w.store.Apply(objects...)
	for _, o := range objects {
		w.stored[keyOf(o)] = o
	}
}

// apply stores Services and waits for the running proxies.
func (w *world) apply(services ...lab.Service) {
	w.Helper()
	var objects []lab.Object
	for _, s := range services {
		objects = append(objects, w.objects(s, nil)...)
	}
	w.put(objects...)
	w.settle()
}

// delete removes a Service with its slices, and waits for the running proxies.
func (w *world) delete(s lab.Service) {
	w.Helper()
	objects := w.objects(s, nil)
	w.store.Delete(objects...)
	for _, o := range objects {
		delete(w.stored, keyOf(o))
	}
	w.settle()
}

// settle waits until the running proxies have acted on every Service and slice
// written so far. Watches keep order, so it is enough to see one more change of
// each kind take effect: a port that is new in both a Service and its slices.
func (w *world) settle() {
	w.Helper()
	port := &w.barrier.Ports[0]
	port.Port++
	port.Name = fmt.Sprint("port-", port.Port)
	w.put(w.objects(w.barrier, nil)...)
	for _, p := range w.proxies {
		for _, f := range lab.Families {
			if p.Running() {
				p.Node.AwaitPod(lab.TCP, w.barrier.ClusterIP.At(f, port.Port), "a1")
			}
		}
	}
}

// decoy makes h answer at addr. Without one, a packet that the proxy left alone
// would look dropped or rejected.
func (w *world) decoy(h *lab.Host, addr netip.AddrPort) *lab.Server {
	w.Helper()
	if w.decoys[addr] == nil {
		if h == w.lab.Gateway && !slices.Contains(h.IP[:], addr.Addr()) {
			h.AddAddr(addr.Addr())
		}
		w.decoys[addr] = h.Serve(Decoy, addr)
	}
	return w.decoys[addr]
}

// must reports err, if there is one, with what was being done.
func (w *world) must(err error, doing ...string) {
	if err != nil {
		w.Helper()
		w.Errorf("%s: %v", strings.Join(doing, ", "), err)
	}
}
