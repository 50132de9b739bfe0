package inspect

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// broken is a Service with one fault, and a connection that the fault stops.
type broken struct {
	lab.Service
	// edit changes what Service cannot say.
	edit    func(*v1.Service, *discoveryv1.EndpointSlice)
	noSlice bool
	from    *lab.Host
	to      netip.AddrPort
}

func (b *broken) objects() []lab.Object {
	svc, slice := b.Object(), b.Slice(lab.IPv4)
	if b.edit != nil {
		b.edit(svc, slice)
	}
	if b.noSlice {
		return []lab.Object{svc}
	}
	return []lab.Object{svc, slice}
}

func TestExplainNamesTheCause(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	remote := lab.Endpoint{IP: lab.ParseIPs("10.244.2.2", "fd00:244:2::2"), Node: "node2"}
	owner := webService(r, 99, "an-owner")
	owner.Endpoints = lab.Endpoints(r.B)
	cases := []struct {
		name  string
		fault func(*broken)
		want  []string
	}{
		{"no-slice", func(b *broken) { b.noSlice = true },
			[]string{"FAILING", "rejected: no EndpointSlice has the label", "spec.selector"}},
		{"no-pods", func(b *broken) { b.Endpoints = nil }, []string{"FAILING", "has no endpoints; check spec.selector"}},
		{"not-ready", func(b *broken) { b.Endpoints[0].State = lab.NotReady },
			[]string{"FAILING", "rejected: no endpoint is usable (conditions.ready is false)",
				"10.244.1.2:8080 a node1 zone1 no: conditions.ready is false"}},
		{"terminated", func(b *broken) { b.Endpoints[0].State = lab.Terminated },
			[]string{"FAILING", "conditions.serving is false"}},
		{"port-name", func(b *broken) {
			b.edit = func(_ *v1.Service, s *discoveryv1.EndpointSlice) { s.Ports[0].Name = new("web") }
		}, []string{"FAILING", `match Service port "http"/TCP; it has ["web"/TCP]`, "10.244.1.2 in port-name"}},
		{"protocol", func(b *broken) {
			b.edit = func(_ *v1.Service, s *discoveryv1.EndpointSlice) { s.Ports[0].Protocol = new(lab.UDP) }
		}, []string{"FAILING", `it has ["http"/UDP]`}},
		{"family", func(b *broken) {
			b.edit = func(_ *v1.Service, s *discoveryv1.EndpointSlice) { *s = *b.Slice(lab.IPv6) }
		}, []string{"FAILING", "no EndpointSlice has addressType IPv4", "fd00:244:1::2 in"}},
		{"internal-local", func(b *broken) { b.InternalLocal, b.Endpoints = true, []lab.Endpoint{remote} },
			[]string{"FAILING", "dropped: spec.internalTrafficPolicy is Local",
				"10.244.2.2:8080 - node2 - no: nodeName is not this node, and spec.internalTrafficPolicy"}},
		{"external-local", func(b *broken) {
			b.ExternalLocal, b.HealthCheckNodePort, b.Endpoints = true, 31000, []lab.Endpoint{remote}
			b.from, b.to = r.Outside, b.LoadBalancerIP.At(lab.IPv4, 80)
		}, []string{"FAILING", "dropped: spec.externalTrafficPolicy is Local", "spec.healthCheckNodePort 31000 should answer 503"}},
		{"hint", func(b *broken) {
			b.Endpoints = lab.Endpoints(r.A, r.B)
			b.Endpoints[0].ForZone, b.Endpoints[1].ForZone = "zone2", "zone1"
		}, []string{"OK", "10.244.1.2:8080 a node1 zone1 no: hints.forZones does not name this node's zone"}},
		{"source-ranges", func(b *broken) {
			b.SourceRanges, b.from, b.to = []string{"198.51.100.0/24"}, r.Outside, b.LoadBalancerIP.At(lab.IPv4, 80)
		}, []string{"FAILING", "denied: spec.loadBalancerSourceRanges does not cover 192.168.0.201"}},
		{"ranges-of-other-family", func(b *broken) {
			b.SourceRanges, b.from, b.to = []string{"fd00::/64"}, r.Outside, b.LoadBalancerIP.At(lab.IPv4, 80)
		}, []string{"FAILING", "spec.loadBalancerSourceRanges has no IPv4 range"}},
		{"other-proxy", func(b *broken) { b.Labels = map[string]string{model.ProxyNameLabel: "other"} },
			[]string{"IGNORED", model.ProxyNameLabel, "are dropped"}},
		{"ip-mode", func(b *broken) { b.IPMode, b.to = v1.LoadBalancerIPModeProxy, b.LoadBalancerIP.At(lab.IPv4, 80) },
			[]string{"IGNORED", "its ipMode is Proxy"}},
		{"contested", func(b *broken) {
			b.ExternalIP, b.to = owner.LoadBalancerIP, owner.LoadBalancerIP.At(lab.IPv4, 80)
		}, []string{"OK default/an-owner", "FAILING default/contested", "goes to Service default/an-owner"}},
		{"node-address", func(b *broken) { b.from, b.to = r.Outside, r.Node.SecondIP.At(lab.IPv4, b.Ports[0].NodePort) },
			[]string{"FAILING", "untouched: nodePortAddresses does not cover 192.168.0.111"}},
		{"localhost", func(b *broken) { b.from, b.to = r.Node.Host, lab.Loopback.At(lab.IPv4, b.Ports[0].NodePort) },
			[]string{"FAILING", "nodePortAddresses does not cover 127.0.0.1"}},
	}
	objects, faults := owner.Objects(), make([]broken, len(cases))
	for i, c := range cases {
		s := webService(r, i, c.name)
		faults[i] = broken{Service: s, from: r.Client, to: s.ClusterIP.At(lab.IPv4, 80)}
		c.fault(&faults[i])
		objects = append(objects, faults[i].objects()...)
	}
	r.Store.Apply(objects...)
	r.Start()

	for i, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			r, b := r.In(t), faults[i]
			if o := b.from.Send(lab.Probe{To: b.to, Timeout: lab.DefaultTimeout / 6}); o.Pod == r.A.Name {
				t.Fatalf("the Service is not broken: %v", o)
			}
			args := []string{"explain", b.to.String(), fmt.Sprint("--from=", b.from.IP[lab.IPv4])}
			status := 0
			if slices.ContainsFunc(c.want, func(text string) bool { return strings.HasPrefix(text, "FAILING") }) {
				status = badNews
			}
			r.Command(args...).Want(status, c.want...)
			if c.name != "node-address" { // objects do not list that address
				offline(r, args...).Want(status, c.want...)
			}
		})
	}
	r.Command("explain", "default/source-ranges").Want(0, "LIMITED", "outside in 198.51.100.0/24 forwarded",
		"others denied", "does not cover 10.244.0.0/16")
	r.Command("explain", "default/external-local").Want(0, "LIMITED",
		"connections from outside to 172.24.0.8:80/TCP are dropped")
	r.Command("explain", "31000").Want(badNews, "FAILING default/external-local", "should answer 503")
	r.Command("status").Want(0, "READY", "with 2 problems", "default/contested ExternalIP",
		"no endpoints default/family, default/no-pods")
}
