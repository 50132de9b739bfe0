package doctor

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/host"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// severity returns the level of a fault that breaks one IP family: Fail if the cluster uses that family, and OK if not.
//
// If neither Services nor clusterCIDR show which families are in use, it guesses from the host's global addresses. IPv4
// is taken to be in use, unless the host has only IPv6. On a host with both, IPv6 may be in use, which gives Warn.
func (e examination) severity(family model.Family) Level {
	has := func(family model.Family) bool {
		return slices.ContainsFunc(e.Addresses, func(a netip.Addr) bool {
			return model.FamilyOf(a) == family && a.IsGlobalUnicast()
		})
	}
	likeliest := model.IPv4
	if has(model.IPv6) && !has(model.IPv4) {
		likeliest = model.IPv6
	}
	switch {
	case e.needs.Families[family]:
		return Fail
	case slices.Contains(e.needs.Families[:], true) || !e.Families[family]:
		return OK
	case family == likeliest:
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
			f.add(Warn, "enable "+family.String()+" on the host, if its pods should reach such Services",
				"the cluster uses %s, which this host lacks", family)
		case e.Forwards[family]:
			on = append(on, family.String())
		case family == model.IPv4 && e.needs.Settings.IPForward && !e.serving():
			f.add(Note, "none: nftproxy turns it on", "net.ipv4.ip_forward is 0")
		default:
			setting := model.PerFamily[string]{"net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"}[family]
			f.add(level, persistently(setting+"=1"),
				"%s is 0, so %s connections from pods and from outside go nowhere", setting, family)
		}
	}
	f.otherwise("on for %s", strings.Join(on, " and "))
}

func persistently(assignment string) string {
	return "sysctl -w " + assignment + ", and keep that in /etc/sysctl.d"
}

// holdsPods reports whether pods are attached to a bridge. The configuration decides if it names the bridge, or if the
// bridge's addresses can be compared with clusterCIDR. Otherwise any bridge with containers counts, and guess is set,
// since it may be one like docker0.
func (e examination) holdsPods(b host.Bridge) (holds, guess bool) {
	s := e.needs.Settings
	inPodCIDR := func(a netip.Addr) bool { return s.PodCIDR[model.FamilyOf(a)].Contains(a) }
	switch {
	case s.PodInterface == b.Name || slices.ContainsFunc(b.Addresses, inPodCIDR):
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
			level := e.severity(family)
			setting := "net.bridge.bridge-nf-call-" + model.PerFamily[string]{"iptables", "ip6tables"}[family]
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
	f.unknown(e.LinksErr)
	if len(filtered) > 0 {
		f.otherwise("on for %s", strings.Join(filtered, ", "))
	}
	f.otherwise("not needed: no pods are on a bridge")
}

func (e examination) hairpin(f *findings) {
	for _, b := range e.Bridges {
		holds, guess := e.holdsPods(b)
		if !holds || len(b.NoHairpin) == 0 {
			continue
		}
		level := Fail
		if guess {
			level = Warn
		}
		f.add(level, `set "hairpinMode": true in the bridge plugin's configuration, and restart the pods`,
			"hairpin is off on %s of bridge %s, such as %s, so a pod cannot reach itself through its Service",
			model.Count(len(b.NoHairpin), "port"), b.Name, b.NoHairpin[0])
	}
	f.unknown(e.LinksErr)
	f.otherwise("no bridge keeps a pod from reaching itself")
}
