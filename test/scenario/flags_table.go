package scenario

import (
	"slices"

	"github.com/nftproxy/nftproxy/test/lab"
)

var serviceCases = slices.Concat(policyCases, emptyCases, typeCases, strayCases, rangeCases, conditionCases, hintCases, sliceCases)

var tables = []Table{
	{Name: "Services at start-up", Cases: serviceCases, Stray: true},
	{Name: "Services by updates", Cases: serviceCases, Stray: true, Live: true},

	{Name: "detect ClusterCIDR", Cases: detector(Pod|BridgedPod|RemotePod, 0, nil)},
	{Name: "detect NodeCIDR", Flags: []string{"--detect-local-mode=NodeCIDR"}, Cases: detector(Pod|BridgedPod, RemotePod, nil)},
	{
		Name:  "detect BridgeInterface",
		Flags: []string{"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=" + lab.PodBridge},
		Cases: detector(BridgedPod, Pod|RemotePod, nil),
	},
	{
		Name:  "detect InterfaceNamePrefix",
		Flags: []string{"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=" + lab.PodInterfacePrefix},
		Cases: detector(Pod, BridgedPod|RemotePod, nil),
	},
	{Name: "detect nothing", Flags: []string{noClusterCIDR}, Cases: noDetector(nil)},
	{
		Name:  "detect in one family",
		Flags: []string{"--cluster-cidr=" + lab.ClusterCIDR[lab.IPv4].String()},
		Cases: slices.Concat(detector(Pod|BridgedPod|RemotePod, 0, ipv4), noDetector(ipv6)),
	},

	{Name: "masquerade all", Flags: []string{"--masquerade-all"}, Cases: masqueradeAll},
	{Name: "masquerade all, detect nothing", Flags: []string{"--masquerade-all", noClusterCIDR}, Cases: masqueradeAll[:1]},

	{
		Name:  "NodePorts on all addresses",
		Flags: []string{"--nodeport-addresses=0.0.0.0/0,::/0"},
		Cases: nodePorts(
			Row{From: anywhere, To: NodePort | SecondNodePort, Want: masqueraded("a1")},
			Row{From: anywhere, To: ForeignNodePort, Want: untouched},
			Row{From: Node, To: LoopbackNodePort, Want: untouched},
		),
	},
	{
		Name:  "NodePorts on chosen addresses",
		Flags: []string{"--nodeport-addresses=192.168.0.96/27,fd00::60/123"},
		Cases: nodePorts(
			Row{From: anywhere, To: SecondNodePort, Want: masqueraded("a1")},
			Row{From: anywhere, To: NodePort, Want: untouched},
		),
	},
	{
		Name:  "NodePorts in one family",
		Flags: []string{"--nodeport-addresses=192.168.0.0/24"},
		Cases: nodePorts(
			Row{From: anywhere, To: NodePort | SecondNodePort, Only: ipv4, Want: masqueraded("a1")},
			Row{From: anywhere, To: ForeignNodePort, Want: untouched},
			Row{From: anywhere, To: NodePort | SecondNodePort, Only: ipv6, Want: untouched, KubeProxy: masqueraded("a1")},
		),
	},
	{
		Name:  "iptables mode",
		Flags: []string{"--proxy-mode=iptables"},
		Cases: slices.Concat(
			policyCases,
			nodePorts(Row{From: anywhere, To: NodePort | SecondNodePort, Want: masqueraded("a1")}),
			[]Case{{Name: "no endpoints", Rows: []Row{
				{From: Pod | Outside, To: everywhere, Want: rejected},
				{From: Node, To: ExternalIP | LoadBalancerIP, Want: untouched},
			}}},
		),
	},
}

// splitPools has a1 in the Cluster pool, and a1 and a2 in the Local pool. Both
// are on node1, so even a client on node2 gets its replies through node1.
var splitPools = lab.Service{ExternalLocal: true, Endpoints: []ep{{Pod: "a1", ForZone: zone1}, {Pod: "a2", ForZone: zone2}}}

// detector expects node1 to take some pods for pods, and the others for outside clients.
func detector(pods, others Source, only []lab.Family) []Case {
	others |= Outside
	const notHere = RemotePod // its ClusterIP traffic is node2's to judge
	return []Case{
		{Name: "endpoints here", Service: splitPools, Rows: []Row{
			{From: pods &^ RemotePod, To: NodePort, Only: only, Want: direct("a1")},
			{From: pods & RemotePod, To: NodePort, Only: only, Want: direct("a1", "a2"), KubeProxy: direct("a1")},
			{From: others, To: NodePort, Only: only, Want: direct("a1", "a2")},
			{From: Node, To: everywhere, Only: only, Want: masqueraded("a1")},
			{From: pods &^ notHere, To: ClusterIP, Only: only, Want: direct("a1")},
			{From: others &^ notHere, To: ClusterIP, Only: only, Want: masqueraded("a1")},
		}},
		{Name: "endpoints elsewhere", Service: lab.Service{ExternalLocal: true, Endpoints: ready("b1")}, Rows: []Row{
			{From: pods &^ notHere, To: external, Only: only, Want: direct("b1")},
			{From: others &^ notHere, To: external, Only: only, Want: dropped},
			{From: Node, To: external, Only: only, Want: masqueraded("b1")},
		}},
	}
}

func noDetector(only []lab.Family) []Case {
	return []Case{
		{Name: "no detector", Service: splitPools, Rows: []Row{
			{From: anywhere | EndpointPod, To: ClusterIP, Only: only, Want: direct("a1")},
			{From: Pod | EndpointPod | Outside, To: external, Only: only, Want: direct("a1", "a2")},
			{From: Node, To: external, Only: only, Want: masqueraded("a1")},
		}},
		{Name: "no detector, external Cluster", Service: lab.Service{Endpoints: ready("b1")}, Rows: []Row{
			{From: anywhere, To: external, Only: only, Want: masqueraded("b1")},
		}},
	}
}

var masqueradeAll = []Case{
	{Name: "Cluster", Service: lab.Service{Endpoints: ready("a1", "b1")}, Rows: []Row{
		{From: anywhere, To: everywhere, Want: masqueraded("a1", "b1")},
	}},
	{Name: "Local", Service: lab.Service{InternalLocal: true, ExternalLocal: true, Endpoints: ready("a1", "b1")}, Rows: []Row{
		{From: anywhere, To: ClusterIP, Want: masqueraded("a1")},
		{From: Pod, To: external, Want: direct("a1", "b1")},
		{From: Outside, To: external, Want: direct("a1")},
	}},
}

// nodePorts expects rows of a Service with the endpoint a1, and that one
// without endpoints is rejected just where the first is forwarded.
func nodePorts(rows ...Row) []Case {
	empty := slices.Clone(rows)
	for i := range empty {
		for _, r := range []*Result{&empty[i].Want, &empty[i].KubeProxy} {
			if r.Forwarded() {
				*r = rejected
			}
		}
	}
	return []Case{
		{Name: "with an endpoint", Service: lab.Service{Endpoints: ready("a1")}, Rows: rows},
		{Name: "without endpoints", Rows: empty},
	}
}
