package netfilter

import (
	"errors"
	"fmt"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Register is the nftables register into which every statement loads its first value. The further fields of a key
// go in the 32-bit registers after it.
const Register = unix.NFT_REG32_00

// The places of the addresses in an IP header, and their length.
var (
	SourceOffset = model.PerFamily[uint32]{12, 8}
	DestOffset   = model.PerFamily[uint32]{16, 24}
	AddrLen      = model.PerFamily[uint32]{4, 16}
)

// Rule adds a rule's expressions. An error in one fails the batch.
func (b *Batch) Rule(family model.Family, expressions []expr.Any) {
	list := b.Nest(unix.NFTA_RULE_EXPRESSIONS)
	for _, e := range expressions {
		if ct, ok := e.(*expr.Ct); ok && isTuple(ct.Key) {
			b.tuple(ct)
			continue
		}
		data, err := expr.Marshal(Proto[family], e)
		if err != nil {
			b.err = errors.Join(b.err, fmt.Errorf("encode %T: %w", e, err))
		}
		b.Bytes(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, data)
	}
	b.Close(list)
}

func isTuple(key expr.CtKey) bool {
	return key == expr.CtKeyPROTOSRC || key == expr.CtKeyPROTODST || key >= unix.NFT_CT_SRC_IP && key <= unix.NFT_CT_DST_IP6
}

// tuple encodes a ct expression that loads an address or a port of the connection. google/nftables cannot: it
// writes the direction as four bytes where the kernel reads one, and omits it for the address keys that we use.
// See marshalData in https://github.com/google/nftables/blob/v0.3.0/expr/ct.go
func (b *Batch) tuple(ct *expr.Ct) {
	element := b.Nest(unix.NFTA_LIST_ELEM)
	b.String(unix.NFTA_EXPR_NAME, "ct")
	data := b.Nest(unix.NFTA_EXPR_DATA)
	b.Uint32(unix.NFTA_CT_DREG, ct.Register)
	b.Uint32(unix.NFTA_CT_KEY, uint32(ct.Key))
	b.Bytes(unix.NFTA_CT_DIRECTION, []byte{byte(ct.Direction)})
	b.Close(data, element)
}

// LoadAddr loads the address at [SourceOffset] or [DestOffset].
func LoadAddr(register uint32, family model.Family, offset model.PerFamily[uint32]) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset[family], Len: AddrLen[family]}
}

// LoadTransport loads bytes of the transport header.
func LoadTransport(register, offset, size uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: size}
}

// And masks a register.
func And(register uint32, mask []byte) expr.Any {
	return &expr.Bitwise{
		SourceRegister: register, DestRegister: register, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask)),
	}
}

// Compare ends the rule unless [Register] holds data. With not, it ends the rule if it does.
func Compare(data []byte, not bool) expr.Any {
	op := expr.CmpOpEq
	if not {
		op = expr.CmpOpNeq
	}
	return &expr.Cmp{Op: op, Register: Register, Data: data}
}
