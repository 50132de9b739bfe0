package ruleset

import (
	"math"
	"net/netip"
	"time"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// This file has the kernel's half of retrying refused connections. Package retry gives the model,
// and defines the words "hold", "instruction" and "prompt".

const (
	// HeldLogGroup is the NFLOG group of the resets that the rules drop. Their mark is the [FrontendHash].
	HeldLogGroup = 28274
	// PassedLogGroup is the group of the resets that go on to the client.
	PassedLogGroup = 28275
	// RefusalSnapLen covers the longest IP header, and a TCP header.
	RefusalSnapLen = 80

	// InstructionPriority is the SO_PRIORITY of the segments by which the daemon writes to the retry maps.
	// It does not write them by netlink, because each commit interrupts other programs' dumps of nftables,
	// and there would be hundreds a second.
	InstructionPriority = model.DaemonPriority + 0x10
	// PromptPriority is the SO_PRIORITY of the daemon's segments to clients. It differs from
	// [InstructionPriority] in one bit, so that one rule can match both.
	PromptPriority = InstructionPriority + 0x10
	// RetryTimeout is how long a choice lasts. It is more than the 3 s within which any client repeats a first SYN.
	RetryTimeout = 5 * time.Second

	// triedTimeout is more than the longest pause between two SYNs of one attempt. If the rules
	// forgot the attempt sooner, they would hold each of its resets as if it were the first.
	triedTimeout = 130 * time.Second
	// atOnce is the timeout with which a rule removes an element, since kernels from before 2023 never free
	// one that a rule deletes. It is one tick of the slowest kernel clock (HZ=100). Kernels from before late 2024
	// round a shorter timeout down to zero, which means for ever: https://git.kernel.org/torvalds/c/e0c47281723f
	atOnce = 10 * time.Millisecond
	// rawPriority is before conntrack, and before iptables' raw table.
	rawPriority = -310
	// graceTimeout is how long the daemon may take to answer, before resets pass again.
	graceTimeout = time.Second
	// owedTimeout is how long the rules remember that the daemon has not answered. Each refusal starts it anew.
	owedTimeout = 24 * time.Hour
)

// heldLimit bounds the daemon's work in a flood of refusals. Resets beyond it pass, unlogged.
var heldLimit = rule.Limit{PerSecond: 5000, Burst: 1000}

var (
	// attemptKey is a frontend's hash and a SYN's sequence number. Both columns are declared as plain
	// numbers, because nft before 1.0 aborts when it lists a set whose key has the type of a sequence number.
	attemptKey = []rule.Column{rule.NumberColumn, rule.NumberColumn}

	tried      = retrySet("tried", "connection attempts that were refused once", attemptKey[:1], nil)
	repeating  = retrySet("repeating", "clients that have repeated a SYN, and would ignore a prompt", []rule.Column{rule.AddrColumn, rule.PortColumn}, nil)
	chosen     = retrySet("retry-chosen", "connection attempts whose entries in the two maps hold", attemptKey, nil)
	retryAddrs = retrySet("retry-addresses", "frontend's hash and a SYN's sequence number to address", attemptKey, targetValue[:1])
	retryPorts = retrySet("retry-ports", "likewise, to port", attemptKey, targetValue[1:])

	// These two sets are a watchdog on the daemon. Each is a flag: it is empty, or has the one element "tcp".
	// A refusal sets owed, and the daemon's answer clears it. grace is set for a second by each answer, and by a
	// refusal that finds owed clear. So grace runs out only if the daemon is overdue, and resets then pass.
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

// hearRefusals belongs in the filter hooks. It knows a refusal by its "dying" conntrack entry: conntrack deletes
// an entry whose first reply is a reset. See nf_conntrack_tcp_packet in
// https://github.com/torvalds/linux/blob/master/net/netfilter/nf_conntrack_proto_tcp.c.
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

// noteRepeat is for a SYN that is repeated because the first got no answer. The rules let that client's refusal
// pass. Linux obeys a prompt only before its first repeat, so it would wait out its timer, which keeps growing.
//
// The set [repeated] cannot serve here. It has the SYN's sequence number, whereas a reset has that
// number plus one, and a rule cannot subtract.
func (l *layout) noteRepeat() rule.Rule {
	client := rule.Key{saddr, {Source: rule.SourcePort}}
	return when(l.Retry, isTCP, note(repeating, client, RetryTimeout))
}

// retry writes the chains that hold refusals and take instructions.
func (l *layout) retry() {
	if !l.Retry {
		return
	}
	// The daemon's segments bypass conntrack. It would take a prompt for the start of a
	// connection, and the client's next SYN for a reply on that connection.
	ours := rule.HasPriority{Value: InstructionPriority, Mask: ^uint32(InstructionPriority ^ PromptPriority)}
	l.filterHook(rule.RawOutput, rule.Output, rawPriority, rule.Rule{ours, rule.NoTrack{}})

	protocol, client := rule.Key{{Source: rule.Protocol}}, rule.Key{daddr, {Source: rule.DestPort}}
	dialled := func(s scope) rule.Rule {
		return rule.Rule{
			// A refusal has RST and ACK. A reset without ACK ends an open connection that conntrack had forgotten, and must pass.
			rule.IsRefusal{}, rule.IsReply{}, translated, rule.In{Key: s.dialled(), Set: Frontends}, heldLimit, rule.Goto{Chain: "hold"},
		}
	}
	l.chain("refused",
		rule.Rule{rule.FromInterface{Name: "lo"}, rule.Return{}}, // the output hook has seen it
		dialled(byAddress),
		dialled(l.byNodePort()))

	pass := rule.Rule{rule.Log{Group: PassedLogGroup, SnapLen: RefusalSnapLen}, rule.Accept{}}
	l.chain("hold",
		// An attempt is retried only once.
		append(rule.Rule{isTCP, rule.In{Key: rule.Key{acknowledged}, Set: tried}}, pass...),
		append(rule.Rule{isTCP, rule.In{Key: client, Set: repeating}}, pass...),
		// These three are the watchdog. With no daemon, as after a rollback, holding a reset would only delay the client.
		rule.Rule{rule.In{Key: protocol, Set: owed, Not: true}, note(grace, protocol, graceTimeout)},
		rule.Rule{note(owed, protocol, owedTimeout)},
		append(rule.Rule{rule.In{Key: protocol, Set: grace, Not: true}}, pass...),
		rule.Rule{
			isTCP, note(tried, rule.Key{acknowledged}, triedTimeout),
			// With TCP Fast Open, only the first SYN has data, so the second reset acknowledges
			// another number and is not in tried. The client's address and port catch it.
			note(repeating, client, graceTimeout),
			rule.StoreMark{Field: rule.Field{Source: rule.OriginalDestHash, N: math.MaxUint32}},
			rule.Log{Group: HeldLogGroup, SnapLen: RefusalSnapLen}, rule.Drop{},
		},
		pass) // tried or repeating is full, which ends the rule above early

	// Every instruction resets the watchdog, and one that is addressed to loopback does nothing else. Any other
	// is addressed to the chosen endpoint. Its acknowledgement number is the frontend's hash, and its
	// sequence number is the SYN's. With the flags RST and ACK, it takes that choice back.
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
