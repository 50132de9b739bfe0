package daemon

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

const establishedTimeout = "net.netfilter.nf_conntrack_tcp_timeout_established"

var startUpLog = regexp.MustCompile(`(?m)^[IW]\d{4} .*\n`)

// wantComplaint checks for failure with one line that has all the parts, after any log of the start-up.
func wantComplaint(r *lab.Rig, got lab.Result, parts ...string) {
	r.Helper()
	got.Stderr = startUpLog.ReplaceAllString(got.Stderr, "")
	lacks := func(part string) bool { return !strings.Contains(got.Stderr, part) }
	if got.Status != 1 || got.Stdout != "" || strings.Count(got.Stderr, "\n") != 1 || slices.ContainsFunc(parts, lacks) {
		r.Errorf("got %+v, want status 1 and one line with %q", got, parts)
	}
}

// untouched returns a check that the node's rules and sysctls are as they are now.
func untouched(r *lab.Rig) func() {
	state := func() string { return r.Node.ReadSysctl(establishedTimeout) + "\n" + r.Node.NFTListing() }
	before := state()
	return func() {
		r.Helper()
		if now := state(); now != before {
			r.Errorf("the node changed from\n%s\nto\n%s", before, now)
		}
	}
}

var iptablesTable = regexp.MustCompile(`table ip6? (filter|nat)\n`)

// rulesWithoutGuard lists iptables' rules and the other tables, but for KUBE-FIREWALL, which stays with route_localnet.
func rulesWithoutGuard(r *lab.Rig) string {
	rules := slices.DeleteFunc(r.Node.IPTables(lab.IPTablesNFT), func(line string) bool {
		return strings.Contains(line, "KUBE-FIREWALL")
	})
	return iptablesTable.ReplaceAllString(r.Node.NFT("list tables"), "") + strings.Join(rules, "\n")
}

func TestCleanup(t *testing.T) {
	r := lab.NewRig(t)
	r.Node.Restore(lab.IPTablesNFT, lab.ClosedFirewall)
	r.Node.Run(lab.Tool(t, "nft"), "add table inet calico")
	before := rulesWithoutGuard(r)
	svc := lab.NewService(1, r.A, r.B)
	svc = svc.WithHealthCheck()
	svc.AffinitySeconds = 600
	r.Apply(svc)
	p := r.Start()
	for _, f := range lab.Families { // this takes the accept rules too
		p.Await(lab.Patience, func() error {
			return r.Outside.WantStatus("http://"+r.Node.IP.At(f, svc.HealthCheckNodePort).String(), http.StatusOK)
		})
	}
	r.AwaitPod(r.Client, svc.ClusterIP.Both(lab.ServicePort), "a", "b")

	unchanged := untouched(r)
	wantComplaint(r, r.RunDaemon(nil, "--cleanup"), "another nftproxy is running", "stop it first")
	unchanged()
	p.Stop()
	r.AwaitPod(r.Client, svc.ClusterIP.Both(lab.ServicePort), "a", "b")

	for range 2 {
		r.RunDaemon(nil, "--cleanup").Want(0)
		if after := rulesWithoutGuard(r); after != before {
			t.Fatalf("the ruleset was\n%s\nand after --cleanup is\n%s", before, after)
		}
	}
}

func TestInitOnly(t *testing.T) {
	r := lab.NewRig(t)
	// kube-proxy's rules must serve until the main container has its own.
	r.Node.Restore(lab.IPTablesNFT, "*nat\n:KUBE-SERVICES -\n-A PREROUTING -j KUBE-SERVICES\nCOMMIT\n")
	before := rulesWithoutGuard(r)
	r.RunDaemon(nil, "--init-only", "--conntrack-tcp-timeout-established=2h").Want(0)
	if timeout := r.Node.ReadSysctl(establishedTimeout); timeout != "7200" {
		t.Errorf("the timeout is %s, want 7200", timeout)
	}
	if after := rulesWithoutGuard(r); after != before {
		t.Errorf("the ruleset became\n%s", after)
	}
}

func TestOnlyNetAdminIsNeeded(t *testing.T) {
	r := lab.NewRig(t)
	svc := lab.NewService(1, r.A)
	r.Apply(svc)
	r.StartUnder([]string{lab.Tool(t, "setpriv"), "--bounding-set=-all,+net_admin", "--inh-caps=-all"})
	r.AwaitPod(r.Client, svc.ClusterIP.Both(lab.ServicePort), "a")
	r.Node.AwaitPod(lab.TCP, lab.Loopback.At(lab.IPv4, svc.NodePort()), "a")
}

// A template leaves an empty argument where an optional flag is unset.
func TestEmptyArgumentsAreIgnored(t *testing.T) {
	r := lab.NewRig(t)
	svc := lab.NewService(1, r.A)
	r.Apply(svc)
	r.Start("", "--cluster-cidr", "", "--masquerade-all", "")
	awaitMasquerade(r, svc, true)
	// These take the same flags, and the plugin's preflight gives doctor those of kube-proxy's pod.
	for _, command := range []string{"doctor", "render"} {
		if got := r.Command(append([]string{command}, r.Args("")...)...); got.Stdout == "" {
			t.Errorf("%s gave %+v", command, got)
		}
	}
}

func TestWriteConfigTo(t *testing.T) {
	r := lab.NewRig(t)
	path := filepath.Join(t.TempDir(), "config.yaml")
	unchanged := untouched(r)
	r.RunDaemon(nil, "--write-config-to="+path, "--proxy-mode=nftables", "--masquerade-all").Want(0)
	unchanged()
	text, err := os.ReadFile(path)
	r.Must(err)
	if !strings.Contains(string(text), "maxPerCore: 0") {
		t.Fatalf("the file would change the machine's conntrack limit:\n%s", text)
	}
	if again := r.RunDaemon(nil, "--config="+path, "--write-config-to=/dev/stdout").Want(0).Stdout; again != string(text) {
		t.Errorf("the file\n%s\nwas written again as\n%s", text, again)
	}

	svc := lab.NewService(1, r.A)
	r.Apply(svc)
	r.Start("--config=" + path)
	awaitMasquerade(r, svc, true)
}

func TestVersion(t *testing.T) {
	r := lab.NewRig(t)
	// It must work where nothing else does.
	short := r.RunDaemon(withoutNetAdmin(t), "--version", "--config=missing.yaml")
	if short.Status != 0 || short.Stderr != "" || !regexp.MustCompile(`^nftproxy \S+\n$`).MatchString(short.Stdout) {
		t.Errorf("--version gave %+v", short)
	}
	if raw := r.RunDaemon(nil, "--version=raw").Want(0).Stdout; !strings.HasPrefix(raw, short.Stdout) || !strings.Contains(raw, "k8s.io/client-go") {
		t.Errorf("--version=raw gave %q", raw)
	}
}

func withoutNetAdmin(t *testing.T) []string {
	return []string{lab.Tool(t, "setpriv"), "--bounding-set=-net_admin", "--inh-caps=-all"}
}

func TestRefusalChangesNothing(t *testing.T) {
	r := lab.NewRig(t)
	r.Apply(lab.NewService(1, r.A))
	files := r.Store.Flag()
	bad := r.NewConfig("mode: userspace\nnodePortAddresses: [eth0]", lab.WriteInPlace)
	noCluster := []string{"env", "--unset=KUBERNETES_SERVICE_HOST"}
	for _, c := range []struct{ wrapper, args, want []string }{
		{nil, []string{files, "--proxy-mode=userspace"}, []string{"--proxy-mode", `"userspace"`, "nftables"}},
		{nil, []string{files, "--iptables-masquerade-bit=32", "--cluster-cidr=pods"}, []string{"masqueradeBit", "31", "clusterCIDR", `"pods"`}},
		{nil, []string{files, "--iptables-sync-period=30"}, []string{"--iptables-sync-period", "unit"}},
		{nil, []string{files, "--masquerade"}, []string{"--masquerade", "--help"}},
		{nil, []string{files, "", "stray"}, []string{`"stray"`}},
		{nil, []string{files, bad.Flag()}, []string{bad.Path, "mode", "nodePortAddresses", `"eth0"`}},
		{nil, []string{"--config=missing.yaml"}, []string{"missing.yaml", "no such file"}},
		{nil, []string{"--kubeconfig=missing.conf"}, []string{"missing.conf", "no such file"}},
		{nil, []string{"--from-files=missing"}, []string{"missing", "no such file"}},
		{noCluster, nil, []string{"--kubeconfig"}},
		{withoutNetAdmin(t), []string{files}, []string{"CAP_NET_ADMIN", "capabilities"}},
		{withoutNetAdmin(t), []string{"--cleanup"}, []string{"CAP_NET_ADMIN", "capabilities"}},
		{withoutNetAdmin(t), []string{"--init-only"}, []string{"CAP_NET_ADMIN", "capabilities"}},
	} {
		unchanged := untouched(r)
		wantComplaint(r, r.RunDaemon(c.wrapper, c.args...), c.want...)
		unchanged()
	}
}

func TestTakenPortWithHardFail(t *testing.T) {
	r := lab.NewRig(t)
	r.Node.Serve("squatter", lab.Loopback.At(lab.IPv4, 10249))
	got := r.RunDaemon(nil, r.Store.Flag(), "--bind-address-hard-fail", "--logging-format=json")
	if got.Status != 1 || !strings.Contains(got.Stderr, "127.0.0.1:10249") {
		t.Errorf("got %+v, want status 1 and the address", got)
	}
	wantJSONLines(r, got.Stderr)

	file := filepath.Join(t.TempDir(), "log")
	r.RunDaemon(nil, r.Store.Flag(), "--bind-address-hard-fail", "--log-file="+file)
	if log, err := os.ReadFile(file); err != nil || !strings.Contains(string(log), "127.0.0.1:10249") {
		t.Errorf("the log file lacks the reason for the exit (%v):\n%s", err, log)
	}
}

func TestJSONLogs(t *testing.T) {
	r := lab.NewRig(t)
	config := r.NewConfig("logging: {format: json, verbosity: 4}\nunknownField: 1", lab.AsConfigMap)
	r.Apply(lab.NewService(1, r.A))
	p := r.Start(config.Flag())
	config.Reload("mode: \"two\\nlines\"", "failure")
	p.Stop()
	wantJSONLines(r, p.Log())
	for _, part := range []string{"unknownField", `"Loaded all rules"`, `"err":`, "Stopping"} {
		if !strings.Contains(p.Log(), part) {
			t.Errorf("the log lacks %s", part)
		}
	}
}

func wantJSONLines(r *lab.Rig, log string) {
	r.Helper()
	for line := range strings.Lines(log) {
		var entry struct {
			TS          float64
			Caller, Msg string
		}
		if err := json.Unmarshal([]byte(line), &entry); err != nil || entry.TS == 0 || entry.Caller == "" || entry.Msg == "" {
			r.Errorf("not a JSON log entry (%v): %s", err, line)
		}
	}
}

func TestMetricsPort(t *testing.T) {
	r := lab.NewRig(t)
	r.Apply(lab.NewService(1, r.A))
	files := r.Store.Flag()
	p := r.Node.StartProxy(lab.NFTProxy, files, "--proxy-mode=iptables", "--cluster-cidr=10.244.0.0/16")
	if got, err := r.Node.Get(lab.MetricsURL + "/proxyMode"); err != nil || got.Body != "nftables" {
		t.Errorf("/proxyMode gave %q, %v; the rules are nftables in every mode", got.Body, err)
	}
	got, err := r.Node.Get(lab.MetricsURL + "/configz")
	r.Must(err)
	var configz map[string]struct{ Mode, ClusterCIDR string }
	r.Must(json.Unmarshal([]byte(got.Body), &configz))
	if c := configz["kubeproxy.config.k8s.io"]; c.Mode != "iptables" || c.ClusterCIDR != "10.244.0.0/16" {
		t.Errorf("/configz gave %s", got.Body)
	}
	r.Must(r.Node.WantStatus(lab.MetricsURL+"/debug/pprof/", http.StatusNotFound))
	r.Must(r.Outside.Probe(lab.TCP, r.Node.IP.At(lab.IPv4, 10249)).Want(lab.Refused))

	p.Stop()
	r.Node.StartProxy(lab.NFTProxy, files, "--profiling")
	wantBody(r, lab.MetricsURL+"/debug/pprof/goroutine?debug=1", "goroutine profile")
	r.Must(r.Node.WantStatus(lab.HealthURL+"/debug/pprof/", http.StatusNotFound))
}
