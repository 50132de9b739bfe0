package lab

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// HasSCTP reports whether the kernel has SCTP sockets. Without them the lab
// plays the first exchange of an association by hand, which is all that a
// proxy decides on: an INIT, and an INIT ACK whose cookie is the answer.
var HasSCTP = sync.OnceValue(func() bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
	if err == nil {
		unix.Close(fd)
	}
	return err == nil
})

// From RFC 9260, section 3.
const (
	chunkInit    = 1
	chunkInitAck = 2
	paramCookie  = 7

	sctpHeaderLen = 12
	initLen       = 20
	paramLen      = 4
)

// sctpPacket is a packet of one INIT or INIT ACK chunk.
type sctpPacket struct {
	from, to     uint16
	chunk        byte
	tag, initTag uint32
	cookie       []byte
}

func (p sctpPacket) marshal() []byte {
	be := binary.BigEndian
	b := make([]byte, sctpHeaderLen+initLen)
	be.PutUint16(b[0:], p.from)
	be.PutUint16(b[2:], p.to)
	be.PutUint32(b[4:], p.tag)
	b[12] = p.chunk
	be.PutUint32(b[16:], p.initTag)
	be.PutUint32(b[20:], 1500) // window
	be.PutUint16(b[24:], 1)    // streams out
	be.PutUint16(b[26:], 1)    // streams in
	if p.cookie != nil {
		b = be.AppendUint16(b, paramCookie)
		b = be.AppendUint16(b, uint16(paramLen+len(p.cookie)))
		b = append(b, p.cookie...)
	}
	be.PutUint16(b[14:], uint16(len(b)-sctpHeaderLen))
	b = append(b, make([]byte, -len(b)&3)...)
	binary.LittleEndian.PutUint32(b[8:], crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
	return b
}

// parseSCTP returns the zero packet if b is too short.
func parseSCTP(b []byte) sctpPacket {
	if len(b) < sctpHeaderLen+initLen {
		return sctpPacket{}
	}
	be := binary.BigEndian
	return sctpPacket{
		from: be.Uint16(b), to: be.Uint16(b[2:]), tag: be.Uint32(b[4:]), chunk: b[12], initTag: be.Uint32(b[16:]),
		cookie: b[min(len(b), sctpHeaderLen+initLen+paramLen):],
	}
}

func (s *Server) serveSCTP(addr netip.AddrPort) (io.Closer, error) {
	if HasSCTP() {
		l, err := listenSCTP(addr)
		if err == nil {
			go s.serveStreams(l, addr.Port())
		}
		return l, err
	}
	network := [...]string{"ip4:132", "ip6:132"}[FamilyOf(addr.Addr())]
	conn, err := net.ListenIP(network, &net.IPAddr{IP: addr.Addr().AsSlice()})
	if err == nil {
		go s.serveInits(conn, addr.Port())
	}
	return conn, err
}

func (s *Server) serveInits(conn *net.IPConn, port uint16) {
	for buf := make([]byte, 256); ; {
		n, peer, err := conn.ReadFromIP(buf)
		if err != nil {
			return
		}
		if p := parseSCTP(buf[:n]); p.chunk == chunkInit && p.to == port {
			source, _ := netip.AddrFromSlice(peer.IP)
			ack := sctpPacket{from: port, to: p.from, chunk: chunkInitAck, tag: p.initTag, initTag: 1, cookie: s.answer(source, port)}
			_, _ = conn.WriteToIP(ack.marshal(), peer) // the client reports a lost answer
		}
	}
}

// listenSCTP opens a one-to-one socket, which package net can drive as if it were TCP.
func listenSCTP(addr netip.AddrPort) (net.Listener, error) {
	fd, err := unix.Socket(domainOf(addr.Addr()), unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "sctp")
	defer file.Close()
	if err := unix.Bind(fd, sockaddr(addr)); err != nil {
		return nil, err
	}
	if err := unix.Listen(fd, unix.SOMAXCONN); err != nil {
		return nil, err
	}
	return net.FileListener(file)
}
