package options

import (
	"fmt"
	"net/url"
	"strings"

	"github.com/spf13/pflag"
	cliflag "k8s.io/component-base/cli/flag"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
)

// Flags is the command line: kube-proxy's flags, and nftproxy's own.
type Flags struct {
	set *pflag.FlagSet
	// config receives the flags that have a field in the file, and fields
	// gives that field's path for each of them.
	config *v1alpha1.KubeProxyConfiguration
	fields map[string]string
	inert  []string // flags that are accepted only so that a command line still starts

	configFile, master, writeConfigTo, version string
	cleanup, initOnly                          bool
	healthzPort, metricsPort                   int32

	logFile                      string
	logToStderr, alsoLogToStderr bool

	fromFiles      []string
	defaultBalance string
	serviceMetrics bool
	avoidDeadNodes bool
	retryRefused   bool
	resetGone      bool

	inCluster func() bool
}

// NewFlags returns the flags with their default values.
func NewFlags() *Flags {
	f := &Flags{
		set:       pflag.NewFlagSet("nftproxy", pflag.ContinueOnError),
		config:    defaults(),
		fields:    map[string]string{},
		inCluster: hasServiceAccount,
	}
	f.defineGeneral()
	f.defineTraffic()
	f.defineHost()
	f.defineServers()
	f.defineLogging()
	f.defineUnused()
	return f
}

// AddTo adds the flags to fs, and makes it read "_" in a flag's name as "-".
func (f *Flags) AddTo(fs *pflag.FlagSet) {
	fs.SetNormalizeFunc(cliflag.WordSepNormalizeFunc)
	fs.AddFlagSet(f.set)
}

// field records the file's field for a flag, and returns the flag's name.
func (f *Flags) field(flag, path string) string {
	f.fields[flag] = path
	return flag
}

func (f *Flags) given(flag string) bool { return f.set.Changed(flag) }

func (f *Flags) defineGeneral() {
	fs, c := f.set, &f.config.ClientConnection
	fs.StringVar(&f.configFile, "config", "",
		"KubeProxyConfiguration `file`, reloaded when it changes; it replaces the flags that have a field in it")
	fs.StringArrayVar(&f.fromFiles, "from-files", nil,
		"read Services and EndpointSlices from this file or folder instead of an API server (repeatable `path`)")
	fs.StringVar(&f.config.HostnameOverride, f.field("hostname-override", "hostnameOverride"), "",
		"`name` of this Node (default: the host name)")
	fs.Var(cliflag.NewMapStringBool(&f.config.FeatureGates), f.field("feature-gates", "featureGates"),
		"feature gates, as `Name=true,...`")

	fs.StringVar(&c.Kubeconfig, f.field("kubeconfig", "clientConnection.kubeconfig"), "",
		"kubeconfig `file` (default: the pod's service account)")
	fs.StringVar(&f.master, "master", "", "`URL` of the API server, overriding the kubeconfig's")
	fs.Float32Var(&c.QPS, f.field("kube-api-qps", "clientConnection.qps"), c.QPS, "requests a second to the API server")
	fs.Int32Var(&c.Burst, f.field("kube-api-burst", "clientConnection.burst"), c.Burst, "burst of requests to the API server")
	fs.StringVar(&c.ContentType, f.field("kube-api-content-type", "clientConnection.contentType"), c.ContentType,
		"media `type` spoken with the API server")

	fs.BoolVar(&f.cleanup, "cleanup", false, "remove the proxy's rules and exit")
	fs.BoolVar(&f.initOnly, "init-only", false,
		"do the steps that need full privileges and exit; a later run needs only CAP_NET_ADMIN")
	fs.StringVar(&f.writeConfigTo, "write-config-to", "", "write the configuration to this `file` and exit")
	fs.StringVar(&f.version, "version", "", "print the version and exit; the `format` raw adds build details")
	fs.Lookup("version").NoOptDefVal = string(VersionShort)
}

func (f *Flags) defineTraffic() {
	fs, c := f.set, f.config
	fs.StringVar((*string)(&c.Mode), f.field("proxy-mode", "mode"), string(c.Mode),
		"kube-proxy `mode` whose settings and defaults apply: iptables, ipvs or nftables; the rules are always nftables")
	fs.StringVar(&c.BindAddress, f.field("bind-address", "bindAddress"), c.BindAddress,
		"`IP` to use in place of the Node's IP of the same family; nothing is bound to it")
	fs.StringSliceVar(&c.NodePortAddresses, f.field("nodeport-addresses", "nodePortAddresses"), nil,
		"where NodePorts answer: `CIDRs`, primary, localhost or all (default: primary in nftables mode, else all)")
	fs.BoolVar(c.IPTables.LocalhostNodePorts, f.field("iptables-localhost-nodeports", "iptables.localhostNodePorts"), true,
		"in iptables mode, serve NodePorts from 127.0.0.1")

	fs.StringVar((*string)(&c.DetectLocalMode), f.field("detect-local-mode", "detectLocalMode"), string(c.DetectLocalMode),
		"`way` to recognise traffic from pods: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix")
	fs.StringVar(&c.ClusterCIDR, f.field("cluster-cidr", "clusterCIDR"), "",
		"pod `CIDRs`, at most one of each family, for ClusterCIDR")
	fs.StringVar(&c.DetectLocal.BridgeInterface, f.field("pod-bridge-interface", "detectLocal.bridgeInterface"), "",
		"`name` of the pods' bridge, for BridgeInterface")
	fs.StringVar(&c.DetectLocal.InterfaceNamePrefix, f.field("pod-interface-name-prefix", "detectLocal.interfaceNamePrefix"), "",
		"`prefix` of the pods' interface names, for InterfaceNamePrefix")
	fs.BoolVar(&c.IPTables.MasqueradeAll, f.field("masquerade-all", "iptables.masqueradeAll"), false,
		"masquerade every connection to a ClusterIP")
	fs.Int32Var(c.IPTables.MasqueradeBit, f.field("iptables-masquerade-bit", "iptables.masqueradeBit"), *c.IPTables.MasqueradeBit,
		"packet mark `bit` that asks for masquerading, in iptables and ipvs modes")

	fs.StringVar(&f.defaultBalance, "default-balance", "",
		"`way` to choose endpoints for Services with no annotation: random or source-hash (default: random)")
	fs.StringVar(&c.IPVS.Scheduler, f.field("ipvs-scheduler", "ipvs.scheduler"), "",
		"in ipvs mode, the `name` sh selects source-hash")
	fs.BoolVar(&c.IPVS.StrictARP, f.field("ipvs-strict-arp", "ipvs.strictARP"), false,
		"in ipvs mode, answer no ARP for Service addresses")
	fs.BoolVar(&f.serviceMetrics, "service-metrics", false, "count connections for every Service, not only annotated ones")
	fs.BoolVar(&f.retryRefused, "retry-refused", true, "send a connection that a pod refuses to another pod")
	fs.BoolVar(&f.resetGone, "reset-gone", true, "end connections to a pod that has left its Service and answers nobody")
	fs.BoolVar(&f.avoidDeadNodes, "avoid-dead-nodes", true, "send no new connections to a node that has stopped answering")

	fs.DurationVar(&c.IPTables.SyncPeriod.Duration, f.field("iptables-sync-period", "iptables.syncPeriod"), c.IPTables.SyncPeriod.Duration,
		"longest delay before a failed sync is retried; a change twice this old is unhealthy")
	fs.DurationVar(&c.IPTables.MinSyncPeriod.Duration, f.field("iptables-min-sync-period", "iptables.minSyncPeriod"), 0,
		"least time between syncs (default: adapt to the load)")
	fs.DurationVar(&c.IPVS.SyncPeriod.Duration, f.field("ipvs-sync-period", "ipvs.syncPeriod"), c.IPVS.SyncPeriod.Duration,
		"--iptables-sync-period for ipvs mode")
	fs.DurationVar(&c.IPVS.MinSyncPeriod.Duration, f.field("ipvs-min-sync-period", "ipvs.minSyncPeriod"), 0,
		"--iptables-min-sync-period for ipvs mode")
}

func (f *Flags) defineHost() {
	fs, c := f.set, &f.config.Conntrack
	fs.Int32Var(c.MaxPerCore, f.field("conntrack-max-per-core", "conntrack.maxPerCore"), *c.MaxPerCore,
		"conntrack entries for each CPU; 0 leaves the limit alone")
	fs.Int32Var(c.Min, f.field("conntrack-min", "conntrack.min"), *c.Min,
		"least conntrack limit, whatever the number of CPUs")
	fs.DurationVar(&c.TCPEstablishedTimeout.Duration, f.field("conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout"),
		c.TCPEstablishedTimeout.Duration, "idle timeout of established TCP connections; 0 leaves it alone")
	fs.DurationVar(&c.TCPCloseWaitTimeout.Duration, f.field("conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout"),
		c.TCPCloseWaitTimeout.Duration, "timeout of TCP connections in CLOSE_WAIT; 0 leaves it alone")
	fs.BoolVar(&c.TCPBeLiberal, f.field("conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal"), false,
		"track TCP packets that fall outside the window")
	fs.DurationVar(&c.UDPTimeout.Duration, f.field("conntrack-udp-timeout", "conntrack.udpTimeout"), 0,
		"idle timeout of unanswered UDP flows; 0 leaves it alone")
	fs.DurationVar(&c.UDPStreamTimeout.Duration, f.field("conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout"), 0,
		"idle timeout of answered UDP flows; 0 leaves it alone")
	fs.Int32Var(f.config.OOMScoreAdj, f.field("oom-score-adj", "oomScoreAdj"), *f.config.OOMScoreAdj,
		"oom_score_adj of the process, from -1000 to 1000")
	fs.StringSliceVar(&f.config.IPVS.ExcludeCIDRs, f.field("ipvs-exclude-cidrs", "ipvs.excludeCIDRs"), nil,
		"`CIDRs` of IPVS services that clean-up must leave")
}

func (f *Flags) defineServers() {
	fs, c := f.set, f.config
	fs.StringVar(&c.HealthzBindAddress, f.field("healthz-bind-address", "healthzBindAddress"), "0.0.0.0:10256",
		"`IP:port` of /healthz, /livez and /readyz")
	fs.StringVar(&c.MetricsBindAddress, f.field("metrics-bind-address", "metricsBindAddress"), "127.0.0.1:10249",
		"`IP:port` of /metrics")
	fs.BoolVar(&c.BindAddressHardFail, f.field("bind-address-hard-fail", "bindAddressHardFail"), false,
		"exit when the health or metrics port is taken, instead of retrying")
	fs.BoolVar(&c.EnableProfiling, f.field("profiling", "enableProfiling"), false, "serve /debug/pprof on the metrics port")
	f.hidden(func(fs *pflag.FlagSet) {
		fs.Int32Var(&f.healthzPort, f.field("healthz-port", "healthzBindAddress"), defaultHealthzPort,
			"port for a --healthz-bind-address without one; 0 disables the server")
		fs.Int32Var(&f.metricsPort, f.field("metrics-port", "metricsBindAddress"), defaultMetricsPort,
			"port for a --metrics-bind-address without one")
	})
}

func (f *Flags) defineLogging() {
	fs, c := f.set, &f.config.Logging
	fs.VarP(logsapi.VerbosityLevelPflag(&c.Verbosity), f.field("v", "logging.verbosity"), "v", "log verbosity `level`")
	fs.Var(logsapi.VModuleConfigurationPflag(&c.VModule), f.field("vmodule", "logging.vmodule"),
		"log verbosity by source file")
	fs.StringVar(&c.Format, f.field("logging-format", "logging.format"), c.Format, "log `format`: text or json")
	fs.StringVar(&f.logFile, "log-file", "", "also append the log to this `file`")
	f.hidden(func(fs *pflag.FlagSet) {
		fs.BoolVar(&f.logToStderr, "logtostderr", true, "with --log-file, false keeps the log off standard error")
		fs.BoolVar(&f.alsoLogToStderr, "alsologtostderr", false, "overrides --logtostderr=false")
	})
}

// defineUnused defines the flags that have no effect here.
func (f *Flags) defineUnused() {
	c, log := f.config, &f.config.Logging
	f.hidden(func(fs *pflag.FlagSet) {
		fs.DurationVar(&c.ConfigSyncPeriod.Duration, f.field("config-sync-period", "configSyncPeriod"), c.ConfigSyncPeriod.Duration, "")
		fs.StringVar(&c.ShowHiddenMetricsForVersion, f.field("show-hidden-metrics-for-version", "showHiddenMetricsForVersion"), "", "")
		fs.StringVar(&c.PortRange, f.field("proxy-port-range", "portRange"), "", "")
		fs.DurationVar(&c.IPVS.TCPTimeout.Duration, f.field("ipvs-tcp-timeout", "ipvs.tcpTimeout"), 0, "")
		fs.DurationVar(&c.IPVS.TCPFinTimeout.Duration, f.field("ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout"), 0, "")
		fs.DurationVar(&c.IPVS.UDPTimeout.Duration, f.field("ipvs-udp-timeout", "ipvs.udpTimeout"), 0, "")
		fs.DurationVar(&log.FlushFrequency.Duration.Duration, f.field("log-flush-frequency", "logging.flushFrequency"),
			log.FlushFrequency.Duration.Duration, "")
		fs.BoolVar(&log.Options.Text.SplitStream, f.field("log-text-split-stream", "logging.options.text.splitStream"), false, "")
		fs.BoolVar(&log.Options.JSON.SplitStream, f.field("log-json-split-stream", "logging.options.json.splitStream"), false, "")
		fs.Var(&log.Options.Text.InfoBufferSize, f.field("log-text-info-buffer-size", "logging.options.text.infoBufferSize"), "")
		fs.Var(&log.Options.JSON.InfoBufferSize, f.field("log-json-info-buffer-size", "logging.options.json.infoBufferSize"), "")

		for _, name := range []string{
			"boot-id-file", "machine-id-file", "log-dir", "log-file-max-size", "log-backtrace-at", "stderrthreshold",
		} {
			fs.String(name, "", "")
			f.inert = append(f.inert, name)
		}
		for _, name := range []string{"add-dir-header", "one-output", "skip-headers", "skip-log-headers"} {
			fs.Bool(name, false, "")
			f.inert = append(f.inert, name)
		}
	})
}

// hidden adds the flags that define makes, and keeps them out of --help.
func (f *Flags) hidden(define func(*pflag.FlagSet)) {
	var fs pflag.FlagSet
	define(&fs)
	fs.VisitAll(func(flag *pflag.Flag) {
		flag.Hidden = true
		f.set.AddFlag(flag)
	})
}

// flagz lists the value of every flag.
func (f *Flags) flagz() string {
	var text strings.Builder
	f.set.VisitAll(func(flag *pflag.Flag) {
		value := flag.Value.String()
		// The metrics port has no authentication, and a URL can hold a password.
		if u, err := url.Parse(value); flag.Name == "master" && err == nil {
			value = u.Redacted()
		}
		fmt.Fprintf(&text, "%s=%s\n", flag.Name, oneLine(value))
	})
	return text.String()
}
