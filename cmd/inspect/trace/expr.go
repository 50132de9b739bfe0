package trace

import (
	"encoding/binary"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const register = netfilter.Register

// A statement is a part of a rule.
type statement = []expr.Any

// side gives the header offsets of a packet's source, or of its destination.
type side struct {
	addrOffset model.PerFamily[uint32]
	portOffset uint32
}

var source, destination = side{netfilter.SourceOffset, 0}, side{netfilter.DestOffset, 2}

var (
	isLocal = equals(&expr.Fib{Register: register, ResultADDRTYPE: true, FlagDADDR: true},
		binary.NativeEndian.AppendUint32(nil, unix.RTN_LOCAL)...)
	isOriginal = equals(&expr.Ct{Register: register, Key: expr.CtKeyDIRECTION}, 0)
	isInvalid  = equals(&expr.Ct{Register: register, Key: expr.CtKeySTATE},
		binary.NativeEndian.AppendUint32(nil, expr.CtStateBitINVALID)...)
	isSYN = flagsAre(tcpSYN|tcpACK, tcpSYN)

	setTrace, clearTrace = traceFlag(1), traceFlag(0)

	// These look up, add or delete the key that is in the registers. Each must follow a tuple or originalReversed.
	isAwaited  = statement{&expr.Lookup{SourceRegister: register, SetName: awaitedSet}}
	await      = statement{&expr.Dynset{SrcRegKey: register, SetName: awaitedSet, Operation: unix.NFT_DYNSET_OP_ADD}}
	forget     = statement{&expr.Dynset{SrcRegKey: register, SetName: awaitedSet, Operation: dynsetDelete}}
	isFollowed = statement{&expr.Lookup{SourceRegister: register, SetName: followedSet}}
	follow     = statement{&expr.Dynset{SrcRegKey: register, SetName: followedSet, Operation: unix.NFT_DYNSET_OP_ADD}}
)

func traceFlag(value byte) statement {
	return statement{
		&expr.Immediate{Register: register, Data: []byte{value}},
		&expr.Meta{Register: register, Key: expr.MetaKeyNFTRACE, SourceRegister: true},
	}
}

func flagsAre(mask, value byte) statement {
	return statement{
		netfilter.LoadTransport(register, tcpFlagsOffset, 1),
		netfilter.And(register, []byte{mask}),
		netfilter.Compare([]byte{value}, false),
	}
}

func equals(load expr.Any, value ...byte) statement {
	return statement{load, netfilter.Compare(value, false)}
}

func isProtocol(protocol byte) statement {
	return equals(&expr.Meta{Register: register, Key: expr.MetaKeyL4PROTO}, protocol)
}

func transportIs(offset uint32, value ...byte) statement {
	return equals(netfilter.LoadTransport(register, offset, uint32(len(value))), value...)
}

func limit(perSecond uint32) statement {
	return statement{&expr.Limit{Rate: uint64(perSecond), Unit: expr.LimitTimeSecond, Burst: perSecond}}
}

func verdict(kind expr.VerdictKind, chain string) statement {
	return statement{&expr.Verdict{Kind: kind, Chain: chain}}
}

func (t table) addrIs(s side, addr []byte) statement {
	return equals(netfilter.LoadAddr(register, t.family, s.addrOffset), addr...)
}

// keyType returns the sets' key type, address . port . address . port, in the numbering of the nft tool. The kernel
// only stores this number, but "nft list ruleset" needs it to print the sets while a trace runs. Each field takes six
// bits. An IPv4 address is 7, an IPv6 address 8, and a port 13.
func (t table) keyType() uint32 {
	const bits, ipv4, port = 6, 7, 13
	pair := (ipv4+uint32(t.family))<<bits | port
	return pair<<(2*bits) | pair
}

// tupleRegisters gives the register of each field of a key.
func (t table) tupleRegisters() [4]uint32 {
	words := netfilter.AddrLen[t.family] / 4
	return [4]uint32{register, register + words, register + words + 1, register + 2*words + 1}
}

// tuple loads a key of the sets from the packet: the address and port of first, and then those of second.
func (t table) tuple(first, second side) statement {
	r := t.tupleRegisters()
	return statement{
		netfilter.LoadAddr(r[0], t.family, first.addrOffset), netfilter.LoadTransport(r[1], first.portOffset, 2),
		netfilter.LoadAddr(r[2], t.family, second.addrOffset), netfilter.LoadTransport(r[3], second.portOffset, 2),
	}
}

// originalReversed loads the key that tuple(destination, source) gave before NAT. It reads the conntrack entry.
func (t table) originalReversed() (s statement) {
	keys := model.PerFamily[[4]expr.CtKey]{
		{unix.NFT_CT_DST_IP, unix.NFT_CT_PROTO_DST, unix.NFT_CT_SRC_IP, unix.NFT_CT_PROTO_SRC},
		{unix.NFT_CT_DST_IP6, unix.NFT_CT_PROTO_DST, unix.NFT_CT_SRC_IP6, unix.NFT_CT_PROTO_SRC},
	}[t.family]
	for i, r := range t.tupleRegisters() {
		s = append(s, &expr.Ct{Register: r, Key: keys[i]})
	}
	return s
}
