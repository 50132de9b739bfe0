package probe

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/nftproxy/nftproxy/pkg/proxier/runner"
)

const (
	// greetingTime is how long to wait for a server that speaks first, such as SSH. A greeting that arrived during the
	// test would spoil it: see errPeerSpoke.
	greetingTime = 100 * time.Millisecond
	// segmentTimeout leaves the kernel time to retransmit the segment at least once.
	segmentTimeout = 1500 * time.Millisecond

	// From linux/tcp.h and net/tcp.h.
	receiveQueue, sendQueue = 1, 2
	hasTimestamps           = 1
	timestampsLength        = 12
)

// delivery is what became of a test segment. If neither arrived nor lost is set, the test proved nothing.
type delivery struct {
	large, arrived, lost bool
	packetSize           int
}

// sendOldSegment tests the path's MTU. It sends one TCP segment, either of full size or of one byte, and reports
// whether the peer acknowledged it.
//
// The application must not receive those bytes, or it would take them for a request. So the segment carries sequence
// numbers from before the start of the connection. The peer's kernel takes it for a retransmission, acknowledges it and
// discards it: RFC 9293, section 3.10.7.4.
//
// For example, if the connection's next sequence number is 5000 and a full segment has 1460 bytes, handOver moves the
// connection to a socket whose next sequence number is 3540. Writing 1460 bytes there sends 3540 to 4999, and the
// peer's acknowledgement of 5000 shows that they arrived.
func (c *conn) sendOldSegment(ctx context.Context, info *unix.TCPInfo, large bool) delivery {
	const tcpHeader, ipv4Header, ipv6Header = 20, 20, 40
	size := 1
	if large {
		size = int(info.Snd_mss)
	}
	if large && info.Options&hasTimestamps != 0 {
		size += timestampsLength // the new socket sends no timestamp option, so data must fill that room
	}
	d := delivery{large: large, packetSize: size + tcpHeader + ipv4Header}
	if c.to.Addr().Is6() {
		d.packetSize += ipv6Header - ipv4Header
	}

	if runner.Sleep(ctx, greetingTime) != nil {
		return delivery{}
	}
	rewound, err := open(c.to, c.protocol)
	if err != nil {
		return delivery{}
	}
	defer rewound.Close()
	if err := c.handOver(ctx, rewound, size); err != nil {
		return delivery{}
	}
	if _, err := rewound.Write(make([]byte, size)); err != nil {
		return delivery{}
	}
	err = wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, segmentTimeout, true, rewound.allAcknowledged)
	d.arrived, d.lost = err == nil, isTimeout(err)
	if d.lost {
		// An ordinary close would queue its FIN behind the segment that cannot get through, and leave the server with
		// an open connection. A linger time of zero makes the close send a reset instead.
		_ = rewound.control(func(fd int) error {
			return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		})
	}
	return d
}

// errPeerSpoke ends a test without a result. Every packet from the peer acknowledges the old sequence numbers, so once
// the peer sends one for reasons of its own, an acknowledgement does not prove that the segment arrived.
var errPeerSpoke = errors.New("the peer sent data, or ended the connection")

func (c *conn) allAcknowledged(context.Context) (bool, error) {
	info, err := c.tcpInfo()
	switch {
	case err != nil:
		return false, err
	case info.Data_segs_in > 0 || info.State != unix.BPF_TCP_ESTABLISHED:
		return false, errPeerSpoke
	}
	return info.Unacked == 0 && info.Notsent_bytes == 0, nil
}

// handOver moves c's connection to the unconnected socket next, with the send sequence number set back by size. It uses
// TCP repair mode, which exists for checkpointing processes and needs CAP_NET_ADMIN: https://lwn.net/Articles/495304/.
func (c *conn) handOver(ctx context.Context, next *conn, size int) error {
	local, err := c.Getsockname()
	if err != nil {
		return err
	}
	if err := errors.Join(next.setTCP(unix.TCP_REPAIR, unix.TCP_REPAIR_ON), c.setTCP(unix.TCP_REPAIR, unix.TCP_REPAIR_ON)); err != nil {
		return err
	}
	_, sendErr := c.copySequence(next, sendQueue, size)
	received, receiveErr := c.copySequence(next, receiveQueue, 0)
	const leastMSS, window = 536, 65535
	if err := errors.Join(sendErr, receiveErr, next.setTCP(unix.TCP_MAXSEG, max(size, leastMSS)), next.Bind(local)); err != nil {
		// A socket that is closed in repair mode sends no FIN, which would leave the server with an open connection.
		return errors.Join(err, c.setTCP(unix.TCP_REPAIR, unix.TCP_REPAIR_OFF_NO_WP))
	}
	// This is a struct tcp_repair_window: snd_wl1, snd_wnd, max_window, rcv_wnd and rcv_wup.
	windows, _ := binary.Append(nil, binary.NativeEndian, []uint32{received, window, window, window, received})
	// In repair mode, neither closing nor connecting sends anything.
	return errors.Join(c.Close(), next.connect(ctx),
		next.SetsockoptString(unix.IPPROTO_TCP, unix.TCP_REPAIR_WINDOW, string(windows)),
		next.setTCP(unix.TCP_REPAIR, unix.TCP_REPAIR_OFF_NO_WP))
}

// copySequence gives next the sequence number of one of c's queues, less back. It returns c's number.
func (c *conn) copySequence(next *conn, queue, back int) (uint32, error) {
	selectErr := errors.Join(c.setTCP(unix.TCP_REPAIR_QUEUE, queue), next.setTCP(unix.TCP_REPAIR_QUEUE, queue))
	sequence, readErr := c.GetsockoptInt(unix.IPPROTO_TCP, unix.TCP_QUEUE_SEQ)
	return uint32(sequence), errors.Join(selectErr, readErr, next.setTCP(unix.TCP_QUEUE_SEQ, sequence-back))
}

func (c *conn) setTCP(option, value int) error {
	return c.SetsockoptInt(unix.IPPROTO_TCP, option, value)
}
