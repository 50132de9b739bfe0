package plan

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var here = Node{
	Name: "here", Zone: "east", Families: model.PerFamily[bool]{true, true}, ExternalIPs: true,
	IPs: model.PerFamily[netip.Addr]{netip.MustParseAddr("192.168.0.1")},
}

func addrs(text string) (list []netip.Addr) {
	for field := range strings.FieldsSeq(text) {
		list = append(list, netip.MustParseAddr(field))
	}
	return list
}

// service has both pools, being a load balancer with a Local external policy.
func service() *model.Service {
	return &model.Service{
		Name:       model.Name{Namespace: "ns", Name: "web"},
		ClusterIPs: addrs("10.96.0.1"), LoadBalancerIPs: addrs("203.0.113.1"),
		Ports:         []model.ServicePort{{Protocol: model.TCP, Port: 80}},
		ExternalLocal: true, HealthCheckNodePort: 30000,
	}
}

// slice reads endpoints written as "N word...", where N ends the address.
func slice(name string, endpoints ...string) *model.EndpointSlice {
	s := &model.EndpointSlice{Name: model.Name{Namespace: "ns", Name: name}, Ports: []model.SlicePort{{Protocol: model.TCP, Port: 8080}}}
	for _, text := range endpoints {
		words := strings.Fields(text)
		e := model.Endpoint{Addr: netip.MustParseAddr("10.0.0." + words[0]), Node: "there", Ready: true, Serving: true, Hints: new(model.Hints)}
		for _, word := range words[1:] {
			switch key, value, _ := strings.Cut(word, "="); key {
			case "local":
				e.Node = here.Name
			case "unready":
				e.Ready, e.Serving = false, false
			case "draining":
				e.Ready, e.Terminating = false, true
			case "zone":
				e.Hints.Zones = []string{value}
			case "node":
				e.Hints.Nodes = []string{value}
			}
		}
		s.Endpoints = append(s.Endpoints, e)
	}
	return s
}

func numbers(pool []netip.AddrPort) string {
	var list []string
	for _, target := range pool {
		list = append(list, fmt.Sprint(target.Addr().As4()[3]))
	}
	return strings.Join(list, " ")
}

func TestPools(t *testing.T) {
	for _, c := range []struct {
		name                    string
		endpoints               []string
		cluster, local, serving string
		localReady              int32
	}{
		{"ready ones", []string{"2", "1 local", "3 unready local"}, "1 2", "1", "1 2", 1},
		{"draining only as a last resort", []string{"1 draining", "2"}, "2", "", "1 2", 0},
		{"local draining beside remote ready", []string{"1 draining local", "2"}, "2", "1", "1 2", 0},
		{"all draining, whatever the hints", []string{"1 draining zone=east", "2 draining zone=west"}, "1 2", "", "1 2", 0},
		{"zone hints", []string{"1 zone=east", "2 zone=west local", "3 unready"}, "1", "2", "1 2", 1},
		{"a ready endpoint lacks the hint", []string{"1 zone=east", "2"}, "1 2", "", "1 2", 0},
		{"no hint names us", []string{"1 zone=north", "2 zone=west"}, "1 2", "", "1 2", 0},
		{"node hints beat zone hints", []string{"1 zone=east node=there", "2 zone=west node=here"}, "2", "", "1 2", 0},
		{"zone hints when no node hint fits", []string{"1 zone=east node=there", "2 zone=west node=there"}, "1", "", "1 2", 0},
		{"a live duplicate beats a terminating one", []string{"1 draining local", "1 local", "2"}, "1 2", "1", "1 2", 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			all := []*model.EndpointSlice{slice("a", c.endpoints[:1]...), slice("b", c.endpoints[1:]...)}
			p, why := Explain(service(), all, here)
			port := p.Ports[0]
			got := fmt.Sprint(numbers(port.Cluster), "|", numbers(port.Local), "|", numbers(port.Serving), "|", p.LocalReady[model.IPv4])
			if want := fmt.Sprint(c.cluster, "|", c.local, "|", c.serving, "|", c.localReady); got != want {
				t.Errorf("cluster|local|serving|ready = %s, want %s", got, want)
			}
			distinct := len(gather(indexOffers(model.IPv4, all)[portKey{port.Name, port.Protocol}]))
			if accounted := len(port.Cluster) + len(port.Local) + len(why.Excluded); accounted != 2*distinct {
				t.Errorf("two pools and their reasons account for %d of %d endpoints", accounted, 2*distinct)
			}
			slices.Reverse(all)
			if other := Build(service(), all, here); !reflect.DeepEqual(other, p) {
				t.Errorf("the order of slices, or explaining, changes the plan:\n%+v\n%+v", p, other)
			}
		})
	}
}

func TestSourceRanges(t *testing.T) {
	for _, c := range []struct{ ranges, want4, want6 string }{
		{"10.1.0.0/16 10.0.0.0/8 10.0.0.0/8 fd00::/8", "[10.0.0.0/8]", "[fd00::/8]"},
		{"10.0.0.0/8", "[10.0.0.0/8]", "[]"},
		{"10.0.0.0/8 0.0.0.0/0", "open", "open"},
		{"0.0.0.0/0 fd00::/8", "open", "[fd00::/8]"},
		{"192.168.0.0/24", "[192.168.0.0/24 203.0.113.1/32]", "[]"},
		{"", "[]", "[]"}, // none of the entries parsed
	} {
		svc := service()
		svc.ClusterIPs, svc.LoadBalancerIPs, svc.Restricted = addrs("10.96.0.1 fd00:96::1"), addrs("203.0.113.1 2001:db8::1"), true
		for field := range strings.FieldsSeq(c.ranges) {
			svc.SourceRanges = append(svc.SourceRanges, netip.MustParsePrefix(field))
		}
		p, closed := Build(svc, nil, here), 0
		for i, want := range []string{c.want4, c.want6} {
			got := "open"
			if s := p.Ports[i].Sources; s != nil {
				got = fmt.Sprint(s.Allowed)
			}
			if got != want {
				t.Errorf("%q admits %s in %s, want %s", c.ranges, got, p.Ports[i].Family, want)
			}
			if want == "[]" {
				closed++
			}
		}
		if len(p.Problems) != closed {
			t.Errorf("%q closes %d families, with problems %v", c.ranges, closed, p.Problems)
		}
	}
}

func TestExternalIPsThatWouldCaptureTheNodesOwnTraffic(t *testing.T) {
	svc := service()
	svc.ExternalIPs = addrs("127.0.0.1 169.254.1.1 224.0.0.1 0.0.0.0 203.0.113.1 198.51.100.1 2001:db8::1")
	p := Build(svc, nil, here)
	var got []string
	for _, f := range p.Ports[0].Frontends {
		got = append(got, f.Kind.String()+" "+f.Addr.String())
	}
	if want := []string{"ClusterIP 10.96.0.1", "LoadBalancer 203.0.113.1", "ExternalIP 198.51.100.1"}; !slices.Equal(got, want) || len(p.Problems) != 4 {
		t.Errorf("frontends %q with problems %v, want %q with 4", got, p.Problems, want)
	}
}

func TestLimits(t *testing.T) {
	for _, c := range []struct {
		endpoints, slicePorts, addresses, ports int
		want                                    string
	}{
		{MaxEndpoints, 1, 0, 1, ""},
		{MaxEndpoints + 1, 1, 0, 1, "20001 endpoints"},
		{10_001, 100, 0, 1, "1000100 pairs of endpoint and port"},
		{1, 1, MaxAddresses + 1, 1, "1001 externalIPs"},
		{1, 1, 500, 100, "50100 pairs of address and port"},
	} {
		svc, s := service(), slice("a", "1")
		svc.LoadBalancerIPs, svc.Ports = slices.Repeat(svc.LoadBalancerIPs, c.addresses), slices.Repeat(svc.Ports, c.ports)
		s.Endpoints, s.Ports = slices.Repeat(s.Endpoints, c.endpoints), slices.Repeat(s.Ports, c.slicePorts)
		p := Build(svc, []*model.EndpointSlice{s}, here)
		if over := c.want != ""; !strings.Contains(p.Oversized, c.want) || over != (p.Oversized != "") || over != (len(p.Ports) == 0) {
			t.Errorf("%+v: %d ports, and Oversized is %q", c, len(p.Ports), p.Oversized)
		}
	}
}

func TestWithinKeepsOnlyWhatTheServiceStillHas(t *testing.T) {
	const clusterIP, balancer, external, nodePort = "10.96.0.1", "203.0.113.1", "198.51.100.1", "0.0.0.0"
	version := func() *model.Service {
		s := service()
		s.ExternalIPs, s.Ports[0].NodePort = addrs(external), 30080
		return s
	}
	for name, c := range map[string]struct {
		change func(*model.Service)
		want   []string
	}{
		"nothing":           {func(*model.Service) {}, []string{clusterIP, balancer, external, nodePort}},
		"ClusterIP":         {func(s *model.Service) { s.ClusterIPs = addrs("10.96.0.2") }, nil},
		"port":              {func(s *model.Service) { s.Ports[0].Port++ }, nil},
		"NodePort":          {func(s *model.Service) { s.Ports[0].NodePort++ }, []string{clusterIP, balancer, external}},
		"externalIP":        {func(s *model.Service) { s.ExternalIPs = nil }, []string{clusterIP, balancer, nodePort}},
		"kind of address":   {func(s *model.Service) { s.LoadBalancerIPs = s.ExternalIPs }, []string{clusterIP, nodePort}},
		"health check port": {func(s *model.Service) { s.HealthCheckNodePort++ }, []string{clusterIP, balancer, external, nodePort}},
	} {
		now := version()
		c.change(now)
		kept := Build(version(), nil, here).Within(now)
		var got []string
		for _, port := range kept.Ports {
			for _, f := range port.Frontends {
				got = append(got, f.Addr.String())
			}
		}
		if health := kept.Service.HealthCheckNodePort; !slices.Equal(got, c.want) || (health == 0) != (name == "health check port") {
			t.Errorf("%s changed: %v and health port %d, want %v", name, got, health, c.want)
		}
	}
}
