// Package rule is the part of the nftables language that the proxy speaks.
//
// The ruleset is described once, in these types. Package nft turns them into
// netlink messages and [Write] into nft text, so the two cannot drift apart.
package rule

import (
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Chain is a named list of rules.
type Chain struct {
	Name string
	// Hook is nil for a chain that is only jumped to.
	Hook  *Hook
	Rules []Rule
}

// Hook attaches a base chain to the network stack.
type Hook struct {
	NAT      bool // type nat, else filter
	Point    HookPoint
	Priority int32
}

// Type returns the chain type.
func (h Hook) Type() string {
	if h.NAT {
		return "nat"
	}
	return "filter"
}

// HookPoint is a netfilter hook, with the kernel's numbering.
type HookPoint uint32

// The hooks of the ip and ip6 families.
const (
	Prerouting HookPoint = iota
	Input
	Forward
	Output
	Postrouting
)

// Rule is a list of statements, run until one does not match.
type Rule []Statement

// Statement is a match or an action.
type Statement interface {
	text(Table) string
}

// Key is a concatenation of fields to look up.
type Key []Field

// Field is a value taken from a packet or its connection.
type Field struct {
	Source FieldSource
	// N is the modulus of Random and SourceHash, and the value of Constant.
	N uint32
}

// FieldSource says where a [Field] comes from.
type FieldSource uint8

// The sources of fields.
const (
	SourceAddr       FieldSource = iota // ip saddr
	DestAddr                            // ip daddr
	AnyAddr                             // ip daddr & 0.0.0.0: nft has no literals in a key
	Protocol                            // meta l4proto
	DestPort                            // th dport
	OriginalDestAddr                    // ct original ip daddr
	OriginalDestPort                    // ct original proto-dst
	Random                              // numgen random mod N
	SourceHash                          // jhash ip saddr mod N
	Constant                            // numgen inc mod 1 offset N
)

// HashSeed seeds [SourceHash]. Every node and every version must use the same,
// and zero would make the kernel choose one at random.
const HashSeed = 0x6e667470

// ConnFlag is a bit of a connection's state or status.
type ConnFlag uint8

// The connection flags that rules test.
const (
	New        ConnFlag = iota // ct state new
	Invalid                    // ct state invalid
	Translated                 // ct status dnat
	Confirmed                  // ct status confirmed: not the first packet
)

// Matches.
type (
	// In matches when Key is in Set. It also counts, if Set has counters.
	In struct {
		Key Key
		Set *Set
		Not bool
	}
	// InPrefix matches an address field against a prefix other than /0.
	InPrefix struct {
		Field  FieldSource
		Prefix netip.Prefix
		Not    bool
	}
	// IsLocal matches when an address field is one of the host's own.
	IsLocal struct{ Field FieldSource }
	// FromInterface matches the input interface's name, or its start.
	FromInterface struct {
		Name          string
		IsPrefix, Not bool
	}
	// IsProtocol matches the transport protocol.
	IsProtocol struct{ Protocol model.Protocol }
	// IsPort matches the destination port.
	IsPort struct{ Port uint16 }
	// Conn matches a flag of the packet's connection.
	Conn struct {
		Flag ConnFlag
		Not  bool
	}
	// HasMark matches when a bit of the packet mark is set.
	HasMark struct{ Bit uint32 }
)

// Actions.
type (
	// SetMark sets a bit of the packet mark.
	SetMark struct{ Bit uint32 }
	// FlipMark inverts a bit of the packet mark.
	FlipMark struct{ Bit uint32 }
	// Masquerade rewrites the source, with a fully random port.
	Masquerade struct{}
	// DNAT rewrites the destination to what Map holds for Key, and does not
	// match if it holds nothing. Port serves a Map that holds only addresses.
	DNAT struct {
		Key  Key
		Map  *Set
		Port uint16
	}
	// Remember maps the source address to the destination address, or renews
	// the record that is there. It does not match if Map is full.
	Remember struct {
		Map     *Set
		Timeout time.Duration
	}
	// Dispatch jumps to the chain that Map holds for Key, if any.
	Dispatch struct {
		Key Key
		Map *Set
	}
	// Jump runs a chain and comes back.
	Jump struct{ Chain string }
	// Goto runs a chain in place of the rest of this one.
	Goto struct{ Chain string }
	// Return leaves the chain.
	Return struct{}
	// Drop discards the packet.
	Drop struct{}
	// Reject answers with ICMP port-unreachable.
	Reject struct{}
)
