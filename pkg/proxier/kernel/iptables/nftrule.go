package iptables

import (
	"bytes"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// NF_DROP and NF_ACCEPT.
const verdictDrop, verdictAccept = 0, 1

var nftVerdicts = map[Target]int32{
	Accept: verdictAccept, Drop: verdictDrop, Return: unix.NFT_RETURN, Jump: unix.NFT_JUMP, Goto: unix.NFT_GOTO,
}

// Offsets in the IP header.
var (
	sourceOffset      = model.PerFamily[uint32]{12, 8}
	destinationOffset = model.PerFamily[uint32]{16, 24}
)

// ruleEncoder writes a rule as iptables 1.8.7 does: native expressions for the
// addresses, the protocol and the verdict, and xt extensions for the rest. Later
// releases write native matches for marks and ports, which 1.8.7 silently leaves
// out of its listing; restoring that gives a bare "-j ACCEPT".
type ruleEncoder struct {
	*netfilter.Encoder
	family model.Family
}

func (e ruleEncoder) rule(r Rule) {
	list := e.Nest(unix.NFTA_RULE_EXPRESSIONS)
	if r.protocol() != 0 {
		e.expression("meta", func() {
			e.Uint32(unix.NFTA_META_KEY, unix.NFT_META_L4PROTO)
			e.Uint32(unix.NFTA_META_DREG, unix.NFT_REG_1)
		})
		e.compare([]byte{r.protocol()}, false)
	}
	e.prefix(sourceOffset[e.family], r.Source, r.NotSource)
	e.prefix(destinationOffset[e.family], r.Destination, false)
	for _, match := range r.matches() {
		e.extension("match", match)
	}
	e.expression("counter", func() {})
	if r.Target == SetMark {
		e.extension("target", r.markTarget())
	} else {
		e.verdict(r)
	}
	e.Close(list)

	if r.protocol() != 0 { // xt_tcp checks the rule's protocol
		compat := e.Nest(unix.NFTA_RULE_COMPAT)
		e.Uint32(unix.NFTA_RULE_COMPAT_PROTO, uint32(r.protocol()))
		e.Uint32(unix.NFTA_RULE_COMPAT_FLAGS, 0)
		e.Close(compat)
	}
}

func (e ruleEncoder) expression(name string, fill func()) {
	element := e.Nest(unix.NFTA_LIST_ELEM)
	e.String(unix.NFTA_EXPR_NAME, name)
	data := e.Nest(unix.NFTA_EXPR_DATA)
	fill()
	e.Close(data, element)
}

func (e ruleEncoder) value(kind uint16, data []byte) {
	start := e.Nest(kind)
	e.Bytes(unix.NFTA_DATA_VALUE, data)
	e.Close(start)
}

func (e ruleEncoder) compare(data []byte, inverted bool) {
	operator := uint32(unix.NFT_CMP_EQ)
	if inverted {
		operator = unix.NFT_CMP_NEQ
	}
	e.expression("cmp", func() {
		e.Uint32(unix.NFTA_CMP_SREG, unix.NFT_REG_1)
		e.Uint32(unix.NFTA_CMP_OP, operator)
		e.value(unix.NFTA_CMP_DATA, data)
	})
}

func (e ruleEncoder) prefix(offset uint32, p netip.Prefix, inverted bool) {
	if !p.IsValid() {
		return
	}
	size := addrLen(e.family)
	e.expression("payload", func() {
		e.Uint32(unix.NFTA_PAYLOAD_DREG, unix.NFT_REG_1)
		e.Uint32(unix.NFTA_PAYLOAD_BASE, unix.NFT_PAYLOAD_NETWORK_HEADER)
		e.Uint32(unix.NFTA_PAYLOAD_OFFSET, offset)
		e.Uint32(unix.NFTA_PAYLOAD_LEN, uint32(size))
	})
	e.expression("bitwise", func() {
		e.Uint32(unix.NFTA_BITWISE_SREG, unix.NFT_REG_1)
		e.Uint32(unix.NFTA_BITWISE_DREG, unix.NFT_REG_1)
		e.Uint32(unix.NFTA_BITWISE_LEN, uint32(size))
		e.value(unix.NFTA_BITWISE_MASK, maskOf(p))
		e.value(unix.NFTA_BITWISE_XOR, make([]byte, size))
	})
	e.compare(p.Addr().AsSlice(), inverted)
}

// extension writes a match or a target, which number their attributes alike.
func (e ruleEncoder) extension(kind string, x extension) {
	e.expression(kind, func() {
		e.String(unix.NFTA_MATCH_NAME, x.name)
		e.Uint32(unix.NFTA_MATCH_REV, uint32(x.revision))
		e.Bytes(unix.NFTA_MATCH_INFO, x.data)
	})
}

func (e ruleEncoder) verdict(r Rule) {
	e.expression("immediate", func() {
		e.Uint32(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_VERDICT)
		data := e.Nest(unix.NFTA_IMMEDIATE_DATA)
		verdict := e.Nest(unix.NFTA_DATA_VERDICT)
		e.Uint32(unix.NFTA_VERDICT_CODE, uint32(nftVerdicts[r.Target]))
		if r.Chain != "" {
			e.String(unix.NFTA_VERDICT_CHAIN, r.Chain)
		}
		e.Close(verdict, data)
	})
}

// ruleDecoder reads the expressions of anyone's rule, one by one.
type ruleDecoder struct {
	Rule
	family   model.Family
	protocol uint8

	// What the next comparison is about.
	field field
	mask  []byte
}

type field uint8

const (
	unknownField field = iota
	protocolField
	sourceField
	destinationField
)

func decodeRule(family model.Family, rule netfilter.Attributes) Rule {
	d := ruleDecoder{family: family}
	for name, data := range netfilter.Expressions(rule) {
		d.expression(name, data)
	}
	d.checkProtocol(d.protocol)
	if code, chain, ok := netfilter.Verdict(rule); ok {
		for target, known := range nftVerdicts {
			if code == known {
				d.Target, d.Chain = target, chain
			}
		}
	}
	return d.Rule
}

func (d *ruleDecoder) expression(name string, data netfilter.Attributes) {
	switch name {
	case "counter", "log", "immediate":
	case "reject":
		d.Target = Reject
	case "match":
		d.readMatch(d.family, decodeExtension(data))
	case "target":
		d.readTarget(decodeExtension(data))
	case "meta":
		d.field, d.mask = unknownField, nil
		if data.Get(unix.NFTA_META_KEY).Number() == unix.NFT_META_L4PROTO {
			d.field = protocolField
		}
	case "payload":
		d.field, d.mask = d.payloadField(data), nil
	case "bitwise":
		d.mask = data.Get(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE)
		if d.mask == nil || data.Get(unix.NFTA_BITWISE_XOR, unix.NFTA_DATA_VALUE).Number() != 0 {
			d.Unknown = true
		}
	case "cmp":
		d.compare(data.Get(unix.NFTA_CMP_OP).Number(), data.Get(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE))
	default:
		d.Unknown = true
	}
}

func (d *ruleDecoder) payloadField(data netfilter.Attributes) field {
	if data.Get(unix.NFTA_PAYLOAD_BASE).Number() != unix.NFT_PAYLOAD_NETWORK_HEADER {
		return unknownField
	}
	switch uint32(data.Get(unix.NFTA_PAYLOAD_OFFSET).Number()) {
	case sourceOffset[d.family]:
		return sourceField
	case destinationOffset[d.family]:
		return destinationField
	}
	return unknownField
}

func (d *ruleDecoder) compare(operator uint64, value netfilter.Attributes) {
	equal, unequal := operator == unix.NFT_CMP_EQ, operator == unix.NFT_CMP_NEQ
	switch {
	case d.field == protocolField && equal && d.mask == nil && d.protocol == 0:
		d.protocol = uint8(value.Number())
	case d.field == sourceField && (equal || unequal) && !d.Source.IsValid():
		d.Source, d.NotSource = d.prefix(value), unequal
	case d.field == destinationField && equal && !d.Destination.IsValid():
		d.Destination = d.prefix(value)
	default:
		d.Unknown = true
	}
}

// prefix reads an address. For a prefix of whole bytes, iptables may compare only
// those and use no mask.
func (d *ruleDecoder) prefix(value []byte) netip.Prefix {
	if d.mask == nil {
		d.mask = bytes.Repeat([]byte{0xff}, len(value))
	}
	addr, mask := make([]byte, addrLen(d.family)), make([]byte, addrLen(d.family))
	copy(addr, value)
	copy(mask, d.mask)
	return d.readPrefix(addr, mask)
}

func decodeExtension(data netfilter.Attributes) extension {
	return extension{
		name:     data.Get(unix.NFTA_MATCH_NAME).String(),
		revision: uint8(data.Get(unix.NFTA_MATCH_REV).Number()),
		data:     data.Get(unix.NFTA_MATCH_INFO),
	}
}
