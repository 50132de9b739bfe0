package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Connect waits as long as it takes, so only a connection that is lost fails.
func (h *Host) Connect(protocol Protocol, to netip.AddrPort) Outcome {
	return h.Send(Probe{Protocol: protocol, To: to, Timeout: Patience})
}

// WantPod expects the next TCP connection to each address to reach one of the named pods.
func (r *Rig) WantPod(from *Host, addrs []netip.AddrPort, names ...string) {
	r.Helper()
	for _, to := range addrs {
		if err := from.Connect(TCP, to).WantPod(names...); err != nil {
			r.Fatalf("from %s to %s: %v", from.Name, to, err)
		}
	}
}

// AwaitPod waits until TCP connections to each address reach one of the named pods.
func (r *Rig) AwaitPod(from *Host, addrs []netip.AddrPort, names ...string) {
	r.Helper()
	for _, to := range addrs {
		from.AwaitPod(TCP, to, names...)
	}
}

// AwaitVerdict waits until TCP connections to each address get the verdict v.
func (r *Rig) AwaitVerdict(from *Host, addrs []netip.AddrPort, v Verdict) {
	r.Helper()
	for _, to := range addrs {
		from.AwaitVerdict(TCP, to, v)
	}
}

// AwaitRejection waits until the rig's Proxy turns away TCP connections to each address.
func (r *Rig) AwaitRejection(from *Host, addrs []netip.AddrPort) {
	r.Helper()
	r.AwaitVerdict(from, addrs, r.Proxy.Program.Rejection(TCP))
}

// WantNoPod expects that a TCP connection to each address is not answered.
func (r *Rig) WantNoPod(from *Host, addrs []netip.AddrPort) {
	r.Helper()
	for _, to := range addrs {
		if o := from.Send(Probe{To: to, Timeout: DefaultTimeout / 4}); o.Verdict == Answered {
			r.Fatalf("from %s to %s: %v, want no answer", from.Name, to, o)
		}
	}
}

// WantSticky expects many connections to reach one pod, and returns its name.
func (r *Rig) WantSticky(from *Host, to netip.AddrPort) string {
	r.Helper()
	first := from.Connect(TCP, to)
	for range 30 {
		if err := from.Connect(TCP, to).WantPod(first.Pod); err != nil {
			r.Fatalf("affinity at %s: %v", to, err)
		}
	}
	return first.Pod
}

// Choice is what session affinity is kept by.
type Choice struct {
	From     string
	Protocol Protocol
	To       netip.AddrPort
}

// Choices maps each client to its pod.
type Choices map[Choice]string

// Choices connects to the load balancer addresses of each [NewService] in so many ways that chance cannot
// pass for affinity.
func (r *Rig) Choices(services ...Service) Choices {
	r.Helper()
	pods := Choices{}
	for _, s := range services {
		for _, from := range []*Host{r.Client, r.Outside, r.Node.Host} {
			for _, p := range s.Ports {
				for _, to := range s.LoadBalancerIP.Both(ServicePort) {
					o := from.Connect(p.Protocol, to)
					r.Must(o.Want(Answered))
					pods[Choice{from.Name, p.Protocol, to}] = o.Pod
				}
			}
		}
	}
	return pods
}

// WantChoices expects that no client of the Services has moved.
func (r *Rig) WantChoices(when string, want Choices, services ...Service) {
	r.Helper()
	for choice, pod := range r.Choices(services...) {
		if pod != want[choice] {
			r.Errorf("%s, %v moved from %q to %q", when, choice, want[choice], pod)
		}
	}
}

var (
	poolIDElement = regexp.MustCompile(`(\S+) \. \w+ \. \d+ : (\w+:\w+)`)
	clientRecord  = regexp.MustCompile(`\. (\w+:\w+) timeout 1d(?: expires (\w+))? : `)
)

// AffinityRecords returns the time that each of a Service's affinity records has left.
func (r *Rig) AffinityRecords(s Service) (left []time.Duration) {
	r.Helper()
	listing, ids := r.Node.NFT("list ruleset"), map[string]bool{}
	for _, m := range poolIDElement.FindAllStringSubmatch(listing, -1) {
		ids[m[2]] = ids[m[2]] || slices.Contains(s.ClusterIP.Strings(), m[1])
	}
	for _, m := range clientRecord.FindAllStringSubmatch(listing, -1) {
		if d, err := time.ParseDuration(m[2]); ids[m[1]] && err == nil {
			left = append(left, d)
		}
	}
	return left
}

// AwaitAffinityTimeout makes the connections of [Rig.Choices] until a Service has
// affinity records, and all of them have most of its timeout left.
func (r *Rig) AwaitAffinityTimeout(s Service) {
	r.Helper()
	timeout := time.Duration(s.AffinitySeconds) * time.Second
	Eventually(r, "the new timeout", func() error {
		r.Choices(s)
		left := r.AffinityRecords(s)
		if len(left) == 0 || slices.Max(left) > timeout || slices.Min(left) < timeout*2/3 {
			return fmt.Errorf("the records have %v left, of %v", left, timeout)
		}
		return nil
	})
}

// AwaitMetric waits until the sum of a metric's series is want.
func (r *Rig) AwaitMetric(want float64, name string, labels ...string) {
	r.Helper()
	Eventually(r, fmt.Sprint(name, labels), func() error {
		if got := r.Proxy.Metrics().Sum(name, labels...); got != want {
			return fmt.Errorf("%v, want %v", got, want)
		}
		return nil
	})
}

// AwaitMetricAbove waits until the sum of a metric's series is more than floor.
func (r *Rig) AwaitMetricAbove(floor float64, name string, labels ...string) {
	r.Helper()
	Eventually(r, fmt.Sprint(name, labels), func() error {
		if got := r.Proxy.Metrics().Sum(name, labels...); got <= floor {
			return fmt.Errorf("%v, want more than %v", got, floor)
		}
		return nil
	})
}

// Metrics that many tests read.
const (
	RepairsMetric   = "nftproxy_repairs_total"
	ProblemsMetric  = "nftproxy_service_problems"
	FullSyncsMetric = "kubeproxy_sync_full_proxy_rules_duration_seconds_count"
)

// AwaitKnownNodes waits until the proxy has heard n other nodes answer, and so would notice their death.
func (r *Rig) AwaitKnownNodes(n int) {
	r.Helper()
	r.AwaitMetricAbove(float64(n-1), "nftproxy_nodes_known")
}

// AwaitProblem waits until the proxy reports a problem of a Service.
func (r *Rig) AwaitProblem(s Service, reason string) {
	r.Helper()
	r.AwaitMetric(1, ProblemsMetric, `service="`+s.Name+`"`, `reason="`+reason+`"`)
}

// AwaitRuleset waits until the node has the ruleset.
func (r *Rig) AwaitRuleset(want Ruleset) {
	r.Helper()
	Eventually(r, "the ruleset", func() error { return r.Node.Ruleset().Want(want) })
}

// Health returns an error unless /livez, /readyz and /healthz answer with these statuses.
func (r *Rig) Health(livez, readyz, healthz int) error {
	return errors.Join(
		r.Node.WantStatus(HealthURL+"/livez", livez),
		r.Node.WantStatus(HealthURL+"/readyz", readyz),
		r.Node.WantStatus(HealthURL+"/healthz", healthz),
	)
}

// FirstHealthAnswer returns the first status of /healthz. It asks without pause, as a load balancer may ask
// at any moment.
func (r *Rig) FirstHealthAnswer() int {
	r.Helper()
	for deadline := time.Now().Add(Patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if response, err := r.Node.Get(HealthURL + "/healthz"); err == nil {
			return response.Status
		}
	}
	r.Fatal("no answer on the health port")
	return 0
}

// WantQuietLog expects that the proxy has logged no error.
func (r *Rig) WantQuietLog() {
	r.Helper()
	for line := range strings.Lines(r.Proxy.Log()) {
		if strings.HasPrefix(line, "E") {
			r.Errorf("the proxy logged %s", line)
		}
	}
}

// WantLoggedOnce waits until the proxy has logged text, and expects it only once.
func (r *Rig) WantLoggedOnce(text string) {
	r.Helper()
	r.Proxy.AwaitLog(text)
	if n := strings.Count(r.Proxy.Log(), text); n != 1 {
		r.Errorf("%q was logged %d times, want once", text, n)
	}
}
