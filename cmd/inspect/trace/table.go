package trace

import (
	"encoding/binary"
	"math"
	"slices"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// A checkpoint is a base chain of the trace table. Each netfilter hook has two: one runs before the chains of all other
// tables, and one after them. The kernel reports a traced packet at the end of every base chain. So the last checkpoint
// shows how far a packet got, even if no nftables rule stopped it.
type checkpoint string

const (
	prerouting, preroutingEnd   checkpoint = "prerouting", "prerouting-end"
	input, inputEnd             checkpoint = "input", "input-end"
	forward, forwardEnd         checkpoint = "forward", "forward-end"
	output, outputEnd           checkpoint = "output", "output-end"
	postrouting, postroutingEnd checkpoint = "postrouting", "postrouting-end"
)

// hooks gives the first and the last checkpoint of each hook.
var hooks = [...][2]checkpoint{
	unix.NF_INET_PRE_ROUTING:  {prerouting, preroutingEnd},
	unix.NF_INET_LOCAL_IN:     {input, inputEnd},
	unix.NF_INET_FORWARD:      {forward, forwardEnd},
	unix.NF_INET_LOCAL_OUT:    {output, outputEnd},
	unix.NF_INET_POST_ROUTING: {postrouting, postroutingEnd},
}

const (
	// The regular chains.
	requestsChain, clientsChain, sampleChain, segmentChain, invalidChain = "requests", "clients", "sample", "segment", "invalid"
	// The sets. Their keys are source address . source port . destination address . destination port.
	awaitedSet, followedSet = "awaited", "followed"

	perSecond, segmentsPerSecond = 20, 500
	// tableOwner is NFT_TABLE_F_OWNER: the kernel deletes the table with the socket that made it.
	tableOwner = 2
	// dynsetDelete is NFT_DYNSET_OP_DELETE.
	dynsetDelete = 2

	tcpFlagsOffset                 = 13
	tcpFIN, tcpSYN, tcpRST, tcpACK = 0x01, 0x02, 0x04, 0x10
	sctpChunkOffset, sctpINIT      = 12, 1
)

// table writes the trace table of one IP family. Its rules choose the packets to trace, and never drop or change one.
//
// The set "awaited" holds the replies that traced requests wait for. The set "followed" holds both directions of their
// connections. For example, the client C connects to the Service address S, which DNAT changes to the pod P:
//
//  1. At the first checkpoint the SYN is sampled. It is traced, S→C is added to "awaited", and C→S to "followed".
//  2. At the last checkpoint NAT is done, and the reply is known to come from P. So P→C replaces S→C in "awaited", and
//     is added to "followed".
//  3. The SYN-ACK matches P→C in "awaited". It is traced, and the element is deleted, so later replies are not.
//  4. For the next 10 s, each TCP packet but a SYN or a reset matches "followed". It causes just one event, which gives
//     its TCP header, up to segmentsPerSecond in all. See [streams].
type table struct {
	*netfilter.Batch
	name   string
	family model.Family
}

func (t table) write(q Query) {
	t.add(unix.NFT_MSG_NEWTABLE, "", func() { t.Uint32(unix.NFTA_TABLE_FLAGS, tableOwner) })
	for i, name := range []string{awaitedSet, followedSet} {
		t.add(unix.NFT_MSG_NEWSET, name, func() {
			t.Uint32(unix.NFTA_SET_ID, uint32(1+len(model.Families)*i)+uint32(t.family))
			t.Uint32(unix.NFTA_SET_FLAGS, unix.NFT_SET_TIMEOUT|unix.NFT_SET_EVAL)
			t.Uint32(unix.NFTA_SET_KEY_TYPE, t.keyType())
			t.Uint32(unix.NFTA_SET_KEY_LEN, 2*netfilter.AddrLen[t.family]+2*4)
			t.Uint64(unix.NFTA_SET_TIMEOUT, uint64((10 * time.Second).Milliseconds()))
		})
	}
	for _, name := range []string{requestsChain, clientsChain, sampleChain, segmentChain, invalidChain} {
		t.add(unix.NFT_MSG_NEWCHAIN, name, nil)
	}
	for hook, ends := range hooks {
		t.baseChain(ends[0], uint32(hook), math.MinInt32+1)
		t.baseChain(ends[1], uint32(hook), math.MaxInt32-1)
	}
	t.requests(q)
	t.replies()
	t.segments()
	t.invalid()
}

// requests traces a sample of the packets that open a connection to the target.
func (t table) requests(q Query) {
	for _, f := range q.Frontends {
		if f.Family() != t.family {
			continue
		}
		rule := []statement{t.addrIs(destination, f.Addr.AsSlice()), isProtocol(byte(f.Protocol))}
		if f.IsNodePort() {
			rule[0] = isLocal
		}
		if f.Port != 0 {
			rule = append(rule, transportIs(destination.portOffset, binary.BigEndian.AppendUint16(nil, f.Port)...))
		}
		switch f.Protocol {
		case model.TCP:
			rule = append(rule, isSYN)
		case model.SCTP:
			rule = append(rule, transportIs(sctpChunkOffset, sctpINIT))
		}
		t.rule(requestsChain, append(rule, verdict(expr.VerdictGoto, clientsChain))...)
	}
	if len(q.From) == 0 {
		t.rule(clientsChain, verdict(expr.VerdictGoto, sampleChain))
	}
	for _, client := range q.From {
		if model.FamilyOf(client) == t.family {
			t.rule(clientsChain, t.addrIs(source, client.AsSlice()), verdict(expr.VerdictGoto, sampleChain))
		}
	}
	t.rule(sampleChain, limit(perSecond), setTrace, t.tuple(destination, source), await, t.tuple(source, destination), follow)
	t.rule(string(prerouting), verdict(expr.VerdictJump, requestsChain))
	t.rule(string(output), verdict(expr.VerdictJump, requestsChain))
}

// replies traces the first reply to each traced request, and ICMP errors.
func (t table) replies() {
	for _, c := range []checkpoint{inputEnd, postroutingEnd} {
		// This is step 2 in the comment on table: await the reply by the addresses that the request has after NAT.
		t.rule(string(c), isOriginal, t.originalReversed(), isAwaited, forget, t.tuple(destination, source), await, follow)
	}
	icmp, unreachable := byte(unix.IPPROTO_ICMP), byte(icmpUnreachable4)
	if t.family == model.IPv6 {
		icmp, unreachable = unix.IPPROTO_ICMPV6, icmpUnreachable6
	}
	for _, c := range []checkpoint{prerouting, output} {
		t.rule(string(c), t.tuple(source, destination), isAwaited, forget, setTrace)
		t.rule(string(c), isProtocol(icmp), transportIs(0, unreachable), limit(2*perSecond), setTrace)
	}
}

// segments reports the later packets of traced TCP connections. Only their headers are wanted, and not their way
// through the rules. So one rule sets the trace flag, which causes one event, and the next rule clears it.
func (t table) segments() {
	for _, hook := range []uint32{unix.NF_INET_PRE_ROUTING, unix.NF_INET_LOCAL_OUT} {
		name := "segments-" + hooks[hook][0]
		t.baseChain(name, hook, math.MinInt32)
		t.rule(string(name), isProtocol(unix.IPPROTO_TCP), flagsAre(tcpSYN|tcpRST, 0), t.tuple(source, destination), isFollowed,
			limit(segmentsPerSecond), verdict(expr.VerdictJump, segmentChain))
	}
	t.rule(segmentChain, setTrace)
	t.rule(segmentChain, clearTrace)
}

// invalid traces the TCP packets that conntrack finds invalid. It leaves out FINs and resets, which often arrive after
// a closed connection's conntrack entry has gone, and do no harm.
func (t table) invalid() {
	t.rule(string(preroutingEnd), isProtocol(unix.IPPROTO_TCP), flagsAre(tcpFIN|tcpRST, 0), isInvalid,
		limit(perSecond), verdict(expr.VerdictJump, invalidChain))
	t.rule(invalidChain, setTrace)
}

// stopSampling flushes the chain that samples new connections. The other rules stay, to trace the outstanding replies.
func (t table) stopSampling() {
	t.Add(netfilter.TableOf(t.family, t.name), unix.NFT_MSG_DELRULE, 0, sampleChain, nil)
}

func (t table) add(operation int, name string, fill func()) {
	t.Add(netfilter.TableOf(t.family, t.name), operation, unix.NLM_F_CREATE|unix.NLM_F_APPEND, name, fill)
}

func (t table) baseChain(name checkpoint, point uint32, priority int32) {
	t.add(unix.NFT_MSG_NEWCHAIN, string(name), func() { t.Hook(netfilter.Hook{Type: "filter", Point: point, Priority: priority}) })
}

func (t table) rule(chain string, statements ...statement) {
	t.add(unix.NFT_MSG_NEWRULE, chain, func() { t.Rule(t.family, slices.Concat(statements...)) })
}
