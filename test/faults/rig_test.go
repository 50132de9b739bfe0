package faults

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

const (
	port         = 80
	nftablesMode = "--proxy-mode=nftables"

	repairs   = "nftproxy_repairs_total"
	fullSyncs = "kubeproxy_sync_full_proxy_rules_duration_seconds_count"
	problems  = "nftproxy_service_problems"
)

// rig is one node with the endpoints a and b, a client pod and an outside client.
type rig struct {
	*testing.T
	lab             *lab.Lab
	node            *lab.Node
	a, b            *lab.Pod
	client, outside *lab.Host
	store           lab.Store
	proxy           *lab.Proxy
}

// newRig returns a rig that reads files, and runs beside other tests.
func newRig(t *testing.T) *rig {
	t.Parallel()
	r := newNetwork(t)
	r.store = lab.NewFiles(t, r.node.Object(), lab.ServiceCIDRObject())
	return r
}

func newNetwork(t *testing.T) *rig {
	r := &rig{T: t, lab: lab.New(t)}
	r.node = r.lab.AddNode("node1")
	r.node.Run(lab.Tool(t, "conntrack"), "--count")                // has the kernel load its module
	r.node.Sysctl("net.netfilter.nf_conntrack_udp_timeout", "600") // a flow that goes was deleted
	r.a, r.b, r.client = r.node.AddPod("a"), r.node.AddPod("b"), r.node.AddPod("client").Host
	r.outside = r.lab.AddClient("outside", r.node)
	return r
}

// service returns the nth Service, which has every kind of address and protocol.
func service(n int, pods ...*lab.Pod) lab.Service {
	s := lab.Service{
		Name:      fmt.Sprint("service-", n),
		ClusterIP: lab.ClusterIP(n), ExternalIP: lab.ExternalIP(n), LoadBalancerIP: lab.LoadBalancerIP(n),
		Endpoints: lab.Endpoints(pods...),
	}
	for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP, lab.SCTP} {
		s.Ports = append(s.Ports, lab.Port{Name: strings.ToLower(string(protocol)), Protocol: protocol, Port: port, NodePort: nodePort(n)})
	}
	return s
}

func nodePort(n int) uint16 { return uint16(30000 + n) }

// both returns a port on the addresses of both families.
func both(ips lab.IPs, port uint16) []netip.AddrPort {
	return []netip.AddrPort{ips.At(lab.IPv4, port), ips.At(lab.IPv6, port)}
}

// frontends returns every address of a Service that service made.
func (r *rig) frontends(s lab.Service) []netip.AddrPort {
	return slices.Concat(both(s.ClusterIP, port), both(s.ExternalIP, port), both(s.LoadBalancerIP, port), both(r.node.IP, s.Ports[0].NodePort))
}

func objectsOf(services ...lab.Service) (objects []lab.Object) {
	for _, s := range services {
		objects = append(objects, s.Objects()...)
	}
	return objects
}

func (r *rig) apply(services ...lab.Service) {
	r.Helper()
	r.store.Apply(objectsOf(services...)...)
}

func (r *rig) args(flags ...string) []string {
	return append([]string{r.store.Flag(), "--cluster-cidr=" + lab.ClusterCIDR.String()}, flags...)
}

// start runs the proxy, in iptables mode unless a flag says otherwise.
func (r *rig) start(flags ...string) {
	r.Helper()
	r.proxy = r.node.StartProxy(lab.NFTProxy, r.args(flags...)...)
}

// startUnder is start, through a command that changes the proxy's surroundings.
func (r *rig) startUnder(wrapper []string, flags ...string) {
	r.Helper()
	args := slices.Concat(wrapper[1:], []string{lab.NFTProxy.Path(r), "--hostname-override=" + r.node.Name, "--conntrack-max-per-core=0"}, r.args(flags...))
	r.proxy = &lab.Proxy{Process: r.node.Start("nftproxy", exec.Command(wrapper[0], args...)), Program: lab.NFTProxy, Node: r.node}
	r.proxy.AwaitReady()
}

// frozen calls f while the proxy cannot react.
func (r *rig) frozen(f func()) {
	r.Helper()
	r.proxy.Signal(syscall.SIGSTOP)
	lab.Eventually(r, "the proxy to stop", func() error {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.proxy.Pid()))
		if err == nil && !strings.Contains(string(status), "State:\tT") {
			return fmt.Errorf("its status is\n%s", status)
		}
		return err
	})
	f()
	r.proxy.Signal(syscall.SIGCONT)
}

// nft runs a script on the node.
func (r *rig) nft(script string) string {
	r.Helper()
	return r.node.Run(lab.Tool(r, "nft"), "-f", r.file("script.nft", script))
}

func (r *rig) file(name, content string) string {
	r.Helper()
	path := r.TempDir() + "/" + name
	r.must(os.WriteFile(path, []byte(content), 0o600))
	return path
}

// trackConnections stands in for a CNI plugin, whose rules keep conntrack and
// NAT working while ours are away.
func (r *rig) trackConnections() { r.nft(cniTable) }

const cniTable = `table inet cni {
	chain forward { type filter hook forward priority 10; ct state invalid counter; }
	chain postrouting { type nat hook postrouting priority 110; }
}
`

func (r *rig) must(err error) {
	if err != nil {
		r.Helper()
		r.Fatal(err)
	}
}

// connect waits as long as it takes, so only a connection that is lost fails.
func connect(from *lab.Host, protocol lab.Protocol, to netip.AddrPort) lab.Outcome {
	return from.Send(lab.Probe{Protocol: protocol, To: to, Timeout: lab.Patience})
}

// wantPod expects the next connection to each address to reach a pod.
func (r *rig) wantPod(from *lab.Host, addrs []netip.AddrPort, names ...string) {
	r.Helper()
	for _, to := range addrs {
		if err := connect(from, lab.TCP, to).WantPod(names...); err != nil {
			r.Fatalf("from %s to %s: %v", from.Name, to, err)
		}
	}
}

func (r *rig) awaitPod(from *lab.Host, addrs []netip.AddrPort, names ...string) {
	r.Helper()
	for _, to := range addrs {
		from.AwaitPod(lab.TCP, to, names...)
	}
}

// wantNoPod expects that a connection to each address is not answered.
func (r *rig) wantNoPod(from *lab.Host, addrs []netip.AddrPort) {
	r.Helper()
	for _, to := range addrs {
		if o := from.Send(lab.Probe{To: to, Timeout: lab.DefaultTimeout / 4}); o.Verdict == lab.Answered {
			r.Fatalf("from %s to %s: %v, want no answer", from.Name, to, o)
		}
	}
}

func (r *rig) awaitMetric(want float64, name string, labels ...string) {
	r.Helper()
	lab.Eventually(r, fmt.Sprint(name, labels), func() error {
		if got := r.proxy.Metrics().Sum(name, labels...); got != want {
			return fmt.Errorf("%v, want %v", got, want)
		}
		return nil
	})
}

func (r *rig) awaitMetricAbove(floor float64, name string, labels ...string) {
	r.Helper()
	lab.Eventually(r, fmt.Sprint(name, labels), func() error {
		if got := r.proxy.Metrics().Sum(name, labels...); got <= floor {
			return fmt.Errorf("%v, want more than %v", got, floor)
		}
		return nil
	})
}

func (r *rig) awaitProblem(s lab.Service, reason string) {
	r.Helper()
	r.awaitMetric(1, problems, `service="`+s.Name+`"`, `reason="`+reason+`"`)
}

func (r *rig) awaitRuleset(want lab.Ruleset) {
	r.Helper()
	lab.Eventually(r, "the ruleset", func() error { return r.node.Ruleset().Want(want) })
}

// health expects the status of /livez, /readyz and /healthz.
func (r *rig) health(livez, readyz, healthz int) error {
	for path, status := range map[string]int{"/livez": livez, "/readyz": readyz, "/healthz": healthz} {
		if err := r.node.WantStatus(lab.HealthURL+path, status); err != nil {
			return err
		}
	}
	return nil
}

const ok, unavailable = http.StatusOK, http.StatusServiceUnavailable

// wantQuietLog expects that the proxy has logged no error.
func (r *rig) wantQuietLog() {
	r.Helper()
	for line := range strings.Lines(r.proxy.Log()) {
		if strings.HasPrefix(line, "E") {
			r.Errorf("the proxy logged %s", line)
		}
	}
}

func (r *rig) wantLoggedOnce(text string) {
	r.Helper()
	r.proxy.AwaitLog(text)
	if n := strings.Count(r.proxy.Log(), text); n != 1 {
		r.Errorf("%q was logged %d times, want once", text, n)
	}
}
