package options

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/spf13/pflag"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"

// parse reads a command line, outside a cluster.
func parse(t *testing.T, args ...string) *Flags {
	t.Helper()
	f, fs := NewFlags(), pflag.NewFlagSet("test", pflag.ContinueOnError)
	f.inCluster = func() bool { return false }
	f.AddTo(fs)
	if err := fs.Parse(args); err != nil {
		t.Fatal(err)
	}
	return f
}

func load(t *testing.T, args ...string) *Options {
	t.Helper()
	o, err := parse(t, args...).Load()
	if err != nil {
		t.Fatal(err)
	}
	return o
}

// configFlag saves text, and returns the flag that names the file.
func configFlag(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return "--config=" + path
}

// input is a command line, and the fields of a file if there is one.
type input struct{ args, file string }

func (in input) String() string { return strings.TrimSpace(in.args + " " + in.file) }

func (in input) commandLine(t *testing.T) []string {
	t.Helper()
	args := append([]string{"--hostname-override=worker"}, strings.Fields(in.args)...)
	if in.file != "" {
		args = append(args, configFlag(t, header+in.file))
	}
	return args
}

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func prefixes(cidrs ...string) (list []netip.Prefix) {
	for _, cidr := range cidrs {
		list = append(list, netip.MustParsePrefix(cidr))
	}
	return list
}

var (
	everywhere  = prefixes("0.0.0.0/0", "::/0")
	localhostV4 = model.PerFamily[bool]{model.IPv4: true}
)

// defaultOptions spells out kube-proxy's defaults.
func defaultOptions() *Options {
	return &Options{
		Proxy: Proxy{
			NodeName: "worker", Mode: ModeIPTables, DetectLocal: DetectClusterCIDR, MasqueradeBit: 14,
			NodePorts:   NodePortAddresses{CIDRs: everywhere, RouteLocalnet: true},
			Behavior:    behaviors[ModeIPTables],
			ExternalIPs: true, AvoidDeadNodes: true, RetryRefused: true, ResetGone: true,
			SyncPeriod: 30 * time.Second, DefaultBalance: model.BalanceRandom,
		},
		Conntrack:      Conntrack{MaxPerCore: 32768, Min: 131072, TCPEstablished: 24 * time.Hour, TCPCloseWait: time.Hour},
		Client:         Client{ContentType: "application/vnd.kubernetes.protobuf", QPS: 5, Burst: 10},
		HealthzAddress: netip.MustParseAddrPort("0.0.0.0:10256"),
		MetricsAddress: netip.MustParseAddrPort("127.0.0.1:10249"),
		OOMScoreAdj:    -999,
	}
}

// inMode gives o the defaults of a mode other than iptables.
func inMode(o *Options, mode Mode) {
	o.Proxy.Behavior = behaviors[mode]
	o.Proxy.Mode, o.Proxy.NodePorts = mode, NodePortAddresses{CIDRs: everywhere}
	if mode == ModeNFTables {
		o.Proxy.NodePorts = NodePortAddresses{Primary: true}
	}
}

var addresses = cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{}, netip.Prefix{})

// wantSettings compares what the proxy acts on.
func wantSettings(t *testing.T, got, want *Options) {
	t.Helper()
	descriptive := cmpopts.IgnoreFields(Options{}, "ConfigFile", "Warnings", "Configz", "Flagz")
	if diff := cmp.Diff(want, got, addresses, descriptive, cmpopts.IgnoreUnexported(Options{})); diff != "" {
		t.Errorf("settings (-want +got):\n%s", diff)
	}
}

// wantWarnings ignores the notice about the mode, which has a test of its own.
func wantWarnings(t *testing.T, got *Options, want ...string) {
	t.Helper()
	aboutMode := cmpopts.IgnoreSliceElements(func(w string) bool { return strings.HasPrefix(w, "mode is ") })
	if diff := cmp.Diff(append([]string{}, want...), append([]string{}, got.Warnings...), aboutMode); diff != "" {
		t.Errorf("warnings (-want +got):\n%s", diff)
	}
}
