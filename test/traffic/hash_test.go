package traffic

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/buckets"
	"github.com/nftproxy/nftproxy/test/lab"
)

var sourceHash = map[string]string{model.BalanceAnnotation: "source-hash"}

// syncAfter edits the manifests, and waits until the proxy has acted on that. Changes keep their order, so a
// later Service shows that the rules are in, and a second that the metrics are too.
func syncAfter(r *lab.Rig, edit func()) {
	edit()
	for range 2 {
		id := lab.UniqueID()
		later := lab.Service{Name: fmt.Sprint("later-", id), ClusterIP: lab.ClusterIP(id)}
		later.Endpoints = []lab.Endpoint{{IP: r.Client.IP}} // a pod that no test counts
		r.Apply(later)
		r.AwaitPod(r.Node.Host, later.ClusterIP.Both(lab.ServicePort), r.Client.Name)
	}
}

func applyAndSync(r *lab.Rig, services ...lab.Service) { syncAfter(r, func() { r.Apply(services...) }) }

// survey returns the pod that answers each of the first n clients.
func survey(r *lab.Rig, protocol lab.Protocol, to netip.AddrPort, n int) []string {
	r.Helper()
	pods := make([]string, n)
	for i := range pods {
		o := r.Outside.Send(lab.Probe{Protocol: protocol, To: to, From: lab.CrowdClient(lab.FamilyOf(to.Addr()), i), Timeout: lab.Patience})
		pods[i] = o.Pod
		if o.Pod == "" {
			r.Fatalf("client %d to %v through %s: %v", i, to, r.Node.Name, o)
		}
	}
	return pods
}

// predict works out, apart from the kernel, where the first n clients belong.
// That ties packets to the tables whose shares package buckets checks.
func predict(f lab.Family, pool []lab.Endpoint, n int) []string {
	addrs := make([]netip.Addr, len(pool))
	for i, e := range pool {
		addrs[i] = e.IP[f]
	}
	table, pods := buckets.Table(addrs, buckets.Size(len(pool), 0)), make([]string, n)
	for i := range pods {
		pods[i] = pool[table[uint64(jenkins(lab.CrowdClient(f, i)))*uint64(len(table))>>32]].Pod
	}
	return pods
}

// jenkins is Bob Jenkins's lookup3 hash of an address, with the seed that every version must use.
func jenkins(addr netip.Addr) uint32 {
	key := addr.AsSlice()
	start := 0xdeadbeef + uint32(len(key)) + 0x6e667470
	v := [3]uint32{start, start, start}
	if len(key) == 16 {
		for i := range v {
			v[i] += binary.LittleEndian.Uint32(key[4*i:])
		}
		for i, shift := range []int{4, 6, 8, 16, 19, 4} {
			x, y, z := &v[i%3], &v[(i+1)%3], &v[(i+2)%3]
			*x = (*x - *z) ^ bits.RotateLeft32(*z, shift)
			*z += *y
		}
	}
	v[0] += binary.LittleEndian.Uint32(key[len(key)-4:])
	for i, shift := range []int{14, 11, 25, 16, 4, 14, 24} {
		x, y := &v[(i+2)%3], v[(i+1)%3]
		*x = (*x ^ y) - bits.RotateLeft32(y, shift)
	}
	return v[2]
}

func wantHashed(r *lab.Rig, what string, protocol lab.Protocol, to netip.AddrPort, pool []lab.Endpoint) {
	r.Helper()
	const clients = 25
	if got, want := survey(r, protocol, to, clients), predict(lab.FamilyOf(to.Addr()), pool, clients); !slices.Equal(got, want) {
		r.Errorf("%s, %v through %s:\n got %v\nwant %v", what, to, r.Node.Name, got, want)
	}
}

// twoNodes returns rigs with manifests of their own, and ten pods, the even ones on the first node.
func twoNodes(t *testing.T) (rigs [2]*lab.Rig, pool []lab.Endpoint) {
	rigs[0] = lab.NewRig(t)
	rigs[1] = rigs[0].Peer(lab.NewFiles(t))
	for _, r := range rigs {
		r.Node.RouteCrowd(r.Outside)
	}
	for i := range 10 {
		pool = append(pool, rigs[i%2].Node.AddPod(fmt.Sprint("p", i)).Endpoint())
	}
	return rigs, pool
}

func TestEveryNodeSendsAClientToTheSamePod(t *testing.T) {
	rigs, pool := twoNodes(t)
	svc := lab.Service{
		Name: "web", Annotations: sourceHash, ClusterIP: lab.ClusterIP(1), LoadBalancerIP: lab.LoadBalancerIP(1), ExternalIP: lab.ExternalIP(1),
		Ports: []lab.Port{{Name: "a", NodePort: 30080}, {Name: "b", Protocol: lab.UDP, Port: 53, TargetPort: lab.OtherPodPort, NodePort: 30053}},
	}
	check := func(what string, r *lab.Rig) {
		for _, f := range lab.Families {
			for _, to := range []netip.AddrPort{svc.ClusterIP.At(f, 80), svc.LoadBalancerIP.At(f, 80), svc.ExternalIP.At(f, 80), r.Node.IP.At(f, 30080)} {
				wantHashed(r, what, lab.TCP, to, pool)
			}
			wantHashed(r, what, lab.UDP, svc.ClusterIP.At(f, 53), pool)
		}
	}
	svc.Endpoints = pool
	rigs[0].Apply(svc)
	rigs[0].Start()
	check("at first", rigs[0])
	rigs[0].Proxy.Restart()
	check("after a restart", rigs[0])

	// The other node gets there by another road.
	svc.Endpoints = pool[7:]
	rigs[1].Apply(svc)
	rigs[1].Start()
	svc.Endpoints = slices.Clone(pool)
	slices.Reverse(svc.Endpoints)
	applyAndSync(rigs[1], svc)
	check("in another order", rigs[1])
}

func TestRemovingAPodMovesFewOtherClients(t *testing.T) {
	rigs, pool := twoNodes(t)
	svc := lab.Service{Name: "dns", Annotations: sourceHash, ClusterIP: lab.ClusterIP(1), Ports: []lab.Port{{Protocol: lab.UDP}}, Endpoints: pool}
	rigs[0].Apply(svc)
	rigs[0].Start()
	svc.Endpoints = slices.Delete(slices.Clone(pool), 3, 4)
	rigs[1].Apply(svc)
	rigs[1].Start()

	const clients = 1000
	for _, f := range lab.Families {
		with, without := survey(rigs[0], lab.UDP, svc.ClusterIP.At(f, 80), clients), survey(rigs[1], lab.UDP, svc.ClusterIP.At(f, 80), clients)
		if !slices.Equal(with, predict(f, pool, clients)) {
			t.Errorf("%s: packets do not follow the table", f)
		}
		others, moved := 0, 0
		for i, pod := range with {
			if pod != pool[3].Pod {
				others++
				if without[i] != pod {
					moved++
				}
			}
		}
		t.Logf("%s: %d of the other pods' %d clients moved", f, moved, others)
		if moved*100 >= 3*others || others == clients {
			t.Fail()
		}
	}
}

func TestHashingWithPoliciesHintsAndAffinity(t *testing.T) {
	rigs, pool := twoNodes(t)
	r := rigs[0]
	var local, hinted []lab.Endpoint
	for i, e := range pool {
		e.ForZone = "elsewhere"
		if i%2 == 0 {
			local = append(local, e)
		}
		if i < 3 {
			e.ForZone = r.Node.Zone
		}
		hinted = append(hinted, e)
	}
	policies := lab.Service{Name: "policies", ClusterIP: lab.ClusterIP(1), Ports: []lab.Port{{NodePort: 30080}}, InternalLocal: true, ExternalLocal: true, Endpoints: pool}
	zoned := lab.Service{Name: "zoned", ClusterIP: lab.ClusterIP(2), Endpoints: hinted}
	sticky := lab.Service{Name: "sticky", ClusterIP: lab.ClusterIP(3), AffinitySeconds: 600, Endpoints: pool[:2]}
	random := lab.Service{Name: "random", ClusterIP: lab.ClusterIP(4), Endpoints: pool, Annotations: map[string]string{model.BalanceAnnotation: "random"}}
	mistyped := lab.Service{Name: "mistyped", ClusterIP: lab.ClusterIP(5), Endpoints: pool, Annotations: map[string]string{model.BalanceAnnotation: "maglev"}}
	r.Apply(policies, zoned, sticky, random, mistyped)
	r.Start("--default-balance=source-hash")

	for _, f := range lab.Families {
		wantHashed(r, "internal policy", lab.TCP, policies.ClusterIP.At(f, 80), local)
		wantHashed(r, "external policy", lab.TCP, r.Node.IP.At(f, 30080), local)
		wantHashed(r, "hints", lab.TCP, zoned.ClusterIP.At(f, 80), pool[:3])
		wantHashed(r, "affinity", lab.TCP, sticky.ClusterIP.At(f, 80), pool[:2])
		wantHashed(r, "an unknown value", lab.TCP, mistyped.ClusterIP.At(f, 80), pool)
		if to := random.ClusterIP.At(f, 80); slices.Equal(survey(r, lab.TCP, to, 25), survey(r, lab.TCP, to, 25)) {
			t.Errorf("%s: a Service that asks for random is hashed", f)
		}
	}
	if problems := r.Proxy.Metrics().Select("nftproxy_service_problems"); len(problems) != 1 || problems.Sum("nftproxy_service_problems", `service="mistyped"`) != 1 {
		t.Errorf("problems %v, want one of the mistyped Service", problems)
	}

	sticky.Endpoints = pool
	applyAndSync(r, sticky)
	for _, f := range lab.Families {
		wantHashed(r, "records outrank the larger table", lab.TCP, sticky.ClusterIP.At(f, 80), pool[:2])
	}
}

func TestTheIPVSSchedulerSelectsHashing(t *testing.T) {
	rigs, pool := twoNodes(t)
	svc := lab.Service{Name: "web", ClusterIP: lab.ClusterIP(1), Endpoints: pool}
	rigs[0].Apply(svc)
	rigs[0].Start("--proxy-mode=ipvs", "--ipvs-scheduler=sh")
	wantHashed(rigs[0], "sh", lab.TCP, svc.ClusterIP.At(lab.IPv4, 80), pool)
}
