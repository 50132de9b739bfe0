package traffic

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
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
	r := lab.NewRig(t)
	closed, open := lab.NewService(1, r.A), lab.NewService(2, r.B)
	closed.SourceRanges = r.Outside.IP.Prefixes().Strings()
	open.LoadBalancerIP, open.Ports = closed.LoadBalancerIP, []lab.Port{{Port: lab.ServicePort + 1}}
	r.Apply(closed, open)
	r.Start()

	r.WantPod(r.Outside, closed.LoadBalancerIP.Both(lab.ServicePort), "a")
	r.WantNoPod(r.Client, closed.LoadBalancerIP.Both(lab.ServicePort))
	r.WantPod(r.Client, closed.LoadBalancerIP.Both(lab.ServicePort+1), "b")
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
				r := lab.NewRig(t)
				winner, loser := lab.NewService(c.winner, r.A), lab.NewService(c.loser, r.B)
				loser.ExternalIP = winner.ExternalIP
				arrivals := [][]lab.Object{createdAt(day, winner), createdAt(day.Add(c.lead), loser)}
				if !winnerFirst {
					slices.Reverse(arrivals)
				}
				r.Start()
				for i, objects := range arrivals {
					r.Store.Apply(objects...)
					r.AwaitMetric(float64(i+1), "nftproxy_services")
				}
				contested := winner.ExternalIP.Both(lab.ServicePort)
				r.WantPod(r.Outside, contested, "a")
				r.WantPod(r.Outside, loser.LoadBalancerIP.Both(lab.ServicePort), "b")
				r.AwaitProblem(loser, "AddressContested")

				r.Proxy.Restart()
				r.WantPod(r.Outside, contested, "a")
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
	r := lab.NewRig(t)
	linkLocal := netip.MustParseAddr("169.254.20.10")
	own := append(lab.Loopback.Both(lab.ServicePort), netip.AddrPortFrom(linkLocal, lab.ServicePort))
	r.Node.AddAddr(linkLocal)
	r.Node.Serve("node", own...)

	s := lab.NewService(1, r.A)
	object, multicast := s.Object(), []string{"224.0.0.251", "ff02::fb"}
	object.Spec.ExternalIPs = slices.Concat(object.Spec.ExternalIPs, lab.Loopback.Strings(), multicast, []string{linkLocal.String()})
	r.Store.Apply(append(s.Slices(), object)...)
	r.Start()

	r.WantPod(r.Node.Host, own, "node")
	r.WantPod(r.Node.Host, r.Frontends(s), "a")
	r.AwaitProblem(s, plan.ReasonUnusableAddress)
	for _, addr := range multicast {
		r.Must(r.Node.Ruleset().Matching(addr).Want(nil))
	}
}

// oversize returns the objects of s, past one limit, by what is then left of it.
var oversize = map[string]func(s lab.Service) []lab.Object{
	"only the first 1001 are served": func(s lab.Service) []lab.Object { return withExternalIPs(s, plan.MaxAddresses) },
	"only the first 490 are served": func(s lab.Service) []lab.Object {
		s.Ports = append(s.Ports, lab.ManyPorts(100)[1:]...)
		return withExternalIPs(s, plan.MaxFrontends/100)
	},
}

func withExternalIPs(s lab.Service, n int) []lab.Object {
	object := s.Object()
	for i := range n {
		object.Spec.ExternalIPs = append(object.Spec.ExternalIPs, lab.ExternalIP(1000 + i)[lab.IPv4].String())
	}
	return append(s.Slices(), object)
}

func TestAServicePastALimitFollowsItsEndpoints(t *testing.T) {
	t.Parallel()
	for limit, pastLimit := range oversize {
		t.Run(limit, func(t *testing.T) {
			r := lab.NewRig(t)
			large, other := lab.NewService(1, r.A), lab.NewService(2, r.A)
			r.Apply(large, other)
			r.Start()

			large.Endpoints, other.Endpoints = lab.Endpoints(r.B), lab.Endpoints(r.B)
			r.Store.Apply(append(pastLimit(large), other.Objects()...)...)
			r.AwaitProblem(large, "OverLimit")
			r.WantLoggedOnce(limit)
			r.WantPod(r.Outside, r.Frontends(large), "b")
			r.WantPod(r.Outside, r.Frontends(other), "b")
			r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))

			r.Apply(large)
			r.AwaitPod(r.Outside, r.Frontends(large), "b")
			r.AwaitMetric(0, lab.ProblemsMetric)
		})
	}
}

// An API server refuses such names, but manifests can hold them.
func TestOddNamesStayText(t *testing.T) {
	r := lab.NewRig(t)
	names := []string{
		`quote" } flush ruleset; # \`, "line\nE0101 forged", "<b>&amp;%s%d$x@y", "snow-\u2603\u202e\x1b[2J", "nul\x00tail", "service-a/b", strings.Repeat("long", 500),
	}
	var services []lab.Service
	for i, name := range names {
		s := lab.NewService(i+1, r.A)
		s.Namespace, s.Name, s.Ports[0].Name = name, name, name
		s.AffinitySeconds, s.ExternalLocal, s.HealthCheckNodePort = 600, true, uint16(31000+i)
		s.Annotations = map[string]string{model.MetricsAnnotation: "true", model.BalanceAnnotation: name}
		services = append(services, s)
	}
	r.Apply(services...)
	r.Start()

	escaper := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	for _, s := range services {
		r.WantPod(r.Outside, r.Frontends(s), "a")
		label := `service="` + escaper.Replace(s.Name) + `"`
		r.AwaitMetric(float64(len(r.Frontends(s))), "nftproxy_service_connections_total", label, `outcome="forwarded"`)
		r.AwaitMetric(1, lab.ProblemsMetric, label, `reason="InvalidAnnotation"`)

		answer, err := r.Outside.Get(fmt.Sprint("http://", r.Node.IP.At(lab.IPv4, s.HealthCheckNodePort)))
		r.Must(err)
		var body struct {
			Service struct{ Namespace, Name string }
		}
		r.Must(json.Unmarshal([]byte(answer.Body), &body))
		if body.Service.Namespace != s.Namespace || body.Service.Name != s.Name {
			t.Errorf("the health check names %q, want %q", body.Service, s.Name)
		}
	}

	// klog indents the lines of a value that has several.
	wellFormed := regexp.MustCompile(`^([IW]\d{4} \d\d:|\t| >)[^\x00\x1b]*$`)
	for line := range strings.Lines(r.Proxy.Log()) {
		if !wellFormed.MatchString(line) {
			t.Errorf("the log has the line %.300q", line)
		}
	}
	saved, want := r.Node.NFT("list ruleset"), r.Node.Ruleset()
	r.Proxy.Kill()
	r.Node.NFT("flush ruleset\n" + saved)
	r.Proxy.Relaunch()
	r.Proxy.AwaitReady()
	r.AwaitRuleset(want)
}

func TestAHealthCheckPortIsBoundOnceItIsFree(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	s.ExternalLocal, s.HealthCheckNodePort = true, 31000
	var squatter net.Listener
	r.Must(r.Node.NS.Do(func() (err error) {
		squatter, err = net.Listen("tcp", fmt.Sprint(":", s.HealthCheckNodePort))
		return err
	}))
	r.Apply(s)
	r.Start(lab.NFTablesMode)
	r.Proxy.AwaitLog("FailedToStartServiceHealthcheck")
	r.WantPod(r.Outside, r.Frontends(s), "a")

	r.Must(squatter.Close())
	for _, to := range r.Node.IP.Both(s.HealthCheckNodePort) {
		lab.Eventually(t, "the health check", func() error { return r.Outside.WantStatus("http://"+to.String(), http.StatusOK) })
	}
}

func TestOnlyNewChangesCountAsProgrammingLatency(t *testing.T) {
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	changeAt := func(at time.Time, slices ...lab.Object) {
		for _, slice := range slices {
			slice.SetAnnotations(map[string]string{v1.EndpointsLastChangeTriggerTime: at.Format(time.RFC3339Nano)})
		}
		r.Store.Apply(slices...)
	}
	r.Apply(s)
	changeAt(time.Now().Add(-24*time.Hour), s.Slices()...)
	r.Start()
	r.Proxy.Restart()

	s.Endpoints = lab.Endpoints(r.B)
	changed := time.Now()
	changeAt(changed, s.Slice(lab.IPv4))
	const latency = "kubeproxy_network_programming_duration_seconds"
	r.AwaitMetricAbove(0, latency+"_count")
	if m := r.Proxy.Metrics(); m.Sum(latency+"_count") != 1 || m.Sum(latency+"_sum") > time.Since(changed).Seconds() {
		t.Errorf("%v samples that add up to %v s, want the one change", m.Sum(latency+"_count"), m.Sum(latency+"_sum"))
	}
}
