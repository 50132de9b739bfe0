package netfilter

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Join opens the socket, and subscribes it to one of the NFNLGRP_ groups. Make no requests on it afterwards, since
// a request would read and discard the notifications. Call it before Leave, GrowReceiveBuffer, Ignore or Listen,
// which need an open socket.
func (s *Socket) Join(group uint32) error {
	if err := s.Open(); err != nil {
		return err
	}
	return s.conn.JoinGroup(group)
}

// Leave undoes Join.
func (s *Socket) Leave(group uint32) error { return s.conn.LeaveGroup(group) }

// GrowReceiveBuffer raises the limit on unread messages as far as it may.
func (s *Socket) GrowReceiveBuffer(size int) { _ = s.conn.SetReadBuffer(size) }

// Ignore has the kernel drop the notifications that writer's commits cause.
func (s *Socket) Ignore(writer *Socket) error {
	program, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: portOffset, Size: 4},
		// BPF reads big-endian.
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: big.Uint32(native.AppendUint32(nil, writer.conn.PID())), SkipFalse: 1},
		bpf.RetConstant{Val: 0},
		bpf.RetConstant{Val: ^uint32(0)},
	})
	if err != nil {
		return err
	}
	return s.conn.SetBPF(program)
}

// Listen passes messages to visit until ctx ends. It calls lost if the kernel has dropped some, as when the buffer
// was full.
func (s *Socket) Listen(ctx context.Context, visit func(Message), lost func()) error {
	defer context.AfterFunc(ctx, func() { _ = s.conn.SetReadDeadline(time.Now()) })()
	buf := make([]byte, datagramSize)
	for {
		var n int
		var err error
		ended := s.raw.Read(func(fd uintptr) bool {
			n, err = unix.Read(int(fd), buf)
			return !errors.Is(err, unix.EAGAIN)
		})
		if ended == nil && err == nil {
			err = Split(buf[:n], visit)
		}
		switch {
		case ctx.Err() != nil:
			return nil
		case ended != nil:
			return fmt.Errorf("listen to netfilter: %w", ended)
		case errors.Is(err, unix.ENOBUFS) || errors.Is(err, errTruncated):
			lost()
		case err != nil:
			return fmt.Errorf("listen to netfilter: %w", err)
		}
	}
}

// From linux/netfilter/nfnetlink_log.h.
const (
	logConfig = unix.NFNL_SUBSYS_ULOG<<8 | 1

	logAttrCommand, logAttrMode, logAttrQueueThreshold = 1, 2, 5

	logBind, logCopyPacket = 1, 2

	packetAttrMark, packetAttrPayload = 2, 9
)

// BindLog makes the socket the one listener of an NFLOG group, until it is
// closed. Each packet arrives at once, cut to snapLen bytes. The error is EPERM
// if the group has a listener already.
func (s *Socket) BindLog(group uint16, snapLen uint32) error {
	return s.Do(Header{Type: logConfig, Flags: unix.NLM_F_ACK, Resource: group}, func(e *Encoder) {
		e.Bytes(logAttrCommand, []byte{logBind})
		e.Bytes(logAttrMode, append(big.AppendUint32(nil, snapLen), logCopyPacket, 0))
		e.Uint32(logAttrQueueThreshold, 1)
	}, nil)
}

// Logged returns what an NFLOG message holds. The packet starts at its IP header.
func (m Message) Logged() (group uint16, mark uint32, packet []byte) {
	if len(m.payload) >= 4 {
		group = big.Uint16(m.payload[2:])
	}
	return group, uint32(m.Attributes().Get(packetAttrMark).Number()), m.Attributes().Get(packetAttrPayload)
}
