package foreign

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// field is something that a rule tests, by its name in nft.
type field string

const (
	sourceAddr4, destAddr4 field = "ip saddr", "ip daddr"
	sourceAddr6, destAddr6 field = "ip6 saddr", "ip6 daddr"
	sourcePort, destPort   field = "th sport", "th dport"
	bothPorts              field = "th sport . th dport"
	ipFamily, protocol     field = "meta nfproto", "meta l4proto"
	inputName, outputName  field = "iifname", "oifname"
	inputIndex             field = "iif"
	packetMark             field = "meta mark"
	connState, connStatus  field = "ct state", "ct status"
)

// Bits of ct state and ct status.
const stateNew, statusDNAT = 8, 32

var (
	native   = binary.NativeEndian
	bitNames = map[field]map[uint32]string{
		connState:  {1: "invalid", 2: "established", 4: "related", stateNew: "new", 64: "untracked"},
		connStatus: {2: "seen-reply", 4: "assured", 8: "confirmed", 16: "snat", statusDNAT: "dnat"},
	}
)

// Packet is the first packet of a connection. What is zero is unknown.
type Packet struct {
	Family      model.Family
	Protocol    model.Protocol
	Source      netip.Addr
	Destination netip.AddrPort
	// Translated says whether DNAT has happened.
	Translated bool
}

// value returns a field as a rule loads it, or nil if it is unknown.
func (p Packet) value(f field) []byte {
	switch {
	case f == ipFamily:
		return []byte{netfilter.Proto[p.Family]}
	case f == protocol && p.Protocol != 0:
		return []byte{byte(p.Protocol)}
	case f == sourceAddr4 || f == sourceAddr6:
		return p.Source.AsSlice()
	case f == destAddr4 || f == destAddr6:
		return p.Destination.Addr().AsSlice()
	case f == destPort && p.Destination.Port() != 0:
		return binary.BigEndian.AppendUint16(nil, p.Destination.Port())
	case f == connState:
		return native.AppendUint32(nil, stateNew)
	case f == connStatus && p.Translated:
		return native.AppendUint32(nil, statusDNAT)
	case f == connStatus:
		return make([]byte, 4)
	}
	return nil
}

// span is an inclusive range of values.
type span struct{ low, high []byte }

// match is one test of a rule. Without spans, its result is unknown.
type match struct {
	field   field
	mask    []byte
	spans   []span
	negated bool
}

// test reports whether p matches, and whether that is known.
func (m match) test(p Packet) (matches, known bool) {
	if m.isLoopback() || m.isICMP() {
		return m.negated, true
	}
	value := p.value(m.field)
	if len(m.spans) == 0 || len(value) < len(m.spans[0].low) {
		return false, false
	}
	value = value[:len(m.spans[0].low)] // a prefix may load only its first bytes
	for i := range min(len(value), len(m.mask)) {
		value[i] &= m.mask[i]
	}
	within := slices.ContainsFunc(m.spans, func(s span) bool {
		return bytes.Compare(s.low, value) <= 0 && bytes.Compare(value, s.high) <= 0
	})
	return within != m.negated, true
}

// isLoopback reports whether m tests for the input interface lo. Most firewalls have exceptions for that and for
// ICMP. No client of a Service meets either, so test takes both as known not to match.
func (m match) isLoopback() bool {
	return len(m.spans) == 1 && (m.field == inputName && m.field.format(m.spans[0].low) == `"lo"` ||
		m.field == inputIndex && m.field.format(m.spans[0].low) == "1")
}

func (m match) isICMP() bool {
	other := func(s span) bool {
		return !bytes.Equal(s.high, []byte{unix.IPPROTO_ICMP}) && !bytes.Equal(s.low, []byte{unix.IPPROTO_ICMPV6})
	}
	return m.field == protocol && len(m.spans) > 0 && !slices.ContainsFunc(m.spans, other)
}

func (m match) String() string {
	if len(m.spans) == 0 {
		return string(m.field)
	}
	negated, values := m.negated, m.values()
	switch first := m.spans[0].low; {
	case m.field.isAddress() && len(values) == 1 && bytes.Equal(first, m.spans[0].high):
		values[0] = m.prefix()
	case m.mask == nil:
	case bitNames[m.field] != nil && values[0] == "":
		// "ct state new" is compiled to "state & new != 0".
		negated, values[0] = !negated, m.field.format(m.mask)
	default:
		m.field += field(" & " + m.field.format(m.mask))
	}
	if negated {
		m.field += " !="
	}
	if len(values) > 1 {
		return fmt.Sprintf("%s { %s }", m.field, strings.Join(values, ", "))
	}
	return fmt.Sprintf("%s %s", m.field, values[0])
}

func (m match) values() (values []string) {
	const maxShown = 8
	for i, s := range m.spans {
		switch {
		case i == maxShown:
			return append(values, "...")
		case bytes.Equal(s.low, s.high):
			values = append(values, m.field.format(s.low))
		default:
			values = append(values, m.field.format(s.low)+"-"+m.field.format(s.high))
		}
	}
	return values
}

func (m match) prefix() string {
	value := m.spans[0].low
	length := 8 * len(value)
	for _, b := range m.mask {
		length -= bits.OnesCount8(^b)
	}
	if length == 8*m.field.addressSize() {
		return m.field.format(value)
	}
	return fmt.Sprintf("%s/%d", m.field.format(value), length)
}

func (f field) isAddress() bool { return f.addressSize() > 0 }

func (f field) addressSize() int {
	return map[field]int{sourceAddr4: 4, destAddr4: 4, sourceAddr6: 16, destAddr6: 16}[f]
}

func (f field) format(value netfilter.Attributes) string {
	switch {
	case f.isAddress():
		whole := make(netfilter.Attributes, f.addressSize())
		copy(whole, value)
		return whole.Addr().String()
	case f == inputName || f == outputName:
		if !slices.Contains(value, 0) {
			return `"` + value.String() + `*"`
		}
		return `"` + value.String() + `"`
	case f == protocol && slices.Contains(model.Protocols[:], model.Protocol(value.Number())):
		return strings.ToLower(model.Protocol(value.Number()).String())
	case f == ipFamily:
		return map[uint64]string{unix.NFPROTO_IPV4: "ipv4", unix.NFPROTO_IPV6: "ipv6"}[value.Number()]
	case f == protocol || f == sourcePort || f == destPort:
		return fmt.Sprint(value.Number())
	case len(value) != 4: // the rest are words in the host's byte order
	case f == inputIndex:
		return fmt.Sprint(native.Uint32(value))
	case f == packetMark:
		return fmt.Sprintf("%#x", native.Uint32(value))
	case bitNames[f] != nil:
		var names []string
		for bit := uint32(1); bit != 0; bit <<= 1 {
			if native.Uint32(value)&bit != 0 {
				names = append(names, bitNames[f][bit])
			}
		}
		return strings.Join(names, ",")
	}
	return fmt.Sprintf("%#x", []byte(value))
}
