package iptables

import (
	"bytes"
	"net/netip"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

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
	entryHeader4 struct { // ipt_entry
		source, destination, sourceMask, destinationMask [4]byte
		_                                                [4][16]byte // interfaces
		protocol                                         uint16
		flags, inverted                                  uint8
		entryLinks
		_ counter
	}

	entryHeader6 struct { // ip6t_entry
		source, destination, sourceMask, destinationMask [16]byte
		_                                                [4][16]byte // interfaces
		protocol                                         uint16
		_, flags, inverted                               uint8
		entryLinks
		_ uint32
		_ counter
	}

	entryLinks struct {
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

	invertSource   = 0x08 // IPT_INV_SRCIP
	flagProtocolV6 = 0x01 // IP6T_F_PROTO
)

var (
	headerSize  = model.PerFamily[int]{int(unsafe.Sizeof(entryHeader4{})), int(unsafe.Sizeof(entryHeader6{}))}
	linksOffset = model.PerFamily[uintptr]{
		unsafe.Offsetof(entryHeader4{}.entryLinks), unsafe.Offsetof(entryHeader6{}.entryLinks),
	}
	flagGoto = model.PerFamily[uint8]{0x02, 0x04}
)

// readHeader reads the addresses into m, and returns the flags.
func (e entry) readHeader(m *Match) (flags uint8) {
	if e.family == model.IPv4 {
		h := load[entryHeader4](e.data)
		m.Source = m.readPrefix(h.source[:], h.sourceMask[:])
		m.Destination = m.readPrefix(h.destination[:], h.destinationMask[:])
		m.NotSource = h.inverted&invertSource != 0
		return h.flags
	}
	h := load[entryHeader6](e.data)
	m.Source = m.readPrefix(h.source[:], h.sourceMask[:])
	m.Destination = m.readPrefix(h.destination[:], h.destinationMask[:])
	m.NotSource = h.inverted&invertSource != 0
	return h.flags
}

func encodeHeader(family model.Family, r Rule, links entryLinks) []byte {
	var flags, inverted uint8
	if r.Target == Goto {
		flags = flagGoto[family]
	}
	if r.NotSource {
		inverted = invertSource
	}
	if family == model.IPv4 {
		h := entryHeader4{protocol: uint16(r.protocol()), flags: flags, inverted: inverted, entryLinks: links}
		putPrefix(h.source[:], h.sourceMask[:], r.Source)
		putPrefix(h.destination[:], h.destinationMask[:], r.Destination)
		return bytesOf(&h)
	}
	if r.protocol() != 0 {
		flags |= flagProtocolV6
	}
	h := entryHeader6{protocol: uint16(r.protocol()), flags: flags, inverted: inverted, entryLinks: links}
	putPrefix(h.source[:], h.sourceMask[:], r.Source)
	putPrefix(h.destination[:], h.destinationMask[:], r.Destination)
	return bytesOf(&h)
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

	// This finds interfaces, other protocols and other inversions.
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
