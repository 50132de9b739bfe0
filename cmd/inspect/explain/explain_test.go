package explain

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/probe"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/config"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var (
	ip         = netip.MustParseAddr
	podA, podB = netip.MustParseAddrPort("10.244.1.2:8080"), netip.MustParseAddrPort("10.244.2.2:8080")
	podC       = netip.MustParseAddrPort("10.244.2.3:8080")
	infos      = map[netip.Addr]model.EndpointInfo{
		podA.Addr(): {Pod: "a", Node: "node1", Zone: "east"},
		podB.Addr(): {Pod: "b", Node: "node2"},
		podC.Addr(): {Pod: "c", Node: "node2"},
	}
)

// explainWeb explains a target on node1, whose one Service has three endpoints until edit says otherwise.
// The slices in more arrive after its own.
func explainWeb(t *testing.T, q Query, edit func(*model.Service, *model.EndpointSlice), more ...*model.EndpointSlice) *Report {
	t.Helper()
	name := model.Name{Namespace: "default", Name: "web"}
	svc := &model.Service{
		Name: name, ClusterIPs: []netip.Addr{ip("10.96.0.1")}, LoadBalancerIPs: []netip.Addr{ip("203.0.113.9")},
		Ports: []model.ServicePort{{Protocol: model.TCP, Port: 80, NodePort: 30080}},
	}
	slice := &model.EndpointSlice{Name: name, Service: name.Name, Ports: []model.SlicePort{{Protocol: model.TCP, Port: 8080}}}
	for _, e := range []netip.AddrPort{podA, podB, podC} {
		slice.Endpoints = append(slice.Endpoints,
			model.Endpoint{Addr: e.Addr(), Node: infos[e.Addr()].Node, Ready: true, Serving: true})
	}
	if edit != nil {
		edit(svc, slice)
	}
	o := options.Proxy{
		NodeName: "node1", ExternalIPs: true, NodePorts: options.NodePortAddresses{Primary: true},
		DetectLocal: options.DetectClusterCIDR, ClusterCIDRs: []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")},
	}
	o.NodePorts.Relay[model.IPv4] = true
	preview, err := proxier.NewPreview(o,
		proxier.HostFeatures{Families: model.PerFamily[bool]{true, true}}, func(h config.Handler) error {
			h.OnNodeUpdate(&model.Node{Name: "node1", IPs: []netip.Addr{ip("192.168.0.11")}})
			h.OnServiceUpdate(svc)
			h.OnEndpointSliceUpdate(slice)
			for _, other := range more {
				h.OnEndpointSliceUpdate(other)
			}
			for _, resource := range model.RequiredResources {
				h.OnSynced(resource)
			}
			return nil
		})
	if err != nil {
		t.Fatal(err)
	}
	r, err := Explain(preview.View, nil, q)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func wantText(t *testing.T, r *Report, texts ...string) {
	t.Helper()
	var printed strings.Builder
	out := screen.New(&printed)
	r.Print(out, false)
	if err := out.Flush(); err != nil {
		t.Fatal(err)
	}
	for _, text := range texts {
		if !strings.Contains(strings.Join(strings.Fields(printed.String()), " "), text) {
			t.Errorf("no %q in\n%s", text, &printed)
		}
	}
}

func TestNodesAgreeWhicheverSliceArrivedFirst(t *testing.T) {
	withoutPort := func(name, addr string) *model.EndpointSlice {
		return &model.EndpointSlice{
			Name: model.Name{Namespace: "default", Name: name}, Service: "web",
			Ports:     []model.SlicePort{{Name: "other", Protocol: model.TCP, Port: 9090}},
			Endpoints: []model.Endpoint{{Addr: ip(addr), Ready: true, Serving: true}},
		}
	}
	a, b := withoutPort("web-a", "10.244.3.1"), withoutPort("web-b", "10.244.3.2")
	for _, arrivals := range [][]*model.EndpointSlice{{a, b}, {b, a}} {
		r := explainWeb(t, Query{Target: "web"}, nil, arrivals...)
		r.Weigh()
		wantText(t, r, "whose EndpointSlice lacks it: 10.244.3.1, 10.244.3.2")
	}
}

func TestThePlanIsWorded(t *testing.T) {
	type edit = func(*model.Service, *model.EndpointSlice)
	remoteOnly := func(svc *model.Service, slice *model.EndpointSlice) {
		svc.ExternalLocal, slice.Endpoints = true, slice.Endpoints[1:]
	}
	ranged := func(svc *model.Service, _ *model.EndpointSlice) {
		svc.Restricted, svc.SourceRanges = true, []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")}
	}
	for _, c := range []struct {
		query Query
		edit  edit
		want  []string
	}{
		{Query{Target: "web.default.svc"},
			nil, []string{"OK default/web", "pod forwarded to 80 (3 endpoints), client's address kept"}},
		{Query{Target: "30080/tcp"}, nil, []string{"NodePort anywhere forwarded", "answer on 192.168.0.11"}},
		{Query{Target: "203.0.113.9"}, remoteOnly, []string{"LIMITED", "from outside", "spec.externalTrafficPolicy is Local"}},
		{Query{Target: "203.0.113.9:80", From: ip("10.244.1.9")}, remoteOnly, []string{"OK default/web"}},
		{Query{Target: "203.0.113.9:80", From: ip("192.0.2.1")}, ranged, []string{"FAILING", "does not cover 192.0.2.1"}},
		{Query{Target: "web"}, func(_ *model.Service, slice *model.EndpointSlice) { slice.Ports[0].Name = "other" },
			[]string{"FAILING", "no ports[].name and protocol of the slice match"}},
		{Query{Target: "10.96.0.1:81"},
			nil, []string{"UNKNOWN", "spec.ports has no such port", "NEAREST default/web 10.96.0.1:80/TCP"}},
		{Query{Target: "svc/web:80"}, nil, []string{"OK default/web", "10.96.0.1:80/TCP", "0.0.0.0:30080/TCP"}},
		{Query{Target: "web:8080"}, nil, []string{"UNKNOWN", "has no such port", "NEAREST default/web 10.96.0.1:80/TCP"}},
		{Query{Target: "default/wbe"}, nil, []string{"there is no such Service", "NEAREST default/web"}},
		// One address is part of the other's text.
		{Query{Target: "27.0.0.1:80"}, func(svc *model.Service, _ *model.EndpointSlice) {
			svc.ExternalIPs, svc.ProxyModeIPs = []netip.Addr{ip("127.0.0.1")}, []netip.Addr{ip("27.0.0.1")}
		}, []string{"IGNORED"}},
	} {
		wantText(t, explainWeb(t, c.query, c.edit), c.want...)
	}
}

func TestTheRelayDoesNotHash(t *testing.T) {
	hashed := func(svc *model.Service, _ *model.EndpointSlice) { svc.Balance = model.BalanceSourceHash }
	for target, want := range map[string]model.Balance{"127.0.0.1:30080": model.BalanceRandom, "192.168.0.11:30080": model.BalanceSourceHash} {
		if s := explainWeb(t, Query{Target: target}, hashed).Services[0]; s.Balance != want || s.Verdict != OK {
			t.Errorf("%s: got %+v, want %s", target, s, want)
		}
	}
}

func TestTrafficLowersTheVerdict(t *testing.T) {
	const answered, refused, noRoute = probe.Answered, probe.Refused, probe.NoRoute
	silent := func(addresses ...netip.AddrPort) (live []flows.Endpoint) {
		for _, address := range addresses {
			live = append(live, flows.Endpoint{Address: address, Protocol: model.TCP, Unanswered: 7, Silent: true})
		}
		return live
	}
	left := flows.Endpoint{Address: netip.MustParseAddrPort("10.244.9.9:8080"), Protocol: model.TCP, Open: 2, Left: true}
	for _, c := range []struct {
		live   []flows.Endpoint
		probes []probe.Outcome
		want   []string
	}{
		{nil, []probe.Outcome{answered, answered, answered},
			[]string{"OK default/web", "10.244.1.2:8080 a node1 east yes; probe: answered"}},
		{silent(podB), nil,
			[]string{"LIMITED", "connections to 1 of 3 endpoints go unanswered", "b node2 - 0 7 yes; does not answer"}},
		{silent(podB), []probe.Outcome{answered, answered, answered}, []string{"LIMITED"}},
		{silent(podB, podC), nil, []string{"LIMITED", "no endpoint on node node2 answers"}},
		{silent(podA, podB, podC), nil, []string{"FAILING", "connections to every endpoint go unanswered"}},
		{nil, []probe.Outcome{refused, refused, refused}, []string{"FAILING", "refused by every endpoint", "127.0.0.1", "another port than 8080"}},
		{nil, []probe.Outcome{answered, noRoute, refused},
			[]string{"LIMITED", "no route to 1 of 3 endpoints: 10.244.2.2:8080 (b on node2)", "also connections are refused by 1 of 3"}},
		{[]flows.Endpoint{left}, nil, []string{"OK default/web", "(none) 10.244.9.9:8080 - - - 2 0 no: has left the Service"}},
	} {
		r := explainWeb(t, Query{Target: "web"}, nil)
		r.Services[0].setTraffic(c.live, infos)
		for i, result := range c.probes {
			r.Services[0].Traffic[i].Probe = result
		}
		r.Weigh()
		wantText(t, r, c.want...)
	}
}
