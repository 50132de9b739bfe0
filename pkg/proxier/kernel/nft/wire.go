package nft

import (
	"encoding/binary"
	"errors"
	"iter"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var (
	native = binary.NativeEndian
	big    = binary.BigEndian

	protoFamily = model.PerFamily[uint8]{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}
)

// Every nftables message that names a table does so in its first attribute.
const attrTable = 1

// encoder appends netlink messages to one buffer. A load has hundreds of
// thousands of elements, and this way none of them costs an allocation.
type encoder struct{ buf []byte }

// begin starts a message, and returns its offset for end.
func (e *encoder) begin(kind, flags uint16, seq uint32, family uint8, resource uint16) int {
	start := len(e.buf)
	e.buf = native.AppendUint32(e.buf, 0)
	e.buf = native.AppendUint16(e.buf, kind)
	e.buf = native.AppendUint16(e.buf, unix.NLM_F_REQUEST|flags)
	e.buf = native.AppendUint32(e.buf, seq)
	e.buf = native.AppendUint32(e.buf, 0)
	e.buf = big.AppendUint16(append(e.buf, family, unix.NFNETLINK_V0), resource)
	return start
}

func (e *encoder) end(start int) { native.PutUint32(e.buf[start:], uint32(len(e.buf)-start)) }

// open starts an attribute, and returns its offset for close.
func (e *encoder) open(kind uint16) int {
	e.buf = native.AppendUint16(append(e.buf, 0, 0), kind)
	return len(e.buf) - unix.NLA_HDRLEN
}

func (e *encoder) nest(kind uint16) int { return e.open(kind | unix.NLA_F_NESTED) }

// close ends attributes, innermost first. Callers keep them under 64 KiB.
func (e *encoder) close(starts ...int) {
	for _, start := range starts {
		native.PutUint16(e.buf[start:], uint16(len(e.buf)-start))
		e.pad()
	}
}

func (e *encoder) pad() { e.buf = append(e.buf, make([]byte, -len(e.buf)&3)...) }

func (e *encoder) bytes(kind uint16, data []byte) {
	start := e.open(kind)
	e.buf = append(e.buf, data...)
	e.close(start)
}

func (e *encoder) string(kind uint16, s string) {
	start := e.open(kind)
	e.buf = append(append(e.buf, s...), 0)
	e.close(start)
}

func (e *encoder) uint32(kind uint16, v uint32) {
	e.bytes(kind, big.AppendUint32(make([]byte, 0, 4), v))
}
func (e *encoder) uint64(kind uint16, v uint64) {
	e.bytes(kind, big.AppendUint64(make([]byte, 0, 8), v))
}

func messageType(kind int) uint16 { return uint16(unix.NFNL_SUBSYS_NFTABLES<<8 | kind) }

// message is a netlink message from the kernel.
type message struct {
	kind, flags uint16
	seq         uint32
	payload     []byte
}

var errTruncated = errors.New("the kernel sent a truncated netlink message")

// eachMessage splits a datagram.
func eachMessage(datagram []byte, visit func(message)) error {
	for len(datagram) > 0 {
		if len(datagram) < unix.NLMSG_HDRLEN {
			return errTruncated
		}
		size := uint64(native.Uint32(datagram))
		if size < unix.NLMSG_HDRLEN || size > uint64(len(datagram)) {
			return errTruncated
		}
		visit(message{native.Uint16(datagram[4:]), native.Uint16(datagram[6:]), native.Uint32(datagram[8:]), datagram[unix.NLMSG_HDRLEN:size]})
		datagram = datagram[min((size+3)&^3, uint64(len(datagram))):]
	}
	return nil
}

// errno returns what an error or done message reports, or nil.
func (m message) errno() error {
	if len(m.payload) < 4 {
		return errTruncated
	}
	if code := int32(native.Uint32(m.payload)); code < 0 {
		return unix.Errno(-code)
	}
	return nil
}

// family returns the IP family that m is about, if it is about one.
func (m message) family() (model.Family, bool) {
	for _, family := range model.Families {
		if len(m.payload) > 0 && m.payload[0] == protoFamily[family] {
			return family, true
		}
	}
	return 0, false
}

// attributes skips the netfilter header.
func (m message) attributes() attributes { return m.payload[min(4, len(m.payload)):] }

// attributes is a list of netlink attributes, or the value of one. What is
// missing or malformed reads as empty or zero.
type attributes []byte

func (a attributes) all() iter.Seq2[uint16, attributes] {
	return func(yield func(uint16, attributes) bool) {
		for len(a) >= unix.NLA_HDRLEN {
			size, kind := int(native.Uint16(a)), native.Uint16(a[2:])&^(unix.NLA_F_NESTED|unix.NLA_F_NET_BYTEORDER)
			if size < unix.NLA_HDRLEN || size > len(a) || !yield(kind, a[unix.NLA_HDRLEN:size]) {
				return
			}
			a = a[min((size+3)&^3, len(a)):]
		}
	}
}

// get descends through nested attributes.
func (a attributes) get(path ...uint16) attributes {
	for _, want := range path {
		parent := a
		a = nil
		for kind, value := range parent.all() {
			if kind == want {
				a = value
				break
			}
		}
	}
	return a
}

func (a attributes) string() string { return strings.TrimRight(string(a), "\x00") }

// number reads a big-endian integer of any width.
func (a attributes) number() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}
