//go:build soak

package soak

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/test/lab"
)

// crowd holds the addresses of endpoints that have no pod of their own.
var crowd = netip.MustParsePrefix("10.128.0.0/10")

func crowdEndpoint(n int) lab.Endpoint {
	return lab.Endpoint{IP: lab.ParseIPs("10.128.0.1", "::").Add(n).Only(lab.IPv4)}
}

// absentServices returns IPv4 Services, numbered from first, with endpoints from the crowd.
func absentServices(first, n, endpointsEach int) (services []lab.Service) {
	for i := first; i < first+n; i++ {
		s := lab.Service{Name: fmt.Sprint("service-", i), ClusterIP: lab.ClusterIP(i).Only(lab.IPv4)}
		for j := range endpointsEach {
			s.Endpoints = append(s.Endpoints, crowdEndpoint(i*endpointsEach+j))
		}
		services = append(services, s)
	}
	return services
}

// site is one node that reads files. Those of its Services that a test changes
// are in a small file of their own.
type site struct {
	*testing.T
	lab    *lab.Lab
	node   *lab.Node
	a, b   *lab.Pod
	client *lab.Host
	files  *lab.Files
	flags  []string
	probe  lab.Service
}

func newSite(t *testing.T, services ...lab.Service) *site {
	s := &site{T: t, lab: lab.New(t)}
	s.node = s.lab.AddNode("node1")
	s.a, s.b, s.client = s.node.AddPod("a"), s.node.AddPod("b"), s.node.AddPod("client").Host
	s.probe = lab.Service{Name: "probe", ClusterIP: lab.ClusterIP(500_000).Only(lab.IPv4), Endpoints: lab.Endpoints(s.a)}
	s.files = lab.NewFiles(t, append(s.probe.Objects(), s.node.Object(), lab.ServiceCIDRObject())...)
	s.flags = []string{"--proxy-mode=nftables", s.files.Flag()}
	for part := range slices.Chunk(services, 10_000) {
		s.flags = append(s.flags, lab.NewFiles(t, lab.ObjectsOf(part...)...).Flag())
	}
	return s
}

// change moves the probe Service to its other pod, and returns how long it was
// until a connection got there.
func (s *site) change() time.Duration {
	next := s.a
	if s.probe.Endpoints[0].Pod == s.a.Name {
		next = s.b
	}
	s.probe.Endpoints = lab.Endpoints(next)
	began := time.Now()
	s.files.Apply(s.probe.Slices()...)
	s.client.AwaitPod(lab.TCP, s.probe.ClusterIP.At(lab.IPv4, port), next.Name)
	return time.Since(began)
}

// answerForCrowd has a pod answer at each address of the crowd, under that
// address as its name.
func (s *site) answerForCrowd() {
	const crowdPort = ":8080"
	host := s.lab.AddClient("crowd", s.node)
	ip := lab.Tool(s, "ip")
	host.Run(ip, "route", "add", "local", crowd.String(), "dev", "lo")
	s.node.Run(ip, "route", "add", crowd.String(), "via", host.IP[lab.IPv4].String())
	var listener net.Listener
	lab.Must(s.T, host.NS.Do(func() (err error) {
		listener, err = net.Listen("tcp4", crowdPort)
		return err
	}))
	s.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			fmt.Fprintln(conn, conn.LocalAddr(), s.client.IP[lab.IPv4], lab.PodPort)
			_, _ = conn.Read(make([]byte, 1)) // until the client's reset
			conn.Close()
		}
	}()
}

// reach connects to a Service, and returns which of its endpoints answered.
func (s *site) reach(service lab.Service) int {
	o := s.client.Send(lab.Probe{To: service.ClusterIP.At(lab.IPv4, port), Timeout: lab.Patience})
	addr, _ := netip.ParseAddrPort(o.Pod)
	i, found := slices.BinarySearchFunc(service.Endpoints, addr.Addr(), func(e lab.Endpoint, a netip.Addr) int { return e.IP[lab.IPv4].Compare(a) })
	if !found {
		s.Fatalf("%s: %v, want one of its endpoints", service.Name, o)
	}
	return i
}

func TestAMillionEndpointsServe(t *testing.T) {
	const n, endpointsEach = 100_000, 10
	services := absentServices(0, n, endpointsEach)
	s := newSite(t, services...)
	s.answerForCrowd()
	proxy := startProxy(s.node, s.flags...)
	awaitMetric(t, proxy, "nftproxy_endpoints", n*endpointsEach+1)
	for _, service := range services {
		s.reach(service)
	}
	s.change()
	t.Logf("%d Services of %d endpoints: the load took %.1f s, and the proxy %d MiB at most",
		n, endpointsEach, syncSeconds(proxy, "full"), peakMemory(t, proxy)/mib)
}

// syncSeconds returns the mean duration of full or partial syncs.
func syncSeconds(p *lab.Proxy, kind string) float64 {
	m, name := p.Metrics(), "kubeproxy_sync_"+kind+"_proxy_rules_duration_seconds"
	return m.Sum(name+"_sum") / m.Sum(name+"_count")
}

func TestTheLargestServiceUsesAllItsEndpoints(t *testing.T) {
	large := absentServices(0, 1, plan.MaxPool)[0]
	s := newSite(t, large)
	s.answerForCrowd()
	startProxy(s.node, s.flags...)

	// With even shares, n connections reach 1 - 1/e of n endpoints, in each part of the list.
	const parts, want, slack = 10, 0.632, 0.05
	reached := make([]bool, plan.MaxPool)
	for range plan.MaxPool {
		reached[s.reach(large)] = true
	}
	for part := range slices.Chunk(reached, len(reached)/parts) {
		all := len(part)
		if share := float64(len(slices.DeleteFunc(part, func(hit bool) bool { return !hit }))) / float64(all); share < want-slack || share > want+slack {
			t.Errorf("%.2f of a tenth of the endpoints were reached, want %.2f", share, want)
		}
	}
}

func TestManyServicesNeedNoChainsAndStallNoLink(t *testing.T) {
	const n = 45_000
	small := newSite(t)
	startProxy(small.node, small.flags...).Stop()

	s := newSite(t, absentServices(0, n, 2)...)
	longestStall := s.churnLinks()
	proxy := startProxy(s.node, s.flags...)
	for _, script := range []string{"flush chain ip nftproxy nat-prerouting", "flush ruleset"} {
		s.node.Run(lab.Tool(t, "nft"), script)
		s.change()
	}
	awaitMetric(t, proxy, "nftproxy_repairs_total", 2)
	stall := longestStall()

	for range 20 {
		s.change()
	}
	update := time.Duration(syncSeconds(proxy, "partial") * float64(time.Second))
	t.Logf("%d Services: a load took %.2f s, an update %v, and a link operation %v at most",
		n, syncSeconds(proxy, "full"), update.Round(10*time.Microsecond), stall.Round(time.Millisecond))
	if stall > time.Second || update > 50*time.Millisecond {
		t.Error("that is too long")
	}
	if got, want := s.declarations(), small.declarations(); got != want {
		t.Errorf("%d chains and sets, but %d for one Service", got, want)
	}
}

// declarations counts chains and sets.
func (s *site) declarations() int {
	listing := s.node.Run(lab.Tool(s, "nft"), "--terse", "list", "ruleset")
	return strings.Count(listing, "\tchain ") + strings.Count(listing, "\tset ") + strings.Count(listing, "\tmap ")
}

// churnLinks adds and deletes links, as a CNI plugin does, until the function
// that it returns is called. That gives the longest that one operation took.
func (s *site) churnLinks() (stop func() time.Duration) {
	ctx, cancel := context.WithTimeout(s.Context(), 5*time.Minute)
	var running sync.WaitGroup
	var longest time.Duration
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			link := netlink.NewVeth(netlink.LinkAttrs{Name: "churn", TxQLen: -1})
			link.PeerName = "churn-peer"
			for _, operation := range []func(netlink.Link) error{s.node.Netlink.LinkAdd, s.node.Netlink.LinkDel} {
				began := time.Now()
				if err := operation(link); err != nil {
					s.Error(err)
					return
				}
				longest = max(longest, time.Since(began))
			}
		}
	})
	s.Cleanup(running.Wait)
	return func() time.Duration {
		cancel()
		running.Wait()
		return longest
	}
}

func TestServicesThatComeAndGoLeaveNothing(t *testing.T) {
	const total, alive, warmUp = 100_000, 100, 20
	s := newSite(t)
	path := lab.NewFiles(t)
	proxy := startProxy(s.node, append(s.flags, path.Flag())...)

	var living []lab.Object
	replace := func(services []lab.Service) {
		// The manifests' reader waits before it believes a deletion, and so
		// takes both steps as one.
		path.Delete(living...)
		living = lab.ObjectsOf(services...)
		path.Apply(living...)
	}
	live := func(first, rounds int) {
		for round := first; round < first+rounds; round++ {
			services := s.passingServices(round*alive, alive)
			replace(services)
			s.client.AwaitPod(lab.TCP, services[0].ClusterIP.At(lab.IPv4, port), "a")
		}
		replace(nil)
		awaitMetric(t, proxy, "nftproxy_services", 1)
	}
	live(0, warmUp)
	start := baseline(t, proxy)
	live(warmUp, total/alive)
	wantNoLeak(t, proxy, start)
}

// passingServices returns Services that between them use each kind of state.
func (s *site) passingServices(first, n int) []lab.Service {
	services := absentServices(first, n, 2)
	services[0].Endpoints = lab.Endpoints(s.a)
	for i := range services {
		service, nodePort := &services[i], uint16(1+(first+i)%10_000)
		switch i % 10 {
		case 1:
			service.AffinitySeconds = 600
		case 2:
			service.Annotations = map[string]string{model.MetricsAnnotation: "true"}
		case 3:
			service.Annotations = map[string]string{model.BalanceAnnotation: "misspelt"}
		case 4:
			service.LoadBalancerIP, service.SourceRanges = lab.LoadBalancerIP(first+i).Only(lab.IPv4), []string{"192.0.2.0/24"}
			service.ExternalLocal, service.HealthCheckNodePort = true, 11_000+nodePort
		case 5:
			service.Ports = []lab.Port{{Protocol: lab.UDP, NodePort: 21_000 + nodePort}}
		}
	}
	return services
}
