package model

import (
	"net/netip"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	netutils "k8s.io/utils/net"
)

// ParseAddr reads an IP address as Kubernetes always has: leading zeros are
// decimal, an IPv4-mapped address is IPv4, and there are no zones.
func ParseAddr(text string) (netip.Addr, bool) {
	if a, err := netip.ParseAddr(text); err == nil {
		return a.Unmap(), a.Zone() == ""
	}
	a, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	return a.Unmap(), ok
}

// ParsePrefix reads a CIDR with the leniency of [ParseAddr], and drops host
// bits and surrounding spaces.
func ParsePrefix(text string) (netip.Prefix, bool) {
	_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
	if err != nil {
		return netip.Prefix{}, false
	}
	a, _ := netip.AddrFromSlice(network.IP)
	ones, size := network.Mask.Size()
	a = a.Unmap()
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

func parseProtocol(p v1.Protocol) (Protocol, bool) {
	switch p {
	case v1.ProtocolTCP, "":
		return TCP, true
	case v1.ProtocolUDP:
		return UDP, true
	case v1.ProtocolSCTP:
		return SCTP, true
	}
	return 0, false
}

func isPort(n int32) bool { return 0 < n && n < 1<<16 }

// maxShared is above the number of nodes and namespaces of a large cluster.
const maxShared = 1 << 14

// shared hands out one copy of each value that many objects repeat. It starts
// afresh when full, so that names which are gone do not pile up.
type shared[K comparable, V any] struct {
	mu     sync.Mutex
	values map[K]V
}

func (s *shared[K, V]) get(key K, build func() V) V {
	s.mu.Lock()
	defer s.mu.Unlock()
	v, ok := s.values[key]
	if !ok {
		if s.values == nil || len(s.values) == maxShared {
			s.values = map[K]V{}
		}
		v = build()
		s.values[key] = v
	}
	return v
}

var sharedStrings shared[string, string]

func intern(s string) string {
	if s == "" {
		return ""
	}
	return sharedStrings.get(s, func() string { return s })
}
