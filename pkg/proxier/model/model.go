// Package model holds the proxy's own compact form of the API objects.
//
// Objects are converted as they arrive, so nothing downstream keeps an API
// object or parses an address. A converted value is never modified, and may be
// shared between goroutines.
package model

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
)

// Name identifies a namespaced object.
type Name struct {
	Namespace, Name string
}

func (n Name) String() string { return n.Namespace + "/" + n.Name }

// Compare orders names by namespace, then name.
func (n Name) Compare(o Name) int {
	return cmp.Or(strings.Compare(n.Namespace, o.Namespace), strings.Compare(n.Name, o.Name))
}

// MarshalText gives "namespace/name".
func (n Name) MarshalText() ([]byte, error) { return []byte(n.String()), nil }

// UnmarshalText reads "namespace/name".
func (n *Name) UnmarshalText(text []byte) error {
	namespace, name, ok := strings.Cut(string(text), "/")
	if !ok {
		return fmt.Errorf("%q is not namespace/name", text)
	}
	*n = Name{namespace, name}
	return nil
}

// Family is an IP family. It can index a [PerFamily].
type Family uint8

// The IP families.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists both families, in index order.
var Families = [...]Family{IPv4, IPv6}

// PerFamily holds one value for each [Family].
type PerFamily[T any] [len(Families)]T

// FamiliesIn lists the families that are set.
func FamiliesIn(set PerFamily[bool]) (list []Family) {
	for _, family := range Families {
		if set[family] {
			list = append(list, family)
		}
	}
	return list
}

// Localhost is 127.0.0.1 and ::1.
var Localhost = PerFamily[netip.Addr]{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}

// Loopback holds each family's loopback range.
var Loopback = PerFamily[netip.Prefix]{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}

// FamilyOf returns the family of a.
func FamilyOf(a netip.Addr) Family {
	if a.Is4() {
		return IPv4
	}
	return IPv6
}

// String gives the API's spelling, which is also the ip_family metric label.
func (f Family) String() string {
	if f == IPv4 {
		return "IPv4"
	}
	return "IPv6"
}

// Unspecified returns 0.0.0.0 or ::.
func (f Family) Unspecified() netip.Addr {
	if f == IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that a Service port can have.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// Protocols lists every protocol that a Service port can have.
var Protocols = [...]Protocol{TCP, UDP, SCTP}

// String gives the API's spelling.
func (p Protocol) String() string {
	switch p {
	case TCP:
		return "TCP"
	case UDP:
		return "UDP"
	case SCTP:
		return "SCTP"
	}
	return fmt.Sprintf("protocol %d", uint8(p))
}

// ParseProtocol reads the API's spelling.
func ParseProtocol(text string) (Protocol, bool) {
	for _, p := range Protocols {
		if p.String() == text {
			return p, true
		}
	}
	return 0, false
}

// MarshalText gives the API's spelling.
func (p Protocol) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText gives zero for any other protocol than a Service's.
func (p *Protocol) UnmarshalText(text []byte) error {
	*p, _ = ParseProtocol(string(text))
	return nil
}

// Frontend is a destination that clients connect to. A NodePort has the
// unspecified address of its family, as a wildcard socket would.
type Frontend struct {
	Addr     netip.Addr
	Port     uint16
	Protocol Protocol
}

// NodePort returns the frontend of a node port.
func NodePort(family Family, protocol Protocol, port uint16) Frontend {
	return Frontend{Addr: family.Unspecified(), Port: port, Protocol: protocol}
}

// FrontendAt returns the frontend at an address and port.
func FrontendAt(at netip.AddrPort, protocol Protocol) Frontend {
	return Frontend{at.Addr(), at.Port(), protocol}
}

// IsNodePort reports whether f answers on the node's own addresses.
func (f Frontend) IsNodePort() bool { return f.Addr.IsUnspecified() }

// Family returns the family of f's address.
func (f Frontend) Family() Family { return FamilyOf(f.Addr) }

// Compare orders frontends by address, port and protocol.
func (f Frontend) Compare(o Frontend) int {
	return cmp.Or(f.Addr.Compare(o.Addr), cmp.Compare(f.Port, o.Port), cmp.Compare(f.Protocol, o.Protocol))
}

func (f Frontend) String() string {
	return netip.AddrPortFrom(f.Addr, f.Port).String() + "/" + f.Protocol.String()
}

// Problem is something about a Service that its owner should hear of. It
// becomes a Warning event, a metric, and a line of status and explain.
type Problem struct {
	// Reason is the event's reason: one CamelCase word from a small, fixed set.
	Reason string `json:"reason"`
	// Message names the API field and says what the proxy does about it.
	Message string `json:"message"`
	// Addr is the address of the Service that it is about, if it is about one.
	Addr netip.Addr `json:"-"`
}

// Count gives "1 endpoint" or "2 endpoints".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
