package lab

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Unplug makes all packets between h and the rest of the lab vanish, as if h had
// lost power, until the function that it returns is called.
func (l *Lab) Unplug(h *Host) (plugIn func()) {
	l.t.Helper()
	port := l.Gateway.link(fmt.Sprint("port", slices.Index(l.members, h)))
	l.Gateway.check(l.Gateway.Netlink.LinkSetNoMaster(port))
	return func() {
		l.t.Helper()
		l.Gateway.check(l.Gateway.Netlink.LinkSetMaster(port, l.bridge))
	}
}

// LosePackets has the host's uplink lose a share of packets in each direction,
// until the function that it returns is called.
func (h *Host) LosePackets(percent int) (mend func()) {
	h.t.Helper()
	h.NFT(fmt.Sprintf(`table inet loss {
		chain arriving { type filter hook prerouting priority -400; iifname %[1]s numgen random mod 100 < %[2]d drop; }
		chain leaving { type filter hook postrouting priority 400; oifname %[1]s numgen random mod 100 < %[2]d drop; }
	}`, Uplink, percent))
	return func() {
		h.t.Helper()
		h.NFT("delete table inet loss")
	}
}

// Delay holds back each packet that arrives on the host's uplink and passes some
// iptables matches, until the lab ends. It uses NFQUEUE, since many kernels lack netem.
func (h *Host) Delay(d time.Duration, matches ...string) {
	h.t.Helper()
	// From linux/netfilter/nfnetlink_queue.h.
	const (
		verdictMessage, configMessage  = 1, 2
		attrCommand, attrParams        = 1, 2
		attrPacketHeader, attrVerdict  = 1, 2
		bindCommand, copyMeta, verdict = 1, 1, 1 // NF_ACCEPT
	)
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: h.NS.Fd()})
	h.check(err)
	h.t.Cleanup(func() { conn.Close() })
	queue := uint16(UniqueID())
	send := func(kind netlink.HeaderType, attrs ...netlink.Attribute) error {
		data, _ := netlink.MarshalAttributes(attrs) // fails only for one that is too long
		_, err := conn.Send(netlink.Message{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_QUEUE<<8 | kind, Flags: netlink.Request},
			Data:   append(binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, queue), data...),
		})
		return err
	}
	h.check(send(configMessage,
		netlink.Attribute{Type: attrCommand, Data: []byte{bindCommand, 0, 0, 0}},
		netlink.Attribute{Type: attrParams, Data: []byte{0, 0, 0, 0, copyMeta}}))
	h.Restore(IPTablesNFT, fmt.Sprintf("*raw\n-A PREROUTING -i %s %s -j NFQUEUE --queue-num %d\nCOMMIT\n", Uplink, strings.Join(matches, " "), queue))

	go func() {
		for packets, err := conn.Receive(); err == nil; packets, err = conn.Receive() {
			for _, p := range packets {
				attrs, _ := netlink.UnmarshalAttributes(p.Data[4:])
				i := slices.IndexFunc(attrs, func(a netlink.Attribute) bool { return a.Type == attrPacketHeader })
				answer := append(binary.BigEndian.AppendUint32(nil, verdict), attrs[i].Data[:4]...) // and the packet's id
				time.AfterFunc(d, func() { _ = send(verdictMessage, netlink.Attribute{Type: attrVerdict, Data: answer}) })
			}
		}
	}()
}
