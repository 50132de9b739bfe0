package netfilter

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var (
	native = binary.NativeEndian
	big    = binary.BigEndian
)

// Proto is netfilter's number for each IP family.
var Proto = model.PerFamily[uint8]{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}

// Type is a message type: a subsystem, and one of its operations.
type Type uint16

// NFTables returns the type of one of the NFT_MSG_ operations.
func NFTables(operation int) Type { return Type(unix.NFNL_SUBSYS_NFTABLES<<8 | operation) }

// Conntrack returns the type of one of the IPCTNL_MSG_CT_ operations.
func Conntrack(operation int) Type { return Type(unix.NFNL_SUBSYS_CTNETLINK<<8 | operation) }

// Header starts a netfilter message.
type Header struct {
	Type Type
	// Flags are the NLM_F_ flags. NLM_F_REQUEST is implied.
	Flags uint16
	// Proto is one of the NFPROTO_ families.
	Proto uint8
	// Resource is the subsystem of a batch, or an NFLOG group.
	Resource uint16
}

// Encoder appends netlink attributes to one buffer. A load has hundreds of
// thousands of elements, and this way none of them costs an allocation.
type Encoder struct{ Buf []byte }

// begin starts a message, and returns its offset for end.
func (e *Encoder) begin(h Header) int {
	start := len(e.Buf)
	e.Buf = native.AppendUint32(e.Buf, 0) // length
	e.Buf = native.AppendUint16(e.Buf, uint16(h.Type))
	e.Buf = native.AppendUint16(e.Buf, unix.NLM_F_REQUEST|h.Flags)
	e.Buf = native.AppendUint64(e.Buf, 0) // sequence number and port
	e.Buf = big.AppendUint16(append(e.Buf, h.Proto, unix.NFNETLINK_V0), h.Resource)
	return start
}

func (e *Encoder) end(start int) { native.PutUint32(e.Buf[start:], uint32(len(e.Buf)-start)) }

// Open starts an attribute, and returns its offset for Close.
func (e *Encoder) Open(kind uint16) int {
	e.Buf = native.AppendUint16(append(e.Buf, 0, 0), kind)
	return len(e.Buf) - unix.NLA_HDRLEN
}

// Nest is Open for an attribute that holds others.
func (e *Encoder) Nest(kind uint16) int { return e.Open(kind | unix.NLA_F_NESTED) }

// Close ends attributes, innermost first. Callers keep them under 64 KiB.
func (e *Encoder) Close(starts ...int) {
	for _, start := range starts {
		native.PutUint16(e.Buf[start:], uint16(len(e.Buf)-start))
		e.Pad()
	}
}

// Pad fills the buffer to a multiple of four bytes.
func (e *Encoder) Pad() { e.Buf = append(e.Buf, make([]byte, -len(e.Buf)&3)...) }

// AppendAddr adds an address to the attribute that is open.
func (e *Encoder) AppendAddr(a netip.Addr) {
	all := a.As16()
	e.Buf = append(e.Buf, all[16-a.BitLen()/8:]...)
}

// Bytes adds an attribute.
func (e *Encoder) Bytes(kind uint16, data []byte) {
	start := e.Open(kind)
	e.Buf = append(e.Buf, data...)
	e.Close(start)
}

// String adds an attribute that ends with a zero byte.
func (e *Encoder) String(kind uint16, s string) {
	start := e.Open(kind)
	e.Buf = append(append(e.Buf, s...), 0)
	e.Close(start)
}

// Uint16 adds a big-endian attribute.
func (e *Encoder) Uint16(kind, v uint16) { e.Bytes(kind, big.AppendUint16(make([]byte, 0, 2), v)) }

// Uint32 adds a big-endian attribute.
func (e *Encoder) Uint32(kind uint16, v uint32) {
	e.Bytes(kind, big.AppendUint32(make([]byte, 0, 4), v))
}

// Uint64 adds a big-endian attribute.
func (e *Encoder) Uint64(kind uint16, v uint64) {
	e.Bytes(kind, big.AppendUint64(make([]byte, 0, 8), v))
}
