package traffic

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

const fullSyncs = "kubeproxy_sync_full_proxy_rules_duration_seconds_count"

func TestNoChangeLeavesAChainOrASetOrReloads(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	objects := func() lab.Ruleset {
		return slices.DeleteFunc(r.Node.Ruleset(), func(line string) bool {
			return strings.HasPrefix(line, "element") || strings.HasPrefix(line, "rule")
		})
	}
	before, loads := objects(), r.Proxy.Metric(fullSyncs)

	for _, change := range []func(){
		func() { s.Endpoints = lab.AbsentEndpoints(17) },
		func() { s.Endpoints = lab.AbsentEndpoints(600) },
		func() { s.AffinitySeconds, s.ExternalLocal = 77, true },
		func() { s.SourceRanges = []string{"10.1.0.0/16", "10.2.3.4/32", "fd00::/7"} },
		func() {
			s.Endpoints, s.Annotations = lab.AbsentEndpoints(3), map[string]string{model.MetricsAnnotation: "true"}
		},
		func() { s = lab.NewService(1, r.A) },
	} {
		change()
		applyAndSync(r, s)
	}
	r.Must(objects().Want(before))

	// Replacing a pod rewrites much of the table that 100 ports share.
	ports := lab.Service{Name: "ports", ClusterIP: lab.ClusterIP(2).Only(lab.IPv4), Annotations: sourceHash, Ports: lab.ManyPorts(100)}
	ports.Ports[99].TargetPort = lab.OtherPodPort
	for _, pods := range [][]*lab.Pod{{r.A, r.B}, {r.A, r.C}} {
		ports.Endpoints = lab.Endpoints(pods...)
		applyAndSync(r, ports)
	}
	r.Node.RouteCrowd(r.Outside)
	wantHashed(r, "after the change", lab.TCP, ports.ClusterIP.At(lab.IPv4, ports.Ports[99].Port), ports.Endpoints)
	if now := r.Proxy.Metric(fullSyncs); now != loads {
		t.Errorf("the count of full syncs went from %v to %v", loads, now)
	}
}

func TestStickyClientsMoveWithTheCommit(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A, r.B, r.C)
	s.AffinitySeconds = 600
	r.Apply(s)
	r.Start()
	before := r.Choices(s)

	s.Endpoints = lab.Endpoints(r.A, r.B)
	applyAndSync(r, s)
	r.Proxy.Kill() // so that nothing can come after the commit
	after := r.Choices(s)
	for client, pod := range before {
		if after[client] == "c" || pod != "c" && after[client] != pod {
			t.Errorf("%v was with %s, and is with %s", client, pod, after[client])
		}
	}
	r.WantChoices("once they have moved", after, s)
}

// A real flood takes a million clients, so here the maps are made small.
func TestClientsStickWhenTheirMapIsFull(t *testing.T) {
	r := lab.NewRig(t)
	r.Node.NFT(`table ip nftproxy { map clients { type ipv4_addr . classid : classid; flags dynamic,timeout; size 2; }; }
		table ip6 nftproxy { map clients { type mark . classid : classid; flags dynamic,timeout; size 2; }; }`)
	r.Node.RouteCrowd(r.Outside)
	flooded, other := lab.NewService(1, r.A, r.B, r.C), lab.NewService(2, r.A, r.B, r.C)
	flooded.AffinitySeconds, other.AffinitySeconds = 600, 600
	r.Apply(flooded, other)
	r.Start()

	for _, s := range []lab.Service{flooded, other} {
		for _, to := range s.ClusterIP.Both(lab.ServicePort) {
			if first, again := survey(r, lab.TCP, to, 40), survey(r, lab.TCP, to, 40); !slices.Equal(first, again) {
				t.Errorf("clients of %v moved:\n%v\n%v", to, first, again)
			}
		}
	}
	if n := len(r.Node.Ruleset().Matching(`"overflow-clients"`).Matching("expires")); n < 150 {
		t.Errorf("only %d records overflowed", n)
	}
}

func TestSourceRangesOfEveryLength(t *testing.T) {
	r := lab.NewRig(t)
	r.Node.RouteCrowd(r.Outside)
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	for _, f := range lab.Families {
		// The ranges cover every address but one.
		s.SourceRanges = nil
		client, last := lab.CrowdClient(f, 254), lab.CrowdClient(f, 254).BitLen()
		for bits := 1; bits <= last; bits++ {
			b := client.AsSlice()
			b[(bits-1)/8] ^= 0x80 >> ((bits - 1) % 8)
			flipped, _ := netip.AddrFromSlice(b)
			s.SourceRanges = append(s.SourceRanges, fmt.Sprint(netip.PrefixFrom(flipped, bits).Masked()))
		}
		applyAndSync(r, s)
		to := s.LoadBalancerIP.At(f, lab.ServicePort)
		survey(r, lab.TCP, to, 254)
		r.Must(r.Outside.Send(lab.Probe{To: to, From: client}).Want(lab.Dropped))
	}
}
