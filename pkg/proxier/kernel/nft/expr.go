package nft

import (
	"fmt"
	"net"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Bits of a connection's status, from linux/netfilter/nf_conntrack_common.h.
const (
	statusConfirmed = 1 << 3
	statusDNAT      = 1 << 5
)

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
	*encoder
	table rule.Table
	err   error
}

func (c *compiler) emit(expressions ...expr.Any) {
	for _, e := range expressions {
		data, err := expr.Marshal(protoFamily[c.table.Family], e)
		if err != nil {
			c.err = fmt.Errorf("encode %T: %w", e, err)
		}
		c.bytes(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, data)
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
		c.emit(&expr.Fib{Register: first, ResultADDRTYPE: true, FlagSADDR: source, FlagDADDR: !source}, compare(word(unix.RTN_LOCAL), false))
	case rule.FromInterface:
		name := []byte(s.Name)
		if !s.IsPrefix {
			name = append(name, make([]byte, max(unix.IFNAMSIZ-len(name), 0))...)
		}
		c.emit(&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: first}, compare(name, s.Not))
	case rule.IsProtocol:
		c.key(rule.Field{Source: rule.Protocol})
		c.emit(compare([]byte{byte(s.Protocol)}, false))
	case rule.IsPort:
		c.key(rule.Field{Source: rule.DestPort})
		c.emit(compare(big.AppendUint16(nil, s.Port), false))
	case rule.Conn:
		key := [...]expr.CtKey{expr.CtKeySTATE, expr.CtKeySTATE, expr.CtKeySTATUS, expr.CtKeySTATUS}[s.Flag]
		bit := [...]uint32{expr.CtStateBitNEW, expr.CtStateBitINVALID, statusDNAT, statusConfirmed}[s.Flag]
		c.emit(&expr.Ct{Key: key, Register: first}, and(first, word(bit)), compare(word(0), !s.Not))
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
	case rule.DNAT:
		c.dnat(s)
	case rule.Remember:
		c.key(rule.Field{Source: rule.SourceAddr}, rule.Field{Source: rule.DestAddr})
		c.emit(&expr.Dynset{
			Operation: unix.NFT_DYNSET_OP_UPDATE, SetName: c.table.SetName(s.Map), Timeout: s.Timeout,
			SrcRegKey: first, SrcRegData: c.afterAddr(),
		})
	case rule.Dispatch:
		c.key(s.Key...)
		c.emit(&expr.Lookup{SourceRegister: first, SetName: c.table.SetName(s.Map), IsDestRegSet: true, DestRegister: unix.NFT_REG_VERDICT})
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

func (c *compiler) afterAddr() uint32 { return first + addrLen[c.table.Family]/4 }

func (c *compiler) dnat(s rule.DNAT) {
	c.key(s.Key...)
	c.emit(&expr.Lookup{SourceRegister: first, SetName: c.table.SetName(s.Map), IsDestRegSet: true, DestRegister: first})
	if s.Port != 0 {
		c.emit(&expr.Immediate{Register: c.afterAddr(), Data: big.AppendUint16(nil, s.Port)})
	}
	c.emit(&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(protoFamily[c.table.Family]), RegAddrMin: first, RegProtoMin: c.afterAddr()})
}

// mark sets the packet mark to mark & mask ^ xor.
func (c *compiler) mark(mask, xor uint32) {
	c.emit(
		&expr.Meta{Key: expr.MetaKeyMARK, Register: first},
		&expr.Bitwise{SourceRegister: first, DestRegister: first, Len: 4, Mask: word(mask), Xor: word(xor)},
		&expr.Meta{Key: expr.MetaKeyMARK, Register: first, SourceRegister: true})
}

// key loads fields into consecutive registers.
func (c *compiler) key(fields ...rule.Field) {
	register := uint32(first)
	for _, f := range fields {
		c.field(f, register)
		switch f.Source {
		case rule.SourceAddr, rule.DestAddr, rule.AnyAddr, rule.OriginalDestAddr:
			register += addrLen[c.table.Family] / 4
		default:
			register++
		}
	}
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
	case rule.AnyAddr:
		c.emit(address(daddrOffset), and(register, make([]byte, addrLen[family])))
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
		c.emit(&expr.Numgen{Register: register, Type: unix.NFT_NG_INCREMENTAL, Modulus: 1, Offset: f.N})
	case rule.SourceHash:
		c.emit(address(saddrOffset), &expr.Hash{
			Type: expr.HashTypeJenkins, SourceRegister: register, DestRegister: register,
			Length: addrLen[family], Modulus: f.N, Seed: rule.HashSeed,
		})
	}
}

// original loads part of a connection's original tuple. The library gives the
// direction the wrong width, and leaves it out for addresses.
func (c *compiler) original(key, register uint32) {
	element := c.nest(unix.NFTA_LIST_ELEM)
	c.string(unix.NFTA_EXPR_NAME, "ct")
	data := c.nest(unix.NFTA_EXPR_DATA)
	c.uint32(unix.NFTA_CT_DREG, register)
	c.uint32(unix.NFTA_CT_KEY, key)
	c.bytes(unix.NFTA_CT_DIRECTION, []byte{0})
	c.close(data, element)
}

func and(register uint32, mask []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))}
}

func compare(data []byte, not bool) expr.Any {
	op := expr.CmpOpEq
	if not {
		op = expr.CmpOpNeq
	}
	return &expr.Cmp{Op: op, Register: first, Data: data}
}

func word(v uint32) []byte { return native.AppendUint32(nil, v) }
