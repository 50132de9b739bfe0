package model

import (
	"net/netip"
	"slices"
	"strings"

	netutils "k8s.io/utils/net"
)

// ParseAddr reads an IP address as Kubernetes always has: leading zeros are decimal, an IPv4-mapped address is IPv4,
// and there are no zones. Stored objects may have leading zeros, which netip refuses and [netutils.ParseIPSloppy]
// accepts.
func ParseAddr(text string) (netip.Addr, bool) {
	if a, err := netip.ParseAddr(text); err == nil {
		return a.Unmap(), a.Zone() == ""
	}
	a := AddrOf(netutils.ParseIPSloppy(text))
	return a, a.IsValid()
}

// AddrOf converts a net.IP, whose 16 bytes may hold an IPv4 address. Nil gives the zero value.
func AddrOf(ip []byte) netip.Addr {
	a, _ := netip.AddrFromSlice(ip)
	return a.Unmap()
}

// ParsePrefix reads a CIDR with the leniency of [ParseAddr], and drops host
// bits and surrounding spaces.
func ParsePrefix(text string) (netip.Prefix, bool) {
	_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
	if err != nil {
		return netip.Prefix{}, false
	}
	a := AddrOf(network.IP)
	ones, size := network.Mask.Size()
	return netip.PrefixFrom(a, ones-(size-a.BitLen())), true
}

// ParsePrefixes returns the CIDRs that [ParsePrefix] accepts, in order.
func ParsePrefixes(texts []string) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, text := range texts {
		if p, ok := ParsePrefix(text); ok {
			prefixes = append(prefixes, p)
		}
	}
	return prefixes
}

// SortedPrefixes joins lists of prefixes into a new one, sorted and without repeats.
func SortedPrefixes(lists ...[]netip.Prefix) []netip.Prefix {
	all := slices.Concat(lists...)
	slices.SortFunc(all, netip.Prefix.Compare)
	return slices.Compact(all)
}
