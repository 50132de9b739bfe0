package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Percentages of the conntrack table.
const crowded, nearlyFull = 75, 90

var errNoAccess = errors.New("no access to nftables")

type examination struct {
	*Node
	needs Needs
}

// Judge gives at least one finding for each check.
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
		{"forwarding", e.forwarding, false},
		{"br_netfilter", e.bridges, false},
		{"conntrack", e.conntrack, false},
		{"firewall", e.firewall, true},
		{"leftovers", e.leftovers, true},
		{"ports", e.ports, false},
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

// failWith takes an error of package host, which gives a cause and then the remedy.
func (f *findings) failWith(err error) {
	if err != nil {
		cause, remedy, _ := strings.Cut(err.Error(), ": ")
		f.add(Fail, remedy, "%s", cause)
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

func (e examination) features(f *findings) {
	for _, r := range e.Refusals {
		level := Warn
		if r.Essential {
			level = Fail
		}
		f.add(level, "on the host: modprobe -a "+r.Modules+"; or use a kernel that has them", "the kernel refuses %s: %v", r.Feature, r.Err)
	}
	f.unknown(e.FeaturesErr)
	f.otherwise("the kernel takes NAT, source ranges, affinity, source hashing and counters")
}

// severity says how bad it is if a family does not work; OK for one not in use.
// Without objects or a pod range, the node's addresses have to tell.
func (e examination) severity(family model.Family) Level {
	has := func(family model.Family) bool {
		return slices.ContainsFunc(e.Addresses, func(a netip.Addr) bool { return model.FamilyOf(a) == family && a.IsGlobalUnicast() })
	}
	switch {
	case e.needs.Families[family]:
		return Fail
	case slices.Contains(e.needs.Families[:], true) || !e.Families[family]:
		return OK
	case family == model.IPv4 && (has(model.IPv4) || !has(model.IPv6)), family == model.IPv6 && has(model.IPv6) && !has(model.IPv4):
		return Fail
	case has(family):
		return Warn
	}
	return OK
}

func (e examination) forwarding(f *findings) {
	var on []string
	for _, family := range model.Families {
		switch level := e.severity(family); {
		case level == OK:
		case !e.Families[family]:
			f.add(Warn, "enable "+family.String()+" on the host, if its pods should reach such Services", "the cluster uses %s, which this host lacks", family)
		case e.Forwards[family]:
			on = append(on, family.String())
		default:
			setting := model.PerFamily[string]{"net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"}[family]
			f.add(level, persistently(setting+"=1"), "%s is 0, so %s connections from pods and from outside go nowhere", setting, family)
		}
	}
	f.otherwise("on for %s", strings.Join(on, " and "))
}

func persistently(assignment string) string {
	return "sysctl -w " + assignment + ", and keep that in /etc/sysctl.d"
}

// holdsPods reports whether pods are on b, and whether that is only a guess.
func (e examination) holdsPods(b host.Bridge) (holds, guess bool) {
	s := e.needs.Settings
	switch {
	case s.PodInterface == b.Name || slices.ContainsFunc(b.Addresses, func(a netip.Addr) bool { return s.PodCIDR[model.FamilyOf(a)].Contains(a) }):
		return true, false
	case len(b.Addresses) > 0 && (s.PodCIDR[model.IPv4].IsValid() || s.PodCIDR[model.IPv6].IsValid()):
		return false, false
	}
	return b.Containers > 0, true
}

func (e examination) bridges(f *findings) {
	var filtered []string
	for _, b := range e.Bridges {
		holds, guess := e.holdsPods(b)
		if !holds {
			continue
		}
		filtered = append(filtered, b.Name)
		for _, family := range model.Families {
			level, setting := e.severity(family), "net.bridge.bridge-nf-call-"+model.PerFamily[string]{"iptables", "ip6tables"}[family]
			if level == OK || b.Filtered[family] || !e.Families[family] {
				continue
			}
			if guess {
				level = Warn
			}
			f.add(level, "modprobe br_netfilter && "+persistently(setting+"=1"),
				"%s is off, so pods on bridge %s get no %s replies from endpoints on the same bridge", setting, b.Name, family)
		}
	}
	if f.unknown(e.LinksErr); len(filtered) > 0 {
		f.otherwise("on for %s", strings.Join(filtered, ", "))
	}
	f.otherwise("not needed: no pods are on a bridge")
}

func (e examination) conntrack(f *findings) {
	const raise = "raise conntrack.maxPerCore, or net.netfilter.nf_conntrack_max on the host; conntrack -L shows whose flows they are"
	use := fmt.Sprintf("%d of %d entries are in use", e.Flows, e.FlowLimit)
	switch f.unknown(e.ConntrackErr); {
	case e.FlowLimit == 0:
		f.otherwise("the table is not loaded yet, or has no limit")
	case e.Flows*100 >= e.FlowLimit*nearlyFull:
		f.add(Fail, raise, "the table is nearly full, and then drops new connections: %s", use)
	case e.Flows*100 >= e.FlowLimit*crowded:
		f.add(Warn, raise, "the table is filling up: %s", use)
	default:
		f.otherwise("%s", use)
	}
	for _, s := range e.Untuned {
		have := fmt.Sprint("is ", s.Have)
		if s.Err != nil {
			have = "cannot be read"
		}
		if e.DaemonRuns {
			f.add(Warn, "set it on the host, or run nftproxy --init-only with full privileges", "%s %s, and the configuration asks for %d", s.File, have, s.Want)
		} else {
			f.add(Note, "none, if nftproxy or nftproxy --init-only runs with full privileges", "%s %s, and nftproxy will set it to %d", s.File, have, s.Want)
		}
	}
}

func (e examination) firewall(f *findings) {
	for _, b := range e.Barriers {
		if !slices.ContainsFunc(b.Families, func(family model.Family) bool { return e.severity(family) != OK }) {
			continue
		}
		traffic := "health checks and host-network endpoints"
		if b.Forward {
			traffic = "forwarded Service traffic"
		}
		fix := fmt.Sprintf("make it accept %s (%s)", traffic, b.List)
		opened := b.Managed && e.needs.Mode != options.ModeNFTables
		if b.Managed && !opened {
			fix += ", or set mode: iptables, in which nftproxy adds the rules"
		}
		level := Warn
		if b.Forward && (b.Bare || b.Accepting) {
			level = Fail
		}
		switch {
		case opened && b.Forward && e.DaemonRuns && !b.Accepting:
			f.add(level, "see nftproxy status and the daemon's log", "%s drops by default, and nftproxy's accept rules are missing", b.Name)
		case opened:
			f.add(OK, "", "%s drops by default, and in %s mode nftproxy keeps accept rules there", b.Name, e.needs.Mode)
		case b.Accepting:
			f.add(level, fix, "%s drops by default, and nftables mode removes kube-proxy's accept rules from it", b.Name)
		case b.Bare:
			f.add(level, fix, "%s has policy drop and no rules, so it drops all %s", b.Name, traffic)
		default:
			f.add(level, fix, "%s drops by default, so its own rules must accept %s", b.Name, traffic)
		}
	}
	f.unknown(e.BarriersErr)
	f.otherwise("no input or forward chain drops by default")
}

func (e examination) leftovers(f *findings) {
	if slices.ContainsFunc(e.Holders, func(h Holder) bool { return h.Proxy }) {
		f.add(Note, "stop it when you swap; nftproxy waits until then", "another Service proxy is running")
	}
	if e.TableServes && !e.DaemonRuns {
		f.add(Note, "none: nftproxy replaces it without a gap", "nftables table kube-proxy is serving")
	}
	for _, l := range e.Leftovers {
		switch {
		case e.DaemonRuns:
			f.add(Warn, "restart nftproxy, which removes them after its first sync", "kube-proxy left %s", l)
		default:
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
	f.otherwise("%s checked: free, or held by a proxy", screen.Count(len(e.needs.Ports), "port"))
}
