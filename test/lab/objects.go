package lab

import (
	"cmp"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Object is an API object with its kind filled in.
type Object interface {
	metav1.Object
	runtime.Object
}

// Service describes a Service and its endpoints. Only Name and ClusterIP are
// required; ClusterIP decides the families, and the other fields the type.
type Service struct {
	Namespace, Name     string // the namespace defaults to "default"
	Labels, Annotations map[string]string

	ClusterIP, ExternalIP, LoadBalancerIP IPs
	Ports                                 []Port // one default Port if empty

	IPMode              v1.LoadBalancerIPMode
	SourceRanges        []string
	InternalLocal       bool // internalTrafficPolicy
	ExternalLocal       bool // externalTrafficPolicy
	HealthCheckNodePort uint16
	AffinitySeconds     int32 // ClientIP affinity, if not zero

	Endpoints []Endpoint
}

// Port is a Service port. It defaults to TCP, from 80 to PodPort.
type Port struct {
	Name                       string
	Protocol                   Protocol
	Port, TargetPort, NodePort uint16
}

// Endpoint is an endpoint, in the slice of each family that it has an address of.
type Endpoint struct {
	IP               IPs
	Pod, Node, Zone  string
	State            State
	ForZone, ForNode string // hints
}

// State is a combination of endpoint conditions.
type State int

// The states of an endpoint.
const (
	Ready      State = iota
	NotReady         // and not terminating
	Draining         // terminating, still serving
	Terminated       // terminating, no longer serving
)

// Endpoint returns the pod as a ready endpoint.
func (p *Pod) Endpoint() Endpoint {
	return Endpoint{IP: p.IP, Pod: p.Name, Node: p.Node.Name, Zone: p.Node.Zone}
}

// In returns e in another state.
func (e Endpoint) In(state State) Endpoint {
	e.State = state
	return e
}

// Endpoints returns the pods as ready endpoints.
func Endpoints(pods ...*Pod) (endpoints []Endpoint) {
	for _, p := range pods {
		endpoints = append(endpoints, p.Endpoint())
	}
	return endpoints
}

// Objects returns the Service's slices and then the Service.
func (s Service) Objects() []Object { return append(s.Slices(), s.Object()) }

// ObjectsOf returns the Objects of all the Services.
func ObjectsOf(services ...Service) (objects []Object) {
	for _, s := range services {
		objects = append(objects, s.Objects()...)
	}
	return objects
}

// AbsentEndpoints returns ready endpoints on another node, where nothing answers.
func AbsentEndpoints(n int) (endpoints []Endpoint) {
	first := ParseIPs("10.128.0.1", "fd00:128::1")
	for i := range n {
		endpoints = append(endpoints, Endpoint{IP: first.Add(i), Node: "elsewhere"})
	}
	return endpoints
}

// ManyPorts returns TCP ports from [ServicePort] upwards.
func ManyPorts(n int) (ports []Port) {
	for i := range n {
		ports = append(ports, Port{Name: fmt.Sprint("port-", i), Port: uint16(ServicePort + i)})
	}
	return ports
}

// Slices returns an EndpointSlice for each of the Service's families.
func (s Service) Slices() (slices []Object) {
	for f, ip := range s.ClusterIP {
		if ip.IsValid() {
			slices = append(slices, s.Slice(Family(f)))
		}
	}
	return slices
}

func (s Service) ports() []Port {
	ports := make([]Port, max(1, len(s.Ports)))
	copy(ports, s.Ports)
	for i, p := range ports {
		ports[i] = Port{p.Name, cmp.Or(p.Protocol, TCP), cmp.Or(p.Port, 80), cmp.Or(p.TargetPort, PodPort), p.NodePort}
	}
	return ports
}

// Object returns the Service object.
func (s Service) Object() *v1.Service {
	svc := &v1.Service{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Service"},
		ObjectMeta: metav1.ObjectMeta{Namespace: cmp.Or(s.Namespace, "default"), Name: s.Name, Labels: s.Labels, Annotations: s.Annotations},
		Spec: v1.ServiceSpec{
			Type:                     v1.ServiceTypeClusterIP,
			ClusterIPs:               s.ClusterIP.Strings(),
			IPFamilyPolicy:           new(v1.IPFamilyPolicySingleStack),
			ExternalIPs:              s.ExternalIP.Strings(),
			LoadBalancerSourceRanges: s.SourceRanges,
			HealthCheckNodePort:      int32(s.HealthCheckNodePort),
		},
	}
	spec := &svc.Spec
	for f, ip := range s.ClusterIP {
		if ip.IsValid() {
			spec.ClusterIP = spec.ClusterIPs[0]
			spec.IPFamilies = append(spec.IPFamilies, v1.IPFamily(Family(f).String()))
		}
	}
	if len(spec.IPFamilies) == 2 {
		spec.IPFamilyPolicy = new(v1.IPFamilyPolicyRequireDualStack)
	}
	for _, p := range s.ports() {
		spec.Ports = append(spec.Ports, v1.ServicePort{
			Name: p.Name, Protocol: p.Protocol, Port: int32(p.Port), TargetPort: intstr.FromInt32(int32(p.TargetPort)), NodePort: int32(p.NodePort),
		})
		if p.NodePort != 0 {
			spec.Type = v1.ServiceTypeNodePort
		}
	}
	s.addLoadBalancer(svc)
	s.addPolicies(spec)
	return svc
}

func (s Service) addLoadBalancer(svc *v1.Service) {
	for _, ip := range s.LoadBalancerIP.Strings() {
		svc.Spec.Type = v1.ServiceTypeLoadBalancer
		svc.Spec.AllocateLoadBalancerNodePorts = new(false)
		ingress := v1.LoadBalancerIngress{IP: ip, IPMode: new(cmp.Or(s.IPMode, v1.LoadBalancerIPModeVIP))}
		svc.Status.LoadBalancer.Ingress = append(svc.Status.LoadBalancer.Ingress, ingress)
	}
}

func (s Service) addPolicies(spec *v1.ServiceSpec) {
	if s.InternalLocal {
		spec.InternalTrafficPolicy = new(v1.ServiceInternalTrafficPolicyLocal)
	}
	if s.ExternalLocal {
		spec.ExternalTrafficPolicy = v1.ServiceExternalTrafficPolicyLocal
	}
	if s.AffinitySeconds != 0 {
		spec.SessionAffinity = v1.ServiceAffinityClientIP
		spec.SessionAffinityConfig = &v1.SessionAffinityConfig{ClientIP: &v1.ClientIPConfig{TimeoutSeconds: new(s.AffinitySeconds)}}
	}
}

// Slice returns the Service's EndpointSlice of one family.
func (s Service) Slice(f Family) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		TypeMeta: metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSlice"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: cmp.Or(s.Namespace, "default"),
			Name:      s.Name + "-" + strings.ToLower(f.String()),
			Labels:    map[string]string{discoveryv1.LabelServiceName: s.Name},
		},
		AddressType: discoveryv1.AddressType(f.String()),
	}
	for _, p := range s.ports() {
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: new(int32(p.TargetPort))})
	}
	for _, e := range s.Endpoints {
		if e.IP[f].IsValid() {
			slice.Endpoints = append(slice.Endpoints, e.object(f, slice.Namespace))
		}
	}
	return slice
}

func (e Endpoint) object(f Family, namespace string) discoveryv1.Endpoint {
	out := discoveryv1.Endpoint{
		Addresses: []string{e.IP[f].String()},
		Conditions: discoveryv1.EndpointConditions{
			Ready:       new(e.State == Ready),
			Serving:     new(e.State == Ready || e.State == Draining),
			Terminating: new(e.State == Draining || e.State == Terminated),
		},
	}
	if e.Pod != "" {
		out.TargetRef = &v1.ObjectReference{Kind: "Pod", Namespace: namespace, Name: e.Pod}
	}
	if e.Node != "" {
		out.NodeName = &e.Node
	}
	if e.Zone != "" {
		out.Zone = &e.Zone
	}
	if e.ForZone != "" || e.ForNode != "" {
		out.Hints = &discoveryv1.EndpointHints{}
	}
	if e.ForZone != "" {
		out.Hints.ForZones = []discoveryv1.ForZone{{Name: e.ForZone}}
	}
	if e.ForNode != "" {
		out.Hints.ForNodes = []discoveryv1.ForNode{{Name: e.ForNode}}
	}
	return out
}

// Object returns the Node object.
func (n *Node) Object() *v1.Node {
	node := &v1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: n.Name},
		Spec:       v1.NodeSpec{PodCIDR: n.PodCIDR[IPv4].String(), PodCIDRs: n.PodCIDR.Strings()},
	}
	if n.Zone != "" {
		node.Labels = map[string]string{v1.LabelTopologyZone: n.Zone}
	}
	for _, ip := range n.IP.Strings() {
		node.Status.Addresses = append(node.Status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: ip})
	}
	return node
}

// ServiceCIDRObject returns the object that an API server makes for [ServiceCIDR].
func ServiceCIDRObject() *networkingv1.ServiceCIDR {
	return &networkingv1.ServiceCIDR{
		TypeMeta:   metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "ServiceCIDR"},
		ObjectMeta: metav1.ObjectMeta{Name: "kubernetes"},
		Spec:       networkingv1.ServiceCIDRSpec{CIDRs: ServiceCIDR.Strings()},
	}
}
