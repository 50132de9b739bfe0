// Package segment reads and sends bare TCP segments.
package segment

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

const (
	tcpHeaderLen = 20
	hopLimit     = 64
)

// TCP's flags.
const FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10

var big = binary.BigEndian

// Segment is a TCP segment with no options and no data.
type Segment struct {
	From, To      netip.AddrPort
	Sequence, Ack uint32
	Flags         uint8
}

// Parse reads the IP and TCP headers at the start of a packet. It fails if they are cut short, or IPv6 has an extension header.
func Parse(packet []byte) (s Segment, ok bool) {
	var addresses, tcp []byte
	switch {
	case len(packet) < ipv4.HeaderLen+tcpHeaderLen:
	case packet[0]>>4 == ipv4.Version:
		addresses, tcp = packet[12:20], packet[min(4*int(packet[0]&0xf), len(packet)):]
	case packet[6] == unix.IPPROTO_TCP:
		addresses, tcp = packet[8:40], packet[ipv6.HeaderLen:]
	}
	if len(tcp) < tcpHeaderLen {
		return s, false
	}
	from, _ := netip.AddrFromSlice(addresses[:len(addresses)/2])
	to, _ := netip.AddrFromSlice(addresses[len(addresses)/2:])
	return Segment{
		From: netip.AddrPortFrom(from, big.Uint16(tcp)), To: netip.AddrPortFrom(to, big.Uint16(tcp[2:])),
		Sequence: big.Uint32(tcp[4:]), Ack: big.Uint32(tcp[8:]), Flags: tcp[13],
	}, true
}

// packet returns the segment with its IP header. The kernel fills in IPv4's length and checksum.
func (s Segment) packet() []byte {
	tcp := make([]byte, tcpHeaderLen)
	big.PutUint16(tcp, s.From.Port())
	big.PutUint16(tcp[2:], s.To.Port())
	big.PutUint32(tcp[4:], s.Sequence)
	big.PutUint32(tcp[8:], s.Ack)
	tcp[12] = tcpHeaderLen / 4 << 4 // the data offset, in words
	tcp[13] = s.Flags

	addresses := slices.Concat(s.From.Addr().AsSlice(), s.To.Addr().AsSlice())
	// This is IPv4's pseudo-header. IPv6's has the same sum.
	pseudoHeader := slices.Concat(addresses, []byte{0, unix.IPPROTO_TCP, 0, tcpHeaderLen})
	big.PutUint16(tcp[16:], checksum(slices.Concat(pseudoHeader, tcp)))

	// In both families, the addresses end the IP header. These are the bytes before them.
	header := []byte{0: ipv6.Version << 4, 5: tcpHeaderLen, 6: unix.IPPROTO_TCP, 7: hopLimit}
	if s.To.Addr().Is4() {
		header = []byte{0: ipv4.Version<<4 | ipv4.HeaderLen/4, 8: hopLimit, 9: unix.IPPROTO_TCP, 11: 0}
	}
	return slices.Concat(header, addresses, tcp)
}

// checksum is that of RFC 1071, for an even number of bytes.
func checksum(data []byte) uint16 {
	var sum uint32
	for pair := range slices.Chunk(data, 2) {
		sum += uint32(big.Uint16(pair))
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}
