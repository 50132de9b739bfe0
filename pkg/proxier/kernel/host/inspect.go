package host

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// The functions here serve diagnostics, and change nothing.

// Forwards reports whether the host forwards a family's packets.
func Forwards(family model.Family) bool {
	return model.PerFamily[Switch]{IPForward, "proc/sys/net/ipv6/conf/all/forwarding"}[family].On()
}

// ConntrackSetting reads net.netfilter.nf_conntrack_NAME.
func ConntrackSetting(name string) (int, error) { return machine.read(conntrackPrefix + name) }

// ConntrackUse returns the conntrack table's entries and its limit. Both are
// zero until the module is loaded.
func ConntrackUse() (entries, limit int, err error) {
	entries, err = ConntrackSetting("count")
	if err == nil {
		limit, err = ConntrackSetting("max")
	}
	if errors.Is(err, fs.ErrNotExist) {
		return 0, 0, nil
	}
	return entries, limit, err
}

// Bridge is a Linux bridge.
type Bridge struct {
	Name      string
	Addresses []netip.Addr
	// Containers counts the ports that are veth links.
	Containers int
	// NoHairpin names the veth ports without hairpin mode. A pod on one cannot reach itself through a Service.
	NoHairpin []string
	// Filtered says whether br_netfilter shows a family's bridged packets to the rules.
	Filtered model.PerFamily[bool]
}

// Bridges lists the host's bridges.
func Bridges() (bridges []Bridge, err error) {
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list the host's links: %w", err)
	}
	addresses, err := listAddresses()
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		if link.Type() != "bridge" {
			continue
		}
		b, index := Bridge{Name: link.Attrs().Name}, link.Attrs().Index
		for _, port := range links {
			if port.Type() != "veth" || port.Attrs().MasterIndex != index {
				continue
			}
			b.Containers++
			// A promiscuous bridge needs no hairpin mode, since it passes such packets to the host to be routed.
			// An error means that the port has gone.
			if info, err := netlink.LinkGetProtinfo(port); err == nil && !info.Hairpin && link.Attrs().Promisc == 0 {
				b.NoHairpin = append(b.NoHairpin, port.Attrs().Name)
			}
		}
		for a := range addresses.all {
			if a.link == index {
				b.Addresses = append(b.Addresses, a.prefix.Addr())
			}
		}
		slices.SortFunc(b.Addresses, netip.Addr.Compare)
		for _, family := range model.Families {
			b.Filtered[family] = machine.filtersBridge(b.Name, model.PerFamily[string]{"iptables", "ip6tables"}[family])
		}
		bridges = append(bridges, b)
	}
	return bridges, nil
}

// filtersBridge reports whether br_netfilter is loaded, and is switched on for all bridges or for this one. The
// sysctl for all bridges exists only while the module is loaded.
func (r root) filtersBridge(bridge, tool string) bool {
	all, err := r.read("proc/sys/net/bridge/bridge-nf-call-" + tool)
	own, _ := r.read("sys/class/net/" + bridge + "/bridge/nf_call_" + tool) // zero if sysfs is another namespace's
	return err == nil && (all != 0 || own != 0)
}
