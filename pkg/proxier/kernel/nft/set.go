package nft

import (
	"net/netip"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// From linux/netfilter/nf_tables.h; x/sys lacks them.
const (
	attrSetExpr       = 17
	attrSetDescConcat = 2
	attrSetFieldLen   = 1
	attrElementKeyEnd = 10
)

// shape is what the kernel compares when a set is declared again.
type shape struct {
	flags, keyType, keyLen, dataType, dataLen uint32
}

func shapeOf(s *rule.Set, family model.Family) shape {
	var sh shape
	sh.keyType, sh.keyLen = concatenate(s.Key, family)
	switch {
	case s.Jumps:
		sh.flags, sh.dataType = unix.NFT_SET_MAP, unix.NFT_DATA_VERDICT
	case s.Value != nil:
		sh.flags = unix.NFT_SET_MAP
		sh.dataType, sh.dataLen = concatenate(s.Value, family)
	case s.Intervals():
		sh.flags = unix.NFT_SET_INTERVAL | nftables.NFT_SET_CONCAT
	}
	if s.Records {
		sh.flags |= unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL
	}
	return sh
}

func datatype(c rule.Column, family model.Family) nftables.SetDatatype {
	switch c.Field().Source {
	case rule.Protocol:
		return nftables.TypeInetProto
	case rule.DestPort:
		return nftables.TypeInetService
	case rule.Random:
		return nftables.TypeInteger
	}
	return model.PerFamily[nftables.SetDatatype]{nftables.TypeIPAddr, nftables.TypeIP6Addr}[family]
}

func concatenate(columns []rule.Column, family model.Family) (magic, size uint32) {
	types := make([]nftables.SetDatatype, len(columns))
	for i, c := range columns {
		types[i] = datatype(c, family)
	}
	t := types[0]
	if len(types) > 1 {
		t = nftables.MustConcatSetType(types...)
	}
	return t.GetNFTMagic(), t.Bytes
}

// set adds the attributes that declare s. A size is a hard limit, so only a map
// that packets fill has one.
func (e *encoder) set(t rule.Table, s *rule.Set, id uint32) {
	sh := shapeOf(s, t.Family)
	e.string(unix.NFTA_SET_NAME, t.SetName(s))
	e.uint32(unix.NFTA_SET_ID, id)
	e.uint32(unix.NFTA_SET_FLAGS, sh.flags)
	e.uint32(unix.NFTA_SET_KEY_TYPE, sh.keyType)
	e.uint32(unix.NFTA_SET_KEY_LEN, sh.keyLen)
	if sh.flags&unix.NFT_SET_MAP != 0 {
		e.uint32(unix.NFTA_SET_DATA_TYPE, sh.dataType)
		e.uint32(unix.NFTA_SET_DATA_LEN, sh.dataLen)
	}
	if s.Intervals() {
		description, fields := e.nest(unix.NFTA_SET_DESC), e.nest(attrSetDescConcat)
		for _, c := range s.Key {
			field := e.nest(unix.NFTA_LIST_ELEM)
			e.uint32(attrSetFieldLen, datatype(c, t.Family).Bytes)
			e.close(field)
		}
		e.close(fields, description)
	}
	if s.Records {
		description := e.nest(unix.NFTA_SET_DESC)
		e.uint32(unix.NFTA_SET_DESC_SIZE, rule.MaxRecords)
		e.close(description)
	}
	if s.Counters {
		counter := e.nest(attrSetExpr)
		e.string(unix.NFTA_EXPR_NAME, "counter")
		e.close(e.nest(unix.NFTA_EXPR_DATA), counter)
	}
	e.bytes(unix.NFTA_SET_USERDATA, setUserData(s, t.Family))
}

// element adds one member of an element list; whole is false for just its key.
func (e *encoder) element(t rule.Table, el *rule.Element, whole bool) {
	start := e.nest(unix.NFTA_LIST_ELEM)
	e.columns(unix.NFTA_SET_ELEM_KEY, el, el.Set.Key)
	if el.Range.IsValid() {
		end := *el
		end.Range = netip.PrefixFrom(lastAddr(el.Range), 0)
		e.columns(attrElementKeyEnd, &end, el.Set.Key)
	}
	switch {
	case !whole:
	case el.Set.Jumps:
		data, verdict := e.nest(unix.NFTA_SET_ELEM_DATA), e.nest(unix.NFTA_DATA_VERDICT)
		e.uint32(unix.NFTA_VERDICT_CODE, 1<<32+unix.NFT_JUMP)
		e.string(unix.NFTA_VERDICT_CHAIN, t.Qualify(el.Chain))
		e.close(verdict, data)
	case el.Set.Value != nil:
		e.columns(unix.NFTA_SET_ELEM_DATA, el, el.Set.Value)
	case el.Comment != "":
		e.bytes(unix.NFTA_SET_ELEM_USERDATA, userData(nil).text(elementComment, el.Comment))
	}
	e.close(start)
}

func (e *encoder) columns(kind uint16, el *rule.Element, columns []rule.Column) {
	outer, value := e.nest(kind), e.open(unix.NFTA_DATA_VALUE)
	for _, c := range columns {
		e.pad() // each field of a concatenation fills whole registers
		switch c {
		case rule.AddrColumn:
			e.addr(el.Frontend.Addr)
		case rule.ProtocolColumn:
			e.buf = append(e.buf, byte(el.Frontend.Protocol))
		case rule.PortColumn:
			e.buf = big.AppendUint16(e.buf, el.Frontend.Port)
		case rule.NumberColumn:
			e.buf = native.AppendUint32(e.buf, el.Number)
		case rule.RangeColumn:
			e.addr(el.Range.Addr())
		case rule.TargetAddrColumn:
			e.addr(el.Target.Addr())
		case rule.TargetPortColumn:
			e.buf = big.AppendUint16(e.buf, el.Target.Port())
		}
	}
	if len(columns) > 1 {
		e.pad()
	}
	e.close(value, outer)
}

func (e *encoder) addr(a netip.Addr) {
	all := a.As16()
	e.buf = append(e.buf, all[16-a.BitLen()/8:]...)
}

func lastAddr(p netip.Prefix) netip.Addr {
	b := p.Addr().AsSlice()
	for bit := p.Bits(); bit < 8*len(b); bit++ {
		b[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(b)
	return last
}

// frontendOf reads a key of address, protocol and port, or one without an
// address as a NodePort.
func frontendOf(key []byte, family model.Family) (model.Frontend, bool) {
	addr := family.Unspecified()
	if n := int(addrLen[family]); len(key) == n+8 {
		addr, _ = netip.AddrFromSlice(key[:n])
		key = key[n:]
	}
	if len(key) != 8 {
		return model.Frontend{}, false
	}
	return model.Frontend{Addr: addr, Protocol: model.Protocol(key[0]), Port: big.Uint16(key[4:])}, true
}
