package options

import (
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"
)

func loadError(t *testing.T, args ...string) string {
	t.Helper()
	_, err := parse(t, args...).Load()
	if err == nil {
		t.Fatalf("%q was accepted", args)
	}
	if strings.ContainsFunc(err.Error(), unicode.IsControl) {
		t.Errorf("%q is not one plain line", err)
	}
	return err.Error()
}

func TestInvalidValues(t *testing.T) {
	for in, want := range map[input]string{
		{args: "--proxy-mode=userspace"}:                                                               `mode (--proxy-mode): "userspace" is not one of ["iptables" "ipvs" "nftables"]`,
		{args: "--default-balance=rr"}:                                                                 `--default-balance: "rr" is not one of`,
		{args: "--from-files="}:                                                                        "--from-files: the path is empty",
		{args: "--version=long"}:                                                                       `--version: "long"`,
		{args: "--metrics-port=0"}:                                                                     "the metrics server cannot be disabled",
		{args: "--kube-api-qps=NaN"}:                                                                   "clientConnection.qps (--kube-api-qps): NaN",
		{args: "--kube-api-content-type=application/yaml"}:                                             `clientConnection.contentType (--kube-api-content-type): "application/yaml"`,
		{args: "--cluster-cidr=10.0.0.0/8,11.0.0.0/8"}:                                                 "more than one CIDR of a family",
		{args: "--nodeport-addresses=primary,primary"}:                                                 `"primary" is repeated`,
		{args: "--proxy-mode=nftables --iptables-sync-period=0"}:                                       "nftables.syncPeriod (--iptables-sync-period): 0s is not above zero",
		{args: "--proxy-mode=ipvs --ipvs-exclude-cidrs=x"}:                                             `ipvs.excludeCIDRs (--ipvs-exclude-cidrs): "x" is not a CIDR`,
		{args: "--detect-local-mode=BridgeInterface"}:                                                  "detectLocal.bridgeInterface: detectLocalMode requires it",
		{args: `--detect-local-mode=BridgeInterface --pod-bridge-interface=a"b`}:                       "is not an interface name",
		{args: "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=sixteen-letters-"}: "is not an interface name",
		{file: "iptables: {syncPeriod: 30}"}:                                                           `iptables.syncPeriod: cannot use 30: must be a duration with a unit`,
		{file: "iptables: {minSyncPeriod: 31s}"}:                                                       "iptables.minSyncPeriod: 31s is longer than syncPeriod, which is 30s",
		{file: "iptables: true"}:                                                                       "iptables: cannot use true: must be a mapping",
		{file: "clusterCIDR: [10.0.0.0/8]"}:                                                            `clusterCIDR: cannot use ["10.0.0.0/8"]: must be one string, as in "10.244.0.0/16,fd00:244::/56"`,
		{file: "hostnameOverride: 12"}:                                                                 "hostnameOverride: cannot use 12: must be a string (put it in quotes)",
		{file: "nodePortAddresses: primary"}:                                                           "nodePortAddresses: cannot use \"primary\": must be a list",
		{file: "featureGates: {A: maybe}"}:                                                             "featureGates.A: cannot use \"maybe\": must be true or false",
		{file: "conntrack: {min: 3000000000}"}:                                                         "conntrack.min: cannot use 3000000000: must be a whole number in range",
		{file: "clusterCIDR: {a: 1, b: 2}"}:                                                            "clusterCIDR",
		{file: "logging: {vmodule: [{verbosity: 1}]}"}:                                                 "logging.vmodule:",
		{file: `mode: "a\nb\e[2J"`}:                                                                    `mode: "a\nb\x1b[2J" is not one of`,
	} {
		if got := loadError(t, in.commandLine(t)...); !strings.Contains(got, want) {
			t.Errorf("%s: the error is %q, want it to contain %q", in, got, want)
		}
	}
}

func TestEveryInvalidFieldIsNamedOnce(t *testing.T) {
	flag := configFlag(t, header+`
bindAddress: here
clusterCIDR: 10.0.0.0/33
configSyncPeriod: -1s
detectLocalMode: ClusterCIDR
enableProfiling: sometimes
healthzBindAddress: localhost:10256
metricsBindAddress: 127.0.0.1:65536
nodePortAddresses: [10.0.0.1]
oomScoreAdj: -1001
clientConnection: {burst: -1}
conntrack: {maxPerCore: -1, min: many, tcpCloseWaitTimeout: 1 hour, udpTimeout: -1s}
iptables: {masqueradeBit: 32, syncPeriod: -1s}
logging: {format: xml}
`)
	message := loadError(t, flag)
	problems, ok := strings.CutPrefix(message, "invalid configuration in "+strings.TrimPrefix(flag, "--config=")+": ")
	if !ok {
		t.Fatalf("%q does not name the file", message)
	}
	var got []string
	for problem := range strings.SplitSeq(problems, "; ") {
		field, _, _ := strings.Cut(problem, ": ")
		got = append(got, field)
	}
	slices.Sort(got)
	want := strings.Fields(`bindAddress clientConnection.burst clusterCIDR configSyncPeriod
		conntrack.maxPerCore conntrack.min conntrack.tcpCloseWaitTimeout conntrack.udpTimeout
		enableProfiling healthzBindAddress iptables.masqueradeBit iptables.syncPeriod
		logging.format metricsBindAddress nodePortAddresses oomScoreAdj`)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("fields in %q (-want +got):\n%s", message, diff)
	}
}

func TestUnusableFiles(t *testing.T) {
	for text, want := range map[string]string{
		"":                                       "the file is empty",
		"# nothing\n":                            "the file is empty",
		"- mode: ipvs\n":                         "not a YAML or JSON object",
		header + "iptables:\n\tmin: 1\n":         "line 4 has a tab",
		header + "mode:\u00a0ipvs\nportRange:\n": "line 3 has a tab or a no-break space",
		header + "a: &a " + strings.Repeat("x", 100_000) + "\nb: [" + strings.Repeat("*a,", 5000) + "]": "line 4: aliases such as *a add over 1 MiB",
		header + "mode: [\n":                          "line 3",
		"mode: ipvs\n":                                `apiVersion is "" and kind is ""`,
		"apiVersion: v1\nkind: ConfigMap\n":           `kind is "ConfigMap"`,
		header + strings.Repeat("#\n", maxFileSize/2): "larger than 1 MiB",
	} {
		if got := loadError(t, configFlag(t, text)); !strings.Contains(got, want) {
			t.Errorf("%.40q: the error is %q, want it to contain %q", text, got, want)
		}
	}
	if got := loadError(t, "--config=testdata/missing"); !strings.Contains(got, "testdata/missing: no such file") {
		t.Errorf("a missing file gives %q", got)
	}
}

func TestWarnings(t *testing.T) {
	const unused = "settings that have no effect: "
	for in, want := range map[input]string{
		{args: "--boot-id-file=x --skip_headers --config-sync-period=1m"}:       unused + "--boot-id-file, --skip-headers, configSyncPeriod (--config-sync-period)",
		{args: "--from-files=x --kubeconfig=k --master=m"}:                      unused + "--master, clientConnection.kubeconfig (--kubeconfig)",
		{args: "--proxy-mode=nftables --iptables-masquerade-bit=3"}:             unused + "iptables.masqueradeBit (--iptables-masquerade-bit)",
		{args: "--detect-local-mode=NodeCIDR --cluster-cidr=10.0.0.0/8"}:        unused + "clusterCIDR (--cluster-cidr)",
		{file: "nftables: {masqueradeAll: true}\nwinkernel: {enableDSR: true}"}: unused + "nftables.masqueradeAll, winkernel",
		{args: "--log-json-split-stream", file: "logging: {options: {text: {splitStream: true}}}"}: unused +
			"logging.options.json.splitStream (--log-json-split-stream), logging.options.text.splitStream",
		{file: "ClusterCIDR: 10.0.0.0/8"}:                                               `unknown fields, ignored: "ClusterCIDR"`,
		{file: "configSyncPeriod:\nextra: 1"}:                                           `unknown fields, ignored: "extra"`,
		{file: "mode: ipvs\nmode: iptables"}:                                            `repeated fields, of which the last counts: "mode" on line 4`,
		{file: "---\nmode: ipvs"}:                                                       "only the first document of the configuration file is read",
		{file: "ipvs: {excludeCIDRs: [x]}"}:                                             `ipvs.excludeCIDRs entry "x" is not a CIDR, and is ignored`,
		{file: "nodePortAddresses: [localhost]\niptables: {localhostNodePorts: false}"}: "nodePortAddresses names loopback, which is not served because iptables.localhostNodePorts is false",
	} {
		t.Run(in.String(), func(t *testing.T) { wantWarnings(t, load(t, in.commandLine(t)...), want) })
	}
}

func TestOtherModesSayThatTheRulesAreNFTables(t *testing.T) {
	for mode, want := range map[string]int{"": 1, "iptables": 1, "ipvs": 1, "nftables": 0} {
		got := load(t, "--proxy-mode="+mode).Warnings
		if len(got) != want || want == 1 && !strings.Contains(got[0], "written with nftables") {
			t.Errorf("mode %q gives the warnings %q", mode, got)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(header + "iptables: {syncPeriod: 1, masqueradeBit: {a: {b: {c: 1}}}}")
	f.Add(header + "logging: {options: {text: {infoBufferSize: x}}}\nconntrack: {tcpCloseWaitTimeout: []}")
	f.Fuzz(func(t *testing.T, text string) {
		o, err := parse(t, configFlag(t, text)).Load()
		if err == nil && (o.Proxy.SyncPeriod <= 0 || o.Proxy.MasqueradeBit > 31 || !o.MetricsAddress.IsValid()) {
			t.Errorf("accepted %+v", o)
		}
	})
}
