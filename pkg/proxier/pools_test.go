package proxier

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/pkg/config/convert"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
)

// These tests turn the loop by hand, so that they can count what it writes, and send packets between two transactions.

func newFarmNode(t *testing.T) *node {
	n := newNode(t)
	n.host.AddFarm()
	n.host.RouteCrowd(n.client)
	return n
}

// farmed is a ClusterIP Service whose ports take turns at the farm's target ports.
func farmed(id, ports int, endpoints []lab.Endpoint) lab.Service {
	s := lab.Service{Name: fmt.Sprint("s", id), ClusterIP: lab.ClusterIP(id).Only(lab.IPv4), Ports: lab.ManyPorts(ports), Endpoints: endpoints}
	for i := range s.Ports {
		s.Ports[i].TargetPort = lab.FarmPorts[i%len(lab.FarmPorts)]
	}
	return s
}

// putWeighted gives some endpoints a slice of their own.
func (n *node) putWeighted(s lab.Service, weight int, endpoints ...lab.Endpoint) {
	s.Endpoints = endpoints
	object := s.Slice(lab.IPv4)
	object.Name += fmt.Sprint("-", weight)
	object.Annotations = map[string]string{model.WeightAnnotation: strconv.Itoa(weight)}
	slice, _ := convert.EndpointSlice(object)
	n.Tracker.OnEndpointSliceUpdate(slice)
}

// written syncs, and returns how many elements that took.
func (n *node) written() int {
	n.t.Helper()
	before := n.kernel.elements
	n.mustSync(n.t)
	return n.kernel.elements - before
}

// reach connects to one of a Service's ports as one of the crowd, and returns the endpoint's address.
func (n *node) reach(s lab.Service, ips lab.IPs, port, client int) netip.Addr {
	n.t.Helper()
	o := n.client.Send(lab.Probe{To: ips.At(lab.IPv4, s.Ports[port].Port), From: lab.CrowdClient(lab.IPv4, client), Timeout: lab.Patience})
	if o.Verdict != lab.Answered || o.Port != s.Ports[port].TargetPort {
		n.t.Fatalf("port %d of %s: %v on port %d", port, s.Name, o, o.Port)
	}
	return netip.MustParseAddr(o.Pod)
}

// wantShare checks, to five standard deviations, the share that some endpoints get of connections to all ports.
func (n *node) wantShare(s lab.Service, endpoints []lab.Endpoint, want float64) {
	n.t.Helper()
	const connections = 1000
	got := 0.0
	for i := range connections {
		if holds(endpoints, n.reach(s, s.ClusterIP, i%len(s.Ports), 0)) {
			got++
		}
	}
	// Two more connections keep a share of almost nothing from failing by chance.
	if math.Abs(got-want*connections) > 2+5*math.Sqrt(connections*want*(1-want)) {
		n.t.Errorf("%d endpoints got %v of %d connections, want a share of %.3g", len(endpoints), got, connections, want)
	}
}

func holds(endpoints []lab.Endpoint, addr netip.Addr) bool {
	return slices.ContainsFunc(endpoints, func(e lab.Endpoint) bool { return e.IP[lab.IPv4] == addr })
}

func TestWeightsCostAtMostThreePlainPools(t *testing.T) {
	for name, c := range map[string]struct {
		pods, ports int
		weight      func(pod int) int
		watched     int // the first pods, whose share is checked
	}{
		"one light pod":     {501, 5, func(pod int) int { return min(1+99*pod, 100) }, 1},
		"one heavy pod":     {100, 1, func(pod int) int { return max(100-99*pod, 1) }, 1},
		"one nearly normal": {100, 100, func(pod int) int { return min(99+pod, 100) }, 50},
		"two pods":          {2, 1, func(pod int) int { return 29 + 42*pod }, 1},
		"every weight":      {100, 5, func(pod int) int { return 1 + pod }, 50},
	} {
		t.Run(name, func(t *testing.T) {
			n, pods := newFarmNode(t), lab.AbsentEndpoints(c.pods)
			n.mustSync(t)
			n.put(farmed(1, c.ports, pods))
			plain := n.written()
			if most := c.pods + 3*c.ports + 1; plain > most {
				t.Errorf("the plain pool took %d elements, want at most %d", plain, most)
			}

			s, byWeight, watched, total := farmed(2, c.ports, nil), map[int][]lab.Endpoint{}, 0, 0
			for pod, e := range pods {
				byWeight[c.weight(pod)] = append(byWeight[c.weight(pod)], e)
				if total += c.weight(pod); pod < c.watched {
					watched = total
				}
			}
			n.put(s)
			for weight, endpoints := range byWeight {
				n.putWeighted(s, weight, endpoints...)
			}
			if weighted := n.written(); weighted > 3*plain {
				t.Errorf("the weights took %d elements, and the plain pool %d", weighted, plain)
			}
			n.wantShare(s, pods[:c.watched], float64(watched)/float64(total))
		})
	}
}

// age makes it later for the slow starts.
func (n *node) age(by time.Duration) {
	n.loop.planner.absorb(n.Tracker, n.loop.in.options, n.loop.host(), time.Now().Add(by))
}

func TestARampWritesOnlyForThePodsThatAreWarming(t *testing.T) {
	n, pods := newFarmNode(t), lab.AbsentEndpoints(1001)
	s := farmed(1, 5, pods[:1000])
	s.Annotations = map[string]string{model.SlowStartAnnotation: "1h"}
	n.apply(s)

	s.Endpoints = pods[1:]
	n.put(s)
	elements := n.written()
	n.wantShare(s, pods[1000:], 0.1/999.1)
	for minutes := time.Duration(5); minutes <= 65; minutes += 5 {
		n.age(minutes * time.Minute)
		elements += n.written()
	}
	if left := n.host.Ruleset().Matching("element").Matching(`"branches"`); elements > 60 || len(left) > 0 {
		t.Errorf("the ramp wrote %d elements, and left %v", elements, left)
	}
	n.wantShare(s, pods[501:], 0.5)
}

func TestTheLastOldPodGetsAtMostTwiceItsShare(t *testing.T) {
	n, pods := newFarmNode(t), lab.AbsentEndpoints(5)
	s := farmed(1, 1, pods[:1])
	s.Annotations = map[string]string{model.SlowStartAnnotation: "1h"}
	n.apply(s)
	s.Endpoints = pods
	n.apply(s)
	n.wantShare(s, pods[:1], 0.4)
}

func TestAnAddressPassesBetweenLargeServicesAtOnce(t *testing.T) {
	for name, size := range map[string]int{"as many pods": 2100, "fewer pods": 1100} {
		t.Run(name, func(t *testing.T) {
			n, pods := newFarmNode(t), lab.AbsentEndpoints(4*2100)
			oldOwners := pods[:2100]
			first, second := farmed(1, 2, oldOwners), farmed(2, 2, pods[2100:4200])
			address := lab.LoadBalancerIP(1).Only(lab.IPv4)
			first.LoadBalancerIP, first.AffinitySeconds, second.AffinitySeconds = address, 60, 60
			n.apply(first, second)

			// Both get other pods too, which the address must not lead to while the wrong Service has it.
			first.LoadBalancerIP, first.Endpoints = lab.IPs{}, pods[4200:][:size]
			second.LoadBalancerIP, second.Endpoints = address, pods[6300:][:size]
			transactions := 0
			n.kernel.afterUpdate = func() {
				transactions++
				for i := range 20 {
					client := 20*transactions + i // who has no affinity yet
					if got := n.reach(first, address, i%2, client); !holds(oldOwners, got) && !holds(second.Endpoints, got) {
						t.Fatalf("after %d transactions the address leads to %v", transactions, got)
					}
				}
			}
			n.apply(first, second)
			if got := n.reach(second, address, 0, 0); transactions < 3 || !holds(second.Endpoints, got) {
				t.Errorf("after all %d transactions the address leads to %v", transactions, got)
			}
		})
	}
}

func TestAStickyClientKeepsItsPodWhenAPolicyChanges(t *testing.T) {
	for _, policy := range []string{"internal", "external"} {
		for _, wasLocal := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s local=%t", policy, wasLocal), func(t *testing.T) {
				n, pods := newFarmNode(t), lab.AbsentEndpoints(4)
				for i := range pods {
					pods[i].Node = "here"
				}
				s := farmed(1, 1, pods)
				s.AffinitySeconds = 600
				to, local := s.ClusterIP, &s.InternalLocal
				if policy == "external" {
					s.LoadBalancerIP = lab.LoadBalancerIP(1).Only(lab.IPv4)
					to, local = s.LoadBalancerIP, &s.ExternalLocal
				}
				survey := func(isLocal bool) (reached [50]netip.Addr) {
					*local = isLocal
					n.apply(s)
					for client := range reached {
						reached[client] = n.reach(s, to, 0, client)
					}
					return reached
				}
				if before, after := survey(wasLocal), survey(!wasLocal); before != after {
					t.Errorf("the clients had\n%v\nand then\n%v", before, after)
				}
			})
		}
	}
}

func TestAClientSticksAmongEndpointsWithOneToken(t *testing.T) {
	n, all := newFarmNode(t), lab.AbsentEndpoints(50_000)
	s := farmed(1, 1, []lab.Endpoint{all[0], all[5437], all[44330]}) // the last two have the same token
	s.AffinitySeconds = 600
	n.apply(s)
	pods := map[netip.Addr]bool{}
	for client := range 50 {
		first, second := n.reach(s, s.ClusterIP, 0, client), n.reach(s, s.ClusterIP, 0, client)
		if first != second {
			t.Errorf("client %d reached %v and then %v", client, first, second)
		}
		pods[first] = true
	}
	if len(pods) != 2 {
		t.Errorf("the clients reached %v, want two pods", pods)
	}
	// Retries and explain go by the plan.
	if planned := n.View.Services()[0].Plan.Ports[0].Cluster; len(planned) != 2 {
		t.Errorf("the plan has %v", planned)
	}
}

func TestAHashedClientMeetsTheOldTableOrTheNew(t *testing.T) {
	n, pods := newFarmNode(t), lab.AbsentEndpoints(1025)
	s := farmed(1, 2, pods[:1024])
	s.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
	survey := func() (reached [100]netip.Addr) {
		for client := range reached {
			reached[client] = n.reach(s, s.ClusterIP, client%2, client)
		}
		return reached
	}
	n.apply(s)
	for _, size := range []int{1025, 1024} {
		before, meanwhile := survey(), [][100]netip.Addr{}
		n.kernel.afterUpdate = func() { meanwhile = append(meanwhile, survey()) }
		s.Endpoints = pods[:size]
		n.apply(s)
		after := survey()
		if len(meanwhile) < 3 {
			t.Errorf("the change to %d pods took %d transactions", size, len(meanwhile))
		}
		for _, reached := range meanwhile {
			for client, got := range reached {
				if got != before[client] && got != after[client] {
					t.Fatalf("client %d reached %v on its way from %v to %v", client, got, before[client], after[client])
				}
			}
		}
	}
}

func TestAllPortsOfAHashedServiceShareOneTable(t *testing.T) {
	n, pods := newFarmNode(t), lab.AbsentEndpoints(11)
	s := farmed(1, 100, pods[:10])
	s.Annotations = map[string]string{model.BalanceAnnotation: string(model.BalanceSourceHash)}
	n.apply(s)
	s.Endpoints = pods[1:]
	n.put(s)
	if elements := n.written(); elements > 1024 {
		t.Errorf("replacing a pod wrote %d elements", elements)
	}
	for port := range s.Ports {
		if got, want := n.reach(s, s.ClusterIP, port, port), n.reach(s, s.ClusterIP, 0, port); got != want {
			t.Errorf("a client has %v on port %d, and %v on the first", got, port, want)
		}
	}
}

// A NodePort may have the number of another port of its Service, and a named target port may differ between pods.
func TestEachPortKeepsItsTargetPort(t *testing.T) {
	n, pods := newFarmNode(t), lab.AbsentEndpoints(2)
	s := farmed(1, 2, pods[:1])
	s.Ports[0].Port, s.Ports[0].NodePort, s.Ports[1].NodePort = 30001, 30002, 30001
	n.apply(s)
	asNodePorts := s
	asNodePorts.Ports = slices.Clone(s.Ports)
	for port := range s.Ports {
		asNodePorts.Ports[port].Port = s.Ports[port].NodePort
		n.reach(s, s.ClusterIP, port, 0)
		n.reach(asNodePorts, n.host.IP, port, 0)
	}

	swapped := farmed(1, 2, nil)
	swapped.Ports[0].TargetPort, swapped.Ports[1].TargetPort = lab.FarmPorts[1], lab.FarmPorts[0]
	n.putWeighted(swapped, 100, pods[1])
	n.mustSync(t)
	seen := map[string]bool{}
	for i := range 100 {
		o := n.client.Connect(lab.TCP, s.ClusterIP.At(lab.IPv4, s.Ports[i%2].Port))
		seen[fmt.Sprint(i%2, " ", o.Pod, ":", o.Port)] = true
	}
	for _, want := range []string{"0 10.128.0.1:9000", "0 10.128.0.2:9001", "1 10.128.0.1:9001", "1 10.128.0.2:9000"} {
		if !seen[want] || len(seen) != 4 {
			t.Fatalf("the ports reached %v", seen)
		}
	}
}

func TestALargeChangeHoldsUpNoOther(t *testing.T) {
	n, pods := newFarmNode(t), lab.AbsentEndpoints(100)
	small := balancer(99, n.a)
	n.apply(small)
	// With affinity each port has an element for each pod.
	var large []lab.Service
	for id := range 15 {
		s := farmed(id+1, 100, pods)
		s.AffinitySeconds = 60
		n.put(s)
		large = append(large, s)
	}
	turn := func() int {
		before := n.kernel.elements
		lab.Must(t, n.sync(t.Context()))
		return n.kernel.elements - before
	}
	first := turn()
	small.Endpoints = []lab.Endpoint{n.b}
	n.put(small)
	if waited := first + turn() + turn(); waited > 75_000 || !n.loop.planner.Behind() {
		t.Errorf("the small change waited for %d elements", waited)
	}
	n.want(small.ClusterIP, "b")

	// Nor does a stream of small ones hold up the large.
	for i := 0; n.loop.planner.Behind(); i++ {
		if i == 2*len(large) {
			t.Fatal("the large change is still not in")
		}
		small.Endpoints = []lab.Endpoint{[]lab.Endpoint{n.a, n.b}[i%2]}
		n.put(small)
		turn()
	}
	for _, s := range large {
		n.reach(s, s.ClusterIP, 99, 0)
	}
}

func TestSmallChangesOvertakeOneHugeService(t *testing.T) {
	n := newFarmNode(t)
	small := balancer(99, n.a)
	// A change of one pod is small, however large its Service is.
	wide := farmed(2, 40, lab.AbsentEndpoints(1000))
	wide.AffinitySeconds = 60
	giver, taker := balancer(97, n.a), balancer(96, n.b)
	n.apply(small, wide, giver, taker)
	leaving := n.reach(wide, wide.ClusterIP, 39, 0)
	// With affinity each port has an element for each pod, so this takes 300,000.
	huge := farmed(1, 100, lab.AbsentEndpoints(3000))
	huge.AffinitySeconds = 60
	// The newcomer needs rules for hashing, which no Service has had.
	newcomer := balancer(98, n.a)
	newcomer.Annotations = map[string]string{model.BalanceAnnotation: "source-hash"}

	began, arrived := n.kernel.elements, false
	n.kernel.afterUpdate = func() {
		switch written := n.kernel.elements - began; {
		case !arrived:
			arrived = true
			small.Endpoints = []lab.Endpoint{n.b}
			wide.Endpoints = slices.DeleteFunc(wide.Endpoints, func(e lab.Endpoint) bool { return e.IP[lab.IPv4] == leaving })
			giver.LoadBalancerIP, taker.LoadBalancerIP = taker.LoadBalancerIP, giver.LoadBalancerIP
			n.put(small, newcomer, wide, giver, taker)
		case written > 100_000:
			n.kernel.afterUpdate = nil
			n.want(small.ClusterIP, "b")
			n.want(newcomer.ClusterIP, "a")
			n.want(taker.LoadBalancerIP, "b")
			n.want(giver.LoadBalancerIP, "a")
			if n.reach(wide, wide.ClusterIP, 39, 0) == leaving {
				t.Error("a sticky client still reaches the pod that has left")
			}
			if n.View.Match(model.Frontend{Addr: newcomer.ClusterIP[lab.IPv4], Port: 80, Protocol: model.TCP}) == nil {
				t.Error("the view lacks the Service that has overtaken")
			}
		}
	}
	n.apply(huge)

	if n.kernel.afterUpdate != nil || n.kernel.loads != 1 {
		t.Errorf("%d elements in updates, and %d loads", n.kernel.elements-began, n.kernel.loads)
	}
	n.want(newcomer.ClusterIP, "a")
	for _, port := range []int{0, 99} {
		if first, again := n.reach(huge, huge.ClusterIP, port, 0), n.reach(huge, huge.ClusterIP, port, 0); first != again {
			t.Errorf("a sticky client reached %v and then %v", first, again)
		}
	}
}

func TestAContestCostsAClaimantNothingWhileItsWinnerStays(t *testing.T) {
	n := newNode(t)
	address := lab.LoadBalancerIP(0).Only(lab.IPv4)
	contestant := func(id int, e lab.Endpoint) lab.Service {
		s := balancer(id, e)
		s.Name, s.LoadBalancerIP = fmt.Sprintf("s%04d", id), address
		return s
	}
	for id := 5000; id > 1; id-- { // so that each beats all before it
		n.put(contestant(id, n.b))
	}
	n.apply(contestant(1, n.a))
	n.want(address, "a")

	n.put(contestant(1, n.b), contestant(77, n.a), contestant(5001, n.a))
	n.age(0)
	if changes := n.loop.planner.Prepare().Changes; len(changes) != 3 {
		t.Errorf("%d Services are compiled for a change to 3", len(changes))
	}
	n.mustSync(t)
	n.want(address, "b")
}
