package scenario

import (
	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/lab"
)

// policyCases are the traffic policies, for each source and destination.
var policyCases = []Case{
	{
		Name:    "both policies Cluster",
		Service: lab.Service{Endpoints: ready("a1", "a2", "b1")},
		Rows: []Row{
			{From: Pod | BridgedPod | EndpointPod | RemotePod, To: ClusterIP, Want: direct("a1", "a2", "b1")},
			{From: Node | Outside, To: ClusterIP, Want: masqueraded("a1", "a2", "b1")},
			{From: anywhere | EndpointPod, To: external | RemoteNodePort, Want: masqueraded("a1", "a2", "b1")},
		},
	},
	{
		Name:    "internal Local",
		Service: lab.Service{InternalLocal: true, Endpoints: ready("a1", "a2", "b1")},
		Rows: []Row{
			{From: Pod | EndpointPod, To: ClusterIP, Want: direct("a1", "a2")},
			{From: Node | Outside, To: ClusterIP, Want: masqueraded("a1", "a2")},
			{From: RemotePod, To: ClusterIP, Want: direct("b1")},
			{From: anywhere, To: external, Want: masqueraded("a1", "a2", "b1")},
		},
	},
	{
		Name:    "internal Local, endpoints elsewhere",
		Service: lab.Service{InternalLocal: true, Endpoints: ready("b1")},
		Rows: []Row{
			{From: anywhere, To: ClusterIP, Want: dropped},
			{From: anywhere, To: external, Want: masqueraded("b1")},
		},
	},
	{
		Name:    "external Local",
		Service: lab.Service{ExternalLocal: true, Endpoints: ready("a1", "a2", "b1")},
		Rows: []Row{
			{From: Pod | EndpointPod, To: everywhere, Want: direct("a1", "a2", "b1")},
			{From: Node, To: everywhere, Want: masqueraded("a1", "a2", "b1")},
			{From: Outside, To: ClusterIP, Want: masqueraded("a1", "a2", "b1")},
			{From: Outside, To: external, Want: direct("a1", "a2")},
			{From: Outside | Node, To: RemoteNodePort, Want: direct("b1")},
		},
	},
	{
		Name:    "external Local, endpoints elsewhere",
		Service: lab.Service{ExternalLocal: true, Endpoints: ready("b1", "b2")},
		Rows: []Row{
			{From: Pod, To: everywhere, Want: direct("b1", "b2")},
			{From: Node, To: everywhere, Want: masqueraded("b1", "b2")},
			{From: Outside, To: ClusterIP, Want: masqueraded("b1", "b2")},
			{From: Outside, To: external, Want: dropped},
		},
	},
	{
		Name:    "both policies Local",
		Service: lab.Service{InternalLocal: true, ExternalLocal: true, Endpoints: ready("a1", "b1")},
		Rows: []Row{
			{From: Pod, To: ClusterIP, Want: direct("a1")},
			{From: Node | Outside, To: ClusterIP, Want: masqueraded("a1")},
			{From: Pod, To: external, Want: direct("a1", "b1")},
			{From: Node, To: external, Want: masqueraded("a1", "b1")},
			{From: Outside, To: external, Want: direct("a1")},
		},
	},
	{
		Name:    "both policies Local, endpoints elsewhere",
		Service: lab.Service{InternalLocal: true, ExternalLocal: true, Endpoints: ready("b1")},
		Rows: []Row{
			{From: anywhere, To: ClusterIP, Want: dropped},
			{From: Pod, To: external, Want: direct("b1")},
			{From: Node, To: external, Want: masqueraded("b1")},
			{From: Outside, To: external, Want: dropped},
		},
	},
	{
		// Delivery to the node itself passes no point where it could be masqueraded.
		Name:    "host-network endpoint on this node",
		Service: lab.Service{Endpoints: ready("h1")},
		Rows: []Row{
			{From: Pod | Outside, To: everywhere, Want: direct("h1")},
			{From: Node, To: everywhere, Want: masqueraded("h1")},
		},
	},
	{
		Name:    "host-network endpoint on another node",
		Service: lab.Service{Endpoints: ready("h2")},
		Rows: []Row{
			{From: Pod, To: ClusterIP, Want: direct("h2")},
			{From: Node | Outside, To: ClusterIP, Want: masqueraded("h2")},
			{From: anywhere, To: external, Want: masqueraded("h2")},
		},
	},
	{
		Name:    "host-network endpoints, both policies Local",
		Service: lab.Service{InternalLocal: true, ExternalLocal: true, Endpoints: ready("h1", "h2")},
		Rows: []Row{
			{From: Pod, To: ClusterIP, Want: direct("h1")},
			{From: Outside, To: external, Want: direct("h1")},
		},
	},
}

var emptyCases = []Case{
	{
		Name: "no endpoints",
		Rows: []Row{{From: anywhere, To: everywhere, Want: rejected}},
	},
	{
		Name:    "no endpoints, both policies Local",
		Service: lab.Service{InternalLocal: true, ExternalLocal: true},
		Rows:    []Row{{From: anywhere, To: everywhere, Want: rejected}},
	},
}

// typeCases are the kinds of Service, and the addresses that each has.
var typeCases = []Case{
	{
		Name: "ClusterIP", Type: v1.ServiceTypeClusterIP,
		Service: lab.Service{Endpoints: ready("a1", "b1")},
		Rows: []Row{
			{From: Pod, To: ClusterIP, Want: direct("a1", "b1")},
			{From: anywhere, To: ExternalIP, Want: masqueraded("a1", "b1")},
		},
	},
	{
		Name: "ClusterIP, external Local", Type: v1.ServiceTypeClusterIP,
		Service: lab.Service{ExternalLocal: true, Endpoints: ready("a1", "b1")},
		Rows: []Row{
			{From: Pod, To: ExternalIP, Want: direct("a1", "b1")},
			{From: Outside, To: ExternalIP, Want: direct("a1")},
		},
	},
	{
		Name: "NodePort", Type: v1.ServiceTypeNodePort,
		Service: lab.Service{Endpoints: ready("a1", "b1")},
		Rows: []Row{
			{From: anywhere | RemotePod, To: NodePort, Want: masqueraded("a1", "b1")},
			{From: anywhere, To: SecondNodePort | ForeignNodePort, Want: untouched},
			{From: Node, To: LoopbackNodePort, Want: untouched},
		},
	},
	{
		Name: "NodePort, no endpoints", Type: v1.ServiceTypeNodePort,
		Rows: []Row{{From: anywhere, To: SecondNodePort | ForeignNodePort, Want: untouched}},
	},
	{
		Name:    "load balancer in Proxy mode",
		Service: lab.Service{IPMode: v1.LoadBalancerIPModeProxy, SourceRanges: outsideOnly, Endpoints: ready("a1")},
		Rows: []Row{
			{From: anywhere, To: LoadBalancerIP, Want: untouched},
			{From: Outside, To: NodePort, Want: masqueraded("a1")},
		},
	},
	{
		Name:    "load balancer with a host name only",
		Service: lab.Service{Endpoints: ready("a1")},
		Edit: func(o *Objects) {
			o.Service.Status.LoadBalancer.Ingress = []v1.LoadBalancerIngress{{Hostname: "lb.example.com"}}
		},
		Rows: []Row{
			{From: Outside, To: LoadBalancerIP, Want: untouched},
			{From: Outside, To: NodePort, Want: masqueraded("a1")},
		},
	},
	{
		Name: "externalIP in a legacy spelling", Only: ipv4,
		Service: lab.Service{Endpoints: ready("a1")},
		Edit: func(o *Objects) {
			o.Service.Spec.ExternalIPs[0] = "172.020.00" + o.Service.Spec.ExternalIPs[0][len("172.20."):]
		},
		Rows: []Row{{From: Outside, To: ExternalIP, Only: ipv4, Want: masqueraded("a1")}},
	},
	{
		Name: "externalIP mapped into IPv6", Only: ipv4,
		Service: lab.Service{Endpoints: ready("a1")},
		Edit:    func(o *Objects) { o.Service.Spec.ExternalIPs[0] = "::ffff:" + o.Service.Spec.ExternalIPs[0] },
		Rows:    []Row{{From: Outside, To: ExternalIP, Only: ipv4, Want: masqueraded("a1")}},
	},
	{
		Name: "IPv4 only", Only: ipv4,
		Service: lab.Service{Endpoints: ready("a1")},
		Rows: []Row{
			{From: Outside, To: everywhere, Only: ipv4, Want: masqueraded("a1")},
			{From: Outside, To: external, Only: ipv6, Want: untouched},
		},
	},
	{
		Name: "IPv6 only", Only: ipv6,
		Service: lab.Service{Endpoints: ready("a1")},
		Rows: []Row{
			{From: Outside, To: everywhere, Only: ipv6, Want: masqueraded("a1")},
			{From: Outside, To: external, Only: ipv4, Want: untouched},
		},
	},
	{
		Name: "headless", Type: v1.ServiceTypeClusterIP,
		Service: lab.Service{Endpoints: ready("a1")},
		Edit: func(o *Objects) {
			o.Service.Spec.ClusterIP, o.Service.Spec.ClusterIPs = v1.ClusterIPNone, []string{v1.ClusterIPNone}
		},
		Rows: []Row{{From: anywhere, To: ExternalIP, Want: untouched}},
	},
	{
		Name: "ExternalName", Type: v1.ServiceTypeClusterIP,
		Service: lab.Service{Endpoints: ready("a1")},
		Edit: func(o *Objects) {
			spec := o.Service.Spec
			o.Service.Spec = v1.ServiceSpec{Type: v1.ServiceTypeExternalName, ExternalName: "example.com", ExternalIPs: spec.ExternalIPs, Ports: spec.Ports}
		},
		Rows: []Row{{From: anywhere, To: ExternalIP, Want: untouched}},
	},
}

// strayCases are packets near a Service, that are not for it.
var strayCases = []Case{
	{
		Name:    "other ports and addresses",
		Service: lab.Service{Endpoints: ready("a1")},
		Rows: []Row{
			{From: anywhere, To: ClusterIPOtherPort | ClusterIPPing, Want: rejected},
			{From: anywhere, To: UnusedClusterIP, Want: dropped},
			{From: anywhere, To: ExternalIPOtherPort | LoadBalancerIPOtherPort, Want: untouched},
		},
	},
	{
		Name:    "other ports, no endpoints",
		Service: lab.Service{SourceRanges: outsideOnly},
		Rows: []Row{
			{From: anywhere, To: ClusterIPOtherPort, Want: rejected},
			{From: anywhere, To: ExternalIPOtherPort | LoadBalancerIPOtherPort, Want: untouched},
		},
	},
	{
		Name:    "left to another proxy",
		Service: lab.Service{Labels: map[string]string{"service.kubernetes.io/service-proxy-name": "other"}, Endpoints: ready("a1")},
		Rows: []Row{
			{From: anywhere, To: ClusterIP, Want: dropped},
			{From: anywhere, To: external, Want: untouched},
		},
	},
}
