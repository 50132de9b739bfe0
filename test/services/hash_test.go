// Package services tests the Service annotations, with the daemon and real packets.
package services

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/buckets"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var (
	// crowd is a range of client addresses that each node has a host for.
	crowd      = lab.Prefixes{netip.MustParsePrefix("172.16.0.0/16"), netip.MustParsePrefix("fd01::/64")}
	sourceHash = map[string]string{model.BalanceAnnotation: "source-hash"}
)

// site is a node with a proxy, and the outside clients that come in through it.
type site struct {
	*lab.Node
	t      *testing.T
	client *lab.Host
	proxy  *lab.Proxy
	files  *lab.Files
}

func newSite(t *testing.T, l *lab.Lab, name string) *site {
	s := &site{Node: l.AddNode(name), t: t}
	s.Zone = "zone-" + name
	s.client = l.AddClient("client-"+name, s.Node)
	s.client.Sysctl("net.ipv6.ip_nonlocal_bind", "1")
	for _, f := range lab.Families {
		to := &net.IPNet{IP: crowd[f].Addr().AsSlice(), Mask: net.CIDRMask(crowd[f].Bits(), crowd[f].Addr().BitLen())}
		for host, route := range map[*lab.Host]*netlink.Route{
			s.client: {Dst: to, LinkIndex: 1, Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST},
			s.Host:   {Dst: to, Gw: s.client.IP[f].AsSlice()},
		} {
			if err := host.Netlink.RouteAdd(route); err != nil {
				t.Fatal(err)
			}
		}
	}
	return s
}

func (s *site) start(flags []string, services ...lab.Service) {
	objects := []lab.Object{s.Object()}
	for _, svc := range services {
		objects = append(objects, svc.Objects()...)
	}
	s.files = lab.NewFiles(s.t, objects...)
	s.proxy = s.StartProxy(lab.NFTProxy, append(flags, s.files.Flag(), "--cluster-cidr="+lab.ClusterCIDR.String())...)
}

// change edits the manifests and waits for the sync that follows.
func (s *site) change(edit func()) {
	const synced = "kubeproxy_sync_proxy_rules_last_timestamp_seconds"
	before := s.proxy.Metric(synced)
	edit()
	s.proxy.Await(lab.Patience, func() error {
		if s.proxy.Metric(synced) == before {
			return fmt.Errorf("no sync yet")
		}
		return nil
	})
}

func (s *site) apply(svc lab.Service) { s.change(func() { s.files.Apply(svc.Objects()...) }) }

func client(f lab.Family, n int) netip.Addr {
	return lab.IPs{crowd[lab.IPv4].Addr(), crowd[lab.IPv6].Addr()}.Add(1 + n)[f]
}

// survey returns the pod that answers each of the first n clients.
func (s *site) survey(protocol lab.Protocol, to netip.AddrPort, n int) []string {
	s.t.Helper()
	pods := make([]string, n)
	for i := range pods {
		o := s.client.Send(lab.Probe{Protocol: protocol, To: to, From: client(lab.FamilyOf(to.Addr()), i), Timeout: lab.Patience})
		if pods[i] = o.Pod; o.Pod == "" {
			s.t.Fatalf("client %d to %v through %s: %v", i, to, s.Name, o)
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
		pods[i] = pool[table[uint64(jenkins(client(f, i)))*uint64(len(table))>>32]].Pod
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

func (s *site) wantHashed(what string, protocol lab.Protocol, to netip.AddrPort, pool []lab.Endpoint) {
	s.t.Helper()
	const clients = 25
	if got, want := s.survey(protocol, to, clients), predict(lab.FamilyOf(to.Addr()), pool, clients); !slices.Equal(got, want) {
		s.t.Errorf("%s, %v through %s:\n got %v\nwant %v", what, to, s.Name, got, want)
	}
}

// twoSites has ten pods, the even ones on the first node.
func twoSites(t *testing.T) ([]*site, []lab.Endpoint) {
	t.Parallel()
	l := lab.New(t)
	sites := []*site{newSite(t, l, "east"), newSite(t, l, "west")}
	var pool []lab.Endpoint
	for i := range 10 {
		pool = append(pool, sites[i%2].AddPod(fmt.Sprint("p", i)).Endpoint())
	}
	return sites, pool
}

func TestEveryNodeSendsAClientToTheSamePod(t *testing.T) {
	sites, pool := twoSites(t)
	svc := lab.Service{
		Name: "web", Annotations: sourceHash, ClusterIP: lab.ClusterIP(1), LoadBalancerIP: lab.LoadBalancerIP(1), ExternalIP: lab.ExternalIP(1),
		Ports: []lab.Port{{Name: "a", NodePort: 30080}, {Name: "b", Protocol: lab.UDP, Port: 53, TargetPort: lab.OtherPodPort, NodePort: 30053}},
	}
	check := func(what string, s *site) {
		for _, f := range lab.Families {
			for _, to := range []netip.AddrPort{svc.ClusterIP.At(f, 80), svc.LoadBalancerIP.At(f, 80), svc.ExternalIP.At(f, 80), s.IP.At(f, 30080)} {
				s.wantHashed(what, lab.TCP, to, pool)
			}
			s.wantHashed(what, lab.UDP, svc.ClusterIP.At(f, 53), pool)
		}
	}
	svc.Endpoints = pool
	sites[0].start(nil, svc)
	check("at first", sites[0])
	sites[0].proxy.Restart()
	check("after a restart", sites[0])

	// The other node gets there by another road.
	svc.Endpoints = pool[7:]
	sites[1].start(nil, svc)
	svc.Endpoints = slices.Clone(pool)
	slices.Reverse(svc.Endpoints)
	sites[1].apply(svc)
	check("in another order", sites[1])
}

func TestRemovingAPodMovesFewOtherClients(t *testing.T) {
	sites, pool := twoSites(t)
	svc := lab.Service{Name: "dns", Annotations: sourceHash, ClusterIP: lab.ClusterIP(1), Ports: []lab.Port{{Protocol: lab.UDP}}, Endpoints: pool}
	sites[0].start(nil, svc)
	svc.Endpoints = slices.Delete(slices.Clone(pool), 3, 4)
	sites[1].start(nil, svc)

	const clients = 1000
	for _, f := range lab.Families {
		with, without := sites[0].survey(lab.UDP, svc.ClusterIP.At(f, 80), clients), sites[1].survey(lab.UDP, svc.ClusterIP.At(f, 80), clients)
		if !slices.Equal(with, predict(f, pool, clients)) {
			t.Errorf("%s: packets do not follow the table", f)
		}
		others, moved := 0, 0
		for i, pod := range with {
			if pod != pool[3].Pod {
				if others++; without[i] != pod {
					moved++
				}
			}
		}
		if t.Logf("%s: %d of the other pods' %d clients moved", f, moved, others); moved*100 >= 3*others || others == clients {
			t.Fail()
		}
	}
}

func TestHashingWithPoliciesHintsAndAffinity(t *testing.T) {
	sites, pool := twoSites(t)
	s := sites[0]
	var local, hinted []lab.Endpoint
	for i, e := range pool {
		if e.ForZone = "elsewhere"; i%2 == 0 {
			local = append(local, e)
		}
		if i < 3 {
			e.ForZone = s.Zone
		}
		hinted = append(hinted, e)
	}
	policies := lab.Service{Name: "policies", ClusterIP: lab.ClusterIP(1), Ports: []lab.Port{{NodePort: 30080}}, InternalLocal: true, ExternalLocal: true, Endpoints: pool}
	zoned := lab.Service{Name: "zoned", ClusterIP: lab.ClusterIP(2), Endpoints: hinted}
	sticky := lab.Service{Name: "sticky", ClusterIP: lab.ClusterIP(3), AffinitySeconds: 600, Endpoints: pool[:2]}
	random := lab.Service{Name: "random", ClusterIP: lab.ClusterIP(4), Endpoints: pool, Annotations: map[string]string{model.BalanceAnnotation: "random"}}
	mistyped := lab.Service{Name: "mistyped", ClusterIP: lab.ClusterIP(5), Endpoints: pool, Annotations: map[string]string{model.BalanceAnnotation: "maglev"}}
	s.start([]string{"--default-balance=source-hash"}, policies, zoned, sticky, random, mistyped)

	for _, f := range lab.Families {
		s.wantHashed("internal policy", lab.TCP, policies.ClusterIP.At(f, 80), local)
		s.wantHashed("external policy", lab.TCP, s.IP.At(f, 30080), local)
		s.wantHashed("hints", lab.TCP, zoned.ClusterIP.At(f, 80), pool[:3])
		s.wantHashed("affinity", lab.TCP, sticky.ClusterIP.At(f, 80), pool[:2])
		s.wantHashed("an unknown value", lab.TCP, mistyped.ClusterIP.At(f, 80), pool)
		if to := random.ClusterIP.At(f, 80); slices.Equal(s.survey(lab.TCP, to, 25), s.survey(lab.TCP, to, 25)) {
			t.Errorf("%s: a Service that asks for random is hashed", f)
		}
	}
	if problems := s.proxy.Metrics().Select("nftproxy_service_problems"); len(problems) != 1 || problems.Sum("nftproxy_service_problems", `service="mistyped"`) != 1 {
		t.Errorf("problems %v, want one of the mistyped Service", problems)
	}

	sticky.Endpoints = pool
	s.apply(sticky)
	for _, f := range lab.Families {
		s.wantHashed("records outrank the larger table", lab.TCP, sticky.ClusterIP.At(f, 80), pool[:2])
	}
}

func TestTheIPVSSchedulerSelectsHashing(t *testing.T) {
	sites, pool := twoSites(t)
	svc := lab.Service{Name: "web", ClusterIP: lab.ClusterIP(1), Endpoints: pool}
	sites[0].start([]string{"--proxy-mode=ipvs", "--ipvs-scheduler=sh"}, svc)
	sites[0].wantHashed("sh", lab.TCP, svc.ClusterIP.At(lab.IPv4, 80), pool)
}
