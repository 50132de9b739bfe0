// Command demo shows nftproxy at work on the example manifests. It runs in
// throwaway namespaces, and changes nothing on the machine.
package main

import (
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/examples"
	"github.com/nftproxy/nftproxy/test/lab"
)

// The addresses in the manifests.
var (
	webTCP      = netip.MustParseAddrPort("10.96.0.80:80")
	webUDP      = netip.MustParseAddrPort("10.96.0.80:443")
	webNodePort = netip.MustParseAddrPort("192.168.0.11:30080")
	db          = netip.MustParseAddrPort("10.96.0.54:5432")
)

const connections = 90

func main() { lab.Main(func(t lab.TB) { run(t, os.Stdout) }) }

type demo struct {
	t         lab.TB
	out       io.Writer
	manifests string

	lab          *lab.Lab
	pod, outside *lab.Host
	proxy        *lab.Proxy
}

func run(t lab.TB, out io.Writer) {
	d := &demo{t: t, out: out, manifests: t.TempDir()}
	d.start()

	d.heading("Connections are spread over the endpoints")
	d.connect(d.pod, webTCP)
	d.connect(d.outside, webNodePort)

	d.heading("A Service without ready endpoints rejects at once")
	d.line("%s -> %s: %v", d.pod.Name, db, d.pod.Probe(lab.TCP, db))

	d.heading("explain says why")
	d.command("explain", "default/db")
	d.command("explain", webNodePort.String(), "--from", d.outside.IP[lab.IPv4].String())

	d.heading("An endpoint is removed, and traffic moves")
	d.removeEndpoint()
	d.connect(d.pod, webTCP)

	d.heading("Health and metrics")
	d.showHealth()
	d.showMetrics()

	d.heading("A pod crashes, and no connection fails")
	d.crashPod()

	d.heading("A node dies, and no connection fails")
	d.killNode()

	d.proxy.Stop()
	d.heading("Done. The namespaces go, and the machine is as it was.")
}

func (d *demo) start() {
	d.heading("nftproxy starts on examples/, in throwaway network namespaces")
	d.lab = lab.New(d.t)
	node := d.lab.AddNode("node1")
	for _, name := range []string{"web-a", "web-b", "web-c"} {
		d.line("pod %s is at %s", name, node.AddPod(name).IP[lab.IPv4])
	}
	d.pod, d.outside = node.AddPod("client-pod").Host, d.lab.AddClient("outside", node)

	d.check(os.CopyFS(d.manifests, examples.Manifests))
	lab.NFTProxy.Path(d.t) // a build is no part of the start-up time
	started := time.Now()
	d.proxy = node.StartProxy(lab.NFTProxy, "--from-files="+d.manifests, "--proxy-mode=nftables", "--cluster-cidr=10.244.0.0/16")
	d.line("ready after %v", since(started))
}

// connect makes many connections, and shows who answered.
func (d *demo) connect(from *lab.Host, to netip.AddrPort) {
	d.line("%s (%s) -> %s, %d times:", from.Name, from.IP[lab.IPv4], to, connections)
	counts := map[string]int{}
	for range connections {
		o := from.Send(lab.Probe{To: to, Timeout: lab.Patience})
		d.check(o.Want(lab.Answered))
		counts[fmt.Sprintf("%s, which saw %s", o.Pod, o.Source)]++
	}
	for _, answer := range slices.Sorted(maps.Keys(counts)) {
		d.line("  %s  %2d %s", answer, counts[answer], strings.Repeat("#", counts[answer]))
	}
}

// removeEndpoint takes a pod from under a UDP flow, which then has to move.
func (d *demo) removeEndpoint() {
	flow := d.pod.DialUDP(webUDP)
	first := flow.Ask()
	d.check(first.Want(lab.Answered))
	d.line("a UDP flow to %s is %v", webUDP, first)

	path, draft := filepath.Join(d.manifests, "web.yaml"), filepath.Join(d.t.TempDir(), "draft")
	manifest, err := os.ReadFile(path)
	d.check(err)
	lines := slices.DeleteFunc(slices.Collect(strings.Lines(string(manifest))), func(line string) bool { return strings.Contains(line, first.Pod) })
	d.check(os.WriteFile(draft, []byte(strings.Join(lines, "")), 0o644))
	d.line("deleting %s from web.yaml", first.Pod)
	edited := time.Now()
	d.check(os.Rename(draft, path))

	// The time of the pod's last answer, once chance cannot explain its silence.
	last := since(edited)
	for misses := 0; misses < connections; misses++ {
		o := d.pod.Send(lab.Probe{To: webTCP, Timeout: lab.Patience})
		d.check(o.Want(lab.Answered))
		if o.Pod == first.Pod {
			misses, last = 0, since(edited)
			if last > lab.Patience {
				d.t.Fatalf("%s still answers after %v", o.Pod, last)
			}
		}
	}
	d.line("new connections stopped reaching it after %v, and none failed", last)

	var next lab.Outcome
	lab.Eventually(d.t, "the flow to move", func() error {
		next = flow.Ask()
		if next.Pod == first.Pod {
			return fmt.Errorf("still %v", next)
		}
		return next.Want(lab.Answered)
	})
	d.line("after %v, the same UDP flow is %v", since(edited), next)
}

// command runs nftproxy on the node, as kubectl exec would.
func (d *demo) command(args ...string) {
	d.line("$ nftproxy %s", strings.Join(args, " "))
	const badNews = 2 // the exit status of an answer such as FAILING
	cmd := d.proxy.Node.NS.Command(lab.NFTProxy.Path(d.t), args...)
	output, err := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != badNews {
		d.check(err)
	}
	for line := range strings.Lines(string(output)) {
		fmt.Fprint(d.out, "    ", line)
	}
}

func (d *demo) showHealth() {
	resp, err := d.proxy.Node.Get(lab.HealthURL + "/healthz")
	d.check(err)
	d.line("/healthz: %d %s", resp.Status, strings.TrimSpace(resp.Body))
}

func (d *demo) showMetrics() {
	const syncs = "kubeproxy_sync_proxy_rules_duration_seconds"
	for _, name := range []string{"nftproxy_services", "nftproxy_endpoints", "nftproxy_elements_written_total"} {
		d.line("%s %v", name, d.proxy.Metric(name))
	}
	const family = `ip_family="IPv4"`
	for _, name := range []string{syncs + "_count", syncs + "_sum"} {
		d.line("%s{%s} %.3g", name, family, d.proxy.Metric(name, family))
	}
}

func (d *demo) heading(text string) { fmt.Fprintf(d.out, "\n%s\n", text) }

func (d *demo) line(format string, args ...any) { fmt.Fprintf(d.out, "  "+format+"\n", args...) }

func (d *demo) check(err error) {
	if err != nil {
		d.t.Helper()
		d.t.Fatalf("demo: %v", err)
	}
}

func since(t time.Time) time.Duration { return time.Since(t).Round(100 * time.Microsecond) }
