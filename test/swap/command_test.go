package swap

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

const establishedTimeout = "net.netfilter.nf_conntrack_tcp_timeout_established"

// wantComplaint checks for failure with one line that has all the parts.
func (s *site) wantComplaint(r result, parts ...string) {
	s.Helper()
	lacks := func(part string) bool { return !strings.Contains(r.stderr, part) }
	if r.status != 1 || r.stdout != "" || strings.Count(r.stderr, "\n") != 1 || slices.ContainsFunc(parts, lacks) {
		s.Errorf("got %+v, want status 1 and one line with %q", r, parts)
	}
}

// untouched returns a check that the node's rules and sysctls are as they are now.
func (s *site) untouched() func() {
	state := func() string { return s.sysctl(establishedTimeout) + "\n" + s.ruleset() }
	before := state()
	return func() {
		s.Helper()
		if now := state(); now != before {
			s.Errorf("the node changed from\n%s\nto\n%s", before, now)
		}
	}
}

func TestCleanup(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.restore(closedFirewall)
	s.node.Run(lab.Tool(t, "nft"), "add table inet calico")
	before := s.ruleset()
	svc := newService(s.a, s.b)
	svc.AffinitySeconds, svc.ExternalLocal, svc.HealthCheckNodePort = 600, true, nodePort(svc)+1
	p := s.node.StartProxy(lab.NFTProxy, s.files(svc).Flag())
	for _, f := range lab.Families { // this takes the accept rules too
		p.Await(lab.Patience, func() error {
			return s.outside.WantStatus("http://"+s.node.IP.At(f, svc.HealthCheckNodePort).String(), http.StatusOK)
		})
	}
	s.awaitPod(svc, "a", "b")

	unchanged := s.untouched()
	s.wantComplaint(s.run("--cleanup"), "another nftproxy is running", "stop it first")
	p.Stop()
	unchanged()
	s.awaitPod(svc, "a", "b")

	for range 2 {
		s.mustRun("--cleanup")
		if after := s.ruleset(); after != before {
			t.Fatalf("the ruleset was\n%s\nand after --cleanup is\n%s", before, after)
		}
	}
}

func TestInitOnly(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	// kube-proxy's rules must serve until the main container has its own.
	s.restore("*nat\n:KUBE-SERVICES -\n-A PREROUTING -j KUBE-SERVICES\nCOMMIT\n")
	before := s.ruleset()
	s.mustRun("--init-only", "--conntrack-tcp-timeout-established=2h")
	if timeout := s.sysctl(establishedTimeout); timeout != "7200" {
		t.Errorf("the timeout is %s, want 7200", timeout)
	}
	if after := s.ruleset(); after != before {
		t.Errorf("the ruleset became\n%s", after)
	}
}

func TestOnlyNetAdminIsNeeded(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	svc := newService(s.a)
	s.node.Start("nftproxy", exec.Command(lab.Tool(t, "setpriv"), "--bounding-set=-all,+net_admin", "--inh-caps=-all",
		lab.NFTProxy.Path(t), "--conntrack-max-per-core=0", s.files(svc).Flag()))
	s.awaitPod(svc, "a")
	s.node.AwaitPod(lab.TCP, lab.Loopback.At(lab.IPv4, nodePort(svc)), "a")
}

func TestWriteConfigTo(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	path := filepath.Join(t.TempDir(), "config.yaml")
	unchanged := s.untouched()
	s.mustRun("--write-config-to="+path, "--proxy-mode=nftables", "--masquerade-all")
	unchanged()
	text, err := os.ReadFile(path)
	s.must(err)
	if !strings.Contains(string(text), "maxPerCore: 0") {
		t.Fatalf("the file would change the machine's conntrack limit:\n%s", text)
	}
	if again := s.mustRun("--config="+path, "--write-config-to=/dev/stdout").stdout; again != string(text) {
		t.Errorf("the file\n%s\nwas written again as\n%s", text, again)
	}

	svc := newService(s.a)
	s.node.StartProxy(lab.NFTProxy, "--config="+path, s.files(svc).Flag())
	s.awaitMasquerade(svc, true)
}

func TestVersion(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	// It must work where nothing else does.
	short := s.runBehind(withoutNetAdmin(t), "--version", "--config=missing.yaml")
	if short.status != 0 || short.stderr != "" || !regexp.MustCompile(`^nftproxy \S+\n$`).MatchString(short.stdout) {
		t.Errorf("--version gave %+v", short)
	}
	if raw := s.mustRun("--version=raw").stdout; !strings.HasPrefix(raw, short.stdout) || !strings.Contains(raw, "k8s.io/client-go") {
		t.Errorf("--version=raw gave %q", raw)
	}
}

func withoutNetAdmin(t *testing.T) []string {
	return []string{lab.Tool(t, "setpriv"), "--bounding-set=-net_admin", "--inh-caps=-all"}
}

func TestRefusalChangesNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	files := s.files(newService(s.a)).Flag()
	bad := s.newConfig("mode: userspace\nnodePortAddresses: [eth0]", writeInPlace)
	noCluster := []string{"env", "--unset=KUBERNETES_SERVICE_HOST"}
	for _, c := range []struct{ wrapper, args, want []string }{
		{nil, []string{files, "--proxy-mode=userspace"}, []string{"--proxy-mode", `"userspace"`, "nftables"}},
		{nil, []string{files, "--iptables-masquerade-bit=32", "--cluster-cidr=pods"}, []string{"masqueradeBit", "31", "clusterCIDR", `"pods"`}},
		{nil, []string{files, "--iptables-sync-period=30"}, []string{"--iptables-sync-period", "unit"}},
		{nil, []string{files, "--masquerade"}, []string{"--masquerade", "--help"}},
		{nil, []string{files, bad.flag()}, []string{bad.path, "mode", "nodePortAddresses", `"eth0"`}},
		{nil, []string{"--config=missing.yaml"}, []string{"missing.yaml", "no such file"}},
		{nil, []string{"--kubeconfig=missing.conf"}, []string{"missing.conf", "no such file"}},
		{nil, []string{"--from-files=missing"}, []string{"missing", "no such file"}},
		{noCluster, nil, []string{"--kubeconfig"}},
		{withoutNetAdmin(t), []string{files}, []string{"CAP_NET_ADMIN", "capabilities"}},
		{withoutNetAdmin(t), []string{"--cleanup"}, []string{"CAP_NET_ADMIN", "capabilities"}},
		{withoutNetAdmin(t), []string{"--init-only"}, []string{"CAP_NET_ADMIN", "capabilities"}},
	} {
		unchanged := s.untouched()
		s.wantComplaint(s.runBehind(c.wrapper, c.args...), c.want...)
		unchanged()
	}
}

func TestTakenPortWithHardFail(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.node.Serve("squatter", lab.Loopback.At(lab.IPv4, 10249))
	r := s.run(s.files().Flag(), "--bind-address-hard-fail", "--logging-format=json")
	if r.status != 1 || !strings.Contains(r.stderr, "127.0.0.1:10249") {
		t.Errorf("got %+v, want status 1 and the address", r)
	}
	s.wantJSONLines(r.stderr)

	file := filepath.Join(t.TempDir(), "log")
	s.run(s.files().Flag(), "--bind-address-hard-fail", "--log-file="+file)
	if log, err := os.ReadFile(file); err != nil || !strings.Contains(string(log), "127.0.0.1:10249") {
		t.Errorf("the log file lacks the reason for the exit (%v):\n%s", err, log)
	}
}

func TestJSONLogs(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	config := s.newConfigMap("logging: {format: json, verbosity: 4}\nunknownField: 1")
	p := s.node.StartProxy(lab.NFTProxy, config.flag(), s.files(newService(s.a)).Flag())
	s.reload(p, config, "mode: \"two\\nlines\"", "failure")
	p.Stop()
	s.wantJSONLines(p.Log())
	for _, part := range []string{"unknownField", `"Loaded all rules"`, `"err":`, "Stopping"} {
		if !strings.Contains(p.Log(), part) {
			t.Errorf("the log lacks %s", part)
		}
	}
}

func (s *site) wantJSONLines(log string) {
	s.Helper()
	for line := range strings.Lines(log) {
		var entry struct {
			TS          float64
			Caller, Msg string
		}
		if err := json.Unmarshal([]byte(line), &entry); err != nil || entry.TS == 0 || entry.Caller == "" || entry.Msg == "" {
			s.Errorf("not a JSON log entry (%v): %s", err, line)
		}
	}
}

func TestMetricsPort(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	files := s.files(newService(s.a)).Flag()
	p := s.node.StartProxy(lab.NFTProxy, files, "--proxy-mode=iptables", "--cluster-cidr=10.244.0.0/16")
	if r, err := s.node.Get(lab.MetricsURL + "/proxyMode"); err != nil || r.Body != "nftables" {
		t.Errorf("/proxyMode gave %q, %v; the rules are nftables in every mode", r.Body, err)
	}
	r, err := s.node.Get(lab.MetricsURL + "/configz")
	s.must(err)
	var configz map[string]struct{ Mode, ClusterCIDR string }
	s.must(json.Unmarshal([]byte(r.Body), &configz))
	if got := configz["kubeproxy.config.k8s.io"]; got.Mode != "iptables" || got.ClusterCIDR != "10.244.0.0/16" {
		t.Errorf("/configz gave %s", r.Body)
	}
	s.must(s.node.WantStatus(lab.MetricsURL+"/debug/pprof/", http.StatusNotFound))
	s.must(s.outside.Probe(lab.TCP, s.node.IP.At(lab.IPv4, 10249)).Want(lab.Refused))

	p.Stop()
	s.node.StartProxy(lab.NFTProxy, files, "--profiling")
	s.wantBody(lab.MetricsURL+"/debug/pprof/goroutine?debug=1", "goroutine profile")
	s.must(s.node.WantStatus(lab.HealthURL+"/debug/pprof/", http.StatusNotFound))
}
