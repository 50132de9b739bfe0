package ruleset

import (
	"math"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/plan"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// handle is what a frontend maps to: the id of its [pool], and all else that the rules need to choose an endpoint.
//
// nftables has no variables, and nft cannot express a lookup whose key is the result of another lookup. So the rules
// keep each result in the meta priority of the connection's first packet. We say that they borrow the priority. If
// the packet came with one, they save it in the map priorities, and the filter chain that follows DNAT puts it back.
//
// The bits of a handle are:
//
//	31-29   101, which marks the priority as borrowed
//	28-11   the pool's id
//	10-6    the frontend's flags or, once the rules have acted on those, the number of a tier
//	5       whether the table is shared
//	4-0     the table's size class, an index into sizes
//
// On the way, the priority can also hold a fork's id and odds (see weights.go), or a sticky id and then a token (see
// affinity.go).
//
// The daemon sets priorities on its own sockets too, by which the rules know its packets. None of them looks like a
// handle, and they are saved and put back like any other:
//
//	model.DaemonPriority   connections to the API server, and probes
//	InstructionPriority    segments that tell the rules where to retry a connection: see retry.go
//	PromptPriority         segments that make a client send at once, such as a repeat of its SYN
type handle uint32

const (
	// borrowed marks a priority as set by our rules. Read as a tc class, such a priority has a major number from a000
	// to bfff. The bits below the mark have to hold a token.
	borrowed, borrowedMask handle = 0b101 << plan.TokenBits, 0b111 << plan.TokenBits

	idShift        = 11
	idMask  handle = math.MaxUint32 >> idShift << idShift // and the bits above the id

	// These bits hold the flags below in the handle that a frontend maps to, and a tier's number in the handle of a
	// table.
	tierShift         = 6
	tiersPerID        = 1 << (idShift - tierShift)
	tierMask   handle = (tiersPerID - 1) << tierShift
	tableMask         = idMask | tierMask

	isExternal handle = 1 << tierShift       // not a ClusterIP
	isLocal    handle = 1 << (tierShift + 1) // externalTrafficPolicy: Local
	hasExtras  handle = 1 << (tierShift + 2) // counters or affinity
	isHashed   handle = 1 << (tierShift + 3)
	isWeighted handle = 1 << (tierShift + 4)

	// isShared marks a table of addresses, which ports with different target ports share.
	isShared handle = 1 << 5
	sizeMask handle = isShared - 1
)

// maxPools is the number of pool ids, and maxForks that of fork ids. The top bit of a fork id is zero, which is how
// the rules tell a fork from a table.
const maxPools, maxForks = 1 << (29 - idShift), 1 << (31 - idShift)

var (
	priority   = rule.Field{Source: rule.MetaPriority}
	isBorrowed = bitsAre(borrowedMask, borrowed)
	// lend saves the packet's own priority before the rules overwrite it. Most packets have zero, which needs no
	// saving. giveBack restores it.
	lend     = rule.Rule{rule.HasPriority{Not: true}, rule.Jump{Chain: toTranslate.saveChain()}}
	giveBack = rule.Rule{rule.Goto{Chain: toTranslate.restoreChain()}}
)

// bitsAre matches if the masked bits of the priority have a value.
func bitsAre(mask, value handle) rule.HasPriority {
	return rule.HasPriority{Mask: uint32(mask), Value: uint32(value)}
}

// has matches if any of the flags is set in the priority.
func has(flags handle) rule.HasPriority { return rule.HasPriority{Mask: uint32(flags), Not: true} }

// bitsOf is the masked priority, as a field of a key.
func bitsOf(mask handle) rule.Field { return rule.Field{Source: rule.MetaPriority, N: uint32(mask)} }

// setBits replaces the masked bits of the priority.
func setBits(mask, value handle) rule.SetPriority {
	return rule.SetPriority{Keep: uint32(^mask), Value: uint32(value)}
}

// loan is one stretch of the rules in which they borrow the priority.
//
// A rule cannot change the value of an element. Forwarding, or another program, may give a packet a new priority
// between two loans, so each loan has a map of its own.
type loan struct {
	suffix string // of its chains and its map
	saved  *rule.Set
}

var (
	// toTranslate lasts from the lookup of the frontend until the filter chain after DNAT.
	toTranslate = newLoan("", "the priority that it came with")
	// toRecord lasts while that filter chain writes an affinity record.
	toRecord = newLoan("-again", "its priority after DNAT")
)

// newLoan declares the map that holds a packet's own priority during a loan. Its key is a number that stands for the
// packet, and the source port. The addresses themselves cannot be in it, because nft 1.0.6 cannot list a rule that
// writes a key longer than an IPv6 address to a map.
func newLoan(suffix, what string) loan {
	return loan{suffix, &rule.Set{
		Name: "priorities" + suffix, Comment: "a first packet's sequence number or hash, and source port, to " + what,
		Key: []rule.Column{rule.NumberColumn, rule.PortColumn}, Value: priorityValue, Size: 1 << 20, Dynamic: true,
	}}
}

func (n loan) saveChain() string    { return "save-priority" + n.suffix }
func (n loan) restoreChain() string { return "restore-priority" + n.suffix }

// keepPriority writes the chains that save and restore a packet's own priority. They leave alone a packet whose
// protocol no Service can have, since its priority is never borrowed.
//
// A saved element is left to expire. If a rule deleted it, the kernel would only mark it as dead, and it would
// lengthen its hash bucket until garbage collection: https://git.kernel.org/torvalds/c/c92db3030492. Kernels from
// before 2023 never free such an element. So the key must tell a first packet from all those of the last second, or
// it would get the priority of one of them.
func (l *layout) keepPriority(n loan) {
	var save, restore []rule.Rule
	for _, protocol := range model.Protocols {
		is := rule.IsProtocol{Protocol: protocol}
		key := rule.Key{l.packetNumber(protocol), {Source: rule.SourcePort}}
		write := rule.Write{Op: rule.Update, Set: n.saved, Key: key, Value: rule.Key{priority}, Timeout: time.Second}
		save = append(save, rule.Rule{rule.HasPriority{Not: true}, is, write})
		restore = append(restore, rule.Rule{is, rule.SetPriority{}, rule.LoadPriority{Key: key, Map: n.saved}})
	}
	l.chain(n.saveChain(), save...)
	l.chain(n.restoreChain(), restore...)
}

// packetNumber returns a number that stands for a first packet, and that DNAT does not change. A packet that is dropped
// leaves no conntrack entry, so the client's next is a first packet too. In UDP and SCTP only the IPv4 id tells
// those two apart, where the sender sets one.
func (l *layout) packetNumber(protocol model.Protocol) rule.Field {
	switch {
	case protocol == model.TCP:
		return rule.Field{Source: rule.Sequence}
	case l.NoHash:
		return constant(0)
	}
	return rule.Field{Source: rule.FlowHash, N: math.MaxUint32}
}
