// Package options turns kube-proxy's flags and its KubeProxyConfiguration file
// into valid, typed settings.
//
// Both sources fill the same v1alpha1 structure, so one set of rules checks
// them. [Flags.Load] changes nothing on the host and can be called again when
// the file changes.
package options

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"

	"k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"
)

// Options is everything that the command line and the file ask for.
type Options struct {
	Proxy     Proxy
	Conntrack Conntrack
	Client    Client
	Logging   Logging

	// A zero HealthzAddress disables the health server.
	HealthzAddress, MetricsAddress netip.AddrPort
	BindAddressHardFail            bool
	Profiling                      bool

	OOMScoreAdj int
	// IPVSExcludeCIDRs hold the IPVS services that belong to someone else.
	IPVSExcludeCIDRs []netip.Prefix

	ConfigFile string
	FromFiles  []string

	// Actions that replace running the proxy. When Version is set, no other
	// field is: printing the version must work with a broken configuration.
	Version       VersionFormat
	WriteConfigTo string
	Cleanup       bool
	InitOnly      bool

	// Warnings name, once each, what was accepted but is not acted on.
	Warnings []string

	Configz []byte // the body of /configz, in JSON
	Flagz   string // the body of /flagz

	effective *v1alpha1.KubeProxyConfiguration
}

// Client says how to reach the API server. With neither Kubeconfig nor Master,
// the pod's service account is used.
type Client struct {
	Kubeconfig         string
	Master             string // overrides the kubeconfig's server
	ContentType        string
	AcceptContentTypes string
	QPS                float32
	Burst              int
}

// VersionFormat is the way in which --version asks for the version.
type VersionFormat string

// The values of --version. The zero value asks for nothing.
const (
	VersionShort VersionFormat = "true"
	VersionRaw   VersionFormat = "raw"
)

// Load reads the file named by --config, if any, combines it with the flags
// and checks the result. The error names every invalid value, on one line.
func (f *Flags) Load() (*Options, error) {
	if v := VersionFormat(f.version); v == VersionShort || v == VersionRaw {
		return &Options{Version: v}, nil
	}

	r := &report{file: f.configFile, flagOf: map[string]string{}}
	cfg, err := f.configuration(r)
	if err != nil {
		return nil, err
	}
	healthzPort, metricsPort := f.listenPorts(r)
	o := &Options{
		Proxy:               f.proxy(cfg, r),
		Conntrack:           conntrack(cfg.Conntrack, r),
		Client:              f.client(cfg, r),
		Logging:             f.logging(cfg.Logging, r),
		HealthzAddress:      listenAddress("healthzBindAddress", &cfg.HealthzBindAddress, healthzPort, r),
		MetricsAddress:      listenAddress("metricsBindAddress", &cfg.MetricsBindAddress, metricsPort, r),
		BindAddressHardFail: cfg.BindAddressHardFail,
		Profiling:           cfg.EnableProfiling,
		OOMScoreAdj:         within("oomScoreAdj", *cfg.OOMScoreAdj, -1000, 1000, r),
		IPVSExcludeCIDRs:    excludedCIDRs(cfg, r),
		ConfigFile:          f.configFile,
		FromFiles:           f.fromFiles,
		WriteConfigTo:       f.writeConfigTo,
		Cleanup:             f.cleanup,
		InitOnly:            f.initOnly,
		Flagz:               f.flagz(),
		effective:           cfg,
	}
	positive("configSyncPeriod", cfg.ConfigSyncPeriod, r)
	f.noteUnused(cfg, r)
	if err := r.err(); err != nil {
		return nil, err
	}
	o.Warnings = r.warnings

	o.Configz, err = json.Marshal(map[string]*v1alpha1.KubeProxyConfiguration{v1alpha1.GroupName: cfg})
	if err != nil {
		return nil, fmt.Errorf("encode the configuration: %w", err)
	}
	return o, nil
}

// WriteConfig writes the configuration in force to WriteConfigTo, as YAML that
// --config reads back.
func (o *Options) WriteConfig() error {
	text, err := yaml.Marshal(o.effective)
	if err == nil {
		err = os.WriteFile(o.WriteConfigTo, text, 0o644)
	}
	if err != nil {
		return fmt.Errorf("--write-config-to: %w", err)
	}
	return nil
}
