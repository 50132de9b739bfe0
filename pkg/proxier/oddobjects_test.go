package proxier

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// All Services share a transaction, so one whose elements the kernel refused would hold up all the others.
// These objects are worse than an API server would pass, as manifests can be.
func TestTheKernelTakesAnyService(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		t := modelT{rt, t}
		r := newRig(t, t.namespace(), defaultOptions())
		r.listed()
		for range 40 {
			service := oddService(rt)
			r.Tracker.OnServiceUpdate(convert.Service(service))
			slice, _ := convert.EndpointSlice(oddSlice(rt, service))
			r.Tracker.OnEndpointSliceUpdate(slice)
			r.mustSync(t)
		}
		r.loop.state = outOfSync
		lab.Must(t, r.sync(rt.Context()))
	})
}

var (
	oddNames     = rapid.SampledFrom([]string{"a", "b", strings.Repeat("c", 63), strings.Repeat("d", 300), "é\x00\"; }", "a.b"})
	oddPorts     = rapid.SampledFrom([]int32{80, 80, 1, 65535, 30000, 0, -1, 65536})
	oddProtocols = rapid.SampledFrom([]v1.Protocol{"", v1.ProtocolTCP, v1.ProtocolUDP, v1.ProtocolSCTP, "ICMP"})
	oddAddresses = rapid.SampledFrom([]string{
		"10.96.0.1", "10.96.0.2", "010.096.000.001", "::ffff:10.96.0.1", "fd00::1", "fd00::1%eth0", "fe80::1", "0.0.0.0", "::", "::ffff:0.0.0.0",
		"127.0.0.1", "255.255.255.255", "224.0.0.1", "",
	})
	oddRanges = rapid.SampledFrom([]string{
		"0.0.0.0/0", "10.0.0.0/8", " 10.1.2.3/8 ", "10.96.0.1/32", "::ffff:10.0.0.0/104", "::ffff:0:0/90", "::/0", "fd00::/8", "fd00::1/128", "x",
	})
	oddAnnotations = rapid.SampledFrom([]map[string]string{
		nil, nil,
		{model.BalanceAnnotation: string(model.BalanceSourceHash)},
		{model.SplitAnnotation: "a=0.001,b=99.999", model.SlowStartAnnotation: "1h", model.WeightAnnotation: "1"},
		{model.SplitAnnotation: "a=100", model.WeightAnnotation: "0", model.MetricsAnnotation: "true"},
	})
)

func oddService(t *rapid.T) *v1.Service {
	s := &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: oddNames.Draw(t, "name"), Annotations: oddAnnotations.Draw(t, "annotations")},
		Spec: v1.ServiceSpec{
			Type:                     v1.ServiceTypeLoadBalancer,
			ClusterIPs:               rapid.SliceOfN(oddAddresses, 1, 2).Draw(t, "clusterIPs"),
			ExternalIPs:              rapid.SliceOfN(oddAddresses, 0, 4).Draw(t, "externalIPs"),
			LoadBalancerSourceRanges: rapid.SliceOfN(oddRanges, 0, 4).Draw(t, "ranges"),
		},
	}
	for _, ip := range rapid.SliceOfN(oddAddresses, 0, 3).Draw(t, "ingress") {
		s.Status.LoadBalancer.Ingress = append(s.Status.LoadBalancer.Ingress, v1.LoadBalancerIngress{IP: ip})
	}
	for range rapid.IntRange(1, 4).Draw(t, "ports") {
		s.Spec.Ports = append(s.Spec.Ports, v1.ServicePort{
			Name: oddNames.Draw(t, "port name"), Protocol: oddProtocols.Draw(t, "protocol"),
			Port: oddPorts.Draw(t, "port"), NodePort: oddPorts.Draw(t, "nodePort"),
		})
	}
	if sometimes(t, "local") {
		s.Spec.ExternalTrafficPolicy = v1.ServiceExternalTrafficPolicyLocal
	}
	if sometimes(t, "affinity") {
		seconds := rapid.SampledFrom([]int32{1, 86400, 86401, 0, -1}).Draw(t, "seconds")
		s.Spec.SessionAffinity = v1.ServiceAffinityClientIP
		s.Spec.SessionAffinityConfig = &v1.SessionAffinityConfig{ClientIP: &v1.ClientIPConfig{TimeoutSeconds: &seconds}}
	}
	return s
}

func oddSlice(t *rapid.T, service *v1.Service) *discoveryv1.EndpointSlice {
	s := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "ns", Name: service.Name + oddNames.Draw(t, "slice"), Annotations: oddAnnotations.Draw(t, "slice annotations"),
			Labels: map[string]string{discoveryv1.LabelServiceName: service.Name},
		},
		AddressType: rapid.SampledFrom([]discoveryv1.AddressType{discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6}).Draw(t, "type"),
	}
	for _, port := range append(service.Spec.Ports, service.Spec.Ports[0]) {
		s.Ports = append(s.Ports, discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: new(oddPorts.Draw(t, "target"))})
	}
	for _, address := range rapid.SliceOfN(oddAddresses, 0, 12).Draw(t, "endpoints") {
		s.Endpoints = append(s.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{address}, NodeName: new(nodeNames.Draw(t, "node")),
			TargetRef: &v1.ObjectReference{Kind: "Pod", Name: oddNames.Draw(t, "pod")},
		})
	}
	return s
}
