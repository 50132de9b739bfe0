package nft

import (
	"encoding/binary"
	"net/netip"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// attrSetExpr is NFTA_SET_EXPR, which x/sys lacks.
const attrSetExpr = 17

var (
	native = binary.NativeEndian
	big    = binary.BigEndian
)

// shape is what the kernel compares when a set is declared again.
type shape struct {
	flags, keyType, keyLen, dataType, dataLen uint32
}

// holds reports whether a set of shape s can be used as one of shape other. It ignores the key and data types,
// which change when nft saves and loads a set.
func (s shape) holds(other shape) bool {
	return s.flags == other.flags && s.keyLen == other.keyLen && s.dataLen == other.dataLen
}

func shapeOf(s *rule.Set, family model.Family) shape {
	var sh shape
	sh.keyType, sh.keyLen = concatenate(s.Key, family)
	if s.Value != nil {
		sh.flags = unix.NFT_SET_MAP
		sh.dataType, sh.dataLen = concatenate(s.Value, family)
	}
	if s.Dynamic {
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
		// The true type is an integer, but nft 1.0.2 and older abort when they list a set that has one. Later
		// versions take the type from the user data.
		return nftables.TypeMark
	case rule.MetaPriority:
		return nftables.TypeClassID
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

// encodeSet adds the attributes that declare s.
func encodeSet(e *netfilter.Encoder, family model.Family, s *rule.Set, id uint32) {
	sh := shapeOf(s, family)
	e.Uint32(unix.NFTA_SET_ID, id)
	e.Uint32(unix.NFTA_SET_FLAGS, sh.flags)
	e.Uint32(unix.NFTA_SET_KEY_TYPE, sh.keyType)
	e.Uint32(unix.NFTA_SET_KEY_LEN, sh.keyLen)
	if sh.flags&unix.NFT_SET_MAP != 0 {
		e.Uint32(unix.NFTA_SET_DATA_TYPE, sh.dataType)
		e.Uint32(unix.NFTA_SET_DATA_LEN, sh.dataLen)
	}
	if s.Size != 0 {
		description := e.Nest(unix.NFTA_SET_DESC)
		e.Uint32(unix.NFTA_SET_DESC_SIZE, s.Size)
		e.Close(description)
	}
	if s.Counters {
		counter := e.Nest(attrSetExpr)
		e.String(unix.NFTA_EXPR_NAME, "counter")
		e.Close(e.Nest(unix.NFTA_EXPR_DATA), counter)
	}
	e.Bytes(unix.NFTA_SET_USERDATA, setUserData(s, family))
}

// openElement starts one member of an element list, and returns its offset for
// Close. whole is false for just its key.
func openElement(e *netfilter.Encoder, el *rule.Element, whole bool) int {
	start := e.Nest(unix.NFTA_LIST_ELEM)
	encodeColumns(e, unix.NFTA_SET_ELEM_KEY, el, el.Set.Key)
	switch {
	case !whole:
	case el.Set.Value != nil:
		encodeColumns(e, unix.NFTA_SET_ELEM_DATA, el, el.Set.Value)
	case el.Comment != "":
		e.Bytes(unix.NFTA_SET_ELEM_USERDATA, userData(nil).text(elementComment, el.Comment))
	}
	if whole && el.Left > 0 {
		e.Uint64(unix.NFTA_SET_ELEM_TIMEOUT, uint64(el.Timeout.Milliseconds()))
		e.Uint64(unix.NFTA_SET_ELEM_EXPIRATION, uint64(el.Left.Milliseconds()))
	}
	return start
}

func encodeColumns(e *netfilter.Encoder, kind uint16, el *rule.Element, columns []rule.Column) {
	outer, value := e.Nest(kind), e.Open(unix.NFTA_DATA_VALUE)
	appendColumns(e, el, columns)
	e.Close(value, outer)
}

func appendColumns(e *netfilter.Encoder, el *rule.Element, columns []rule.Column) {
	for _, c := range columns {
		switch c {
		case rule.ProtocolColumn:
			e.Buf = append(e.Buf, byte(el.Frontend.Protocol))
		case rule.PortColumn:
			e.Buf = big.AppendUint16(e.Buf, el.Frontend.Port)
		case rule.TargetPortColumn:
			e.Buf = big.AppendUint16(e.Buf, el.Target.Port())
		case rule.NumberColumn:
			e.Buf = native.AppendUint32(e.Buf, el.Number)
		case rule.IDColumn:
			e.Buf = native.AppendUint32(e.Buf, el.ID)
		case rule.TokenColumn:
			e.Buf = native.AppendUint32(e.Buf, el.Token)
		case rule.PriorityColumn:
			e.Buf = native.AppendUint32(e.Buf, el.Priority)
		default:
			e.AppendAddr(el.Addr(c))
		}
		if len(columns) > 1 {
			e.Pad() // each field of a concatenation fills whole registers
		}
	}
}

// bytesOf returns some columns as the kernel holds them.
func bytesOf(el *rule.Element, columns []rule.Column) []byte {
	var e netfilter.Encoder
	appendColumns(&e, el, columns)
	return e.Buf
}

// frontendOf reads a key of address, protocol and port, or one without an
// address as a NodePort.
func frontendOf(key []byte, family model.Family) (model.Frontend, bool) {
	addr := family.Unspecified()
	if n := int(netfilter.AddrLen[family]); len(key) == n+8 {
		addr, _ = netip.AddrFromSlice(key[:n])
		key = key[n:]
	}
	if len(key) != 8 {
		return model.Frontend{}, false
	}
	return model.Frontend{Addr: addr, Protocol: model.Protocol(key[0]), Port: big.Uint16(key[4:])}, true
}

// decodeElement undoes [openElement]. It reports false if the set has another shape than ours.
func decodeElement(set *rule.Set, family model.Family, element netfilter.Attributes) (rule.Element, bool) {
	e := rule.Element{
		Set: set, Comment: userData(element.Get(unix.NFTA_SET_ELEM_USERDATA)).comment(),
		Timeout: milliseconds(element.Get(unix.NFTA_SET_ELEM_TIMEOUT)), Left: timeLeft(element),
	}
	key := element.Get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
	ok := decodeColumns(&e, family, key, set.Key) && decodeColumns(&e, family, valueOf(element), set.Value)
	return e, ok
}

// decodeColumns reads a key or a value into e. It supports only the columns of the sets that a later run reads
// back.
func decodeColumns(e *rule.Element, family model.Family, data []byte, columns []rule.Column) bool {
	for _, c := range columns {
		size := 4
		if c == rule.AddrColumn {
			size = int(netfilter.AddrLen[family])
		}
		if len(data) < size {
			return false
		}
		switch c {
		case rule.AddrColumn:
			e.Frontend.Addr, _ = netip.AddrFromSlice(data[:size])
		case rule.ProtocolColumn:
			e.Frontend.Protocol = model.Protocol(data[0])
		case rule.PortColumn:
			e.Frontend.Port = big.Uint16(data)
		case rule.NumberColumn:
			e.Number = native.Uint32(data)
		case rule.IDColumn:
			e.ID = native.Uint32(data)
		case rule.TokenColumn:
			e.Token = native.Uint32(data)
		default:
			return false
		}
		data = data[size:]
	}
	return len(data) == 0
}
