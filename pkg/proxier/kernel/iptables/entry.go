package iptables

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// entry is a rule of a legacy table: a header, any matches, and a target.
type entry struct {
	family       model.Family
	data         []byte
	targetOffset int
	jump         string // the chain that it jumps or goes to
	origin       int    // its index in the table that was read
}

const noOrigin = -1

// The targets that the table itself needs. The standard one holds a verdict.
const standardTarget, errorTarget = "", "ERROR"

var legacyVerdicts = map[Target]int32{Drop: -1, Accept: -2, Return: -5}

// The structs of ip_tables.h, ip6_tables.h and x_tables.h.
type (
	entryLinks struct { // the middle of ipt_entry and ip6t_entry
		_                  uint32
		targetOffset, size uint16
		_                  uint32
	}

	extensionHeader struct { // xt_entry_match and xt_entry_target
		size     uint16
		name     [29]byte
		revision uint8
	}
)

const (
	extensionHeaderSize = int(unsafe.Sizeof(extensionHeader{}))

	invertSource = 0x08 // IPT_INV_SRCIP
)

// An entry's header is struct ipt_entry or ip6t_entry. It holds four addresses (see [addresses]), 64 bytes about
// interfaces, the protocol, a byte of flags, a byte of inversions, [entryLinks], and last a [counter].
var (
	protocolOffset = model.PerFamily[int]{80, 128}
	flagsOffset    = model.PerFamily[int]{82, 131}
	linksOffset    = model.PerFamily[int]{84, 136}
	headerSize     = model.PerFamily[int]{112, 168}

	flagProtocol = model.PerFamily[uint8]{0, 0x01} // IP6T_F_PROTO; IPv4 needs none
	flagGoto     = model.PerFamily[uint8]{0x02, 0x04}
)

// addresses returns the four fields with which a header starts.
func addresses(family model.Family, header []byte) (source, destination, sourceMask, destinationMask []byte) {
	n := netfilter.AddrLen[family]
	return header[:n], header[n : 2*n], header[2*n : 3*n], header[3*n : 4*n]
}

// readHeader reads the addresses into m, and returns the flags.
func (e entry) readHeader(m *Match) (flags uint8) {
	source, destination, sourceMask, destinationMask := addresses(e.family, e.data)
	flags, inversions := e.data[flagsOffset[e.family]], e.data[flagsOffset[e.family]+1]
	m.Source = m.readPrefix(source, sourceMask)
	m.Destination = m.readPrefix(destination, destinationMask)
	m.NotSource = inversions&invertSource != 0
	return flags
}

func encodeHeader(family model.Family, r Rule, links entryLinks) []byte {
	header := make([]byte, headerSize[family])
	source, destination, sourceMask, destinationMask := addresses(family, header)
	putPrefix(source, sourceMask, r.Source)
	putPrefix(destination, destinationMask, r.Destination)
	if r.protocol() != 0 {
		binary.NativeEndian.PutUint16(header[protocolOffset[family]:], uint16(r.protocol()))
		header[flagsOffset[family]] |= flagProtocol[family]
	}
	if r.Target == Goto {
		header[flagsOffset[family]] |= flagGoto[family]
	}
	if r.NotSource {
		header[flagsOffset[family]+1] = invertSource
	}
	copy(header[linksOffset[family]:], bytesOf(&links))
	return header
}

func putPrefix(addr, mask []byte, p netip.Prefix) {
	if p.IsValid() {
		copy(addr, p.Addr().AsSlice())
		copy(mask, maskOf(p))
	}
}

// cutEntry returns the entry at the start of data.
func cutEntry(family model.Family, data []byte, index int) (e entry, ok bool) {
	if len(data) < headerSize[family] {
		return entry{}, false
	}
	links := load[entryLinks](data[linksOffset[family]:])
	target, size := int(links.targetOffset), int(links.size)
	if target < headerSize[family] || target+extensionHeaderSize > size || size > len(data) {
		return entry{}, false
	}
	return entry{family: family, data: data[:size], targetOffset: target, origin: index}, true
}

// cutExtension returns the match or target at the start of data, and the rest.
func cutExtension(data []byte) (extension, []byte) {
	h := load[extensionHeader](data)
	if int(h.size) < extensionHeaderSize || int(h.size) > len(data) {
		return extension{name: "malformed"}, nil
	}
	return extension{unix.ByteSliceToString(h.name[:]), h.revision, data[extensionHeaderSize:h.size]}, data[h.size:]
}

func (x extension) encode() []byte {
	h := extensionHeader{size: uint16(extensionHeaderSize + len(x.data)), revision: x.revision}
	copy(h.name[:], x.name)
	return slices.Concat(bytesOf(&h), x.data)
}

func (e entry) target() extension {
	target, _ := cutExtension(e.data[e.targetOffset:])
	return target
}

// verdict returns what a standard target holds: a code, or the offset of an entry.
func (e entry) verdict() (verdict int32, ok bool) {
	target := e.target()
	return load[int32](target.data), target.name == standardTarget
}

// counter returns the last field of the header.
func (e entry) counter() counter {
	return load[counter](e.data[headerSize[e.family]-int(unsafe.Sizeof(counter{})):])
}

func (e entry) verdictOffset() int { return e.targetOffset + extensionHeaderSize }

func (e entry) rule() (r Rule) {
	flags := e.readHeader(&r.Match)
	for rest := e.data[headerSize[e.family]:e.targetOffset]; len(rest) > 0; {
		var match extension
		match, rest = cutExtension(rest)
		r.readMatch(e.family, match)
	}

	verdict, isStandard := e.verdict()
	switch {
	case !isStandard:
		r.readTarget(e.family, e.target())
	case e.jump != "" && flags&flagGoto[e.family] != 0:
		r.Target, r.Chain = Goto, e.jump
	case e.jump != "":
		r.Target, r.Chain = Jump, e.jump
	default:
		for target, known := range legacyVerdicts {
			if verdict == known {
				r.Target = target
			}
		}
	}

	// Encode what was read, and compare. A difference means a condition that Rule cannot hold, such as an
	// interface, another protocol or another inversion.
	conditions := linksOffset[e.family]
	if !bytes.Equal(e.data[:conditions], encodeHeader(e.family, r, entryLinks{})[:conditions]) {
		r.Unknown = true
	}
	return r
}

// newEntry encodes a rule. A jump gets its offset when the table is laid out.
func newEntry(family model.Family, r Rule) entry {
	if target, ok := r.targetExtension(family); ok {
		return buildEntry(family, r, target)
	}
	return buildEntry(family, r, extension{name: standardTarget, data: aligned(legacyVerdicts[r.Target])})
}

// newHead returns the entry that starts a user-defined chain.
func newHead(family model.Family, chain string) entry {
	var name [30]byte
	copy(name[:], chain)
	return buildEntry(family, Rule{}, extension{name: errorTarget, data: aligned(name)})
}

func buildEntry(family model.Family, r Rule, target extension) entry {
	var body []byte
	for _, match := range r.matches() {
		body = append(body, match.encode()...)
	}
	targetOffset := headerSize[family] + len(body)
	body = append(body, target.encode()...)
	links := entryLinks{targetOffset: uint16(targetOffset), size: uint16(headerSize[family] + len(body))}
	return entry{family, append(encodeHeader(family, r, links), body...), targetOffset, r.Chain, noOrigin}
}
