package options

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Each setting is given as flags and as fields, where it has both forms.
func TestSettings(t *testing.T) {
	for _, c := range []struct {
		flags, fields string
		want          func(*Options)
	}{
		{"--v=0", "mode:", func(*Options) {}},
		{"--proxy-mode= --detect-local-mode= --bind-address= --nodeport-addresses=", "iptables:\nconntrack: {udpTimeout: null}", func(*Options) {}},
		{
			"--iptables-masquerade-bit=0 --oom-score-adj=0 --conntrack-max-per-core=0 --conntrack-min=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0",
			"iptables: {masqueradeBit: 0}\noomScoreAdj: 0\nconntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}",
			func(o *Options) { o.Proxy.MasqueradeBit, o.OOMScoreAdj, o.Conntrack = 0, 0, Conntrack{} },
		},
		{
			"--conntrack-tcp-be-liberal --conntrack-udp-timeout=20s --conntrack-udp-timeout-stream=3m",
			"conntrack: {tcpBeLiberal: true, udpTimeout: 20s, udpStreamTimeout: 3m}",
			func(o *Options) {
				o.Conntrack.TCPBeLiberal, o.Conntrack.UDP, o.Conntrack.UDPStream = true, 20*time.Second, 3*time.Minute
			},
		},
		{
			"--proxy-mode=nftables --masquerade-all --iptables-sync-period=9s --iptables-min-sync-period=3s --iptables-masquerade-bit=5",
			"mode: nftables\nnftables: {masqueradeAll: true, syncPeriod: 9s, minSyncPeriod: 3s}\niptables: {masqueradeBit: 5, syncPeriod: 1s}",
			func(o *Options) {
				inMode(o, ModeNFTables)
				o.Proxy.MasqueradeAll, o.Proxy.SyncPeriod, o.Proxy.MinSyncPeriod = true, 9*time.Second, 3*time.Second
			},
		},
		{"", "mode: nftables\nnftables: {masqueradeBit: 31}\niptables: {masqueradeAll: true}", func(o *Options) {
			inMode(o, ModeNFTables)
			o.Proxy.MasqueradeBit = 31
		}},
		{
			"--proxy-mode=ipvs --masquerade-all --ipvs-sync-period=9s --iptables-sync-period=1s",
			"mode: ipvs\nipvs: {syncPeriod: 9s}\niptables: {masqueradeAll: true, syncPeriod: 1s}",
			func(o *Options) { inMode(o, ModeIPVS); o.Proxy.MasqueradeAll, o.Proxy.SyncPeriod = true, 9*time.Second },
		},
		{"--cluster-cidr=012.1.2.3/16,fd00::1/48", `clusterCIDR: "::ffff:12.1.0.0/112, fd00::/48"`, func(o *Options) {
			o.Proxy.ClusterCIDRs = prefixes("12.1.0.0/16", "fd00::/48")
		}},
		{"--detect-local-mode=BridgeInterface --pod-bridge-interface=br0", "detectLocalMode: BridgeInterface\ndetectLocal: {bridgeInterface: br0}", func(o *Options) {
			o.Proxy.DetectLocal, o.Proxy.PodInterface = DetectBridgeInterface, "br0"
		}},
		{"--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cali", "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: cali}", func(o *Options) {
			o.Proxy.DetectLocal, o.Proxy.PodInterface = DetectInterfaceNamePrefix, "cali"
		}},
		{"--feature-gates=AllowServiceExternalIPs=false", "featureGates: {AllowServiceExternalIPs: false}", func(o *Options) { o.Proxy.ExternalIPs = false }},
		{"--bind-address=fd00::1", "", func(o *Options) { o.Proxy.BindAddress = netip.MustParseAddr("fd00::1") }},
		{
			"--healthz-bind-address=[::1] --healthz-port=80 --metrics-bind-address=10.0.0.1:81 --metrics-port=82 --bind-address-hard-fail --profiling",
			"healthzBindAddress: '[::1]:80'\nmetricsBindAddress: 10.0.0.1:81\nbindAddressHardFail: true\nenableProfiling: true",
			func(o *Options) {
				o.HealthzAddress, o.MetricsAddress = netip.MustParseAddrPort("[::1]:80"), netip.MustParseAddrPort("10.0.0.1:81")
				o.BindAddressHardFail, o.Profiling = true, true
			},
		},
		{"--healthz-port=0", "", func(o *Options) { o.HealthzAddress = netip.AddrPort{} }},
		{"--kube-api-qps=1.5 --kube-api-burst=3", "clientConnection: {qps: 1.5, burst: 3}", func(o *Options) { o.Client.QPS, o.Client.Burst = 1.5, 3 }},
		{"-v4 --vmodule=a=1,b*=2 --logging-format=json", "logging: {verbosity: 4, format: json, vmodule: [{filePattern: a, verbosity: 1}, {filePattern: b*, verbosity: 2}]}", func(o *Options) {
			o.Logging = Logging{JSON: true, Verbosity: 4, VModule: "a=1,b*=2"}
		}},
		{"--log-file=f --logtostderr=false", "", func(o *Options) { o.Logging = Logging{File: "f", FileOnly: true} }},
	} {
		for _, in := range []input{{args: c.flags}, {file: c.fields}} {
			if in == (input{}) {
				continue
			}
			t.Run(in.String(), func(t *testing.T) {
				want := defaultOptions()
				c.want(want)
				wantSettings(t, load(t, in.commandLine(t)...), want)
			})
		}
	}
}

func TestNodePortAddresses(t *testing.T) {
	both := model.PerFamily[bool]{true, true}
	for args, want := range map[string]NodePortAddresses{
		"--iptables-localhost-nodeports=false":                                                                           {CIDRs: everywhere},
		"--nodeport-addresses=primary":                                                                                   {Primary: true},
		"--nodeport-addresses=10.1.2.3/8":                                                                                {CIDRs: prefixes("10.0.0.0/8")},
		"--nodeport-addresses=0.0.0.0/1":                                                                                 {CIDRs: prefixes("0.0.0.0/1"), RouteLocalnet: true},
		"--proxy-mode=nftables --nodeport-addresses=all":                                                                 {CIDRs: everywhere},
		"--proxy-mode=nftables --nodeport-addresses=primary,localhost":                                                   {Primary: true, Relay: both},
		"--proxy-mode=nftables --nodeport-addresses=127.0.0.0/8":                                                         {Relay: localhostV4},
		"--proxy-mode=nftables --nodeport-addresses=127.0.0.2/32":                                                        {},
		"--proxy-mode=ipvs --nodeport-addresses=127.0.0.1/32,::1/128":                                                    {Relay: both},
		"--iptables-localhost-nodeports=false --nodeport-addresses=localhost":                                            {},
		"--proxy-mode=nftables --nodeport-addresses=localhost --feature-gates=KubeProxyNFTablesLocalhostNodePorts=false": {},
	} {
		if diff := cmp.Diff(want, load(t, strings.Fields(args)...).Proxy.NodePorts, addresses); diff != "" {
			t.Errorf("%s (-want +got):\n%s", args, diff)
		}
	}
}

func TestDefaultBalance(t *testing.T) {
	for in, want := range map[input]model.Balance{
		{args: "--proxy-mode=ipvs --ipvs-scheduler=sh"}:                               model.BalanceSourceHash,
		{args: "--proxy-mode=ipvs --ipvs-scheduler=mh"}:                               model.BalanceRandom,
		{args: "--ipvs-scheduler=sh"}:                                                 model.BalanceRandom,
		{args: "--default-balance=source-hash"}:                                       model.BalanceSourceHash,
		{args: "--default-balance=random", file: "mode: ipvs\nipvs: {scheduler: sh}"}: model.BalanceRandom,
	} {
		if got := load(t, in.commandLine(t)...).Proxy.DefaultBalance; got != want {
			t.Errorf("%s: got %s, want %s", in, got, want)
		}
	}
}

func TestFlagsBesideAFile(t *testing.T) {
	got := load(t, configFlag(t, header+"hostnameOverride: other\nlogging: {verbosity: 5, format: json}"),
		"--hostname-override= Worker ", "--v=1", "--init-only", "--cleanup",
		"--from-files=a,b", "--from-files=c", "--service-metrics", "--default-balance=source-hash",
		"--masquerade-all", "--feature-gates=AllowServiceExternalIPs=false", "--healthz-port=0", "--conntrack-min=-1")
	want := defaultOptions()
	want.Logging, want.InitOnly, want.Cleanup = Logging{JSON: true, Verbosity: 1}, true, true
	want.FromFiles, want.Proxy.ServiceMetrics, want.Proxy.DefaultBalance = []string{"a,b", "c"}, true, model.BalanceSourceHash
	wantSettings(t, got, want)
	wantWarnings(t, got, "flags ignored because --config is given: --conntrack-min, --feature-gates, --healthz-port, --masquerade-all")
}

func TestKubeconfigFlagBesideAFile(t *testing.T) {
	for _, c := range []struct {
		field     string
		inCluster bool
		want      string
	}{{"", false, "flag"}, {"", true, ""}, {"field", false, "field"}} {
		f := parse(t, "--kubeconfig=flag", configFlag(t, header+"clientConnection:\n  kubeconfig: "+c.field))
		f.inCluster = func() bool { return c.inCluster }
		o, err := f.Load()
		if err != nil {
			t.Fatal(err)
		}
		warned := slices.Contains(o.Warnings, "flags ignored because --config is given: --kubeconfig")
		if o.Client.Kubeconfig != c.want || warned == (c.want == "flag") {
			t.Errorf("%+v: kubeconfig is %q, with warnings %q", c, o.Client.Kubeconfig, o.Warnings)
		}
	}
}

func TestNodeName(t *testing.T) {
	host, _ := os.Hostname()
	if got := load(t).Proxy.NodeName; got != strings.ToLower(host) {
		t.Errorf("the default name is %q, on host %q", got, host)
	}
	if got := load(t, "--hostname-override=", configFlag(t, header+"hostnameOverride: filed")).Proxy.NodeName; got != "filed" {
		t.Errorf("with an empty flag the name is %q, want the file's", got)
	}
}

func TestLoadAgainKeepsNothingOfTheOldFile(t *testing.T) {
	f := parse(t, input{file: "mode: nftables\noomScoreAdj: 1\nfeatureGates: {Old: true}"}.commandLine(t)...)
	first, err := f.Load()
	if err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(first.ConfigFile, []byte(header), 0o600); err != nil {
		t.Fatal(err)
	}
	second, err := f.Load()
	if err != nil {
		t.Fatal(err)
	}
	wantSettings(t, second, defaultOptions())
	wantWarnings(t, second)
}

func TestVersionNeedsNoValidConfiguration(t *testing.T) {
	for flag, want := range map[string]VersionFormat{"--version": VersionShort, "--version=raw": VersionRaw} {
		if got := load(t, flag, "--config=missing").Version; got != want {
			t.Errorf("%s asks for %q, want %q", flag, got, want)
		}
	}
}

func TestConfigzShowsWhatIsInForce(t *testing.T) {
	o := load(t, input{args: "--v=3", file: "metricsBindAddress: 0.0.0.0\nunknown: 1"}.commandLine(t)...)
	var body map[string]v1alpha1.KubeProxyConfiguration
	if err := json.Unmarshal(o.Configz, &body); err != nil {
		t.Fatal(err)
	}
	c := body["kubeproxy.config.k8s.io"]
	if len(body) != 1 || c.Kind != "KubeProxyConfiguration" || c.Mode != "iptables" || c.HostnameOverride != "worker" ||
		c.Logging.Verbosity != 3 || c.MetricsBindAddress != "0.0.0.0:10249" || c.IPTables.SyncPeriod.Duration != 30*time.Second {
		t.Errorf("the body is %s", o.Configz)
	}
}

func TestFlagzHidesAPassword(t *testing.T) {
	flagz := load(t, "--master=https://user:secret@api.example", "--profiling").Flagz
	if strings.Contains(flagz, "secret") || !strings.Contains(flagz, "@api.example\n") || !strings.Contains(flagz, "\nprofiling=true\n") {
		t.Errorf("the body is:\n%s", flagz)
	}
}

func TestWriteConfigNamesAFailure(t *testing.T) {
	path := filepath.Join(t.TempDir(), "missing", "config.yaml")
	if err := load(t, "--write-config-to="+path).WriteConfig(); err == nil || !strings.Contains(err.Error(), path) {
		t.Errorf("got %v, want an error that names %s", err, path)
	}
}
