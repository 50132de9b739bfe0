package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var errNoAccess = errors.New("no access to nftables")

type examination struct {
	*Node
	needs Needs
}

// Judge gives the findings of all checks.
func Judge(node *Node, needs Needs) (all []Finding) {
	e := examination{node, needs}
	for _, c := range []struct {
		name       string
		run        func(*findings)
		privileged bool
	}{
		{"kernel", e.kernel, false},
		{"capabilities", e.capabilities, false},
		{"features", e.features, true},
		{"proxy", e.proxy, false},
		{"config", e.config, false},
		{"node", e.node, false},
		{"clusterCIDR", e.clusterCIDR, false},
		{"routes", e.routes, false},
		{"forwarding", e.forwarding, false},
		{"br_netfilter", e.bridges, false},
		{"hairpin", e.hairpin, false},
		{"conntrack", e.conntrack, false},
		{"firewall", e.firewall, true},
		{"invalid", e.invalid, true},
		{"nat", e.natOrder, true},
		{"leftovers", e.leftovers, true},
		{"ports", e.ports, false},
		{"calico", e.calico, false},
	} {
		f := findings{check: c.name}
		if c.privileged && node.AccessErr != nil {
			f.unknown(errNoAccess)
		} else {
			c.run(&f)
		}
		all = append(all, f.list...)
	}
	return all
}

// serving reports whether an nftproxy has its rules in place.
func (e examination) serving() bool {
	return e.Daemon != nil && e.Daemon.Synced && e.Daemon.Waiting == ""
}

// failWith records an error of package host. A [host.Unfit] fails the check, and any other error makes it unknown.
func (f *findings) failWith(err error) {
	if unfit, ok := errors.AsType[*host.Unfit](err); ok {
		f.add(Fail, unfit.Fix, "%s", unfit.Cause)
	} else {
		f.unknown(err)
	}
}

func (e examination) proxy(f *findings) {
	const reconnect = "check that address, the way to it and the proxy's credentials; see nftproxy status"
	switch d := e.Daemon; {
	case e.KubeProxy != nil:
		f.add(Note, "stop it when you swap; nftproxy waits until then", "%s", e.KubeProxy)
	case d == nil && e.DaemonErr == nil:
		f.add(Note, "none, before a first installation", "neither nftproxy nor kube-proxy answers on this node")
	case d == nil:
	case d.Waiting != "":
		f.add(Warn, "remove kube-proxy from this node, or nftproxy", "nftproxy serves nothing and waits: %s", d.Waiting)
	case d.SyncError != "":
		f.add(Fail, "see the daemon's log", "nftproxy's syncs are failing: %s", d.SyncError)
	case !d.Synced && d.OutOfTouch != "":
		f.add(Unknown, reconnect, "nftproxy has not finished its first sync, and is %s", d.OutOfTouch)
	case !d.Synced:
		f.add(Unknown, "nftproxy status says what it waits for", "nftproxy has not finished its first sync")
	case d.OutOfTouch != "":
		f.add(Warn, reconnect, "the rules may be stale, since nftproxy is %s", d.OutOfTouch)
	}
	if e.Daemon != nil && e.Daemon.NoRetries != "" {
		f.add(Warn, "mend that and restart, or pass --retry-refused=false", "refused connections are not retried: %s", e.Daemon.NoRetries)
	}
	f.unknown(e.DaemonErr)
	f.otherwise("nftproxy is serving")
}

func (e examination) config(f *findings) {
	if e.Daemon == nil {
		f.otherwise("valid")
		return
	}
	if e.Daemon.ConfigError != "" {
		f.add(Fail, "correct the file: the last good configuration is in force, and a restart would fail",
			"the daemon rejected its configuration file: %s", e.Daemon.ConfigError)
	}
	if e.Daemon.ManifestError != "" {
		f.add(Fail, "correct the files: the last good ones are in force, and a restart would fail",
			"the daemon rejected its manifests: %s", e.Daemon.ManifestError)
	}
	f.otherwise("the daemon has accepted its files")
}

// calico warns before a swap to nftables mode on a node that runs Calico. Calico takes a table named kube-proxy for a
// sign that the proxy is in nftables mode, and moves its own rules to nftables. If that table serves already, the swap
// changes nothing. See https://github.com/projectcalico/calico/pull/11629.
func (e examination) calico(f *findings) {
	hasLinks := slices.ContainsFunc(e.Networks, func(n host.Network) bool {
		return strings.HasPrefix(n.Interface, "cali") || strings.HasSuffix(n.Interface, ".calico")
	})
	if (e.Calico || hasLinks) && !e.serving() && !e.TableServes && !e.needs.Settings.Gated {
		f.add(Warn, "to keep Calico on iptables, keep mode: iptables, or set nftablesMode: Disabled in its FelixConfiguration before the swap",
			"Calico 3.32 and later follow the proxy: nftables mode also moves them to their nftables data plane")
	}
}

func (e examination) kernel(f *findings) {
	f.failWith(e.ReleaseErr)
	f.otherwise("Linux %s", e.Release)
}

func (e examination) capabilities(f *findings) {
	f.failWith(e.AccessErr)
	f.otherwise("nftables answers, and CAP_NET_ADMIN is held")
}

func (e examination) leftovers(f *findings) {
	if e.TableServes && !e.serving() {
		f.add(Note, "none: nftproxy replaces it without a gap", "nftables table kube-proxy is serving")
	}
	for _, l := range e.Leftovers {
		if e.serving() {
			f.add(Warn, "restart nftproxy, which removes them after its first sync", "kube-proxy left %s", l)
		} else {
			f.add(Note, "none: nftproxy removes them after its first sync", "kube-proxy left %s", l)
		}
	}
	f.unknown(e.LeftoversErr)
	f.otherwise("none of kube-proxy's, in iptables-nft, legacy iptables or IPVS")
}

func (e examination) ports(f *findings) {
	for _, h := range e.Holders {
		fix := fmt.Sprintf("stop or move that process (ss -ltnp 'sport = :%d'), or change %s", h.Addr.Port(), h.Port.Use)
		taken := fmt.Sprintf("a process of user %d listens on %s", h.UID, h.Addr)
		switch {
		case h.Proxy:
		case h.Port.Use == NodePort:
			f.add(Warn, fix, "%s, a NodePort of %s, and only one of them gets its connections", taken, h.Port.Service)
		case h.Port.Use == ServiceHealth:
			f.add(Fail, fix, "%s, the %s of %s", taken, h.Port.Use, h.Port.Service)
		default:
			f.add(Fail, fix, "%s, which %s needs", taken, h.Port.Use)
		}
	}
	f.unknown(e.HoldersErr)
	f.otherwise("%s checked: free, or held by a proxy", model.Count(len(e.needs.Ports), "port"))
}
