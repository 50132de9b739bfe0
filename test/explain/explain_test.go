package explain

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
	r := newRig(t)
	web, twin, otherTwin, headless := r.service(1, "web"), r.service(2, "twin"), r.service(3, "twin"), r.service(4, "headless").Object()
	otherTwin.Namespace = "other"
	headless.Spec.ClusterIP, headless.Spec.ClusterIPs = v1.ClusterIPNone, nil
	r.files.Apply(slices.Concat(web.Objects(), twin.Objects(), otherTwin.Objects(), []lab.Object{headless, r.service(5, "gone").Slice(lab.IPv4)})...)
	r.nftproxy("explain", "default/web").want(1, "no nftproxy daemon", "--from-files")
	r.start()

	for _, target := range []string{"default/web", " Default/Web ", "web", "web.default.svc.cluster.local", "10.96.1.1", "10.96.1.1:80", "10.96.1.1:80/TCP", "30001", ":30001/tcp", "192.168.0.11:30001"} {
		r.nftproxy("explain", target).want(0, "OK default/web", "kernel agrees")
	}
	r.nftproxy("explain", "headless").want(0, "IGNORED", "spec.clusterIP is None")
	r.nftproxy("explain", "web", "--from=fd00::1").want(0, "FAILING", "spec.ipFamilies has no IPv6")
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
		r.nftproxy("explain", target).want(badNews, "UNKNOWN", want)
	}
	for _, target := range []string{"", "0", "70000", "10.96.1.300", "10.96.1.1:http", "10.96.0.0/12", "default/"} {
		r.nftproxy("explain", target).want(1, "is not namespace/name, IP:port or a NodePort")
	}
	r.nftproxy("explain", strings.Repeat("x", 300)).want(1, "the limit is 253")
	r.nftproxy("explain", "web", "--from=pod").want(1, `--from: "pod" is not an IP address`)
	r.nftproxy("explain", "10.96.1.1:80", "--from=fd00::1").want(1, "different IP families")
	r.nftproxy("explain", "web", "-o", "yaml").want(1, "use text or json")
	r.nftproxy("explain", "web", "--cleanup").want(1, "unknown flag")
	r.nftproxy("explain", "web", r.files.Flag(), "--hostname-override=nobody").want(0, `there is no Node "nobody"`)
}

func TestLocalhostIsAsExplained(t *testing.T) {
	r := newRig(t, "--proxy-mode=iptables")
	s := r.service(1, "web")
	s.Ports = append(s.Ports, lab.Port{Name: "dns", Protocol: lab.UDP, NodePort: 30001})
	r.files.Apply(s.Objects()...)
	r.start()
	to := lab.Loopback.At(lab.IPv4, 30001)
	r.node.AwaitPod(lab.TCP, to, "a")
	r.node.AwaitVerdict(lab.UDP, to, lab.Rejected)
	r.nftproxy("explain", to.String()).want(0, "TCP NodePort node forwarded to http (1 endpoint), relayed", "UDP NodePort node rejected: only TCP is relayed")
}

func TestKernelAgreement(t *testing.T) {
	// The daemon would otherwise repair the damage before anyone could see it.
	r := newRig(t, "--iptables-min-sync-period=1h", "--iptables-sync-period=2h")
	for i, name := range []string{"intact", "missing", "altered", "surplus"} {
		r.files.Apply(r.service(i, name).Objects()...)
	}
	r.start()
	nft := func(command string) { r.node.Run(lab.Tool(t, "nft"), command) }
	nft("delete element ip kube-proxy frontends.1 { 10.96.1.1 . tcp . 80 }")
	nft("delete element ip kube-proxy backends.1 { 10.96.1.2 . tcp . 80 . 0 }; add element ip kube-proxy backends.1 { 10.96.1.2 . tcp . 80 . 0 : 10.244.1.3 . 8080 }")
	nft("add element ip kube-proxy backends.1 { 10.96.1.3 . tcp . 80 . 1 : 10.244.1.3 . 8080 }; add element ip kube-proxy restricted.1 { 10.96.1.3 . tcp . 80 }")

	r.nftproxy("explain", "intact").want(0, "OK", "kernel agrees")
	r.nftproxy("explain", "missing").want(0, "FAILING", "changed from outside", "frontends.1 lacks 10.96.1.1 . tcp . 80")
	r.nftproxy("explain", "altered").want(0, "FAILING", "backends.1 lacks 10.96.1.2 . tcp . 80 . 0 : 10.244.1.2 . 8080")
	r.nftproxy("explain", "surplus").want(0, "FAILING", "backends.1 should not have 10.96.1.3 . tcp . 80 . 1", "restricted.1 should not have")
	nft("flush chain ip kube-proxy nat-prerouting")
	r.nftproxy("explain", "intact").want(0, "FAILING", "not hooked in")

	// Nor does a change get in.
	r.files.Apply(r.service(9, "late").Objects()...)
	r.await("pending 1 Service, the oldest for", "status")
	if s := decode[query.Status](r.nftproxy("status", "-o", "json")); s.Pending != 1 || s.Services != 4 || !s.Ready {
		t.Errorf("status is %+v", s)
	}
	r.nftproxy("explain", "default/late").want(0, "FAILING", "it has no rules yet")
}

func TestAgreementReturnsWithTheRepair(t *testing.T) {
	r := newRig(t)
	r.files.Apply(r.service(1, "web").Objects()...)
	p := r.start()
	r.node.Run(lab.Tool(t, "nft"), "flush ruleset")
	p.AwaitLog("Repairing")
	r.await("kernel agrees", "explain", "web")
	r.client.AwaitPod(lab.TCP, lab.ClusterIP(1).At(lab.IPv4, 80), "a")
	r.nftproxy("status").want(0, "who changed the rules").wantNo("repairs none")
}

func TestCountsAndAffinity(t *testing.T) {
	r := newRig(t)
	s := r.service(1, "web")
	s.Annotations, s.AffinitySeconds = map[string]string{model.MetricsAnnotation: "true"}, 600
	s.Endpoints, s.SourceRanges = lab.Endpoints(r.a, r.b), []string{"198.51.100.0/24"}
	r.files.Apply(s.Objects()...)
	r.start()
	var answer lab.Outcome
	for range 3 {
		answer = r.client.Send(lab.Probe{To: s.ClusterIP.At(lab.IPv4, 80), Timeout: lab.Patience})
	}

	client, endpoint := r.client.IP[lab.IPv4], map[string]*lab.Pod{"a": r.a, "b": r.b}[answer.Pod].IP[lab.IPv4]
	r.nftproxy("explain", "web", "--from", client.String()).want(0,
		"CONNECTIONS http 0 denied, 3 forwarded, 0 rejected", fmt.Sprintf("keeps %s with %s", client, endpoint), "idle for 10m0s")
}

func manyEndpoints(n int) (list []lab.Endpoint) {
	for i := range n {
		ip := netip.AddrFrom4([4]byte{10, 245, byte(i >> 8), byte(i)})
		list = append(list, lab.Endpoint{IP: lab.IPs{ip}, Node: "node2", State: []lab.State{lab.Ready, lab.NotReady}[i%2]})
	}
	return list
}

func TestLargeServices(t *testing.T) {
	r := newRig(t)
	big, refused := r.service(1, "big"), r.service(2, "refused").Object()
	big.Endpoints = append(manyEndpoints(3000), r.a.Endpoint().In(lab.Draining))
	for _, e := range manyEndpoints(plan.MaxAddresses + 1) {
		refused.Spec.ExternalIPs = append(refused.Spec.ExternalIPs, e.IP.Strings()...)
	}
	r.files.Apply(append(big.Objects(), refused)...)
	r.start()

	// The one draining endpoint is not lost among the others.
	text := r.nftproxy("explain", "big").want(0, "(1500 endpoints)", "and 1495 more in use", "and 1490 more", "10.244.1.2:8080 on node1 no: conditions.terminating", "kernel agrees")
	if lines := strings.Count(text.stdout, "\n"); lines > 40 {
		t.Errorf("%d lines do not fit a screen", lines)
	}
	if all := r.nftproxy("explain", "big", "--all"); strings.Count(all.stdout, "10.245.") != 3000 {
		t.Errorf("--all lists %d endpoints", strings.Count(all.stdout, "10.245."))
	}
	pool := decode[explain.Report](r.nftproxy("explain", "big", "-o", "json")).Services[0].Pools[0]
	if len(pool.Endpoints) != 1500 || len(pool.Unused) != 1501 {
		t.Errorf("JSON has %d used and %d unused endpoints", len(pool.Endpoints), len(pool.Unused))
	}
	r.nftproxy("explain", "refused").want(0, "FAILING", "the limit is 1000; it has no rules")
}

// onTerminal runs a shell command line with a pseudo-terminal as its output.
func (r *rig) onTerminal(line string) result {
	r.Helper()
	return execute(r.T, r.node.NS.Command("script", "--quiet", "--return", "--command", line, "/dev/null"))
}

func TestOnlyStylesReachTheTerminal(t *testing.T) {
	r := newRig(t)
	s := r.service(1, "web")
	s.Endpoints[0].State, s.Endpoints[0].Node = lab.NotReady, "n\x1b[2J\u009b\u202e\nOK"
	r.files.Apply(s.Objects()...)
	r.start()

	r.nftproxy("explain", "web").want(0, `n\x1b[2J\u009b\u202e\nOK`).wantNo("\x1b", "\u009b", "\u202e")
	asJSON := r.nftproxy("explain", "web", "-o", "json")
	asJSON.wantNo("\x1b", "\u009b", "\u202e")
	if got := decode[explain.Report](asJSON).Services[0].Pools[0].Unused[0].Node; got != s.Endpoints[0].Node {
		t.Errorf("JSON has node %q", got)
	}
	command := lab.NFTProxy.Path(t) + " explain web"
	r.onTerminal("TERM=xterm NO_COLOR= "+command).want(0, "\x1b[1;31mFAILING\x1b[0m").wantNo("\x1b[2J")
	r.onTerminal("TERM=xterm NO_COLOR=1 "+command).want(0, "FAILING").wantNo("\x1b")
}

func TestStatusBeforeTheFirstLists(t *testing.T) {
	r := newRig(t)
	r.nftproxy("status").want(1, "no nftproxy daemon")
	// Nothing listens there, in the node's own namespace.
	r.node.LaunchProxy(lab.NFTProxy, "--master=http://127.0.0.1:6443")
	r.await("stale: services", "status")
	r.nftproxy("status").want(badNews, "NOT READY", "waiting for the first lists", "last sync never", "http://127.0.0.1:6443")
	r.nftproxy("explain", "web").want(1, "has not finished its first sync")
}

func TestQueriesAreNotServedOnPorts(t *testing.T) {
	r := newRig(t)
	r.start()
	for _, url := range []string{lab.HealthURL + "/status", lab.MetricsURL + "/status", lab.HealthURL + "/explain", lab.MetricsURL + "/explain"} {
		if err := r.node.WantStatus(url, 404); err != nil {
			t.Error(err)
		}
	}
	execute(t, r.client.NS.Command(lab.NFTProxy.Path(t), "status")).want(1, "no nftproxy daemon")
}

func TestHelpAndCompletion(t *testing.T) {
	r := newRig(t)
	r.files.Apply(r.service(1, "web").Object(), r.service(2, "db").Object())
	r.offline("render", "--help").want(0, "--from-files").wantNo("--conntrack")
	for _, command := range []string{"explain", "status", "doctor", "render"} {
		r.nftproxy(command, "--help").want(0, "Examples: nftproxy "+command)
	}
	r.nftproxy("__complete", "explain", r.files.Flag(), "default/d").want(0, "default/db :4").wantNo("web")
	r.nftproxy("__complete", "explain", "default/").want(0, ":4").wantNo("default/")
	r.start()
	r.nftproxy("__complete", "explain", "").want(0, "default/db default/web :4")
	r.nftproxy("__complete", "doctor", "-o", "").want(0, "text json")
	r.nftproxy("__complete", "ex").want(0, "explain")

	// The script itself, as bash runs it. The stub is for the bash-completion package.
	const script = `source <("$0" completion bash)
		_get_comp_words_by_ref() { cur=default/w prev=explain words=("$0" explain default/w) cword=2; }
		__start_nftproxy; echo "offered: ${COMPREPLY[*]}."`
	execute(t, r.node.NS.Command("bash", "-c", script, lab.NFTProxy.Path(t))).want(0, "offered: default/web.")
}

// BenchmarkExplain times the whole command against a daemon with 10,000 Services.
func BenchmarkExplain(b *testing.B) {
	node := lab.New(b).AddNode("node1")
	objects := []lab.Object{node.Object()}
	for i := range 10_000 {
		s := lab.Service{Name: fmt.Sprint("service-", i), ClusterIP: lab.ClusterIP(i).Only(lab.IPv4), Endpoints: manyEndpoints(10)}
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
