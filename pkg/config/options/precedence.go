package options

import (
	"os"

	"github.com/spf13/pflag"
	"k8s.io/kube-proxy/config/v1alpha1"
)

// configuration returns a defaulted but unchecked configuration, from the file
// if there is one and otherwise from the flags.
func (f *Flags) configuration(r *report) (*v1alpha1.KubeProxyConfiguration, error) {
	if f.configFile == "" {
		return f.fromFlags(r), nil
	}
	cfg, err := readFile(f.configFile, r)
	if err != nil {
		return nil, err
	}
	setDefaults(cfg)

	var ignored []string
	f.visitGivenFields(func(flag, path string) {
		if f.override(cfg, flag) {
			r.setBy(path, flag)
		} else {
			ignored = append(ignored, "--"+flag)
		}
	})
	r.warnOf("flags ignored because --config is given", ignored)
	return cfg, nil
}

func (f *Flags) fromFlags(r *report) *v1alpha1.KubeProxyConfiguration {
	cfg := f.config.DeepCopy()
	setNameDefaults(cfg)
	f.visitGivenFields(func(flag, path string) { r.setBy(path, flag) })
	if Mode(cfg.Mode) != ModeNFTables {
		return cfg
	}

	// The nftables section has no flags of its own. In that mode, these three iptables flags set its fields instead.
	from, to, unset := &cfg.IPTables, &cfg.NFTables, defaults().IPTables
	to.MasqueradeAll, from.MasqueradeAll = from.MasqueradeAll, unset.MasqueradeAll
	to.SyncPeriod, from.SyncPeriod = from.SyncPeriod, unset.SyncPeriod
	to.MinSyncPeriod, from.MinSyncPeriod = from.MinSyncPeriod, unset.MinSyncPeriod
	r.setBy("nftables.syncPeriod", "iptables-sync-period")
	r.setBy("nftables.minSyncPeriod", "iptables-min-sync-period")
	return cfg
}

// visitGivenFields visits the flags on the command line that have a field.
func (f *Flags) visitGivenFields(visit func(flag, path string)) {
	f.set.VisitAll(func(flag *pflag.Flag) {
		if path, ok := f.fields[flag.Name]; ok && flag.Changed {
			visit(flag.Name, path)
		}
	})
}

// override copies a flag's value over the file's, and reports whether it is one of the few flags that may do so.
// kube-proxy lets the host name and the logging flags win: see Options.Complete in
// https://github.com/kubernetes/kubernetes/blob/master/cmd/kube-proxy/app/options.go
func (f *Flags) override(cfg *v1alpha1.KubeProxyConfiguration, flag string) bool {
	from, to := f.config.Logging.DeepCopy(), &cfg.Logging
	switch flag {
	case "hostname-override":
		// An empty $(NODE_NAME) leaves the file's name in force.
		if f.config.HostnameOverride != "" {
			cfg.HostnameOverride = f.config.HostnameOverride
		}
	case "kubeconfig":
		// kube-proxy ignores this flag beside --config. We use it only where kube-proxy would have had no credentials
		// at all, so that no working setup changes.
		if cfg.ClientConnection.Kubeconfig != "" || f.inCluster() {
			return false
		}
		cfg.ClientConnection.Kubeconfig = f.config.ClientConnection.Kubeconfig
	case "v":
		to.Verbosity = from.Verbosity
	case "vmodule":
		to.VModule = from.VModule
	case "logging-format":
		to.Format = from.Format
	case "log-flush-frequency":
		to.FlushFrequency = from.FlushFrequency
	case "log-text-split-stream":
		to.Options.Text.SplitStream = from.Options.Text.SplitStream
	case "log-json-split-stream":
		to.Options.JSON.SplitStream = from.Options.JSON.SplitStream
	case "log-text-info-buffer-size":
		to.Options.Text.InfoBufferSize = from.Options.Text.InfoBufferSize
	case "log-json-info-buffer-size":
		to.Options.JSON.InfoBufferSize = from.Options.JSON.InfoBufferSize
	default:
		return false
	}
	return true
}

// listenPorts returns the ports for listen addresses that name none.
func (f *Flags) listenPorts(r *report) (healthz, metrics int32) {
	if f.configFile != "" {
		return defaultHealthzPort, defaultMetricsPort
	}
	if f.metricsPort == 0 {
		r.invalid("--metrics-port", "the metrics server cannot be disabled")
	}
	return f.healthzPort, f.metricsPort
}

// hasServiceAccount reports whether client-go's in-cluster configuration is usable.
func hasServiceAccount() bool {
	_, err := os.Stat("/var/run/secrets/kubernetes.io/serviceaccount/token")
	return err == nil && os.Getenv("KUBERNETES_SERVICE_HOST") != "" && os.Getenv("KUBERNETES_SERVICE_PORT") != ""
}
