package lab

import (
	"fmt"
	"net"
	"net/netip"
)

// Family is an IP family, and an index into [IPs] and [Prefixes].
type Family int

// The IP families.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists both families.
var Families = []Family{IPv4, IPv6}

func (f Family) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// FamilyOf returns the family of addr.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// IPs is an address of each family. Either may be the zero Addr, for none.
type IPs [2]netip.Addr

// ParseIPs parses an address of each family, and panics on a bad one.
func ParseIPs(v4, v6 string) IPs { return IPs{netip.MustParseAddr(v4), netip.MustParseAddr(v6)} }

// At returns the address of family f with a port.
func (ips IPs) At(f Family, port uint16) netip.AddrPort { return netip.AddrPortFrom(ips[f], port) }

// Both returns the addresses that are set, with a port.
func (ips IPs) Both(port uint16) (addrs []netip.AddrPort) {
	for _, ip := range ips {
		if ip.IsValid() {
			addrs = append(addrs, netip.AddrPortFrom(ip, port))
		}
	}
	return addrs
}

// Only returns ips without the other family's address.
func (ips IPs) Only(f Family) IPs {
	ips[1-f] = netip.Addr{}
	return ips
}

// Strings lists the addresses that are set.
func (ips IPs) Strings() (out []string) {
	for _, ip := range ips {
		if ip.IsValid() {
			out = append(out, ip.String())
		}
	}
	return out
}

// Prefixes returns the prefixes that hold just these addresses.
func (ips IPs) Prefixes() Prefixes { return ips.prefixes(hostBits) }

func (ips IPs) prefixes(bits [2]int) Prefixes {
	return Prefixes{netip.PrefixFrom(ips[IPv4], bits[IPv4]), netip.PrefixFrom(ips[IPv6], bits[IPv6])}
}

// Prefixes is a prefix of each family.
type Prefixes [2]netip.Prefix

// Strings lists the prefixes.
func (p Prefixes) Strings() []string { return []string{p[IPv4].String(), p[IPv6].String()} }

// String joins the prefixes with a comma, as flags take them.
func (p Prefixes) String() string { return p[IPv4].String() + "," + p[IPv6].String() }

// The address plan.
var (
	ClusterCIDR = ParseIPs("10.244.0.0", "fd00:244::").prefixes([2]int{16, 32})
	ServiceCIDR = ParseIPs("10.96.0.0", "fd00:96::").prefixes([2]int{12, 108})
	Loopback    = ParseIPs("127.0.0.1", "::1")

	everywhere = ParseIPs("0.0.0.0", "::").prefixes([2]int{0, 0})
	lanBits    = [2]int{24, 64}
	hostBits   = [2]int{32, 128}
)

// ClusterIP returns the nth address of [ServiceCIDR] that the API server does not use itself.
func ClusterIP(n int) IPs { return ParseIPs("10.96.1.0", "fd00:96::100").Add(n) }

// ExternalIP returns the nth address of a range kept for externalIPs.
func ExternalIP(n int) IPs { return ParseIPs("172.20.0.0", "2001:db8:e::").Add(n) }

// LoadBalancerIP returns the nth address of a range kept for load balancers.
func LoadBalancerIP(n int) IPs { return ParseIPs("172.24.0.0", "2001:db8:1b::").Add(n) }

// Add returns the addresses that come n after these.
func (ips IPs) Add(n int) IPs {
	for f, ip := range ips {
		b := ip.AsSlice()
		for i, carry := len(b)-1, n; i >= 0; i-- {
			carry += int(b[i])
			b[i] = byte(carry)
			carry >>= 8
		}
		ips[f], _ = netip.AddrFromSlice(b)
	}
	return ips
}

func lanIP(n int) IPs { return ParseIPs("192.168.0.0", "fd00::").Add(n) }

func podIP(node, n int) IPs {
	return ParseIPs(fmt.Sprintf("10.244.%d.0", node), fmt.Sprintf("fd00:244:%d::", node)).Add(n)
}

// macOf derives the hardware address of the interface that has these addresses.
func macOf(ips IPs) net.HardwareAddr {
	if !ips[IPv4].IsValid() {
		return nil
	}
	return append(net.HardwareAddr{0x02, 0}, ips[IPv4].AsSlice()...)
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
