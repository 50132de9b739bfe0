package scenario

import "github.com/nftproxy/nftproxy/test/lab"

var outsideOnly = []string{"192.168.0.201/32", "fd00::c9/128"}

// rangeCases are loadBalancerSourceRanges.
var rangeCases = []Case{
	{
		Name:    "source ranges",
		Service: lab.Service{SourceRanges: outsideOnly, Endpoints: ready("a1")},
		Rows: []Row{
			{From: Outside, To: LoadBalancerIP, Want: masqueraded("a1")},
			{From: Stranger | Pod | Node, To: LoadBalancerIP, Want: dropped},
			{From: Stranger, To: ClusterIP | ExternalIP | NodePort, Want: masqueraded("a1")},
		},
	},
	{
		Name:    "source ranges, external Local",
		Service: lab.Service{SourceRanges: outsideOnly, ExternalLocal: true, Endpoints: ready("a1", "b1")},
		Rows: []Row{
			{From: Outside, To: LoadBalancerIP, Want: direct("a1")},
			{From: Stranger | Pod | Node, To: LoadBalancerIP, Want: dropped},
		},
	},
	{
		Name:    "source ranges, no endpoints",
		Service: lab.Service{SourceRanges: outsideOnly},
		Rows: []Row{
			{From: Outside, To: LoadBalancerIP, Want: rejected},
			{From: Stranger | Pod | Node, To: LoadBalancerIP, Want: dropped},
		},
	},
	{
		Name: "source ranges that overlap, repeat, and have spaces and host bits",
		Service: lab.Service{Endpoints: ready("a1"), SourceRanges: []string{
			"192.168.0.201/32", " 192.168.0.201/31 ", "192.168.0.201/32", "10.244.1.9/24", "10.244.0.0/16",
			"fd00::c9/128", " fd00::c9/127 ", "fd00::c9/128", "fd00:244::/32", "fd00:244:1::9/64",
		}},
		Rows: []Row{
			{From: Outside | Pod, To: LoadBalancerIP, Want: masqueraded("a1")},
			{From: Stranger | Node, To: LoadBalancerIP, Want: dropped},
		},
	},
	{
		Name:    "source ranges with /0",
		Service: lab.Service{SourceRanges: append([]string{"0.0.0.0/0", "::/0"}, outsideOnly...), Endpoints: ready("a1")},
		Rows:    []Row{{From: anywhere | Stranger, To: LoadBalancerIP, Want: masqueraded("a1")}},
	},
	{
		Name:    "source ranges with /0 of one family",
		Service: lab.Service{SourceRanges: []string{"0.0.0.0/0"}, Endpoints: ready("a1")},
		Rows:    []Row{{From: Stranger, To: LoadBalancerIP, Want: masqueraded("a1")}},
	},
	{
		Name:    "source ranges of one family",
		Service: lab.Service{SourceRanges: []string{"192.168.0.201/32"}, Endpoints: ready("a1")},
		Rows: []Row{
			{From: Outside, To: LoadBalancerIP, Only: ipv4, Want: masqueraded("a1")},
			{From: Stranger, To: LoadBalancerIP, Only: ipv4, Want: dropped},
			{From: Outside | Stranger, To: LoadBalancerIP, Only: ipv6, Want: dropped, KubeProxy: masqueraded("a1")},
		},
	},
	{
		Name:    "source ranges that hold the node",
		Service: lab.Service{SourceRanges: []string{"192.168.0.0/28", "fd00::/124"}, Endpoints: ready("a1")},
		Rows: []Row{
			{From: NodePrimary | NodeAsLB, To: LoadBalancerIP, Want: masqueraded("a1")},
			{From: Node | Outside, To: LoadBalancerIP, Want: dropped},
		},
	},
	{
		Name:    "source ranges that do not hold the node",
		Service: lab.Service{SourceRanges: outsideOnly, Endpoints: ready("a1")},
		Rows:    []Row{{From: NodePrimary | NodeAsLB, To: LoadBalancerIP, Want: dropped}},
	},
	{
		Name: "source ranges in the legacy annotation",
		Service: lab.Service{
			Annotations: map[string]string{"service.beta.kubernetes.io/load-balancer-source-ranges": "192.168.0.201/32,fd00::c9/128"},
			Endpoints:   ready("a1"),
		},
		Rows: []Row{{From: Stranger, To: LoadBalancerIP, Want: masqueraded("a1")}},
	},
}
