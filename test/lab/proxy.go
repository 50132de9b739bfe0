package lab

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
)

// Where a proxy listens by default, as seen from its node.
const (
	HealthURL  = "http://127.0.0.1:10256"
	MetricsURL = "http://127.0.0.1:10249"
)

// keepConntrackMax stops a proxy from changing a limit that the whole machine shares.
const keepConntrackMax = "--conntrack-max-per-core=0"

// Proxy is a proxy process on a node.
type Proxy struct {
	*Process
	Program Program
	Node    *Node
	wrapper []string
	args    []string
}

// StartProxy launches a proxy and waits for its first sync.
func (n *Node) StartProxy(program Program, args ...string) *Proxy {
	n.t.Helper()
	p := n.LaunchProxy(program, args...)
	p.AwaitReady()
	return p
}

// LaunchProxy starts a proxy and returns at once. Before args it passes the
// node's name, and the flag that leaves the machine's conntrack limit alone.
func (n *Node) LaunchProxy(program Program, args ...string) *Proxy {
	n.t.Helper()
	var wrapper []string
	if program == KubeProxy && n.iptablesDir != "" {
		wrapper = []string{"env", "PATH=" + n.iptablesDir + ":" + os.Getenv("PATH")}
	}
	return n.launchProxy(wrapper, program, args)
}

func (n *Node) launchProxy(wrapper []string, program Program, args []string) *Proxy {
	n.t.Helper()
	p := &Proxy{Program: program, Node: n, wrapper: wrapper, args: n.proxyArgs(args)}
	p.Relaunch()
	return p
}

func (n *Node) proxyArgs(args []string) []string {
	return append([]string{"--hostname-override=" + n.Name, keepConntrackMax}, args...)
}

// Relaunch starts a new process with the same arguments, after Stop or Kill, and returns at once.
func (p *Proxy) Relaunch() {
	t := p.Node.t
	t.Helper()
	line := slices.Concat(p.wrapper, []string{p.Program.Path(t)}, p.args)
	cmd := exec.Command(line[0], line[1:]...)
	if p.Program != NFTProxy {
		// They ask for Linux 5.13, and the tests also run on 5.10.
		cmd.Env = append(os.Environ(), "KUBE_PROXY_NFTABLES_SKIP_KERNEL_VERSION_CHECK=1")
	}
	p.Process = p.Node.Start(string(p.Program), cmd)
}

// Restart kills the proxy, starts it again and waits for its first sync.
func (p *Proxy) Restart() {
	p.t.Helper()
	p.Kill()
	p.Relaunch()
	p.AwaitReady()
}

// AwaitReady waits for the first sync. The proxy must listen at its default addresses.
func (p *Proxy) AwaitReady() {
	p.t.Helper()
	p.Await(2*Patience, p.Ready)
}

// Ready returns nil once the first sync is in.
func (p *Proxy) Ready() error {
	if p.Program != KubeProxy {
		return p.Node.WantStatus(HealthURL+"/readyz", http.StatusOK)
	}
	// kube-proxy calls itself healthy before it has written anything.
	metrics, err := p.Node.Scrape(MetricsURL + "/metrics")
	if err != nil {
		return err
	}
	for _, f := range Families {
		if metrics.Sum("kubeproxy_sync_proxy_rules_last_timestamp_seconds", `ip_family="`+f.String()+`"`) == 0 {
			return fmt.Errorf("no %s sync yet", f)
		}
	}
	return nil
}

// Metrics scrapes the proxy.
func (p *Proxy) Metrics() Metrics {
	p.t.Helper()
	m, err := p.Node.Scrape(MetricsURL + "/metrics")
	p.Node.check(err)
	return m
}

// Metric scrapes the proxy and returns [Metrics.Sum]. The metric must exist.
func (p *Proxy) Metric(name string, labels ...string) float64 {
	p.t.Helper()
	m := p.Metrics()
	if len(m.Select(name, labels...)) == 0 {
		p.t.Fatalf("%s exports no %s%v", p.name, name, labels)
	}
	return m.Sum(name, labels...)
}
