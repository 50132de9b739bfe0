package options

import (
	"net/netip"
	"slices"
	"strings"

	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var loopback = model.PerFamily[netip.Addr]{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}

// nodePortAddresses reads the list of that name, with the defaults of the mode.
func nodePortAddresses(cfg *v1alpha1.KubeProxyConfiguration, r *report) NodePortAddresses {
	mode, entries := Mode(cfg.Mode), cfg.NodePortAddresses
	if len(entries) == 0 {
		entries = []string{"all"}
		if mode == ModeNFTables {
			entries = []string{"primary"}
		}
	}
	n := parseNodePortAddresses(entries, r)

	switch {
	case mode == ModeIPTables && !*cfg.IPTables.LocalhostNodePorts:
		n.forbidLocalhost("iptables.localhostNodePorts", r)
	case mode == ModeIPTables:
		// That mode served 127.0.0.1 whenever the list covered it, and never ::1.
		if slices.ContainsFunc(n.CIDRs, func(p netip.Prefix) bool { return p.Contains(loopback[model.IPv4]) }) {
			n.Localhost[model.IPv4] = true
		}
	case !gateOn(cfg, gateLocalhostNodePorts):
		n.forbidLocalhost("the feature gate "+gateLocalhostNodePorts, r)
	}
	return n
}

func parseNodePortAddresses(entries []string, r *report) NodePortAddresses {
	var n NodePortAddresses
	seen := map[string]bool{}
	for _, entry := range entries {
		entry = strings.TrimSpace(entry)
		switch entry {
		case "primary":
			n.Primary = true
		case "localhost":
			n.Localhost = model.PerFamily[bool]{true, true}
		case "all":
			for _, family := range model.Families {
				n.CIDRs = append(n.CIDRs, netip.PrefixFrom(family.Unspecified(), 0))
			}
		default:
			n.addCIDR(entry, r)
			continue
		}
		if seen[entry] {
			r.invalid("nodePortAddresses", "%q is repeated", entry)
		}
		seen[entry] = true
	}
	return n
}

func (n *NodePortAddresses) addCIDR(text string, r *report) {
	cidr, ok := parsePrefix(text)
	if !ok {
		r.invalid("nodePortAddresses", "%q is not a CIDR, primary, localhost or all", text)
		return
	}
	switch family := model.FamilyOf(cidr.Addr()); {
	case !cidr.Addr().IsLoopback():
		n.CIDRs = append(n.CIDRs, cidr)
	case cidr.Contains(loopback[family]):
		n.Localhost[family] = true
	default:
		r.warn("nodePortAddresses entry %s has no effect: of the loopback addresses, only %s is relayed", cidr, loopback[family])
	}
}

// forbidLocalhost lets an explicit "off" win over a list that names loopback.
func (n *NodePortAddresses) forbidLocalhost(setting string, r *report) {
	if slices.Contains(n.Localhost[:], true) {
		r.warn("nodePortAddresses names loopback, which is not served because %s is false", setting)
	}
	n.Localhost = model.PerFamily[bool]{}
}
