package options

import (
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// samples gives the meaning of each command line in testdata, as changes to the defaults.
var samples = map[string]struct {
	want     func(*Options)
	warnings []string
}{
	"every-field-zero": {want: func(o *Options) {
		o.Proxy.ClusterCIDRs = prefixes("10.244.0.0/16", "fd00:244::/32")
	}},
	"templated-ipvs": {want: func(o *Options) {
		inMode(o, ModeIPVS)
		o.Proxy.ClusterCIDRs, o.IPVSExcludeCIDRs = prefixes("10.244.0.0/16"), prefixes("192.0.2.0/24")
		o.Proxy.MasqueradeAll, o.Proxy.MasqueradeBit = true, 12
		o.Proxy.SyncPeriod, o.Proxy.MinSyncPeriod = 45*time.Second, 2*time.Second
		o.Proxy.DefaultBalance, o.Profiling, o.Client.QPS = model.BalanceSourceHash, true, 20
		o.Proxy.Behavior.AnswerARP = false
	}},
	"outdated": {want: func(o *Options) {
		inMode(o, ModeIPVS)
		o.Proxy.BindAddress, o.MetricsAddress = netip.MustParseAddr("192.168.0.11"), netip.MustParseAddrPort("0.0.0.0:10249")
		o.Conntrack.MaxPerCore, o.Conntrack.TCPCloseWait = 0, 0
		o.Client.Master, o.Logging.Verbosity = "https://api.example:6443", 2
	}, warnings: []string{
		`unknown fields, ignored: "conntrack.max", "ipvs.masqueradeAll", "metadata", "resourceContainer"`,
		"flags ignored because --config is given: --proxy-mode",
		"settings that have no effect: ipvs.scheduler",
		`unknown feature gates, ignored: "SupportIPVSProxyMode"`,
	}},
	"minimal": {want: func(o *Options) {
		inMode(o, ModeNFTables)
		o.HealthzAddress, o.MetricsAddress = netip.MustParseAddrPort("[::]:10256"), netip.MustParseAddrPort("[::1]:10249")
		o.Proxy.DetectLocal, o.Client.ContentType = DetectNodeCIDR, "application/json"
		o.Logging = Logging{JSON: true, Verbosity: 3}
	}},
	"static-pod": {want: func(o *Options) {
		o.Client.Master, o.Conntrack.MaxPerCore, o.OOMScoreAdj = "https://api.example:6443", 65536, -900
		o.Proxy.SyncPeriod, o.Proxy.MinSyncPeriod = 2*time.Minute, 5*time.Second
	}, warnings: []string{
		"settings that have no effect: ipvs.syncPeriod (--ipvs-sync-period)",
		`unknown feature gates, ignored: "OtherGate", "RetiredGate"`,
	}},
	"embedded-ipv6": {want: func(o *Options) {
		inMode(o, ModeNFTables)
		o.Proxy.ClusterCIDRs, o.HealthzAddress = prefixes("fd00:244::/32"), netip.MustParseAddrPort("[::1]:10256")
		o.Conntrack.MaxPerCore, o.Conntrack.TCPEstablished = 0, 0
		o.Logging = Logging{VModule: "runner=5", File: "/var/log/proxy.log"}
	}},
}

func sampleArgs(t *testing.T, name string) []string {
	t.Helper()
	return strings.Fields(readText(t, "testdata/"+name+".args"))
}

func TestSamples(t *testing.T) {
	if files, _ := filepath.Glob("testdata/*.args"); len(files) != len(samples) {
		t.Errorf("testdata has %d command lines, but %d have a stated meaning", len(files), len(samples))
	}
	for name, sample := range samples {
		t.Run(name, func(t *testing.T) {
			want := defaultOptions()
			want.Client.Kubeconfig = "/etc/proxy/kubeconfig"
			sample.want(want)
			got := load(t, sampleArgs(t, name)...)
			wantSettings(t, got, want)
			wantWarnings(t, got, sample.warnings...)
		})
	}
}

func TestWrittenConfigMeansTheSame(t *testing.T) {
	for name := range samples {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "written.yaml")
			want := load(t, append(sampleArgs(t, name), "--write-config-to="+path)...)
			if err := want.WriteConfig(); err != nil {
				t.Fatal(err)
			}
			want.WriteConfigTo, want.Client.Master, want.Logging.File = "", "", "" // these have no field
			wantSettings(t, load(t, "--config="+path), want)
		})
	}
}

func TestWaysOfSavingAFile(t *testing.T) {
	windows := func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") }
	ways := map[string]func(string) string{
		"CRLF":            windows,
		"byte order mark": func(text string) string { return "\ufeff" + text },
		"no last newline": strings.TrimSpace,
		"document marks":  func(text string) string { return "# proxy\n---\n" + text + "---\n" },
		"UTF-16": func(text string) string {
			var saved []byte
			for _, unit := range utf16.Encode([]rune("\ufeff" + windows(text))) {
				saved = append(saved, byte(unit), byte(unit>>8))
			}
			return string(saved)
		},
	}
	for _, file := range []string{"testdata/templated-ipvs.yaml", "testdata/minimal.json"} {
		want := load(t, "--config="+file)
		for name, save := range ways {
			t.Run(file+"/"+name, func(t *testing.T) {
				got := load(t, configFlag(t, save(readText(t, file))))
				wantSettings(t, got, want)
				if len(got.Warnings) != len(want.Warnings) {
					t.Errorf("warnings are %q, want %q", got.Warnings, want.Warnings)
				}
			})
		}
	}
}
