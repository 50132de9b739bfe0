package options

import (
	"cmp"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
)

const (
	configKind         = "KubeProxyConfiguration"
	defaultHealthzPort = 10256
	defaultMetricsPort = 10249
)

// defaults returns the configuration of a proxy that was told nothing.
func defaults() *v1alpha1.KubeProxyConfiguration {
	cfg := &v1alpha1.KubeProxyConfiguration{}
	cfg.SetGroupVersionKind(v1alpha1.SchemeGroupVersion.WithKind(configKind))
	setDefaults(cfg)
	return cfg
}

// setDefaults fills in a file's unset fields as kube-proxy does. A zero means the default, except in a pointer field,
// where only null does. See SetDefaults_KubeProxyConfiguration in
// https://github.com/kubernetes/kubernetes/blob/master/pkg/proxy/apis/config/v1alpha1/defaults.go
//
// Unlike there, minSyncPeriod stays zero, which lets the runner adapt to the load.
func setDefaults(cfg *v1alpha1.KubeProxyConfiguration) {
	setNameDefaults(cfg)

	fill(&cfg.ClientConnection.QPS, 5)
	fill(&cfg.ClientConnection.Burst, 10)
	fill(&cfg.ConfigSyncPeriod.Duration, 15*time.Minute)
	fill(&cfg.OOMScoreAdj, new(int32(-999)))
	fill(&cfg.Logging.FlushFrequency.Duration.Duration, 5*time.Second)
	cfg.Logging.FlushFrequency.SerializeAsString = true

	fill(&cfg.IPTables.SyncPeriod.Duration, 30*time.Second)
	fill(&cfg.IPVS.SyncPeriod.Duration, 30*time.Second)
	fill(&cfg.NFTables.SyncPeriod.Duration, 30*time.Second)
	fill(&cfg.IPTables.MasqueradeBit, new(int32(14)))
	fill(&cfg.NFTables.MasqueradeBit, new(int32(14)))
	fill(&cfg.IPTables.LocalhostNodePorts, new(true))

	fill(&cfg.Conntrack.MaxPerCore, new(int32(32768)))
	fill(&cfg.Conntrack.Min, new(int32(131072)))
	fill(&cfg.Conntrack.TCPEstablishedTimeout, &metav1.Duration{Duration: 24 * time.Hour})
	fill(&cfg.Conntrack.TCPCloseWaitTimeout, &metav1.Duration{Duration: time.Hour})
}

// setNameDefaults fills in the settings that are strings. It also applies to flags, where an empty string means the
// default, but the number 0 means 0.
func setNameDefaults(cfg *v1alpha1.KubeProxyConfiguration) {
	fill(&cfg.Mode, v1alpha1.ProxyMode(ModeIPTables))
	fill(&cfg.DetectLocalMode, v1alpha1.LocalMode(DetectClusterCIDR))
	fill(&cfg.ClientConnection.ContentType, runtime.ContentTypeProtobuf)
	fill(&cfg.Logging.Format, logsapi.DefaultLogFormat)
	fill(&cfg.BindAddress, "0.0.0.0")

	// The ports are added later, since flags of their own can supply them.
	if addr, ok := parseAddr(cfg.BindAddress); ok && addr.Is6() {
		fill(&cfg.HealthzBindAddress, "::")
		fill(&cfg.MetricsBindAddress, "::1")
	}
	fill(&cfg.HealthzBindAddress, "0.0.0.0")
	fill(&cfg.MetricsBindAddress, "127.0.0.1")
}

func fill[T comparable](setting *T, fallback T) { *setting = cmp.Or(*setting, fallback) }
