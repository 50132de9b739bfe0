package nft

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// monitorBuffer holds the notices of a foreign commit of some 200,000 objects.
// It is a limit, and takes no memory until they come.
const monitorBuffer = 16 << 20

// Notice tells of commits by others.
type Notice struct {
	// OurTable is set if they touched one of ours, and IPTables if they touched a table
	// of iptables that has rules of ours or of kubelet's.
	OurTable, IPTables bool
	// Lost is set if notices overflowed, so that anything may have happened.
	Lost bool
	// Process is the name of the writer, if the kernel gave one.
	Process string
}

// Monitor hears of every commit to nftables but those of its [Conn].
type Monitor struct{ socket netfilter.Socket }

// Monitor starts listening for other programs' commits. Call it at most once, before any Load. It hears every
// later commit, except while a Load has muted it. Load itself repairs our tables in that case, but the caller must
// check the chains in iptables after each Load.
func (c *Conn) Monitor() (*Monitor, error) {
	c.monitor = new(Monitor)
	socket := &c.monitor.socket
	if err := socket.Join(unix.NFNLGRP_NFTABLES); err != nil {
		return nil, fmt.Errorf("subscribe to nftables notices: %w", err)
	}
	socket.GrowReceiveBuffer(monitorBuffer)
	// With our own commits ignored, even the largest cannot overflow the socket.
	return c.monitor, socket.Ignore(&c.writer)
}

// Run reports the commits that matter until ctx ends. [Conn.Close] closes the monitor.
func (m *Monitor) Run(ctx context.Context, report func(Notice)) error {
	var commit Notice
	return m.socket.Listen(ctx, func(msg netfilter.Message) { commit.note(msg, report) }, func() { report(Notice{Lost: true}) })
}

// note adds a message to n, which describes the commit being received. The kernel ends each commit with an
// NFT_MSG_NEWGEN message. note then reports n, if it matters, and resets it.
func (n *Notice) note(m netfilter.Message, report func(Notice)) {
	if m.Type == netfilter.NFTables(unix.NFT_MSG_NEWGEN) {
		if n.OurTable || n.IPTables {
			n.Process = m.Attributes().Get(unix.NFTA_GEN_PROC_NAME).String()
			report(*n)
		}
		*n = Notice{}
	} else if _, ok := m.Family(); ok {
		table := m.Attributes().Get(netfilter.AttrTable).String()
		n.OurTable = n.OurTable || rule.TableName(table).Ours()
		n.IPTables = n.IPTables || table == "filter" || table == "nat" || table == "mangle"
	}
}
