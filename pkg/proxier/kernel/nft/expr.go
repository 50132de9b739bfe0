package nft

import (
	"fmt"
	"net"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/segment"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// connBits has the bit of each flag, from linux/netfilter/nf_conntrack_common.h.
var connBits = [...]uint32{
	rule.New: expr.CtStateBitNEW, rule.SeenReply: 1 << 1, rule.Assured: 1 << 2, rule.Confirmed: 1 << 3, rule.DNATed: 1 << 5,
	rule.Dying: 1 << 9,
}

const first = netfilter.Register

var unreachable = model.PerFamily[uint8]{3, 4} // the code of "port unreachable" in ICMP and in ICMPv6

// compiler makes the expressions of a rule. They are the ones that nft makes
// for the same text, so that nft can list them.
type compiler struct {
	table       rule.Table
	expressions []expr.Any
	err         error
}

func (c *compiler) emit(expressions ...expr.Any) {
	c.expressions = append(c.expressions, expressions...)
}

func (c *compiler) statement(statement rule.Statement) {
	switch s := statement.(type) {
	case rule.In:
		c.key(s.Key...)
		c.emit(&expr.Lookup{SourceRegister: first, SetName: c.table.SetName(s.Set), Invert: s.Not})
	case rule.InPrefix:
		c.key(rule.Field{Source: s.Field})
		if !s.Prefix.IsSingleIP() {
			c.emit(netfilter.And(first, net.CIDRMask(s.Prefix.Bits(), s.Prefix.Addr().BitLen())))
		}
		c.emit(netfilter.Compare(s.Prefix.Addr().AsSlice(), s.Not))
	case rule.IsLocal:
		source := s.Field == rule.SourceAddr
		c.emit(&expr.Fib{Register: first, ResultADDRTYPE: true, FlagSADDR: source, FlagDADDR: !source, FlagIIF: s.OnInput})
		c.emit(netfilter.Compare(word(unix.RTN_LOCAL), false))
	case rule.FromInterface:
		name := []byte(s.Name)
		if !s.IsPrefix {
			name = append(name, make([]byte, max(unix.IFNAMSIZ-len(name), 0))...)
		}
		c.emit(&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: first}, netfilter.Compare(name, s.Not))
	case rule.IsProtocol:
		c.key(rule.Field{Source: rule.Protocol})
		c.emit(netfilter.Compare([]byte{byte(s.Protocol)}, false))
	case rule.IsOriginalPort:
		c.key(rule.Field{Source: rule.OriginalDestPort})
		c.emit(netfilter.Compare(big.AppendUint16(nil, s.Port), false))
	case rule.Conn:
		key := expr.CtKeySTATUS
		if s.Flag == rule.New {
			key = expr.CtKeySTATE
		}
		c.emit(&expr.Ct{Key: key, Register: first}, netfilter.And(first, word(connBits[s.Flag])),
			netfilter.Compare(word(0), !s.Not))
	case rule.Limit:
		c.emit(&expr.Limit{Type: expr.LimitTypePkts, Rate: uint64(s.PerSecond), Unit: expr.LimitTimeSecond, Burst: s.Burst})
	case rule.IsRefusal:
		c.loadTCPFlags()
		c.emit(netfilter.Compare([]byte{segment.RST | segment.ACK}, false))
	case rule.IsSYN:
		c.loadTCPFlags()
		c.emit(netfilter.And(first, []byte{segment.SYN | segment.ACK}), netfilter.Compare([]byte{segment.SYN}, false))
	case rule.StoreMark:
		c.key(s.Field)
		c.emit(&expr.Meta{Key: expr.MetaKeyMARK, Register: first, SourceRegister: true})
	case rule.IsRequest:
		c.emit(&expr.Ct{Key: expr.CtKeyDIRECTION, Register: first}, netfilter.Compare([]byte{0}, false))
	case rule.IsReply:
		c.emit(&expr.Ct{Key: expr.CtKeyDIRECTION, Register: first}, netfilter.Compare([]byte{1}, false))
	case rule.HasPriority:
		c.key(rule.Field{Source: rule.MetaPriority, N: s.Mask})
		c.emit(netfilter.Compare(word(s.Value), s.Not))
	case rule.OneIn:
		c.key(rule.Field{Source: rule.Random, N: s.N})
		c.emit(netfilter.Compare(word(0), s.Not))
	case rule.HasMark:
		c.emit(&expr.Meta{Key: expr.MetaKeyMARK, Register: first}, netfilter.And(first, word(s.Bit)),
			netfilter.Compare(word(0), !s.Not))
	case rule.HasTag:
		c.emit(&expr.Ct{Key: expr.CtKeyMARK, Register: first}, netfilter.And(first, word(s.Tag.Mask())),
			netfilter.Compare(word(uint32(s.Tag)), false))
	case rule.SetTag:
		c.emit(&expr.Ct{Key: expr.CtKeyMARK, Register: first}, maskAndXor(^uint32(model.TagMask), uint32(s.Tag)),
			&expr.Ct{Key: expr.CtKeyMARK, Register: first, SourceRegister: true})
	case rule.SetMark:
		c.mark(^s.Bit, s.Bit)
	case rule.FlipMark:
		c.mark(^uint32(0), s.Bit)
	case rule.Masquerade:
		c.emit(&expr.Masq{FullyRandom: true})
	case rule.SetPriority:
		c.setPriority(s)
	case rule.LoadPriority:
		c.load(first, s.Key, s.Map)
		c.emit(storePriority)
	case rule.DNAT:
		c.dnat(s)
	case rule.Write:
		write := &expr.Dynset{Operation: uint32(s.Op), SetName: c.table.SetName(s.Set), Timeout: s.Timeout, SrcRegKey: first}
		next := c.key(s.Key...)
		if s.Value != nil {
			write.SrcRegData = next
			c.fields(next, s.Value)
		}
		c.emit(write)
	case rule.Log:
		c.emit(&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_SNAPLEN, Group: s.Group, Snaplen: s.SnapLen})
	case rule.NoTrack:
		c.emit(&expr.Notrack{})
	case rule.Jump:
		c.emit(&expr.Verdict{Kind: expr.VerdictJump, Chain: c.table.Qualify(s.Chain)})
	case rule.Goto:
		c.emit(&expr.Verdict{Kind: expr.VerdictGoto, Chain: c.table.Qualify(s.Chain)})
	case rule.Return:
		c.emit(&expr.Verdict{Kind: expr.VerdictReturn})
	case rule.Accept:
		c.emit(&expr.Verdict{Kind: expr.VerdictAccept})
	case rule.Drop:
		c.emit(&expr.Verdict{Kind: expr.VerdictDrop})
	case rule.Reset:
		c.statement(rule.IsProtocol{Protocol: model.TCP})
		c.emit(&expr.Reject{Type: unix.NFT_REJECT_TCP_RST})
	case rule.Reject:
		c.emit(&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: unreachable[c.table.Family]})
	default:
		c.err = fmt.Errorf("no encoding for %T", s)
	}
}

var storePriority = &expr.Meta{Key: expr.MetaKeyPRIORITY, Register: first, SourceRegister: true}

func (c *compiler) setPriority(s rule.SetPriority) {
	if s.Keep == 0 {
		c.emit(&expr.Immediate{Register: first, Data: word(s.Value)}, storePriority)
		return
	}
	c.key(rule.Field{Source: rule.MetaPriority})
	c.emit(maskAndXor(s.Keep, s.Value), storePriority)
}

func (c *compiler) dnat(s rule.DNAT) {
	family := c.table.Family
	port := first + netfilter.AddrLen[family]/4
	c.load(first, s.Key, s.Map)
	if s.PortMap != nil {
		port = first + 4 // nft puts a second value in the next 16 bytes
		c.load(port, s.PortKey, s.PortMap)
	}
	c.emit(&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(netfilter.Proto[family]), RegAddrMin: first, RegProtoMin: port})
}

// load puts what a map holds for a key in the registers from one on.
func (c *compiler) load(register uint32, key rule.Key, m *rule.Set) {
	c.fields(register, key)
	c.emit(&expr.Lookup{SourceRegister: register, SetName: c.table.SetName(m), IsDestRegSet: true, DestRegister: register})
}

// mark sets the packet mark to mark & mask ^ xor.
func (c *compiler) mark(mask, xor uint32) {
	c.emit(
		&expr.Meta{Key: expr.MetaKeyMARK, Register: first},
		maskAndXor(mask, xor),
		&expr.Meta{Key: expr.MetaKeyMARK, Register: first, SourceRegister: true})
}

// maskAndXor changes the word in the first register to word & mask ^ xor.
func maskAndXor(mask, xor uint32) expr.Any {
	return &expr.Bitwise{SourceRegister: first, DestRegister: first, Len: 4, Mask: word(mask), Xor: word(xor)}
}

func (c *compiler) key(fields ...rule.Field) (next uint32) { return c.fields(first, fields) }

// fields loads fields into consecutive registers, and returns the next free one.
func (c *compiler) fields(register uint32, fields []rule.Field) uint32 {
	for _, f := range fields {
		c.field(f, register)
		if f.And.IsValid() {
			c.emit(netfilter.And(register, f.And.AsSlice()))
		}
		if f.Or.IsValid() {
			c.emit(or(register, f.Or.AsSlice()))
		}
		if f.IsAddr() {
			register += netfilter.AddrLen[c.table.Family] / 4
		} else {
			register++
		}
	}
	return register
}

func (c *compiler) field(f rule.Field, register uint32) {
	family := c.table.Family
	switch f.Source {
	case rule.SourceAddr:
		c.emit(netfilter.LoadAddr(register, family, netfilter.SourceOffset))
	case rule.DestAddr:
		c.emit(netfilter.LoadAddr(register, family, netfilter.DestOffset))
	case rule.Protocol:
		c.emit(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: register})
	case rule.SourcePort:
		c.emit(netfilter.LoadTransport(register, 0, 2))
	case rule.DestPort:
		c.emit(netfilter.LoadTransport(register, 2, 2))
	case rule.OriginalDestAddr:
		c.emit(&expr.Ct{Key: model.PerFamily[expr.CtKey]{unix.NFT_CT_DST_IP, unix.NFT_CT_DST_IP6}[family], Register: register})
	case rule.OriginalDestPort:
		c.emit(&expr.Ct{Key: expr.CtKeyPROTODST, Register: register})
	case rule.Random:
		c.emit(&expr.Numgen{Register: register, Type: unix.NFT_NG_RANDOM, Modulus: f.N})
	case rule.Constant:
		c.emit(&expr.Numgen{Register: register, Type: unix.NFT_NG_RANDOM, Modulus: 1, Offset: f.N})
	case rule.MetaPriority:
		c.emit(&expr.Meta{Key: expr.MetaKeyPRIORITY, Register: register})
		if f.N != 0 {
			c.emit(netfilter.And(register, word(f.N)))
		}
	case rule.SourceHash:
		c.hash(register, f.N, rule.Field{Source: rule.SourceAddr})
	case rule.Sequence:
		c.emit(netfilter.LoadTransport(register, 4, 4))
	case rule.Acknowledged:
		c.emit(netfilter.LoadTransport(register, 8, 4))
	case rule.IPv4ID:
		const offset = 4
		c.emit(&expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 2})
	case rule.FlowHash:
		c.hash(register, f.N, rule.OriginalFlow[family]...)
	case rule.OriginalDestHash:
		c.hash(register, f.N, rule.Field{Source: rule.OriginalDestAddr}, rule.Field{Source: rule.OriginalDestPort})
	case rule.DestHash:
		c.hash(register, f.N, rule.Field{Source: rule.DestAddr}, rule.Field{Source: rule.DestPort})
	}
}

func (c *compiler) hash(register, modulus uint32, of ...rule.Field) {
	next := c.fields(register, of)
	c.emit(&expr.Hash{
		Type: expr.HashTypeJenkins, SourceRegister: register, DestRegister: register,
		Length: 4 * (next - register), Modulus: modulus, Seed: rule.HashSeed,
	})
}

func or(register uint32, bits []byte) expr.Any {
	mask := make([]byte, len(bits))
	for i, b := range bits {
		mask[i] = ^b
	}
	return &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: uint32(len(bits)), Mask: mask, Xor: bits}
}

func word(v uint32) []byte { return native.AppendUint32(nil, v) }

func (c *compiler) loadTCPFlags() {
	const offset = 13
	c.statement(rule.IsProtocol{Protocol: model.TCP})
	c.emit(netfilter.LoadTransport(first, offset, 1))
}
