// Package xtables does nftproxy's work in the tables that belong to
// iptables-nft, over netlink and without the iptables program.
//
// [Acceptor] lets Service traffic through a host firewall that drops by
// default. [RemoveLeftovers] deletes what kube-proxy's iptables and IPVS modes
// left behind.
//
// The tables are shared with Docker, network plugins and the administrator. So
// nothing here creates a table or a built-in chain, and every rule has a form
// that iptables can read: one that it cannot makes it refuse the whole table.
package xtables

import (
	"slices"
	"strings"
)

// The tables that kube-proxy writes to.
const (
	filterTable = "filter"
	natTable    = "nat"
	mangleTable = "mangle"
)

// Chains of kube-proxy that get special treatment.
const (
	// ForwardChain accepts Service traffic in table filter.
	ForwardChain = "KUBE-FORWARD"
	// HealthChain accepts health checks in table filter.
	HealthChain = "KUBE-NODEPORTS"
	// MarkChain, in table nat, asks for masquerading. Others use it too, such
	// as the portmap plugin for host ports, and nftproxy honours its mark. It
	// stays intact for as long as someone else's rule jumps to it.
	MarkChain = "KUBE-MARK-MASQ"
)

// fixedChains lists, for each table, the chains that kube-proxy makes whatever
// the Services are. KUBE-FIREWALL is not one: it is kubelet's too, and it guards
// the route_localnet setting that kube-proxy leaves on.
var fixedChains = map[string][]string{
	natTable: {
		"KUBE-SERVICES", "KUBE-NODEPORTS", "KUBE-POSTROUTING", "KUBE-PROXY-CANARY", MarkChain,
		"KUBE-NODE-PORT", "KUBE-LOAD-BALANCER",
	},
	filterTable: {
		"KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-FIREWALL", "KUBE-PROXY-CANARY", ForwardChain, HealthChain,
		"KUBE-NODE-PORT", "KUBE-SOURCE-RANGES-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER",
	},
	mangleTable: {"KUBE-PROXY-CANARY"},
}

// servicePrefixes start the names of the nat chains of a Service or an endpoint.
var servicePrefixes = []string{"KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-XLB-", "KUBE-FW-", "KUBE-SEP-"}

// Tables lists the tables in which kube-proxy has chains, in the order to clear
// them: nat first, so that nothing is translated once its filters have gone.
var Tables = [...]string{natTable, filterTable, mangleTable}

// BuiltinChains lists the chains that iptables attaches to the kernel's hooks.
var BuiltinChains = [...]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// IsKubeProxyChain reports whether kube-proxy makes a chain of this name, in its
// iptables or IPVS mode.
func IsKubeProxyChain(table, name string) bool {
	return slices.Contains(fixedChains[table], name) || isServiceChain(table, name)
}

func isServiceChain(table, name string) bool {
	return table == natTable && slices.ContainsFunc(servicePrefixes, func(p string) bool { return strings.HasPrefix(name, p) })
}
