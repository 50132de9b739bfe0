package options

import (
	"net/netip"
	"os"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"
	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// The feature gates that have an effect. Both are on by default.
const (
	gateExternalIPs        = "AllowServiceExternalIPs"
	gateLocalhostNodePorts = "KubeProxyNFTablesLocalhostNodePorts"
)

func gateOn(cfg *v1alpha1.KubeProxyConfiguration, gate string) bool {
	on, set := cfg.FeatureGates[gate]
	return on || !set
}

// proxy checks the settings that shape the rules.
func (f *Flags) proxy(cfg *v1alpha1.KubeProxyConfiguration, r *report) Proxy {
	p := Proxy{
		NodeName:       nodeName(cfg.HostnameOverride, r),
		Mode:           oneOf("mode", Mode(cfg.Mode), r, ModeIPTables, ModeIPVS, ModeNFTables),
		NodePorts:      nodePortAddresses(cfg, r),
		ExternalIPs:    gateOn(cfg, gateExternalIPs),
		DefaultBalance: model.BalanceRandom,
		ServiceMetrics: f.serviceMetrics,
		AvoidDeadNodes: f.avoidDeadNodes,
		RetryRefused:   f.retryRefused,
		ResetGone:      f.resetGone,
	}
	p.Behavior = behaviors[p.Mode]
	p.Behavior.AnswerARP = p.Behavior.AnswerARP && !cfg.IPVS.StrictARP
	if p.Mode != ModeNFTables {
		r.warn("mode is %s: its settings and defaults apply, but the rules are written with nftables", p.Mode)
	}
	if addr, ok := parseAddr(cfg.BindAddress); !ok {
		r.invalid("bindAddress", "%q is not an IP address", cfg.BindAddress)
	} else if !addr.IsUnspecified() {
		p.BindAddress = addr
	}
	switch {
	case f.defaultBalance != "":
		p.DefaultBalance = oneOf("--default-balance", model.Balance(f.defaultBalance), r,
			model.BalanceRandom, model.BalanceSourceHash)
	case f.schedulerApplies(cfg):
		p.DefaultBalance = model.BalanceSourceHash
	}
	if slices.Contains(f.fromFiles, "") {
		r.invalid("--from-files", "the path is empty")
	}
	p.setModeSection(cfg, r)
	p.setDetector(cfg, r)
	return p
}

// schedulerApplies reports whether the IPVS scheduler selects source hashing. Only sh does. kube-proxy has mh hash
// the source port too, so that does not keep a client on one pod.
func (f *Flags) schedulerApplies(cfg *v1alpha1.KubeProxyConfiguration) bool {
	return Mode(cfg.Mode) == ModeIPVS && cfg.IPVS.Scheduler == "sh" && f.defaultBalance == ""
}

func nodeName(override string, r *report) string {
	name := override
	if name == "" {
		name, _ = os.Hostname() // a failure leaves it empty
	}
	name = strings.ToLower(strings.TrimSpace(name))
	if name == "" {
		r.invalid("hostnameOverride", "the node's name is empty")
	}
	return name
}

// setModeSection takes the settings from the section that the mode selects.
func (p *Proxy) setModeSection(cfg *v1alpha1.KubeProxyConfiguration, r *report) {
	masqueradeIn, bit := ModeIPTables, *cfg.IPTables.MasqueradeBit
	syncIn, period, minPeriod := ModeIPTables, cfg.IPTables.SyncPeriod, cfg.IPTables.MinSyncPeriod
	p.MasqueradeAll = cfg.IPTables.MasqueradeAll
	switch p.Mode {
	case ModeIPVS:
		syncIn, period, minPeriod = ModeIPVS, cfg.IPVS.SyncPeriod, cfg.IPVS.MinSyncPeriod
	case ModeNFTables:
		masqueradeIn, bit = ModeNFTables, *cfg.NFTables.MasqueradeBit
		syncIn, period, minPeriod = ModeNFTables, cfg.NFTables.SyncPeriod, cfg.NFTables.MinSyncPeriod
		p.MasqueradeAll = cfg.NFTables.MasqueradeAll
	}

	p.MasqueradeBit = uint8(within(string(masqueradeIn)+".masqueradeBit", bit, 0, 31, r))
	p.SyncPeriod = positive(string(syncIn)+".syncPeriod", period, r)
	p.MinSyncPeriod = notNegative(string(syncIn)+".minSyncPeriod", minPeriod.Duration, r)
	if p.SyncPeriod > 0 && p.MinSyncPeriod > p.SyncPeriod {
		r.invalid(string(syncIn)+".minSyncPeriod", "%s is longer than syncPeriod, which is %s", p.MinSyncPeriod, p.SyncPeriod)
	}
}

func (p *Proxy) setDetector(cfg *v1alpha1.KubeProxyConfiguration, r *report) {
	p.DetectLocal = oneOf("detectLocalMode", DetectLocalMode(cfg.DetectLocalMode), r,
		DetectClusterCIDR, DetectNodeCIDR, DetectBridgeInterface, DetectInterfaceNamePrefix)
	switch p.DetectLocal {
	case DetectClusterCIDR:
		p.ClusterCIDRs = clusterCIDRs(cfg.ClusterCIDR, r)
	case DetectBridgeInterface:
		p.PodInterface = interfaceName("detectLocal.bridgeInterface", cfg.DetectLocal.BridgeInterface, r)
	case DetectInterfaceNamePrefix:
		p.PodInterface = interfaceName("detectLocal.interfaceNamePrefix", cfg.DetectLocal.InterfaceNamePrefix, r)
	}
}

func clusterCIDRs(list string, r *report) []netip.Prefix {
	if strings.TrimSpace(list) == "" {
		return nil
	}
	var cidrs []netip.Prefix
	for text := range strings.SplitSeq(list, ",") {
		if cidr, ok := model.ParsePrefix(text); ok {
			cidrs = append(cidrs, cidr)
		} else {
			r.invalid("clusterCIDR", "%q is not a CIDR", text)
		}
	}
	if len(cidrs) > 2 || len(cidrs) == 2 && cidrs[0].Addr().Is4() == cidrs[1].Addr().Is4() {
		r.invalid("clusterCIDR", "%q has more than one CIDR of a family", list)
	}
	return cidrs
}

func interfaceName(path, name string, r *report) string {
	// nft prints the name between quotes, so a quote in it would make a saved ruleset impossible to load.
	forbidden := func(c rune) bool { return !unicode.IsPrint(c) || strings.ContainsRune(` /"`, c) }
	switch {
	case name == "":
		r.invalid(path, "detectLocalMode requires it")
	case len(name) >= unix.IFNAMSIZ || strings.ContainsFunc(name, forbidden):
		r.invalid(path, "%q is not an interface name: at most %d bytes, with no space, slash or quote", name, unix.IFNAMSIZ-1)
	}
	return name
}
