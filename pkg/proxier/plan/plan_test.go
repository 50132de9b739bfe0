package plan

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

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
	pods := make([]string, len(endpoints))
	for _, text := range endpoints {
		words := strings.Fields(text)
		e := model.Endpoint{Addr: netip.MustParseAddr("10.0.0." + words[0]), Node: "there", Ready: true, Serving: true, Hints: new(model.Hints)}
		for _, word := range words[1:] {
			switch key, value, _ := strings.Cut(word, "="); key {
			case "local":
				e.Node = here.Name
			case "dead":
				e.Node = key
			case "unready":
				e.Ready, e.Serving = false, false
			case "draining":
				e.Ready, e.Terminating = false, true
			case "zone":
				e.Hints.Zones = []string{value}
			case "pod":
				pods[len(s.Endpoints)] = value
			case "node":
				e.Hints.Nodes = []string{value}
			}
		}
		s.Endpoints = append(s.Endpoints, e)
	}
	s.SetPods(pods)
	return s
}

func numbers(pool Backends) string {
	var list []string
	for _, target := range pool {
		list = append(list, fmt.Sprint(target.Addr.As4()[3]))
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
			p, why := Explain(Input{Service: service(), Slices: all, Node: here})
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
			if other := Build(Input{Service: service(), Slices: all, Node: here}); !reflect.DeepEqual(other, p) {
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
		p, closed := Build(Input{Service: svc, Slices: nil, Node: here}), 0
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
	p := Build(Input{Service: svc, Slices: nil, Node: here})
	var got []string
	for _, f := range p.Ports[0].Frontends {
		got = append(got, f.Kind.String()+" "+f.Addr.String())
	}
	if want := []string{"ClusterIP 10.96.0.1", "LoadBalancer 203.0.113.1", "ExternalIP 198.51.100.1"}; !slices.Equal(got, want) || len(p.Problems) != 4 {
		t.Errorf("frontends %q with problems %v, want %q with 4", got, p.Problems, want)
	}
}

func addr(a, b byte, n int) netip.Addr {
	return netip.AddrFrom4([4]byte{a, b + byte(n>>16), byte(n >> 8), byte(n)})
}

func TestPastALimitAServiceIsServedInPart(t *testing.T) {
	type size struct{ ready, unready, addresses, ports, ranges int }
	for _, c := range []struct {
		given, want size
		problem     string
		affinity    time.Duration
	}{
		{size{MaxPool, 30_000, 1, 1, 1}, size{MaxPool, 0, 1, 1, 1}, "", 0},
		{size{1, 100_000, 1, 1, 1}, size{1, 0, 1, 1, 1}, "", 0},
		{size{MaxPool + 1, 0, 1, 1, 1}, size{MaxPool, 0, 1, 1, 1}, "only the first 65535", 0},
		{size{10_001, 0, 9, 100, 1}, size{10_000, 0, 9, 100, 1}, "only the first 10000", 0},
		{size{10_000, 0, 1, 100, 1}, size{5_000, 0, 1, 100, 1}, "only the first 5000", time.Hour},
		{size{1, 0, MaxAddresses + 1, 1, 1}, size{1, 0, MaxAddresses, 1, 1}, "only the first 1001 are served", 0},
		{size{1, 0, 500, 100, 1}, size{1, 0, 499, 100, 1}, "only the first 500 are served", 0},
		{size{1, 0, 10, 100, 501}, size{1, 0, 10, 100, 500}, "only the first 500 are admitted", 0},
	} {
		svc, s := service(), slice("a")
		svc.LoadBalancerIPs, svc.Ports, svc.Restricted, s.Ports = nil, nil, true, nil
		svc.Affinity = c.affinity
		for i := range c.given.ready + c.given.unready {
			s.Endpoints = append(s.Endpoints, model.Endpoint{Addr: addr(10, 0, i), Ready: i >= c.given.unready})
		}
		for i := range c.given.addresses {
			svc.LoadBalancerIPs = append(svc.LoadBalancerIPs, addr(203, 0, i))
		}
		for i := range c.given.ports {
			svc.Ports = append(svc.Ports, model.ServicePort{Name: fmt.Sprint(i), Protocol: model.TCP, Port: uint16(1 + i)})
			s.Ports = append(s.Ports, model.SlicePort{Name: fmt.Sprint(i), Protocol: model.TCP, Port: uint16(1 + i)})
		}
		for i := range c.given.ranges {
			svc.SourceRanges = append(svc.SourceRanges, netip.PrefixFrom(addr(172, 16, i), 32))
		}
		in := Input{Service: svc, Slices: []*model.EndpointSlice{s}, Node: here}
		p := Build(in)
		last := p.Ports[len(p.Ports)-1]
		if got := (size{len(last.Cluster), 0, len(last.Frontends) - 1, int(last.Cluster[0].Port), len(last.Sources.Allowed)}); got != c.want {
			t.Errorf("%+v is served as %+v, want %+v", c.given, got, c.want)
		}
		if got := fmt.Sprint(p.Problems); !strings.Contains(got, c.problem) || (c.problem == "") != (len(p.Problems) == 0) {
			t.Errorf("%+v has problems %s, want %q", c.given, got, c.problem)
		}
		slices.Reverse(s.Endpoints)
		if !slices.Equal(Build(in).Ports[0].Cluster, p.Ports[0].Cluster) {
			t.Errorf("%+v: the order of the endpoints changes the pool", c.given)
		}
	}
}

func TestDeadNodes(t *testing.T) {
	for _, c := range []struct {
		name          string
		endpoints     []string
		pool, stopped string
	}{
		{"are left out", []string{"1 dead", "2"}, "2", "1"},
		{"never empty a pool", []string{"1 dead", "2 dead", "3 unready"}, "1 2", ""},
		{"yield to a draining endpoint", []string{"1 dead", "2 draining"}, "2", "1"},
		{"leave the rest of a zone", []string{"1 dead zone=east", "2 zone=east", "3 zone=west"}, "2", "1"},
		{"let a zone spill over", []string{"1 dead zone=east", "2 zone=west"}, "2", "1"},
	} {
		observed := Observed{Outages: &model.Outages{ByName: map[string]model.Outage{"dead": model.ShortOutage}}}
		p, why := Explain(Input{Service: service(), Slices: []*model.EndpointSlice{slice("a", c.endpoints...)}, Node: here, Observed: observed})
		port := p.Ports[0]
		setAside := slices.DeleteFunc(slices.Clone(port.Serving), func(b Backend) bool { return b.Outage == model.NoOutage })
		explained := slices.ContainsFunc(why.Excluded, func(e Exclusion) bool { return e.Reason == NodeSetAside })
		if numbers(port.Cluster) != c.pool || numbers(setAside) != c.stopped || explained != (c.stopped != "") {
			t.Errorf("dead nodes %s: the pool is %q, with %q set aside and reasons %v", c.name, numbers(port.Cluster), numbers(setAside), why.Excluded)
		}
	}
}

func TestStickyClientsWaitForANodeThatMayOnlyPause(t *testing.T) {
	sticky := service()
	sticky.Affinity = time.Hour
	for outage, want := range map[model.Outage][]float32{model.ShortOutage: {0, FullWeight}, model.LongOutage: {FullWeight}} {
		observed := Observed{Outages: &model.Outages{ByName: map[string]model.Outage{"dead": outage}}}
		// The hints would keep new clients in the zone too, if it had an endpoint that answers.
		endpoints := []*model.EndpointSlice{slice("a", "1 dead zone=east", "2 zone=west")}
		var weights []float32
		for _, b := range Build(Input{Service: sticky, Slices: endpoints, Node: here, Observed: observed}).Ports[0].Cluster {
			weights = append(weights, b.Weight)
		}
		if !slices.Equal(weights, want) {
			t.Errorf("at stage %d the weights are %v, want %v", outage, weights, want)
		}
	}
}

func TestAHashedServiceSaysThatItIgnoresWeights(t *testing.T) {
	svc, canary := service(), slice("b", "2")
	canary.Weight = 5
	in := Input{Service: svc, Slices: []*model.EndpointSlice{slice("a", "1"), canary}, Node: here}
	if p := Build(in); p.Ports[0].Cluster[1].Weight != FullWeight/20 || len(p.Problems) != 0 {
		t.Errorf("at random: %v, with problems %v", p.Ports[0].Cluster, p.Problems)
	}
	svc.Balance = model.BalanceSourceHash
	if p := Build(in); p.Ports[0].Cluster[1].Weight != FullWeight || len(p.Problems) != 1 || p.Problems[0].Reason != ReasonWeightIgnored {
		t.Errorf("hashed: %v, with problems %v", p.Ports[0].Cluster, p.Problems)
	}
}

func TestRamps(t *testing.T) {
	var ramps Ramps
	svc, start := service(), time.Now()
	svc.SlowStart = 90 * time.Second
	for _, c := range []struct {
		seconds   time.Duration
		endpoints []string
		want      string
	}{
		{0, []string{"1", "2 unready"}, "map[]"}, // as after a restart
		{10, []string{"1", "2"}, "map[10.0.0.2:1]"},
		{55, []string{"1", "2", "3"}, "map[10.0.0.2:5 10.0.0.3:1]"},
		{100, []string{"1 unready", "2", "3"}, "map[10.0.0.3:5]"},
		{150, []string{"1", "2", "3"}, "map[10.0.0.1:1]"},
		{240, []string{"1", "2", "3"}, "map[]"},
	} {
		now := start.Add(c.seconds * time.Second)
		warming := ramps.Observe(svc.Name, svc, []*model.EndpointSlice{slice("a", c.endpoints...)}, now)
		if got := fmt.Sprint(warming); got != c.want {
			t.Errorf("after %d s: %s, want %s", c.seconds, got, c.want)
		}
		if due := ramps.Due(now.Add(10 * time.Second)); len(due) != min(len(warming), 1) || ramps.Next().IsZero() != (len(warming) == 0) {
			t.Errorf("after %d s: %v are due, next at %v", c.seconds, due, ramps.Next())
		}
	}
}
