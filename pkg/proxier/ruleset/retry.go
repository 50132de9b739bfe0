package ruleset

import (
	"math"
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// This file has the kernel's half of retrying refused connections. Package retry gives the model.

const (
	// HeldLogGroup is the NFLOG group of the resets that the rules drop. Their mark is the [FrontendHash].
	HeldLogGroup = 28274
	// PassedLogGroup is that of the resets that go on to the client.
	PassedLogGroup = 28275
	// RefusalSnapLen covers the longest IP header, and a TCP header.
	RefusalSnapLen = 80

	// InstructionPriority is the SO_PRIORITY of the segments by which the daemon writes to the retry
	// maps. Hundreds of commits a second would keep restarting every other program's dumps.
	InstructionPriority = model.DaemonPriority + 0x10
	// PromptPriority is that of its segments to clients. It differs in one bit.
	PromptPriority = InstructionPriority + 0x10
	// RetryTimeout is more than the 3 s within which any client repeats a first SYN.
	RetryTimeout = 5 * time.Second

	// triedTimeout is more than the longest pause between two SYNs. Otherwise each would be held as the first.
	triedTimeout = 130 * time.Second
	// atOnce is the timeout with which a rule removes an element, since kernels from before 2023 never free
	// one that a rule deletes. It is one tick of the slowest kernel clock (HZ=100). Kernels from before late 2024
	// round a shorter timeout down to zero, which means for ever: https://git.kernel.org/torvalds/c/e0c47281723f
	atOnce = 10 * time.Millisecond
	// rawPriority is before conntrack, and before iptables' raw table.
	rawPriority = -310
	// graceTimeout is how long the daemon may take to answer, before resets pass again.
	graceTimeout = time.Second
	// owedTimeout starts anew with each refusal.
	owedTimeout = 24 * time.Hour
)

// heldLimit bounds the daemon's work. Should a set below fill all the same, resets pass.
var heldLimit = rule.Limit{PerSecond: 5000, Burst: 1000}

var (
	// nft has one name for all 32-bit numbers in a key, and before 1.0 it aborts on that of a sequence number.
	attemptKey = []rule.Column{rule.NumberColumn, rule.NumberColumn}

	tried      = retrySet("tried", "connection attempts that were refused once", attemptKey[:1], nil)
	repeating  = retrySet("repeating", "clients that have repeated a SYN, and would ignore a prompt", []rule.Column{rule.AddrColumn, rule.PortColumn}, nil)
	chosen     = retrySet("retry-chosen", "connection attempts whose entries in the two maps hold", attemptKey, nil)
	retryAddrs = retrySet("retry-addresses", "frontend's hash and a SYN's sequence number to address", attemptKey, targetValue[:1])
	retryPorts = retrySet("retry-ports", "likewise, to port", attemptKey, targetValue[1:])

	// These two have one element at most. The daemon is overdue while owed has it and grace has not.
	owed  = retrySet("retry-owed", "set by a refusal, and cleared by the daemon", []rule.Column{rule.ProtocolColumn}, nil)
	grace = retrySet("retry-grace", "set while the daemon may still answer in time", []rule.Column{rule.ProtocolColumn}, nil)

	retrySets = []*rule.Set{tried, repeating, chosen, retryAddrs, retryPorts, owed, grace}

	isTCP        = rule.IsProtocol{Protocol: model.TCP}
	sequence     = rule.Field{Source: rule.Sequence}
	acknowledged = rule.Field{Source: rule.Acknowledged}
	attemptOfSYN = rule.Key{{Source: rule.DestHash, N: math.MaxUint32}, sequence}
	hasChoice    = rule.In{Key: attemptOfSYN, Set: chosen}
)

func retrySet(name, comment string, key, value []rule.Column) *rule.Set {
	return &rule.Set{Name: name, Comment: comment, Key: key, Value: value, Size: 1 << 18, Dynamic: true}
}

// FrontendHash is how the rules name the address and port that a client dialled. A
// logged packet shows only the endpoint, and many kernels cannot log its conntrack entry.
func FrontendHash(dialled netip.AddrPort) uint32 { return rule.HashOfDest(dialled, math.MaxUint32) }

// hearRefusals belongs in the filter hooks. Conntrack deletes an entry whose first reply is a reset.
func (l *layout) hearRefusals() rule.Rule {
	return when(l.Retry, rule.Conn{Flag: rule.Dying}, rule.Jump{Chain: "refused"})
}

// hearInstructions belongs in the output hook.
func (l *layout) hearInstructions() rule.Rule {
	return when(l.Retry, rule.HasPriority{Value: InstructionPriority}, isTCP, rule.Goto{Chain: "instruct"})
}

// followChoice sends a repeated SYN to the endpoint that the daemon has chosen for it.
func (l *layout) followChoice() rule.Rule {
	return when(l.Retry, isTCP, hasChoice, rule.DNAT{Key: attemptOfSYN, Map: retryAddrs, PortKey: attemptOfSYN, PortMap: retryPorts})
}

// noteRepeat is for a SYN that was not answered the first time. Linux obeys a prompt only
// before its first repeat, so holding that client's refusal would cost it a longer and longer pause.
// The set [repeated] would not do: a reset has the SYN's number plus one, and no rule can subtract.
func (l *layout) noteRepeat() rule.Rule {
	client := rule.Key{saddr, {Source: rule.SourcePort}}
	return when(l.Retry, rule.Conn{Flag: rule.SeenReply, Not: true}, isTCP, rule.Conn{Flag: rule.Confirmed}, note(repeating, client, RetryTimeout))
}

func (l *layout) retry() {
	if !l.Retry {
		return
	}
	// Conntrack would take a prompt for the start of a connection, and the client's next SYN for its reply.
	ours := rule.HasPriority{Value: InstructionPriority, Mask: ^uint32(InstructionPriority ^ PromptPriority)}
	l.filterHook("raw-output", rule.Output, rawPriority, rule.Rule{ours, rule.NoTrack{}})

	protocol, client := rule.Key{{Source: rule.Protocol}}, rule.Key{daddr, {Source: rule.DestPort}}
	dialled := func(s scope) rule.Rule {
		return rule.Rule{
			// A bare reset is no refusal: it ends a connection that conntrack had forgotten.
			rule.IsRefusal{}, rule.IsReply{}, translated, rule.In{Key: s.dialled(), Set: Frontends}, heldLimit, rule.Goto{Chain: "hold"},
		}
	}
	l.chain("refused",
		rule.Rule{rule.FromInterface{Name: "lo"}, rule.Return{}}, // the output hook has seen it
		dialled(byAddress),
		dialled(l.byNodePort()))

	pass := rule.Rule{rule.Log{Group: PassedLogGroup, SnapLen: RefusalSnapLen}, rule.Accept{}}
	l.chain("hold",
		append(rule.Rule{isTCP, rule.In{Key: rule.Key{acknowledged}, Set: tried}}, pass...),
		append(rule.Rule{isTCP, rule.In{Key: client, Set: repeating}}, pass...),
		// With no daemon, as after a rollback, holding a reset would only delay the client.
		rule.Rule{rule.In{Key: protocol, Set: owed, Not: true}, note(grace, protocol, graceTimeout)},
		rule.Rule{note(owed, protocol, owedTimeout)},
		append(rule.Rule{rule.In{Key: protocol, Set: grace, Not: true}}, pass...),
		rule.Rule{
			isTCP, note(tried, rule.Key{acknowledged}, triedTimeout),
			// With TCP Fast Open, the second SYN has no data, and its reset another number.
			note(repeating, client, graceTimeout),
			rule.StoreMark{Field: rule.Field{Source: rule.OriginalDestHash, N: math.MaxUint32}},
			rule.Log{Group: HeldLogGroup, SnapLen: RefusalSnapLen}, rule.Drop{},
		},
		pass) // one of those two sets is full

	// An instruction is addressed to the chosen endpoint, and has the key in its two numbers. One that looks
	// like a refusal takes a choice back. One to loopback only says that the daemon is there.
	attempt := rule.Key{acknowledged, sequence}
	choose := func(m *rule.Set, value rule.Field) rule.Rule {
		return rule.Rule{isTCP, rule.Write{Op: rule.Update, Set: m, Key: attempt, Value: rule.Key{value}, Timeout: RetryTimeout}}
	}
	l.chain("instruct",
		rule.Rule{note(grace, protocol, graceTimeout), note(owed, protocol, atOnce)},
		to(model.Loopback[l.family], rule.Drop{}),
		rule.Rule{rule.IsRefusal{}, note(chosen, attempt, atOnce), rule.Drop{}},
		choose(retryAddrs, daddr),
		choose(retryPorts, rule.Field{Source: rule.DestPort}),
		rule.Rule{isTCP, note(chosen, attempt, RetryTimeout)},
		rule.Rule{rule.Drop{}})
}
