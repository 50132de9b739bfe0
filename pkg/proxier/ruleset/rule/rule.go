// Package rule is the part of the nftables language that the proxy speaks.
//
// The ruleset is described once, in these types. Package nft turns them into
// netlink messages and [Print] into nft text, so the two cannot drift apart.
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

// These base chains come and go. Every other one is in each load of its table.
const (
	// PreroutingRanges and OutputRanges exist while a Service of their family has source ranges.
	PreroutingRanges = "filter-prerouting-pre-dnat"
	OutputRanges     = "filter-output-pre-dnat"
	// RawOutput exists while retries are on.
	RawOutput = "raw-output"
)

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
	// N is the modulus of Random and of the hashes, the value of Constant, and a mask for MetaPriority.
	N uint32
	// An address is ANDed with And, and ORed with Or, if they are valid.
	And, Or netip.Addr
}

// FieldSource says where a [Field] comes from.
type FieldSource uint8

// The sources of fields.
const (
	SourceAddr       FieldSource = iota // ip saddr
	DestAddr                            // ip daddr
	OriginalDestAddr                    // ct original ip daddr
	Protocol                            // meta l4proto
	SourcePort                          // th sport
	DestPort                            // th dport
	OriginalDestPort                    // ct original proto-dst
	Random                              // numgen random mod N
	Constant                            // numgen random mod 1 offset N: nft has no literals in a key
	SourceHash                          // jhash ip saddr mod N
	DestHash                            // jhash ip daddr . th dport mod N
	MetaPriority                        // meta priority
	OriginalDestHash                    // DestHash of what the client asked for
	FlowHash                            // jhash of OriginalFlow, which DNAT does not change
	Sequence                            // tcp sequence
	Acknowledged                        // tcp ackseq
	IPv4ID                              // ip id
)

// OriginalFlow is what [FlowHash] hashes. nft can read it only after [IsProtocol]. The protocol is left out, because
// with one more field nft runs out of registers for an IPv6 rule, and aborts when it loads a saved ruleset.
var OriginalFlow = model.PerFamily[Key]{
	{{Source: SourceAddr}, {Source: SourcePort}, {Source: OriginalDestAddr}, {Source: OriginalDestPort}, {Source: IPv4ID}},
	{{Source: SourceAddr}, {Source: SourcePort}, {Source: OriginalDestAddr}, {Source: OriginalDestPort}},
}

// IsAddr reports whether the field is an IP address.
func (f Field) IsAddr() bool { return f.Source <= OriginalDestAddr }

// HashSeed seeds the hashes. Every node and every version must use the same. It must not be zero, which is sent as no
// seed, and the kernel then picks a random one: see nft_jhash_init in
// https://github.com/torvalds/linux/blob/1795654f000568d36ff170a17f5b56df3503ada5/net/netfilter/nft_hash.c.
const HashSeed = 0x6e667470

// ConnFlag is a bit of a connection's state or status.
type ConnFlag uint8

// The connection flags that rules test.
const (
	New       ConnFlag = iota // ct state new
	DNATed                    // ct status dnat
	Confirmed                 // ct status confirmed: not the first packet
	SeenReply                 // ct status seen-reply
	Assured                   // ct status assured: past its handshake
	Dying                     // ct status dying: conntrack has just deleted it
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
	// IsLocal matches when an address field is one of the host's own or, with
	// OnInput, one of the input interface's.
	IsLocal struct {
		Field   FieldSource
		OnInput bool
	}
	// FromInterface matches the input interface's name, or its start.
	FromInterface struct {
		Name          string
		IsPrefix, Not bool
	}
	// IsProtocol matches the transport protocol.
	IsProtocol struct{ Protocol model.Protocol }
	// IsOriginalPort matches the port that the client asked for. nft can list
	// it only after IsProtocol.
	IsOriginalPort struct{ Port uint16 }
	// Conn matches a flag of the packet's connection.
	Conn struct {
		Flag ConnFlag
		Not  bool
	}
	// IsRefusal matches the segment with which TCP answers a SYN to a closed port: RST and ACK.
	IsRefusal struct{}
	// IsSYN matches the segment that opens a TCP connection.
	IsSYN struct{}
	// IsReply matches a packet from the server to the client.
	IsReply struct{}
	// IsRequest matches a packet from the client to the server.
	IsRequest struct{}
	// Limit matches PerSecond packets a second, and up to Burst at once.
	Limit struct{ PerSecond, Burst uint32 }
	// HasMark matches when a bit of the packet mark is set.
	HasMark struct {
		Bit uint32
		Not bool
	}
	// HasTag matches the tag in the connection mark.
	HasTag struct{ Tag model.Tag }
	// HasPriority matches the packet's priority or, with a Mask, those bits of it.
	HasPriority struct {
		Value, Mask uint32
		Not         bool
	}
	// OneIn matches one packet in N, at random.
	OneIn struct {
		N   uint32
		Not bool
	}
)

// Actions.
type (
	// SetMark sets a bit of the packet mark.
	SetMark struct{ Bit uint32 }
	// StoreMark replaces the packet mark.
	StoreMark struct{ Field Field }
	// FlipMark inverts a bit of the packet mark.
	FlipMark struct{ Bit uint32 }
	// SetTag replaces the tag in the connection mark.
	SetTag struct{ Tag model.Tag }
	// SetPriority sets the packet's priority to Value, but keeps the bits that are set in Keep.
	SetPriority struct{ Value, Keep uint32 }
	// LoadPriority sets the packet's priority to what Map holds for Key, and
	// does not match if it holds nothing.
	LoadPriority struct {
		Key Key
		Map *Set
	}
	// Masquerade rewrites the source, with a fully random port.
	Masquerade struct{}
	// DNAT rewrites the destination to what Map holds for Key, and does not
	// match if it holds nothing.
	DNAT struct {
		Key Key
		Map *Set
		// PortMap, if not nil, holds the port, and Map only the address.
		PortKey Key
		PortMap *Set
	}
	// Write changes a set from the packet path. It does not match if an element
	// is to be added and the set is full.
	Write struct {
		Op         WriteOp
		Set        *Set
		Key, Value Key
		Timeout    time.Duration
	}
	// Log sends the start of the packet to an NFLOG group.
	Log struct {
		Group   uint16
		SnapLen uint32
	}
	// NoTrack keeps the packet from conntrack.
	NoTrack struct{}
	// Jump runs a chain and comes back.
	Jump struct{ Chain string }
	// Goto runs a chain in place of the rest of this one.
	Goto struct{ Chain string }
	// Return leaves the chain.
	Return struct{}
	// Accept leaves the base chain. Other base chains still see the packet.
	Accept struct{}
	// Drop discards the packet.
	Drop struct{}
	// Reject answers with ICMP port-unreachable.
	Reject struct{}
	// Reset answers a TCP packet with a reset. Other packets go on to the next rule.
	Reset struct{}
)

// WriteOp is what a [Write] does, with the kernel's numbering.
type WriteOp uint32

// The operations. Neither Add nor Update changes the value of an element.
const (
	Add    WriteOp = iota // adds the element, unless it is there
	Update                // likewise, but also restarts its timeout
	Delete
)
