package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// errDisturbed means that somebody else committed while the monitor was muted.
var errDisturbed = errors.New("another program committed during the load")

// mute unsubscribes the monitor while a batch writes elements. If anybody
// listens, the kernel builds a notice of each one, which doubles the cost of a
// load. The generation id then shows whether others committed meanwhile. A
// nil mute does nothing.
type mute struct {
	conn  *Conn
	batch *batch
	// others is the kernel's count, less the batch's own commits.
	others uint32
}

// mute starts one. From here on each commit of b must change something, or the
// kernel would not count it. The family must have a table.
func (c *Conn) mute(b *batch, family model.Family) (*mute, error) {
	if err := b.commit(); err != nil {
		return nil, err
	}
	count, err := c.socket.GenID()
	if err != nil {
		return nil, fmt.Errorf("count the commits to nftables: %w", err)
	}
	// A commit is counted before its notices are sent. This changes nothing, but
	// waits for the lock that such a commit holds.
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
