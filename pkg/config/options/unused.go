package options

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"k8s.io/kube-proxy/config/v1alpha1"
)

// noteUnused warns of the settings that have no effect here, if they differ from their default. Installers write out
// every default, so a warning about those would appear on every node.
func (f *Flags) noteUnused(cfg *v1alpha1.KubeProxyConfiguration, r *report) {
	var unused []string
	for path, changed := range f.withoutEffect(cfg) {
		if changed {
			unused = append(unused, r.name(path))
		}
	}
	for _, flag := range f.inert {
		if f.given(flag) {
			unused = append(unused, "--"+flag)
		}
	}
	switch {
	case strings.HasPrefix(f.version, "v"):
		unused = append(unused, "--version="+f.version)
	case f.version != "" && f.version != "false":
		r.invalid("--version", "%q is not true, false or raw", f.version)
	}
	slices.Sort(unused)
	r.warnOf("settings that have no effect", unused)

	var gates []string
	for _, gate := range slices.Sorted(maps.Keys(cfg.FeatureGates)) {
		if gate != gateExternalIPs && gate != gateLocalhostNodePorts {
			gates = append(gates, strconv.Quote(gate))
		}
	}
	r.warnOf("unknown feature gates, ignored", gates)
}

// withoutEffect maps each field that can be without effect to whether it deserves a warning: it is without effect in
// this configuration, and does not hold its default.
func (f *Flags) withoutEffect(cfg *v1alpha1.KubeProxyConfiguration) map[string]bool {
	def, mode, detector := defaults(), Mode(cfg.Mode), DetectLocalMode(cfg.DetectLocalMode)
	ipt, ipvs, nft, log := cfg.IPTables, cfg.IPVS, cfg.NFTables, cfg.Logging
	return map[string]bool{
		"--master":                    len(f.fromFiles) > 0 && f.master != "",
		"clientConnection.kubeconfig": len(f.fromFiles) > 0 && cfg.ClientConnection.Kubeconfig != "",

		"configSyncPeriod":            cfg.ConfigSyncPeriod != def.ConfigSyncPeriod,
		"portRange":                   cfg.PortRange != "",
		"showHiddenMetricsForVersion": cfg.ShowHiddenMetricsForVersion != "",
		"windowsRunAsService":         cfg.WindowsRunAsService,
		"winkernel":                   cfg.Winkernel != def.Winkernel,

		"logging.flushFrequency":              log.FlushFrequency != def.Logging.FlushFrequency,
		"logging.options.text.splitStream":    log.Options.Text.SplitStream,
		"logging.options.json.splitStream":    log.Options.JSON.SplitStream,
		"logging.options.text.infoBufferSize": !log.Options.Text.InfoBufferSize.IsZero(),
		"logging.options.json.infoBufferSize": !log.Options.JSON.InfoBufferSize.IsZero(),

		"clusterCIDR":                     detector != DetectClusterCIDR && cfg.ClusterCIDR != "",
		"detectLocal.bridgeInterface":     detector != DetectBridgeInterface && cfg.DetectLocal.BridgeInterface != "",
		"detectLocal.interfaceNamePrefix": detector != DetectInterfaceNamePrefix && cfg.DetectLocal.InterfaceNamePrefix != "",

		"iptables.masqueradeAll":      mode == ModeNFTables && ipt.MasqueradeAll,
		"iptables.masqueradeBit":      mode == ModeNFTables && *ipt.MasqueradeBit != *def.IPTables.MasqueradeBit,
		"iptables.localhostNodePorts": mode != ModeIPTables && !*ipt.LocalhostNodePorts,
		"iptables.syncPeriod":         mode != ModeIPTables && ipt.SyncPeriod != def.IPTables.SyncPeriod,
		"iptables.minSyncPeriod":      mode != ModeIPTables && ipt.MinSyncPeriod.Duration != 0,

		"nftables.masqueradeAll": mode != ModeNFTables && nft.MasqueradeAll,
		"nftables.masqueradeBit": mode != ModeNFTables && *nft.MasqueradeBit != *def.NFTables.MasqueradeBit,
		"nftables.syncPeriod":    mode != ModeNFTables && nft.SyncPeriod != def.NFTables.SyncPeriod,
		"nftables.minSyncPeriod": mode != ModeNFTables && nft.MinSyncPeriod.Duration != 0,

		"ipvs.syncPeriod":    mode != ModeIPVS && ipvs.SyncPeriod != def.IPVS.SyncPeriod,
		"ipvs.minSyncPeriod": mode != ModeIPVS && ipvs.MinSyncPeriod.Duration != 0,
		"ipvs.scheduler":     ipvs.Scheduler != "" && !f.schedulerApplies(cfg),
		"ipvs.strictARP":     mode != ModeIPVS && ipvs.StrictARP,
		"ipvs.tcpTimeout":    ipvs.TCPTimeout.Duration != 0,
		"ipvs.tcpFinTimeout": ipvs.TCPFinTimeout.Duration != 0,
		"ipvs.udpTimeout":    ipvs.UDPTimeout.Duration != 0,
	}
}
