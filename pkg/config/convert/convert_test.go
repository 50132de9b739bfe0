package convert

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func parse[T any](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func same(t *testing.T, got, want any) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{})); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func addrs(texts ...string) (list []netip.Addr) {
	for _, text := range texts {
		list = append(list, netip.MustParseAddr(text))
	}
	return list
}

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func TestServiceWithEveryField(t *testing.T) {
	same(t, Service(parse[v1.Service](t, `
metadata:
  {namespace: shop, name: web, uid: u, creationTimestamp: "1970-01-01T00:01:00Z",
   annotations: {nftproxy/balance: source-hash, nftproxy/metrics: "true"}}
spec:
  type: LoadBalancer
  clusterIP: fd00::1
  clusterIPs: ["fd00::1", 10.96.0.1]
  externalIPs: [192.0.2.01]
  ports: [{name: dns, port: 53, protocol: UDP, nodePort: 30053}, {name: tcp, port: 53}, {name: s, port: 9, protocol: SCTP}]
  loadBalancerSourceRanges: [" 10.1.2.3/8"]
  internalTrafficPolicy: Local
  externalTrafficPolicy: Local
  healthCheckNodePort: 31000
  sessionAffinity: ClientIP
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}
status:
  loadBalancer:
    ingress: [{ip: 192.0.2.2}, {ip: 192.0.2.3, ipMode: VIP}, {ip: 192.0.2.4, ipMode: Proxy}, {hostname: lb.test}]
`)), &model.Service{
		Name: model.Name{Namespace: "shop", Name: "web"}, UID: "u", Created: 60,
		Ports: []model.ServicePort{
			{Name: "dns", Protocol: model.UDP, Port: 53, NodePort: 30053},
			{Name: "tcp", Protocol: model.TCP, Port: 53},
			{Name: "s", Protocol: model.SCTP, Port: 9},
		},
		ClusterIPs: addrs("fd00::1", "10.96.0.1"), ExternalIPs: addrs("192.0.2.1"),
		LoadBalancerIPs: addrs("192.0.2.2", "192.0.2.3"), ProxyModeIPs: addrs("192.0.2.4"),
		SourceRanges: prefixes("10.0.0.0/8"), Restricted: true,
		InternalLocal: true, ExternalLocal: true, Counted: true,
		HealthCheckNodePort: 31000, Affinity: time.Minute, Balance: model.BalanceSourceHash,
	})
}

func TestIgnoredServices(t *testing.T) {
	for manifest, want := range map[string]string{
		`spec: {}`:                              "spec.clusterIP is empty",
		`spec: {clusterIP: None}`:               "spec.clusterIP is None",
		`spec: {clusterIPs: [None]}`:            "spec.clusterIP is None",
		`spec: {type: ExternalName}`:            "spec.type is ExternalName",
		`spec: {clusterIP: 10.96.0}`:            `spec.clusterIP: "10.96.0" is not an IP address`,
		`spec: {clusterIPs: ["::1", "::2"]}`:    "spec.clusterIPs has more than one IPv6 address",
		`spec: {clusterIP: a, clusterIPs: [b]}`: `spec.clusterIP is "a", but spec.clusterIPs starts with "b"`,
		`{metadata: {labels: {service.kubernetes.io/service-proxy-name: ""}}, spec: {clusterIP: 10.96.0.1}}`: "metadata.labels has " + model.ProxyNameLabel,
	} {
		if s := Service(parse[v1.Service](t, manifest)); !strings.HasPrefix(s.Ignored, want) || len(s.Ports)+len(s.Problems) > 0 {
			t.Errorf("%s: got %+v, want it ignored because %s", manifest, s, want)
		}
	}
}

// Each case changes a minimal Service. What is invalid must cost nothing but itself.
func TestServiceDefaultsAndProblems(t *testing.T) {
	for _, tc := range []struct {
		change, problem string
		effect          func(*model.Service)
	}{
		{change: `{}`},
		{change: `spec: {sessionAffinity: ClientIP}`, effect: func(s *model.Service) { s.Affinity = 3 * time.Hour }},
		{change: `spec: {type: LoadBalancer, healthCheckNodePort: 31000}`},
		{change: `metadata: {annotations: {nftproxy/metrics: "false"}}`},
		{change: `metadata: {annotations: {nftproxy/metrics: "yes"}}`, problem: `InvalidAnnotation metadata.annotations[nftproxy/metrics]: "yes"`},
		{change: `metadata: {annotations: {nftproxy/balance: "a\nb"}}`, problem: `InvalidAnnotation metadata.annotations[nftproxy/balance]: "a\nb"`},
		{change: `metadata: {annotations: {nftproxy/slow-start: 1h}}`, effect: func(s *model.Service) { s.SlowStart = time.Hour }},
		{change: `metadata: {annotations: {nftproxy/slow-start: 61m}}`, problem: `InvalidAnnotation metadata.annotations[nftproxy/slow-start]: "61m"`},
		{change: `metadata: {annotations: {nftproxy/slow-start: 0s}}`, problem: `InvalidAnnotation metadata.annotations[nftproxy/slow-start]: "0s"`},
		{change: `metadata: {annotations: {nftproxy/slow-start: "30"}}`, problem: `InvalidAnnotation metadata.annotations[nftproxy/slow-start]: "30"`},
		{change: `spec: {type: nodeport}`, problem: `InvalidValue spec.type: "nodeport"`},
		{change: `spec: {type: NodePort}`, problem: "InvalidValue spec.ports[0].nodePort"},
		{change: `spec: {ports: [{port: 80, nodePort: 70000}]}`, problem: "InvalidValue spec.ports[0].nodePort"},
		{change: `spec: {ports: []}`, problem: "InvalidValue spec.ports is empty", effect: func(s *model.Service) { s.Ports = nil }},
		{change: `spec: {ports: [{port: 80}, {name: b, port: 65616}]}`, problem: "InvalidValue spec.ports[1].port: 65616"},
		{change: `spec: {ports: [{port: 80}, {name: b, port: 80}]}`, problem: "InvalidValue spec.ports[1].port: an earlier"},
		{change: `spec: {ports: [{port: 80}, {port: 81}]}`, problem: "InvalidValue spec.ports[1].name"},
		{change: `spec: {ports: [{port: 80}, {name: b, port: 81, protocol: udp}]}`, problem: `InvalidValue spec.ports[1].protocol: "udp"`},
		{change: `spec: {externalIPs: [nowhere]}`, problem: `InvalidValue spec.externalIPs: "nowhere"`},
		{change: `spec: {internalTrafficPolicy: local}`, problem: "InvalidValue spec.internalTrafficPolicy"},
		{change: `spec: {externalTrafficPolicy: local}`, problem: "InvalidValue spec.externalTrafficPolicy"},
		{change: `spec: {sessionAffinity: clientIP}`, problem: "InvalidValue spec.sessionAffinity"},
		{change: `status: {loadBalancer: {ingress: [{ip: lb.test}]}}`, problem: "InvalidValue status.loadBalancer.ingress[].ip"},
		{
			change:  `spec: {loadBalancerSourceRanges: [10.0.0.1]}`,
			problem: "InvalidValue spec.loadBalancerSourceRanges", effect: func(s *model.Service) { s.Restricted = true },
		},
		{
			change:  `spec: {sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 0}}}`,
			problem: "InvalidValue spec.sessionAffinityConfig", effect: func(s *model.Service) { s.Affinity = 3 * time.Hour },
		},
		{
			change:  `spec: {type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: -1}`,
			problem: "InvalidValue spec.healthCheckNodePort", effect: func(s *model.Service) { s.ExternalLocal = true },
		},
	} {
		t.Run(tc.change, func(t *testing.T) {
			in := parse[v1.Service](t, `spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}`)
			if err := yaml.UnmarshalStrict([]byte(tc.change), in); err != nil {
				t.Fatal(err)
			}
			got, want := Service(in), &model.Service{ClusterIPs: addrs("10.96.0.1"), Ports: []model.ServicePort{{Protocol: model.TCP, Port: 80}}}
			if tc.effect != nil {
				tc.effect(want)
			}
			if tc.problem != "" {
				if len(got.Problems) != 1 || !strings.HasPrefix(got.Problems[0].Reason+" "+got.Problems[0].Message, tc.problem) {
					t.Errorf("problems %q, want %s", got.Problems, tc.problem)
				}
				got.Problems = nil
			}
			same(t, got, want)
		})
	}
}

func TestEndpointSlice(t *testing.T) {
	got, leftOut := EndpointSlice(parse[discoveryv1.EndpointSlice](t, `
metadata:
  {namespace: shop, name: web-1, labels: {kubernetes.io/service-name: web},
   annotations: {endpoints.kubernetes.io/last-change-trigger-time: "1970-01-01T00:00:01.5Z"}}
addressType: IPv4
ports: [{name: "", port: 80}, {name: dns, port: 53, protocol: UDP}, {port: 1}, {name: a}, {name: b, port: 0}, {name: c, port: 1, protocol: ICMP}]
endpoints:
- {addresses: [10.0.0.01, 10.0.0.9], hints: {}}
- {addresses: [10.0.0.2], nodeName: n1, conditions: {ready: false, terminating: true}, hints: {forZones: [{name: a}]}}
- {addresses: [10.0.0.3], conditions: {serving: false}, hints: {forNodes: [{name: a}]}}
- {addresses: [10.0.0.4], hints: {forZones: [{name: a}, {name: b}]}}
- {addresses: []}
- {addresses: ["fd00::1"]}
`))
	ip := addrs("10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4")
	same(t, got, &model.EndpointSlice{
		Name: model.Name{Namespace: "shop", Name: "web-1"}, Service: "web", Triggered: 1.5e9,
		Ports: []model.SlicePort{{Name: "", Protocol: model.TCP, Port: 80}, {Name: "dns", Protocol: model.UDP, Port: 53}},
		Endpoints: []model.Endpoint{
			{Addr: ip[0], Ready: true, Serving: true},
			{Addr: ip[1], Node: "n1", Serving: true, Terminating: true, Hints: &model.Hints{Zones: []string{"a"}}},
			{Addr: ip[2], Ready: true, Hints: &model.Hints{Nodes: []string{"a"}}},
			{Addr: ip[3], Ready: true, Serving: true, Hints: &model.Hints{Zones: []string{"a", "b"}}},
		},
	})
	for i, message := range leftOut {
		leftOut[i] = strings.TrimSuffix(strings.Fields(message)[0], ":")
	}
	same(t, leftOut, []string{"ports[2].name", "ports[3].port", "ports[4].port", "ports[5].protocol", "endpoints[4].addresses", "endpoints[5].addresses"})
}

func TestWeight(t *testing.T) {
	for text, want := range map[string]uint8{"1": 1, "100": 100, "0": 0, "101": 0, "300": 0, "-1": 0, "1.5": 0} {
		in := parse[discoveryv1.EndpointSlice](t, `{addressType: IPv4, metadata: {name: a-1, labels: {kubernetes.io/service-name: a}}}`)
		in.Annotations = map[string]string{model.WeightAnnotation: text}
		s, _ := EndpointSlice(in)
		refused := len(s.Problems) == 1 && strings.HasPrefix(s.Problems[0].Message, `EndpointSlice "a-1": metadata.annotations[nftproxy/weight]`)
		if s.Weight != want || s.Drained != (text == "0") || refused != (want == 0 && text != "0") {
			t.Errorf("%q: weight %d and problems %q, want weight %d", text, s.Weight, s.Problems, want)
		}
	}
}

func TestSplit(t *testing.T) {
	for text, want := range map[string]string{
		"web-canary-=5": "[{web-canary- 5}]", "a = 0.5 , b=0": "[{a 0.5} {b 0}]", "a=99.9,b=0.1": "[{a 99.9} {b 0.1}]",
		"a": "[]", "=5": "[]", "a=": "[]", "a=5%": "[]", "a=-1": "[]", "a=NaN": "[]", "a=1e1": "[]", "a=0.001": "[]", "web-*=5": "[]",
		"a=101": "[]", "a=60,b=41": "[]", "a=1,a=2": "[]", "a=1,": "[]", "a=" + strings.Repeat("9", 400): "[]",
		"a=1,b=1,c=1,d=1,e=1,f=1,g=1,h=1,i=1,j=1,k=1,l=1,m=1,n=1,o=1,p=1,q=1": "[]",
	} {
		s := new(model.Service)
		annotateService(s, map[string]string{model.SplitAnnotation: text})
		if got := fmt.Sprint(s.Split); got != want || (len(s.Problems) == 1) != (want == "[]") {
			t.Errorf("%q: %s with problems %v, want %s", text, got, s.Problems, want)
		}
	}
}

func TestIgnoredSlices(t *testing.T) {
	for fields, want := range map[string]string{
		`addressType: IPv4`: "metadata.labels lacks kubernetes.io/service-name",
		`addressType: FQDN, metadata: {labels: {kubernetes.io/service-name: a}}`:                                     `addressType is "FQDN", not IPv4 or IPv6`,
		`addressType: IPv4, metadata: {labels: {kubernetes.io/service-name: a, service.kubernetes.io/headless: ""}}`: "metadata.labels has service.kubernetes.io/headless",
	} {
		s, _ := EndpointSlice(parse[discoveryv1.EndpointSlice](t, "{endpoints: [{addresses: [10.0.0.1]}], "+fields+"}"))
		if s.Ignored != want || len(s.Endpoints) > 0 {
			t.Errorf("%s: got %+v, want it ignored because %s", fields, s, want)
		}
	}
}

func TestRepeatedValuesAreSharedAndBounded(t *testing.T) {
	convert := func() model.Endpoint {
		s, _ := EndpointSlice(parse[discoveryv1.EndpointSlice](t, `{metadata: {labels: {kubernetes.io/service-name: a}}, addressType: IPv6,
  endpoints: [{addresses: ["fd00::1"], nodeName: node-1, hints: {forZones: [{name: zone-1}]}}]}`))
		return s.Endpoints[0]
	}
	if a, b := convert(), convert(); unsafe.StringData(a.Node) != unsafe.StringData(b.Node) || a.Hints != b.Hints {
		t.Error("two slices have their own copies of a node name or of hints")
	}
	var table shared[string, int]
	for i := range maxShared + 1 {
		table.get(fmt.Sprint(i), func() int { return i })
	}
	if len(table.values) > maxShared {
		t.Errorf("the table has grown to %d", len(table.values))
	}
}

func TestNode(t *testing.T) {
	for manifest, want := range map[string]*model.Node{
		`{metadata: {name: a, uid: u, labels: {topology.kubernetes.io/zone: z}},
		  spec: {unschedulable: true, podCIDRs: ["fd00::/64", "fd01::/64", 10.0.0.1/24]},
		  status: {addresses: [{type: Hostname, address: 1.1.1.1}, {type: ExternalIP, address: "fd00::1"}, {type: ExternalIP, address: 2.2.2.2},
		    {type: InternalIP, address: bad}, {type: InternalIP, address: 3.3.3.3}, {type: InternalIP, address: 4.4.4.4}]}}`: {
			Name: "a", UID: "u", Zone: "z", IPs: addrs("3.3.3.3", "fd00::1"), PodCIDRs: prefixes("fd00::/64", "10.0.0.0/24"),
			Addresses: addrs("3.3.3.3", "4.4.4.4", "fd00::1", "2.2.2.2"),
		},
		`spec: {podCIDR: 10.0.0.0/24}`:                            {PodCIDRs: prefixes("10.0.0.0/24")},
		`spec: {taints: [{key: ToBeDeletedByClusterAutoscaler}]}`: {Leaving: true},
		`metadata: {deletionTimestamp: "2026-01-01T00:00:00Z"}`:   {Leaving: true},
	} {
		same(t, Node(parse[v1.Node](t, strings.ReplaceAll(manifest, "\t", " "))), want)
	}
}
