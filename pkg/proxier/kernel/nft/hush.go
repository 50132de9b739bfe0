package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// errDisturbed means that somebody else committed while the monitor was deaf.
var errDisturbed = errors.New("another program committed during the load")

// hush keeps the monitor deaf while a batch writes elements. For any listener
// the kernel builds a notice of each one, which doubles the cost of a load. Its
// count of commits shows whether there was anything else to hear. A nil hush
// does nothing.
type hush struct {
	batch *batch
	// others is the kernel's count, less the batch's own commits.
	others uint32
}

// hush starts a hush. From here on each commit of b must change something, or
// the kernel would not count it. The family must have a table.
func (b *batch) hush(family model.Family) (*hush, error) {
	if err := b.commit(); err != nil {
		return nil, err
	}
	count, err := b.conn.commitCount()
	if err != nil {
		return nil, err
	}
	// A commit is counted before its notices are sent. This changes nothing, but
	// waits for the lock that such a commit holds.
	barrier := b.conn.transaction()
	barrier.add(subject{kind: unix.NFT_MSG_NEWTABLE, family: family, name: rule.TableName}, unix.NLM_F_CREATE, nil)
	if err := barrier.commit(); err != nil {
		return nil, err
	}
	return &hush{b, count - b.commits}, b.conn.monitor.subscribe(unix.NETLINK_DROP_MEMBERSHIP)
}

// check returns errDisturbed if the monitor has missed a commit.
func (h *hush) check() error {
	if h == nil {
		return nil
	}
	count, err := h.batch.conn.commitCount()
	if err == nil && count-h.batch.commits != h.others {
		return errDisturbed
	}
	return err
}

// end makes the monitor listen again, and then checks.
func (h *hush) end() error {
	if h == nil {
		return nil
	}
	return errors.Join(h.batch.conn.monitor.subscribe(unix.NETLINK_ADD_MEMBERSHIP), h.check())
}

// subscribe joins or leaves the group of notices, unless the monitor has ended.
func (m *Monitor) subscribe(option int) error {
	raw, err := m.file.SyscallConn()
	if err == nil {
		_ = raw.Control(func(fd uintptr) { // fails only once the file is closed
			err = unix.SetsockoptInt(int(fd), unix.SOL_NETLINK, option, unix.NFNLGRP_NFTABLES)
		})
	}
	if err != nil {
		return fmt.Errorf("pause or resume nftables notices: %w", err)
	}
	return nil
}

// commitCount reads the ruleset's generation id, which a commit to any table raises.
func (r *Reader) commitCount() (count uint32, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var e encoder
	e.end(e.begin(messageType(unix.NFT_MSG_GETGEN), 0, r.socket.reserve(1), unix.AF_UNSPEC, 0))
	failure := errTruncated
	err = r.socket.exchange(e.buf, func(m message) {
		if m.kind == unix.NLMSG_ERROR {
			failure = m.errno()
		} else {
			count, failure = uint32(m.attributes().get(unix.NFTA_GEN_ID).number()), nil
		}
	})
	if err = errors.Join(err, failure); err != nil {
		return 0, fmt.Errorf("read the ruleset's generation: %w", err)
	}
	return count, nil
}
