//go:build e2e

package e2e

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

const endpointsEach = 10

// manyServices returns IPv4 Services, each with endpoints of its own.
func manyServices(n int) []lab.Service {
	services, pods := make([]lab.Service, n), lab.ParseIPs("10.128.0.0", "fd00:128::")
	for i := range services {
		s := lab.Service{Name: fmt.Sprint("service-", i), ClusterIP: lab.ClusterIP(i).Only(lab.IPv4)}
		for j := range endpointsEach {
			s.Endpoints = append(s.Endpoints, lab.Endpoint{IP: pods.Add(i*endpointsEach + j), Node: fmt.Sprint("node", j)})
		}
		services[i] = s
	}
	return services
}

func TestTenThousandServices(t *testing.T) {
	l := lab.New(t)
	node := l.AddNode("node1")
	services := manyServices(10_000)
	live := &services[len(services)-1]
	for i := range live.Endpoints {
		live.Endpoints[i] = node.AddPod("old").Endpoint()
	}
	c := cluster.New(t)
	c.Seed(lab.ObjectsOf(services...)...)
	c.StartAPIServer()
	c.Apply(node.Object())

	started := time.Now()
	proxy := node.StartProxy(lab.NFTProxy, c.Flag(), "--proxy-mode=nftables")
	t.Logf("%d Services were served %v after the start", len(services), time.Since(started))
	address := live.ClusterIP.At(lab.IPv4, 80)
	if err := node.Send(lab.Probe{To: address, Timeout: lab.Patience}).WantPod("old"); err != nil {
		t.Errorf("once ready: %v", err)
	}

	const written, handful = "nftproxy_elements_written_total", 6
	before := proxy.Metric(written)
	live.Endpoints[3] = node.AddPod("new").Endpoint()
	c.Apply(live.Slices()...)
	node.AwaitPod(lab.TCP, address, "new")
	lab.Eventually(t, "the count of elements written", func() error {
		if n := proxy.Metric(written) - before; n < 1 || n > handful {
			return fmt.Errorf("replacing an endpoint wrote %v elements, want 1 to %d", n, handful)
		}
		return nil
	})

	wantElements(t, node, services)

	small := l.AddNode("node2")
	files := lab.NewFiles(t, append(lab.ObjectsOf(manyServices(10)...), small.Object(), lab.ServiceCIDRObject())...)
	small.StartProxy(lab.NFTProxy, files.Flag(), "--proxy-mode=nftables")
	got, want := countObjects(t, node), countObjects(t, small)
	if got.chains > want.chains || got.sets > want.sets {
		t.Errorf("%+v for %d Services, but %+v for 10", got, len(services), want)
	}
}

var ipTable = &nftables.Table{Name: "kube-proxy", Family: nftables.TableFamilyIPv4}

// must fails the test on an error, as in must(f())(t).
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func kernelOf(t *testing.T, n *lab.Node) *nftables.Conn {
	return must(nftables.New(nftables.WithNetNSFd(n.NS.Fd())))(t)
}

type objectCounts struct{ chains, sets int }

func countObjects(t *testing.T, n *lab.Node) (counts objectCounts) {
	kernel := kernelOf(t, n)
	counts.chains = len(must(kernel.ListChains())(t))
	for _, table := range must(kernel.ListTables())(t) {
		counts.sets += len(must(kernel.GetSets(table))(t))
	}
	return counts
}

// elementsOf reads the set that has a name, followed by any generation.
func elementsOf(t *testing.T, n *lab.Node, name string) []nftables.SetElement {
	t.Helper()
	kernel := kernelOf(t, n)
	sets := slices.DeleteFunc(must(kernel.GetSets(ipTable))(t), func(s *nftables.Set) bool { return !strings.HasPrefix(s.Name, name+".") })
	if len(sets) != 1 {
		t.Fatalf("%d sets are named %s, want one", len(sets), name)
	}
	return must(kernel.GetSetElements(sets[0]))(t)
}

// addrPort decodes an IPv4 address at the start of b, and a port at an offset.
func addrPort(b []byte, portAt int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b)), binary.BigEndian.Uint16(b[portAt:]))
}

// wantElements expects each Service's frontend in the kernel, with just its endpoints.
func wantElements(t *testing.T, n *lab.Node, services []lab.Service) {
	t.Helper()
	// A key is address . protocol . port, or else starts with a pool; each field takes four bytes.
	const protocolAt, portAt = 4, 8
	frontends, backends := map[netip.AddrPort]bool{}, map[uint32][]netip.AddrPort{}
	poolOf := func(handle []byte) uint32 { return binary.NativeEndian.Uint32(handle) >> 11 }
	pools := map[netip.AddrPort]uint32{}
	for _, e := range elementsOf(t, n, "pools") {
		pools[addrPort(e.Key, portAt)] = poolOf(e.Val)
	}
	for _, e := range elementsOf(t, n, "frontends") {
		frontends[addrPort(e.Key, portAt)] = e.Key[protocolAt] == unix.IPPROTO_TCP
	}
	for _, e := range elementsOf(t, n, "backends") {
		backends[poolOf(e.Key)] = append(backends[poolOf(e.Key)], addrPort(e.Val, 4))
	}

	// The API server adds a Service for itself.
	if want := len(services) + 1; len(frontends) != want || len(backends) > want {
		t.Errorf("%d frontends, and backends for %d, want %d", len(frontends), len(backends), want)
	}
	for _, s := range services {
		frontend := s.ClusterIP.At(lab.IPv4, 80)
		var want []netip.AddrPort
		for _, e := range s.Endpoints {
			want = append(want, e.IP.At(lab.IPv4, lab.PodPort))
		}
		slices.SortFunc(want, netip.AddrPort.Compare)
		got := slices.SortedFunc(slices.Values(backends[pools[frontend]]), netip.AddrPort.Compare)
		if !frontends[frontend] || !slices.Equal(got, want) {
			t.Fatalf("%s: frontend %v, backends %v, want %v", s.Name, frontends[frontend], got, want)
		}
	}
}
