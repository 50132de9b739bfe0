package lab

import (
	"encoding/binary"
	"net"
	"net/netip"
)

// Flood opens n UDP flows over IPv4, with one empty datagram from each of the ports that start at from's.
func (h *Host) Flood(from, to netip.AddrPort, n int) {
	h.t.Helper()
	const headerLen = 8
	var conn *net.IPConn
	h.check(h.NS.Do(func() (err error) {
		conn, err = net.ListenIP("ip4:udp", &net.IPAddr{IP: from.Addr().AsSlice()})
		return err
	}))
	defer conn.Close()
	peer := &net.IPAddr{IP: to.Addr().AsSlice()}
	for i := range uint16(n) {
		header, err := binary.Append(nil, binary.BigEndian, [4]uint16{from.Port() + i, to.Port(), headerLen, 0})
		h.check(err)
		// A full raw socket does not block, but fails with ENOBUFS: see __ip_append_data in
		// https://github.com/torvalds/linux/blob/v6.1/net/ipv4/ip_output.c
		h.check(Poll(Patience, func() error {
			_, err := conn.WriteToIP(header, peer)
			return err
		}))
	}
}
