package ruleset

import (
	"math"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// nftables has no variables, and nft cannot express a lookup whose key comes from another. So the rules
// borrow a first packet's meta priority, and give it back in the filter chain that follows DNAT. It holds:
//
//	a handle     borrowed | pool id | flags or tier | shared | size class
//	a fork       fork id | odds, on the way to a tier: see weights.go
//	a sticky id, and then a token: see affinity.go
//
// The daemon also sets priorities on its own sockets, by which the rules know its packets. None of
// these can be taken for a handle, and a packet gets it back like any other:
//
//	model.DaemonPriority   connections to the API server
//	InstructionPriority    segments that tell the rules where to retry a connection: see retry.go
//	PromptPriority         segments that make a client repeat its SYN at once
type handle uint32

const (
	// borrowed says that the priority is ours. As a tc class it has a major number from a000 to bfff.
	borrowed, borrowedMask handle = 0b101 << 29, 0b111 << 29

	idShift        = 11
	idMask  handle = math.MaxUint32 >> idShift << idShift // and the bits above the id

	// The handle of a table has a tier where that of a frontend has flags.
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

// maxPools is the number of pool ids, and maxForks that of fork ids, which have no top bit.
const maxPools, maxForks = 1 << (29 - idShift), 1 << (31 - idShift)

var (
	priority   = rule.Field{Source: rule.MetaPriority}
	isBorrowed = bitsAre(borrowedMask, borrowed)
	// lend keeps a priority that is about to be overwritten. Few packets have any.
	lend     = rule.Rule{rule.HasPriority{Not: true}, rule.Jump{Chain: "save-priority"}}
	giveBack = rule.Rule{rule.Goto{Chain: "restore-priority"}}
)

func bitsAre(mask, value handle) rule.HasPriority {
	return rule.HasPriority{Mask: uint32(mask), Value: uint32(value)}
}

func has(flags handle) rule.HasPriority { return rule.HasPriority{Mask: uint32(flags), Not: true} }

func bitsOf(mask handle) rule.Field { return rule.Field{Source: rule.MetaPriority, N: uint32(mask)} }

func setBits(mask, value handle) rule.SetPriority {
	return rule.SetPriority{Keep: uint32(^mask), Value: uint32(value)}
}

// nft 1.0.6 cannot list a rule that writes an IPv6 address and more to a map, so the addresses are hashed.
var savedPriorities = &rule.Set{
	Name: "priorities", Comment: "addresses and source port of a first packet to the priority that it came with",
	Key: []rule.Column{rule.NumberColumn, rule.PortColumn}, Value: priorityValue, Size: 1 << 20, Dynamic: true,
}

// keepPriority leaves its elements to expire. Those that a rule deletes crowd their bucket until
// they are collected, and kernels from before 2023 never free them.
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
