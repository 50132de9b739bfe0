package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// errDisturbed means that somebody else committed while the monitor was muted.
var errDisturbed = errors.New("another program committed during the load")

// mute unsubscribes the monitor while a load writes elements. As long as any socket is subscribed, the kernel
// builds a notification for each element, which doubles the cost of a load.
//
// Other programs' commits are detected by counting instead. The kernel's generation id rises by one for each
// commit, so if it has risen by more than the batch's own commits, somebody else has written. A nil mute does
// nothing.
type mute struct {
	conn  *Conn
	batch *batch
	// others is the generation id minus the batch's own commits. It stays the same unless another program commits.
	others uint32
}

// mute commits what b holds, and unsubscribes the monitor. From here on each commit of b must change something, or
// the kernel would not count it. b's table must exist in family.
func (c *Conn) mute(b *batch, family model.Family) (*mute, error) {
	if err := b.commit(); err != nil {
		return nil, err
	}
	count, err := c.socket.GenID()
	if err != nil {
		return nil, fmt.Errorf("count the commits to nftables: %w", err)
	}
	// The kernel raises the id before it sends a commit's notifications: see nf_tables_commit in
	// https://github.com/torvalds/linux/blob/master/net/netfilter/nf_tables_api.c. So count may include a commit that
	// the monitor has yet to hear of. This transaction changes nothing, but it waits for the lock that such a commit
	// holds.
	barrier := c.transaction(b.table)
	barrier.addTable(family)
	if err := barrier.commit(); err != nil {
		return nil, err
	}
	return &mute{c, b, count - b.commits}, c.monitor.socket.Leave(unix.NFNLGRP_NFTABLES)
}

// check returns errDisturbed if the monitor has missed a commit.
func (m *mute) check() error {
	if m == nil {
		return nil
	}
	count, err := m.conn.socket.GenID()
	if err == nil && count-m.batch.commits != m.others {
		return errDisturbed
	}
	return err
}

// end subscribes the monitor again, and then checks.
func (m *mute) end() error {
	if m == nil {
		return nil
	}
	return errors.Join(m.conn.monitor.socket.Join(unix.NFNLGRP_NFTABLES), m.check())
}
