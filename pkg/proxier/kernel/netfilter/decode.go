package netfilter

import (
	"errors"
	"iter"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

var errTruncated = errors.New("the kernel sent a truncated netlink message")

// Message is a netlink message from the kernel. It points into a buffer that
// the socket reuses, so it is valid only during the call that it is passed to.
type Message struct {
	Type    Type
	flags   uint16
	seq     uint32
	payload []byte
}

// Split passes on each message of a datagram.
func Split(datagram []byte, visit func(Message)) error {
	for len(datagram) > 0 {
		if len(datagram) < unix.NLMSG_HDRLEN {
			return errTruncated
		}
		size := uint64(native.Uint32(datagram))
		if size < unix.NLMSG_HDRLEN || size > uint64(len(datagram)) {
			return errTruncated
		}
		visit(Message{
			Type:    Type(native.Uint16(datagram[4:])),
			flags:   native.Uint16(datagram[flagsOffset:]),
			seq:     native.Uint32(datagram[seqOffset:]),
			payload: datagram[unix.NLMSG_HDRLEN:size],
		})
		datagram = datagram[min((size+3)&^3, uint64(len(datagram))):]
	}
	return nil
}

// errno returns what an error or done message reports, or nil.
func (m Message) errno() error {
	if len(m.payload) < 4 {
		return errTruncated
	}
	if code := int32(native.Uint32(m.payload)); code < 0 {
		return unix.Errno(-code)
	}
	return nil
}

// Proto returns the NFPROTO_ family that m is about.
func (m Message) Proto() uint8 {
	if len(m.payload) == 0 {
		return unix.NFPROTO_UNSPEC
	}
	return m.payload[0]
}

// Family returns the IP family that m is about, if it is about one.
func (m Message) Family() (model.Family, bool) {
	for _, family := range model.Families {
		if m.Proto() == Proto[family] {
			return family, true
		}
	}
	return 0, false
}

// Attributes returns what follows the netfilter header.
func (m Message) Attributes() Attributes { return m.payload[min(4, len(m.payload)):] }

// Attributes is a list of netlink attributes, or the value of one. What is
// missing or malformed reads as empty or zero.
type Attributes []byte

// All yields the type and value of each attribute.
func (a Attributes) All() iter.Seq2[uint16, Attributes] {
	return func(yield func(uint16, Attributes) bool) {
		for rest := a; len(rest) >= unix.NLA_HDRLEN; {
			size := int(native.Uint16(rest))
			kind := native.Uint16(rest[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if size < unix.NLA_HDRLEN || size > len(rest) || !yield(kind, rest[unix.NLA_HDRLEN:size]) {
				return
			}
			rest = rest[min((size+3)&^3, len(rest)):]
		}
	}
}

// Get descends through nested attributes. It returns nil if one is missing.
func (a Attributes) Get(path ...uint16) Attributes {
	for _, want := range path {
		parent := a
		a = nil
		for kind, value := range parent.All() {
			if kind == want {
				a = value
				break
			}
		}
	}
	return a
}

func (a Attributes) String() string { return strings.TrimRight(string(a), "\x00") }

// Number reads a big-endian integer of any width.
func (a Attributes) Number() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}

// Addr reads an IP address, or gives the zero Addr.
func (a Attributes) Addr() netip.Addr {
	addr, _ := netip.AddrFromSlice(a)
	return addr
}
