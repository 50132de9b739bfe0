package options

import (
	"net/netip"
	"slices"
	"strings"

	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// nodePortAddresses reads the list of that name, with the defaults of the mode.
func nodePortAddresses(cfg *v1alpha1.KubeProxyConfiguration, r *report) NodePortAddresses {
	mode, entries := Mode(cfg.Mode), cfg.NodePortAddresses
	if len(entries) == 0 {
		entries = []string{"all"}
		if mode == ModeNFTables {
			entries = []string{"primary"}
		}
	}
	var n NodePortAddresses
	loopback := n.parse(entries, r)

	switch {
	case mode == ModeIPTables && !*cfg.IPTables.LocalhostNodePorts:
		warnLoopbackOff(loopback, "iptables.localhostNodePorts", r)
	case mode == ModeIPTables:
		// kube-proxy's iptables mode serves IPv4 loopback through route_localnet whenever the list covers it, even by
		// "all". IPv6 has no such sysctl, so the relay serves ::1, and only if the list names it.
		for _, cidr := range loopback {
			if cidr.Addr().Is4() {
				n.CIDRs = append(n.CIDRs, cidr)
			} else {
				n.Relay[model.IPv6] = true
			}
		}
		n.RouteLocalnet = slices.ContainsFunc(n.CIDRs, model.Loopback[model.IPv4].Overlaps)
	case !gateOn(cfg, gateLocalhostNodePorts):
		warnLoopbackOff(loopback, "the feature gate "+gateLocalhostNodePorts, r)
	default:
		n.addRelays(loopback, r)
	}
	return n
}

// parse adds the entries to n. It returns those that lie within loopback instead, since each mode treats them
// differently.
func (n *NodePortAddresses) parse(entries []string, r *report) (loopback []netip.Prefix) {
	seen := map[string]bool{}
	for _, entry := range entries {
		entry = strings.TrimSpace(entry)
		cidr, isCIDR := model.ParsePrefix(entry)
		switch {
		case isCIDR && cidr.Addr().IsLoopback():
			loopback = append(loopback, cidr)
		case isCIDR:
			n.CIDRs = append(n.CIDRs, cidr)
		case seen[entry]:
			r.invalid("nodePortAddresses", "%q is repeated", entry)
		case entry == "primary":
			n.Primary = true
		case entry == "localhost":
			loopback = append(loopback, model.Loopback[:]...)
		case entry == "all":
			for _, family := range model.Families {
				n.CIDRs = append(n.CIDRs, netip.PrefixFrom(family.Unspecified(), 0))
			}
		default:
			r.invalid("nodePortAddresses", "%q is not a CIDR, primary, localhost or all", entry)
		}
		seen[entry] = true
	}
	return loopback
}

func (n *NodePortAddresses) addRelays(loopback []netip.Prefix, r *report) {
	for _, cidr := range loopback {
		family := model.FamilyOf(cidr.Addr())
		if cidr.Contains(model.Localhost[family]) {
			n.Relay[family] = true
		} else {
			r.warn("nodePortAddresses entry %s has no effect: of the loopback addresses, only %s is relayed",
				cidr, model.Localhost[family])
		}
	}
}

// warnLoopbackOff warns if the list names loopback although setting has turned that off. The setting wins.
func warnLoopbackOff(loopback []netip.Prefix, setting string, r *report) {
	if len(loopback) > 0 {
		r.warn("nodePortAddresses names loopback, which is not served because %s is false", setting)
	}
}
