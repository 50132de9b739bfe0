package iptables

import (
	"bytes"
	"net/netip"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var nftVerdicts = map[Target]expr.VerdictKind{
	Accept: expr.VerdictAccept, Drop: expr.VerdictDrop, Return: expr.VerdictReturn, Jump: expr.VerdictJump, Goto: expr.VerdictGoto,
}

// encodeRule writes a rule as iptables 1.8.7 does: native expressions for the addresses, the protocol and the
// verdict, and xt extensions for the rest. Later releases write native expressions for marks and ports too. But
// 1.8.7 silently leaves those out when it lists a rule, so a save and restore with it would turn our rule into a
// bare "-j ACCEPT": https://issues.k8s.io/112477
func encodeRule(b *netfilter.Batch, family model.Family, r Rule) {
	const register = netfilter.Register
	var list []expr.Any
	prefix := func(offset model.PerFamily[uint32], p netip.Prefix, not bool) {
		if p.IsValid() {
			list = append(list, netfilter.LoadAddr(register, family, offset), netfilter.And(register, maskOf(p)),
				netfilter.Compare(p.Addr().AsSlice(), not))
		}
	}
	if r.protocol() != 0 {
		list = append(list, &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: register},
			netfilter.Compare([]byte{r.protocol()}, false))
	}
	prefix(netfilter.SourceOffset, r.Source, r.NotSource)
	prefix(netfilter.DestOffset, r.Destination, false)
	for _, m := range r.matches() {
		list = append(list, &expr.Match{Name: m.name, Rev: uint32(m.revision), Info: (*xt.Unknown)(&m.data)})
	}
	var target expr.Any = &expr.Verdict{Kind: nftVerdicts[r.Target], Chain: r.Chain}
	if t, ok := r.targetExtension(family); ok {
		target = &expr.Target{Name: t.name, Rev: uint32(t.revision), Info: (*xt.Unknown)(&t.data)}
	}
	b.Rule(family, append(list, &expr.Counter{}, target))

	if r.protocol() != 0 { // xt_tcp and REJECT check the rule's protocol
		compat := b.Nest(unix.NFTA_RULE_COMPAT)
		b.Uint32(unix.NFTA_RULE_COMPAT_PROTO, uint32(r.protocol()))
		b.Uint32(unix.NFTA_RULE_COMPAT_FLAGS, 0)
		b.Close(compat)
	}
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
	d.Unknown = d.Unknown || d.protocol != d.Rule.protocol() // -p must go with a port or a reset
	if code, chain, ok := netfilter.Verdict(rule); ok {
		for target, known := range nftVerdicts {
			if expr.VerdictKind(code) == known {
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
		d.readTarget(d.family, decodeExtension(data))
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
	case netfilter.SourceOffset[d.family]:
		return sourceField
	case netfilter.DestOffset[d.family]:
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
	addr, mask := make([]byte, netfilter.AddrLen[d.family]), make([]byte, netfilter.AddrLen[d.family])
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
