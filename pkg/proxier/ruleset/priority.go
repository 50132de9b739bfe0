package ruleset

import (
	"math"
	"time"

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
	lend     = rule.Rule{rule.HasPriority{Not: true}, rule.Jump{Chain: "save-priority"}}
	giveBack = rule.Rule{rule.Goto{Chain: "restore-priority"}}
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

// savedPriorities holds a packet's own priority while the rules have borrowed it. Its key has a hash of the
// addresses, because nft 1.0.6 cannot list a rule that writes a key longer than an IPv6 address to a map.
var savedPriorities = &rule.Set{
	Name: "priorities", Comment: "addresses and source port of a first packet to the priority that it came with",
	Key: []rule.Column{rule.NumberColumn, rule.PortColumn}, Value: priorityValue, Size: 1 << 20, Dynamic: true,
}

// keepPriority writes the chains that save and restore a packet's own priority.
//
// A saved element is left to expire. If a rule deleted it, the kernel would only mark it as dead, and it would
// lengthen its hash bucket until garbage collection: https://git.kernel.org/torvalds/c/c92db3030492. Kernels from
// before 2023 never free such an element.
func (l *layout) keepPriority() {
	addresses := rule.Field{Source: rule.PairHash, N: math.MaxUint32}
	if l.NoHash {
		addresses = constant(0)
	}
	key := rule.Key{addresses, {Source: rule.SourcePort}}
	save := rule.Write{Op: rule.Update, Set: savedPriorities, Key: key, Value: rule.Key{priority}, Timeout: time.Second}
	l.chain("save-priority", rule.Rule{rule.HasPriority{Not: true}, save})
	l.chain("restore-priority", rule.Rule{rule.SetPriority{}}, rule.Rule{rule.LoadPriority{Key: key, Map: savedPriorities}})
}
