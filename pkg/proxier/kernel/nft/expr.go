package nft

import (
	"fmt"
	"net"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// connBits has the bit of each flag, from linux/netfilter/nf_conntrack_common.h.
var connBits = [...]uint32{
	rule.New: expr.CtStateBitNEW, rule.Answered: 1 << 1, rule.Assured: 1 << 2, rule.Confirmed: 1 << 3, rule.Translated: 1 << 5,
}

// first is the register that every statement starts in. The fields of a key
// follow one another in 32-bit registers.
const first = unix.NFT_REG32_00

var (
	addrLen     = model.PerFamily[uint32]{4, 16}
	saddrOffset = model.PerFamily[uint32]{12, 8}
	daddrOffset = model.PerFamily[uint32]{16, 24}
	unreachable = model.PerFamily[uint8]{3, 4} // the ICMP code for a port
)

// compiler encodes the expressions of rules. It makes the ones that nft makes
// for the same text, so that nft can list them.
type compiler struct {
	*netfilter.Encoder
	table rule.Table
	err   error
}

func (c *compiler) emit(expressions ...expr.Any) {
	for _, e := range expressions {
		data, err := expr.Marshal(netfilter.Proto[c.table.Family], e)
		if err != nil {
			c.err = fmt.Errorf("encode %T: %w", e, err)
		}
		c.Bytes(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, data)
	}
}

func (c *compiler) statement(statement rule.Statement) {
	if !c.match(statement) {
		c.action(statement)
	}
}

func (c *compiler) match(statement rule.Statement) bool {
	switch s := statement.(type) {
	case rule.In:
		c.key(s.Key...)
		c.emit(&expr.Lookup{SourceRegister: first, SetName: c.table.SetName(s.Set), Invert: s.Not})
	case rule.InPrefix:
		c.key(rule.Field{Source: s.Field})
		if !s.Prefix.IsSingleIP() {
			c.emit(and(first, net.CIDRMask(s.Prefix.Bits(), s.Prefix.Addr().BitLen())))
		}
		c.emit(compare(s.Prefix.Addr().AsSlice(), s.Not))
	case rule.IsLocal:
		source := s.Field == rule.SourceAddr
		c.emit(&expr.Fib{Register: first, ResultADDRTYPE: true, FlagSADDR: source, FlagDADDR: !source, FlagIIF: s.OnInput})
		c.emit(compare(word(unix.RTN_LOCAL), s.Not))
	case rule.FromInterface:
		name := []byte(s.Name)
		if !s.IsPrefix {
			name = append(name, make([]byte, max(unix.IFNAMSIZ-len(name), 0))...)
		}
		c.emit(&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: first}, compare(name, s.Not))
	case rule.IsProtocol:
		c.key(rule.Field{Source: rule.Protocol})
		c.emit(compare([]byte{byte(s.Protocol)}, false))
	case rule.IsOriginalPort:
		c.key(rule.Field{Source: rule.OriginalDestPort})
		c.emit(compare(big.AppendUint16(nil, s.Port), false))
	case rule.Conn:
		key := expr.CtKeySTATUS
		if s.Flag == rule.New {
			key = expr.CtKeySTATE
		}
		c.emit(&expr.Ct{Key: key, Register: first}, and(first, word(connBits[s.Flag])), compare(word(0), !s.Not))
	case rule.IsReply:
		c.emit(&expr.Ct{Key: expr.CtKeyDIRECTION, Register: first}, compare([]byte{1}, false))
	case rule.HasPriority:
		c.key(rule.Field{Source: rule.Priority})
		c.emit(compare(word(s.Value), false))
	case rule.HasMark:
		c.emit(&expr.Meta{Key: expr.MetaKeyMARK, Register: first}, and(first, word(s.Bit)), compare(word(0), true))
	default:
		return false
	}
	return true
}

func (c *compiler) action(statement rule.Statement) {
	switch s := statement.(type) {
	case rule.SetMark:
		c.mark(^s.Bit, s.Bit)
	case rule.FlipMark:
		c.mark(^uint32(0), s.Bit)
	case rule.Masquerade:
		c.emit(&expr.Masq{FullyRandom: true})
	case rule.SetPriority:
		c.emit(&expr.Immediate{Register: first, Data: word(s.Value)}, storePriority)
	case rule.LoadPriority:
		c.load(s.Key, s.Map)
		c.emit(storePriority)
	case rule.DNAT:
		family := c.table.Family
		c.load(s.Key, s.Map)
		c.emit(&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(netfilter.Proto[family]), RegAddrMin: first, RegProtoMin: first + addrLen[family]/4})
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
	case rule.Jump:
		c.emit(&expr.Verdict{Kind: expr.VerdictJump, Chain: c.table.Qualify(s.Chain)})
	case rule.Goto:
		c.emit(&expr.Verdict{Kind: expr.VerdictGoto, Chain: c.table.Qualify(s.Chain)})
	case rule.Return:
		c.emit(&expr.Verdict{Kind: expr.VerdictReturn})
	case rule.Drop:
		c.emit(&expr.Verdict{Kind: expr.VerdictDrop})
	case rule.Reject:
		c.emit(&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: unreachable[c.table.Family]})
	default:
		c.err = fmt.Errorf("no encoding for %T", s)
	}
}

var storePriority = &expr.Meta{Key: expr.MetaKeyPRIORITY, Register: first, SourceRegister: true}

// load puts what a map holds for a key in the first registers.
func (c *compiler) load(key rule.Key, m *rule.Set) {
	c.key(key...)
	c.emit(&expr.Lookup{SourceRegister: first, SetName: c.table.SetName(m), IsDestRegSet: true, DestRegister: first})
}

// mark sets the packet mark to mark & mask ^ xor.
func (c *compiler) mark(mask, xor uint32) {
	c.emit(
		&expr.Meta{Key: expr.MetaKeyMARK, Register: first},
		&expr.Bitwise{SourceRegister: first, DestRegister: first, Len: 4, Mask: word(mask), Xor: word(xor)},
		&expr.Meta{Key: expr.MetaKeyMARK, Register: first, SourceRegister: true})
}

func (c *compiler) key(fields ...rule.Field) (next uint32) { return c.fields(first, fields) }

// fields loads fields into consecutive registers, and returns the next free one.
func (c *compiler) fields(register uint32, fields []rule.Field) uint32 {
	for _, f := range fields {
		c.field(f, register)
		if f.And.IsValid() {
			c.emit(and(register, f.And.AsSlice()))
		}
		if f.Or.IsValid() {
			c.emit(or(register, f.Or.AsSlice()))
		}
		if f.IsAddr() {
			register += addrLen[c.table.Family] / 4
		} else {
			register++
		}
	}
	return register
}

func (c *compiler) field(f rule.Field, register uint32) {
	family := c.table.Family
	address := func(offset model.PerFamily[uint32]) expr.Any {
		return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset[family], Len: addrLen[family]}
	}
	switch f.Source {
	case rule.SourceAddr:
		c.emit(address(saddrOffset))
	case rule.DestAddr:
		c.emit(address(daddrOffset))
	case rule.Protocol:
		c.emit(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: register})
	case rule.DestPort:
		c.emit(&expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2})
	case rule.OriginalDestAddr:
		c.original(model.PerFamily[uint32]{unix.NFT_CT_DST_IP, unix.NFT_CT_DST_IP6}[family], register)
	case rule.OriginalDestPort:
		c.original(unix.NFT_CT_PROTO_DST, register)
	case rule.Random:
		c.emit(&expr.Numgen{Register: register, Type: unix.NFT_NG_RANDOM, Modulus: f.N})
	case rule.Constant:
		c.emit(&expr.Numgen{Register: register, Type: unix.NFT_NG_RANDOM, Modulus: 1, Offset: f.N})
	case rule.Priority:
		c.emit(&expr.Meta{Key: expr.MetaKeyPRIORITY, Register: register})
	case rule.SourceHash:
		c.hash(register, f.N, rule.Field{Source: rule.SourceAddr})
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

// original loads part of a connection's original tuple. The library gives the
// direction the wrong width, and leaves it out for addresses.
func (c *compiler) original(key, register uint32) {
	element := c.Nest(unix.NFTA_LIST_ELEM)
	c.String(unix.NFTA_EXPR_NAME, "ct")
	data := c.Nest(unix.NFTA_EXPR_DATA)
	c.Uint32(unix.NFTA_CT_DREG, register)
	c.Uint32(unix.NFTA_CT_KEY, key)
	c.Bytes(unix.NFTA_CT_DIRECTION, []byte{0})
	c.Close(data, element)
}

func and(register uint32, mask []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))}
}

func or(register uint32, bits []byte) expr.Any {
	mask := make([]byte, len(bits))
	for i, b := range bits {
		mask[i] = ^b
	}
	return &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: uint32(len(bits)), Mask: mask, Xor: bits}
}

func compare(data []byte, not bool) expr.Any {
	op := expr.CmpOpEq
	if not {
		op = expr.CmpOpNeq
	}
	return &expr.Cmp{Op: op, Register: first, Data: data}
}

func word(v uint32) []byte { return native.AppendUint32(nil, v) }
