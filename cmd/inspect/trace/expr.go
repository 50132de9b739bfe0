package trace

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// register is the one that all loads and tests use. A tuple runs on into the next ones.
const register = unix.NFT_REG32_00

// side is an end of a packet, in the order of its headers.
type side uint32

const source, destination side = 0, 1

// numbers holds the attributes of an expression that are plain numbers.
type numbers map[uint16]uint32

func (t table) expression(name string, plain numbers, rest ...func()) expression {
	return func() {
		element := t.Nest(unix.NFTA_LIST_ELEM)
		t.String(unix.NFTA_EXPR_NAME, name)
		data := t.Nest(unix.NFTA_EXPR_DATA)
		for kind, value := range plain {
			t.Uint32(kind, value)
		}
		for _, add := range rest {
			add()
		}
		t.Close(data, element)
	}
}

func (t table) value(kind uint16, value ...byte) func() {
	return func() {
		nest := t.Nest(kind)
		t.Bytes(unix.NFTA_DATA_VALUE, value)
		t.Close(nest)
	}
}

func (t table) addrSize() uint32 { return uint32(t.family.Unspecified().BitLen() / 8) }

// keyType lets nft list the set: it is address . port . address . port in nft's own numbering.
func (t table) keyType() uint32 {
	const bits, ipv4, port = 6, 7, 13
	pair := (ipv4+uint32(t.family))<<bits | port
	return pair<<(2*bits) | pair
}

func (t table) payload(into, base, offset, size uint32) expression {
	return t.expression("payload", numbers{
		unix.NFTA_PAYLOAD_DREG: into, unix.NFTA_PAYLOAD_BASE: base, unix.NFTA_PAYLOAD_OFFSET: offset, unix.NFTA_PAYLOAD_LEN: size,
	})
}

func (t table) transport(offset, size uint32) expression {
	return t.payload(register, unix.NFT_PAYLOAD_TRANSPORT_HEADER, offset, size)
}

func (t table) address(s side) expression { return t.addressInto(register, s) }

func (t table) addressInto(into uint32, s side) expression {
	offset := model.PerFamily[uint32]{12, 8}[t.family] + uint32(s)*t.addrSize()
	return t.payload(into, unix.NFT_PAYLOAD_NETWORK_HEADER, offset, t.addrSize())
}

func (t table) tuple(first, second side) expression {
	return func() {
		words := t.addrSize() / 4
		for i, s := range []side{first, second} {
			into := register + uint32(i)*(words+1)
			t.addressInto(into, s)()
			t.payload(into+words, unix.NFT_PAYLOAD_TRANSPORT_HEADER, 2*uint32(s), 2)()
		}
	}
}

// originalReversed is tuple(destination, source) as it was before NAT.
func (t table) originalReversed() expression {
	keys := model.PerFamily[[4]uint32]{
		{unix.NFT_CT_DST_IP, unix.NFT_CT_PROTO_DST, unix.NFT_CT_SRC_IP, unix.NFT_CT_PROTO_SRC},
		{unix.NFT_CT_DST_IP6, unix.NFT_CT_PROTO_DST, unix.NFT_CT_SRC_IP6, unix.NFT_CT_PROTO_SRC},
	}[t.family]
	return func() {
		words := t.addrSize() / 4
		for i, offset := range []uint32{0, words, words + 1, 2*words + 1} {
			t.expression("ct", numbers{unix.NFTA_CT_DREG: register + offset, unix.NFTA_CT_KEY: keys[i]},
				func() { t.Bytes(unix.NFTA_CT_DIRECTION, []byte{0}) })()
		}
	}
}

func (t table) meta(key uint32) expression {
	return t.expression("meta", numbers{unix.NFTA_META_DREG: register, unix.NFTA_META_KEY: key})
}

func (t table) connDirection() expression {
	return t.expression("ct", numbers{unix.NFTA_CT_DREG: register, unix.NFTA_CT_KEY: unix.NFT_CT_DIRECTION})
}

// isLocal is: fib daddr type local
func (t table) isLocal() []expression {
	load := t.expression("fib", numbers{
		unix.NFTA_FIB_DREG: register, unix.NFTA_FIB_RESULT: unix.NFT_FIB_RESULT_ADDRTYPE, unix.NFTA_FIB_FLAGS: unix.NFTA_FIB_F_DADDR,
	})
	return []expression{load, t.equals(binary.NativeEndian.AppendUint32(nil, unix.RTN_LOCAL)...)}
}

func (t table) equals(value ...byte) expression {
	return t.expression("cmp", numbers{unix.NFTA_CMP_SREG: register, unix.NFTA_CMP_OP: unix.NFT_CMP_EQ},
		t.value(unix.NFTA_CMP_DATA, value...))
}

func (t table) mask(bits byte) expression {
	return t.expression("bitwise",
		numbers{unix.NFTA_BITWISE_SREG: register, unix.NFTA_BITWISE_DREG: register, unix.NFTA_BITWISE_LEN: 1},
		t.value(unix.NFTA_BITWISE_MASK, bits), t.value(unix.NFTA_BITWISE_XOR, 0))
}

func (t table) limit(rate uint32) expression {
	return t.expression("limit", numbers{unix.NFTA_LIMIT_BURST: rate}, func() {
		t.Uint64(unix.NFTA_LIMIT_RATE, uint64(rate))
		t.Uint64(unix.NFTA_LIMIT_UNIT, 1)
	})
}

func (t table) isAwaited() expression {
	return t.expression("lookup", numbers{unix.NFTA_LOOKUP_SREG: register},
		func() { t.String(unix.NFTA_LOOKUP_SET, awaitedSet) })
}

func (t table) update(operation uint32) expression {
	return t.expression("dynset", numbers{unix.NFTA_DYNSET_SREG_KEY: register, unix.NFTA_DYNSET_OP: operation},
		func() { t.String(unix.NFTA_DYNSET_SET_NAME, awaitedSet) })
}

func (t table) setTrace() expression {
	return func() {
		t.expression("immediate", numbers{unix.NFTA_IMMEDIATE_DREG: register}, t.value(unix.NFTA_IMMEDIATE_DATA, 1))()
		t.expression("meta", numbers{unix.NFTA_META_SREG: register, unix.NFTA_META_KEY: unix.NFT_META_NFTRACE})()
	}
}

func (t table) verdict(code int32, chain string) expression {
	return t.expression("immediate", numbers{unix.NFTA_IMMEDIATE_DREG: unix.NFT_REG_VERDICT}, func() {
		data := t.Nest(unix.NFTA_IMMEDIATE_DATA)
		verdict := t.Nest(unix.NFTA_DATA_VERDICT)
		t.Uint32(unix.NFTA_VERDICT_CODE, uint32(code))
		t.String(unix.NFTA_VERDICT_CHAIN, chain)
		t.Close(verdict, data)
	})
}
