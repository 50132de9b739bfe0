package inspect

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestTargets(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	web, headless := webService(r, 1, "web"), webService(r, 4, "headless").Object()
	twin, otherTwin := webService(r, 2, "twin"), webService(r, 3, "twin")
	otherTwin.Namespace = "other"
	headless.Spec.ClusterIP, headless.Spec.ClusterIPs = v1.ClusterIPNone, nil
	r.Store.Apply(slices.Concat(web.Objects(),
		twin.Objects(), otherTwin.Objects(), []lab.Object{headless, webService(r, 5, "gone").Slice(lab.IPv4)})...)
	r.Command("explain", "default/web").Want(1, "no nftproxy daemon", "--from-files")
	r.Start()

	for _, target := range []string{"default/web", " Default/Web ", "web", "web.default.svc.cluster.local", "10.96.1.1", "10.96.1.1:80", "10.96.1.1:80/TCP", "30001", ":30001/tcp", "192.168.0.11:30001"} {
		r.Command("explain", target).Want(0, "OK default/web", "kernel agrees")
	}
	r.Command("explain", "headless").Want(0, "IGNORED", "spec.clusterIP is None")
	r.Command("explain", "web", "--from=fd00::1").Want(badNews, "FAILING", "spec.ipFamilies has no IPv6")
	for target, want := range map[string]string{
		"default/wbe":      "no such Service NEAREST default/web",
		"prod/web":         "NEAREST default/web",
		"twin":             "2 namespaces have a Service of that name NEAREST default/twin other/twin",
		"default/gone":     "label of 1 EndpointSlice",
		"10.96.1.1:8080":   "rejected: it is the ClusterIP of default/web, whose spec.ports has no such port NEAREST default/web 10.96.1.1:80/TCP",
		"10.96.1.1:80/udp": "NEAREST default/web 10.96.1.1:80/TCP",
		"10.96.2.1:80":     "dropped: no Service has that address, which is in the ServiceCIDR 10.96.0.0/12 NEAREST default/web",
		"10.244.1.2:8080":  "untouched: it is an endpoint of",
		"30004":            "NEAREST other/twin 0.0.0.0:30003/TCP",
	} {
		r.Command("explain", target).Want(badNews, "UNKNOWN", want)
	}
	for _, target := range []string{"", "0", "70000", "10.96.1.300", "10.96.1.1:http", "10.96.0.0/12", "default/"} {
		r.Command("explain", target).Want(1, "is not namespace/name, name:port, IP:port or a NodePort")
	}
	r.Command("explain", strings.Repeat("x", 300)).Want(1, "the limit is 253")
	r.Command("explain", "web", "--from=pod").Want(1, `--from: "pod" is not an IP address`)
	r.Command("explain", "10.96.1.1:80", "--from=fd00::1").Want(1, "different IP families")
	r.Command("explain", "web", "-o", "yaml").Want(1, "use text or json")
	r.Command("explain", "web", "--cleanup").Want(1, "unknown flag")
	r.Command("explain", "web", r.Store.Flag(), "--hostname-override=nobody").Want(0, `there is no Node "nobody"`)
}

func TestLocalhostIsAsExplained(t *testing.T) {
	r := lab.NewRig(t)
	s := webService(r, 1, "web")
	s.Ports = append(s.Ports, lab.Port{Name: "dns", Protocol: lab.UDP, NodePort: 30001})
	r.Apply(s)
	r.Start()
	to := lab.Loopback.At(lab.IPv4, 30001)
	r.Node.AwaitPod(lab.TCP, to, "a")
	r.Node.AwaitPod(lab.UDP, to, "a")
	r.Command("explain", to.String()).Want(0, "OK", "UDP NodePort node forwarded").WantNo("relayed")

	r.Proxy.Stop()
	r.Start(lab.NFTablesMode, "--nodeport-addresses=primary,localhost")
	r.Node.AwaitPod(lab.TCP, to, "a")
	r.Node.AwaitVerdict(lab.UDP, to, lab.Rejected)
	r.Command("explain", to.String()).Want(0, "TCP NodePort node forwarded to http (1 endpoint), relayed",
		"UDP NodePort node rejected: only TCP is relayed")
}

func TestKernelAgreement(t *testing.T) {
	// The daemon would otherwise repair the damage before anyone could see it.
	r := lab.NewRig(t, lab.NFTablesMode, "--iptables-min-sync-period=1h", "--iptables-sync-period=2h")
	for i, name := range []string{"intact", "missing", "altered", "surplus"} {
		r.Apply(webService(r, i, name))
	}
	r.Start()
	nft := func(command string) { r.Node.Run(lab.Tool(t, "nft"), command) }
	nft("delete element ip kube-proxy frontends.1 { 10.96.1.1 . tcp . 80 }")
	// The pools of a first load are numbered in the order of their Services' names.
	nft("delete element ip kube-proxy backends.1 { a000:800 . tcp . 0 }; add element ip kube-proxy backends.1 { a000:800 . tcp . 0 : 10.244.1.3 . 8080 }")
	nft("add element ip kube-proxy backends.1 { a000:2000 . tcp . 1 : 10.244.1.3 . 8080 }; add element ip kube-proxy restricted.1 { 10.96.1.3 . tcp . 80 }")

	r.Command("explain", "intact").Want(0, "OK", "kernel agrees")
	r.Command("explain", "missing").Want(badNews, "FAILING", "changed from outside", "frontends.1 lacks 10.96.1.1 . tcp . 80")
	r.Command("explain", "altered").Want(badNews, "FAILING", "backends.1 lacks a000:800 . tcp . 0 : 10.244.1.2 . 8080")
	r.Command("explain", "surplus").Want(badNews, "FAILING", "backends.1 should not have a000:2000 . tcp . 1",
		"restricted.1 should not have")
	nft("flush chain ip kube-proxy nat-prerouting")
	r.Command("explain", "intact").Want(badNews, "FAILING", "not hooked in")

	// Nor does a change get in.
	r.Apply(webService(r, 9, "late"))
	r.AwaitCommand("pending 1 Service, the oldest for", "status")
	if s := lab.Decode[query.Status](r.Command("status", "-o", "json")); s.Pending != 1 || s.Services != 4 || !s.Ready {
		t.Errorf("status is %+v", s)
	}
	r.Command("explain", "default/late").Want(badNews, "FAILING", "it has no rules yet")
}

func TestAgreementReturnsWithTheRepair(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Apply(webService(r, 1, "web"))
	p := r.Start()
	r.Node.Run(lab.Tool(t, "nft"), "flush ruleset")
	p.AwaitLog("Repairing")
	r.AwaitCommand("kernel agrees", "explain", "web")
	r.Client.AwaitPod(lab.TCP, lab.ClusterIP(1).At(lab.IPv4, 80), "a")
	r.Command("status").Want(0, "who changed the rules").WantNo("repairs none")
}

func TestCountsAndAffinity(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	s := webService(r, 1, "web")
	s.Annotations, s.AffinitySeconds = map[string]string{model.MetricsAnnotation: "true"}, 600
	s.Endpoints, s.SourceRanges = lab.Endpoints(r.A, r.B), []string{"198.51.100.0/24"}
	r.Apply(s)
	r.Start()
	var answer lab.Outcome
	for range 3 {
		answer = r.Client.Send(lab.Probe{To: s.ClusterIP.At(lab.IPv4, 80), Timeout: lab.Patience})
	}

	client, endpoint := r.Client.IP[lab.IPv4], map[string]*lab.Pod{"a": r.A, "b": r.B}[answer.Pod].IP[lab.IPv4]
	r.Command("explain", "web", "--from", client.String()).Want(0,
		"CONNECTIONS http 3 forwarded, 0 rejected, 0 denied", fmt.Sprintf("keeps %s with %s",
			client, endpoint), "idle for 10m0s")
}

func manyEndpoints(n int) (list []lab.Endpoint) {
	for i := range n {
		ip := netip.AddrFrom4([4]byte{10, 245, byte(i >> 8), byte(i)})
		list = append(list, lab.Endpoint{IP: lab.IPs{ip}, Node: "node2", State: []lab.State{lab.Ready, lab.NotReady}[i%2]})
	}
	return list
}

func TestLargeServices(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	big, refused := webService(r, 1, "big"), webService(r, 2, "refused").Object()
	big.Endpoints = append(manyEndpoints(3000), r.A.Endpoint().In(lab.Draining))
	for _, e := range manyEndpoints(plan.MaxAddresses + 1) {
		refused.Spec.ExternalIPs = append(refused.Spec.ExternalIPs, e.IP.Strings()...)
	}
	r.Store.Apply(append(big.Objects(), refused)...)
	r.Start()

	// The one draining endpoint is not lost among the others.
	text := r.Command("explain", "big").Want(0, "(1500 endpoints)", "and 1495 more in use", "and 1490 more",
		"10.244.1.2:8080 a node1 zone1 no: conditions.terminating", "kernel agrees")
	if lines := strings.Count(text.Stdout, "\n"); lines > 40 {
		t.Errorf("%d lines do not fit a screen", lines)
	}
	if all := r.Command("explain", "big", "--all"); strings.Count(all.Stdout, "10.245.") != 3000 {
		t.Errorf("--all lists %d endpoints", strings.Count(all.Stdout, "10.245."))
	}
	pool := lab.Decode[explain.Report](r.Command("explain", "big", "-o", "json")).Services[0].Pools[0]
	if len(pool.Endpoints) != 1500 || len(pool.Unused) != 1501 {
		t.Errorf("JSON has %d used and %d unused endpoints", len(pool.Endpoints), len(pool.Unused))
	}
	r.Command("explain", "refused").Want(badNews, "also it has too many addresses")
}

// onTerminal runs a shell command line with a pseudo-terminal as its output.
func onTerminal(r *lab.Rig, line string) lab.Result {
	r.Helper()
	return lab.Exec(r.T, r.Node.NS.Command("script", "--quiet", "--return", "--command", line, "/dev/null"))
}

func TestOnlyStylesReachTheTerminal(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	s := webService(r, 1, "web")
	s.Endpoints[0].State, s.Endpoints[0].Node = lab.NotReady, "n\x1b[2J\u009b\u202e\nOK"
	r.Apply(s)
	r.Start()

	r.Command("explain", "web").Want(badNews, `n\x1b[2J\u009b\u202e\nOK`).WantNo("\x1b", "\u009b", "\u202e")
	asJSON := r.Command("explain", "web", "-o", "json")
	asJSON.WantNo("\x1b", "\u009b", "\u202e")
	if got := lab.Decode[explain.Report](asJSON).Services[0].Pools[0].Unused[0].Node; got != s.Endpoints[0].Node {
		t.Errorf("JSON has node %q", got)
	}
	command := lab.NFTProxy.Path(t) + " explain web"
	onTerminal(r, "TERM=xterm NO_COLOR= "+command).Want(badNews, "\x1b[1;31mFAILING\x1b[0m").WantNo("\x1b[2J")
	onTerminal(r, "TERM=xterm NO_COLOR=1 "+command).Want(badNews, "FAILING").WantNo("\x1b")
}

func TestAWrongAPIServerAddressIsNamed(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Command("status").Want(1, "no nftproxy daemon")
	// Nothing listens there, in the node's own namespace.
	r.Node.LaunchProxy(lab.NFTProxy, "--master=http://127.0.0.1:6443")
	r.AwaitCommand("stale: services", "status")
	const cause = "out of touch with the API server at http://127.0.0.1:6443: dial tcp 127.0.0.1:6443: connect: connection refused"
	awaitAnswer(r, []string{"status"}, badNews, "NOT READY", cause, "last sync never")
	r.Command("explain", "web").Want(1, "has not finished its first sync", cause)
	r.AwaitCommand(cause, "doctor")
}

func TestQueriesAreNotServedOnPorts(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Start()
	for _, url := range []string{lab.HealthURL + "/status", lab.MetricsURL + "/status", lab.HealthURL + "/explain", lab.MetricsURL + "/explain"} {
		if err := r.Node.WantStatus(url, 404); err != nil {
			t.Error(err)
		}
	}
	lab.Exec(t, r.Client.NS.Command(lab.NFTProxy.Path(t), "status")).Want(1, "no nftproxy daemon")
}

func TestHelpAndCompletion(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Store.Apply(webService(r, 1, "web").Object(), webService(r, 2, "db").Object())
	offline(r, "render", "--help").Want(0, "--from-files").WantNo("--conntrack")
	for _, command := range []string{"explain", "status", "doctor", "render"} {
		r.Command(command, "--help").Want(0, "Examples: nftproxy "+command)
	}
	r.Command("__complete", "explain", r.Store.Flag(), "default/d").Want(0, "default/db :4").WantNo("web")
	r.Command("__complete", "explain", "default/").Want(0, ":4").WantNo("default/")
	r.Start()
	r.Command("__complete", "explain", "").Want(0, "default/db default/web :4")
	r.Command("__complete", "doctor", "-o", "").Want(0, "text json")
	r.Command("__complete", "ex").Want(0, "explain")

	// The script itself, as bash runs it. The stub is for the bash-completion package.
	const script = `source <("$0" completion bash)
		_get_comp_words_by_ref() { cur=default/w prev=explain words=("$0" explain default/w) cword=2; }
		__start_nftproxy; echo "offered: ${COMPREPLY[*]}."`
	lab.Exec(t, r.Node.NS.Command("bash", "-c", script, lab.NFTProxy.Path(t))).Want(0, "offered: default/web.")
}

// BenchmarkExplain times the whole command against a daemon with 10,000 Services.
func BenchmarkExplain(b *testing.B) {
	node := lab.New(b).AddNode("node1")
	objects := []lab.Object{node.Object()}
	for i := range 10_000 {
		s := lab.Service{
			Name: fmt.Sprint("service-", i), ClusterIP: lab.ClusterIP(i).Only(lab.IPv4), Endpoints: manyEndpoints(10),
		}
		objects = append(objects, s.Objects()...)
	}
	node.StartProxy(lab.NFTProxy, lab.NewFiles(b, objects...).Flag())
	for name, c := range map[string]struct {
		target string
		status int
	}{
		"name": {"default/service-5000", 0}, "address": {"10.96.20.136:80", 0},
		"unknown name": {"default/sevrice-5000", badNews}, "unknown address": {"10.97.20.136:81", badNews},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				cmd := node.NS.Command(lab.NFTProxy.Path(b), "explain", c.target)
				if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != c.status {
					b.Fatalf("%s", out)
				}
			}
		})
	}
}
