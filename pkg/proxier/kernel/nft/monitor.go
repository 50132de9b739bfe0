package nft

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// monitorBuffer holds the notices of a foreign commit of some 200,000 objects.
// It is a limit, and takes no memory until they come.
const monitorBuffer = 16 << 20

// Notice tells of commits by others.
type Notice struct {
	// Ours is set if they touched our tables, and Filter if they touched a
	// table of iptables that the firewall worker depends on.
	Ours, Filter bool
	// Lost is set if notices overflowed, so that anything may have happened.
	Lost bool
	// Process is the name of the writer, if the kernel gave one.
	Process string
}

// Monitor hears of every commit to nftables but those of its [Conn].
type Monitor struct{ file *os.File }

// Monitor starts listening, and may be called once, before any Load. Nothing
// that is committed after it returns is missed, except during a Load: that makes
// good any change to our tables, but the filter table needs another look.
func (c *Conn) Monitor() (*Monitor, error) {
	s, err := openSocket(1 << (unix.NFNLGRP_NFTABLES - 1))
	if err != nil {
		return nil, err
	}
	grow(s.fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, monitorBuffer)

	// The kernel drops the notices of our own commits, which carry our port id,
	// so even the largest load cannot overflow the socket. BPF reads big-endian.
	const portAt = 12
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: portAt},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: big.Uint32(word(c.writer.port)), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: ^uint32(0)},
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if err := unix.SetsockoptSockFprog(s.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, program); err != nil {
		return nil, errors.Join(fmt.Errorf("filter nftables notices: %w", err), s.close())
	}
	c.monitor = &Monitor{os.NewFile(uintptr(s.fd), "nftables monitor")}
	return c.monitor, nil
}

// Run reports the commits that matter until ctx ends, and closes the monitor.
func (m *Monitor) Run(ctx context.Context, report func(Notice)) error {
	defer m.file.Close()
	defer context.AfterFunc(ctx, func() { m.file.Close() })()
	var commit Notice
	buf := make([]byte, datagramSize)
	for {
		n, err := m.file.Read(buf)
		if err == nil {
			err = eachMessage(buf[:n], func(msg message) { commit.note(msg, report) })
		}
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.ENOBUFS) || errors.Is(err, errTruncated):
			report(Notice{Lost: true})
		case err != nil:
			return fmt.Errorf("read nftables notices: %w", err)
		}
	}
}

// note adds a message to the commit that it belongs to, which ends with a new
// generation of the ruleset.
func (n *Notice) note(m message, report func(Notice)) {
	if m.kind == messageType(unix.NFT_MSG_NEWGEN) {
		if n.Ours || n.Filter {
			n.Process = m.attributes().get(unix.NFTA_GEN_PROC_NAME).string()
			report(*n)
		}
		*n = Notice{}
	} else if _, ok := m.family(); ok {
		table := m.attributes().get(attrTable).string()
		n.Ours = n.Ours || table == rule.TableName
		n.Filter = n.Filter || table == "filter" || table == "nat" || table == "mangle"
	}
}
