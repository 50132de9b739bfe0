package faults

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestOnlyOneServiceOfASharedAddressIsRestricted(t *testing.T) {
	r := newRig(t)
	closed, open := service(1, r.a), service(2, r.b)
	closed.SourceRanges = r.outside.IP.Prefixes().Strings()
	open.LoadBalancerIP, open.Ports = closed.LoadBalancerIP, []lab.Port{{Port: port + 1}}
	r.apply(closed, open)
	r.start()

	r.wantPod(r.outside, both(closed.LoadBalancerIP, port), "a")
	r.wantNoPod(r.client, both(closed.LoadBalancerIP, port))
	r.wantPod(r.client, both(closed.LoadBalancerIP, port+1), "b")
}

func TestAContestedAddressHasOneOwnerInAnyOrder(t *testing.T) {
	t.Parallel()
	day := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	for name, c := range map[string]struct {
		winner, loser int
		lead          time.Duration
	}{
		"the older":       {winner: 2, loser: 1, lead: time.Second},
		"the first named": {winner: 1, loser: 2},
	} {
		for _, winnerFirst := range []bool{true, false} {
			t.Run(fmt.Sprint(name, ", seen first: ", winnerFirst), func(t *testing.T) {
				r := newRig(t)
				winner, loser := service(c.winner, r.a), service(c.loser, r.b)
				loser.ExternalIP = winner.ExternalIP
				arrivals := [][]lab.Object{createdAt(day, winner), createdAt(day.Add(c.lead), loser)}
				if !winnerFirst {
					slices.Reverse(arrivals)
				}
				r.start()
				for i, objects := range arrivals {
					r.store.Apply(objects...)
					r.awaitMetric(float64(i+1), "nftproxy_services")
				}
				contested := both(winner.ExternalIP, port)
				r.wantPod(r.outside, contested, "a")
				r.wantPod(r.outside, both(loser.LoadBalancerIP, port), "b")
				r.awaitProblem(loser, "AddressContested")

				r.proxy.Restart()
				r.wantPod(r.outside, contested, "a")
			})
		}
	}
}

func createdAt(at time.Time, s lab.Service) []lab.Object {
	object := s.Object()
	object.CreationTimestamp = metav1.NewTime(at)
	return append(s.Slices(), object)
}

func TestAnExternalIPCannotCaptureTheNodesOwnTraffic(t *testing.T) {
	r := newRig(t)
	linkLocal := netip.MustParseAddr("169.254.20.10")
	own := append(both(lab.Loopback, port), netip.AddrPortFrom(linkLocal, port))
	r.node.AddAddr(linkLocal)
	r.node.Serve("node", own...)

	s := service(1, r.a)
	object, multicast := s.Object(), []string{"224.0.0.251", "ff02::fb"}
	object.Spec.ExternalIPs = slices.Concat(object.Spec.ExternalIPs, lab.Loopback.Strings(), multicast, []string{linkLocal.String()})
	r.store.Apply(append(s.Slices(), object)...)
	r.start()

	r.wantPod(r.node.Host, own, "node")
	r.wantPod(r.node.Host, r.frontends(s), "a")
	r.awaitProblem(s, plan.ReasonUnusableAddress)
	for _, addr := range multicast {
		r.must(r.node.Ruleset().Matching(addr).Want(nil))
	}
}

// oversize returns the objects of s, past one limit. Its endpoints are pod b.
var oversize = map[int]func(s lab.Service) []lab.Object{
	plan.MaxEndpoints: func(s lab.Service) []lab.Object {
		s.Endpoints = append(s.Endpoints, ipv4Only(absentEndpoints(plan.MaxEndpoints))...)
		return s.Objects()
	},
	plan.MaxTargets: func(s lab.Service) []lab.Object {
		s.Ports, s.Endpoints = append(s.Ports, manyPorts(1000)[1:]...), append(s.Endpoints, ipv4Only(absentEndpoints(plan.MaxTargets/1000))...)
		return s.Objects()
	},
	plan.MaxAddresses: func(s lab.Service) []lab.Object { return withExternalIPs(s, plan.MaxAddresses) },
	plan.MaxFrontends: func(s lab.Service) []lab.Object {
		s.Ports = append(s.Ports, manyPorts(100)[1:]...)
		return withExternalIPs(s, plan.MaxFrontends/100)
	},
}

func ipv4Only(endpoints []lab.Endpoint) []lab.Endpoint {
	for i := range endpoints {
		endpoints[i].IP = endpoints[i].IP.Only(lab.IPv4)
	}
	return endpoints
}

func manyPorts(n int) (ports []lab.Port) {
	for i := range n {
		ports = append(ports, lab.Port{Name: fmt.Sprint("port-", i), Port: uint16(port + i)})
	}
	return ports
}

func withExternalIPs(s lab.Service, n int) []lab.Object {
	object := s.Object()
	for i := range n {
		object.Spec.ExternalIPs = append(object.Spec.ExternalIPs, lab.ExternalIP(1000 + i)[lab.IPv4].String())
	}
	return append(s.Slices(), object)
}

func TestAServicePastALimitFailsAlone(t *testing.T) {
	t.Parallel()
	for limit, pastLimit := range oversize {
		t.Run(fmt.Sprint(limit), func(t *testing.T) {
			r := newRig(t)
			large, other := service(1, r.a), service(2, r.a)
			r.apply(large, other)
			r.start()

			large.Endpoints, other.Endpoints = lab.Endpoints(r.b), lab.Endpoints(r.b)
			r.store.Apply(append(pastLimit(large), other.Objects()...)...)
			r.awaitProblem(large, "OverLimit")
			r.wantLoggedOnce(fmt.Sprintf("the limit is %d; its last good rules keep serving", limit))
			r.wantPod(r.outside, r.frontends(large), "a")
			r.wantPod(r.outside, r.frontends(other), "b")
			r.must(r.health(ok, ok, ok))

			r.apply(large)
			r.awaitPod(r.outside, r.frontends(large), "b")
			r.awaitMetric(0, problems)
		})
	}
}

// An API server refuses such names, but manifests can hold them.
func TestOddNamesStayText(t *testing.T) {
	r := newRig(t)
	names := []string{
		`quote" } flush ruleset; # \`, "line\nE0101 forged", "<b>&amp;%s%d$x@y", "snow-\u2603\u202e\x1b[2J", "nul\x00tail", "service-a/b", strings.Repeat("long", 500),
	}
	var services []lab.Service
	for i, name := range names {
		s := service(i+1, r.a)
		s.Namespace, s.Name, s.Ports[0].Name = name, name, name
		s.AffinitySeconds, s.ExternalLocal, s.HealthCheckNodePort = 600, true, uint16(31000+i)
		s.Annotations = map[string]string{model.MetricsAnnotation: "true", model.BalanceAnnotation: name}
		services = append(services, s)
	}
	r.apply(services...)
	r.start()

	escaper := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	for _, s := range services {
		r.wantPod(r.outside, r.frontends(s), "a")
		label := `service="` + escaper.Replace(s.Name) + `"`
		r.awaitMetric(float64(len(r.frontends(s))), "nftproxy_service_connections_total", label, `outcome="forwarded"`)
		r.awaitMetric(1, problems, label, `reason="InvalidAnnotation"`)

		answer, err := r.outside.Get(fmt.Sprint("http://", r.node.IP.At(lab.IPv4, s.HealthCheckNodePort)))
		r.must(err)
		var body struct {
			Service struct{ Namespace, Name string }
		}
		r.must(json.Unmarshal([]byte(answer.Body), &body))
		if body.Service.Namespace != s.Namespace || body.Service.Name != s.Name {
			t.Errorf("the health check names %q, want %q", body.Service, s.Name)
		}
	}

	// klog indents the lines of a value that has several.
	wellFormed := regexp.MustCompile(`^([IW]\d{4} \d\d:|\t| >)[^\x00\x1b]*$`)
	for line := range strings.Lines(r.proxy.Log()) {
		if !wellFormed.MatchString(line) {
			t.Errorf("the log has the line %.300q", line)
		}
	}
	saved, want := r.nft("list ruleset"), r.node.Ruleset()
	r.proxy.Kill()
	r.nft("flush ruleset\n" + saved)
	r.proxy.Relaunch()
	r.proxy.AwaitReady()
	r.awaitRuleset(want)
}

func TestAHealthCheckPortIsBoundOnceItIsFree(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	s.ExternalLocal, s.HealthCheckNodePort = true, 31000
	var squatter net.Listener
	r.must(r.node.NS.Do(func() (err error) {
		squatter, err = net.Listen("tcp", fmt.Sprint(":", s.HealthCheckNodePort))
		return err
	}))
	r.apply(s)
	r.start(nftablesMode)
	r.proxy.AwaitLog("FailedToStartServiceHealthcheck")
	r.wantPod(r.outside, r.frontends(s), "a")

	r.must(squatter.Close())
	for _, to := range both(r.node.IP, s.HealthCheckNodePort) {
		lab.Eventually(t, "the health check", func() error { return r.outside.WantStatus("http://"+to.String(), ok) })
	}
}

func TestOnlyNewChangesCountAsProgrammingLatency(t *testing.T) {
	r := newRig(t)
	s := service(1, r.a)
	changeAt := func(at time.Time, slices ...lab.Object) {
		for _, slice := range slices {
			slice.SetAnnotations(map[string]string{v1.EndpointsLastChangeTriggerTime: at.Format(time.RFC3339Nano)})
		}
		r.store.Apply(slices...)
	}
	r.apply(s)
	changeAt(time.Now().Add(-24*time.Hour), s.Slices()...)
	r.start()
	r.proxy.Restart()

	s.Endpoints = lab.Endpoints(r.b)
	changed := time.Now()
	changeAt(changed, s.Slice(lab.IPv4))
	const latency = "kubeproxy_network_programming_duration_seconds"
	r.awaitMetricAbove(0, latency+"_count")
	if m := r.proxy.Metrics(); m.Sum(latency+"_count") != 1 || m.Sum(latency+"_sum") > time.Since(changed).Seconds() {
		t.Errorf("%v samples that add up to %v s, want the one change", m.Sum(latency+"_count"), m.Sum(latency+"_sum"))
	}
}
