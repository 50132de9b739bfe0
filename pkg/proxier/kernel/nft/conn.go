// Package nft writes the ruleset to the kernel over netlink, reads it back, and
// notices when something else changes it.
//
// google/nftables encodes the expressions and knows the data types. The messages
// around them are made here, because v0.3.0 acknowledges every one, cuts long
// element lists short, and cannot write what nft needs in order to load its own
// listing. Its main branch has mended the first two, and the direction of ct
// expressions (https://github.com/google/nftables, pull requests 336, 303 and 317).
package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Errors of Update that only a Load can cure. After any other error, Update has changed nothing.
var (
	// ErrOutOfSync means that the tables may not hold what was last written.
	ErrOutOfSync = errors.New("the kernel's rules are in doubt")
	// ErrTooLarge means that an update does not fit in a transaction, or in a set.
	ErrTooLarge = netfilter.ErrTooLarge
)

const (
	sendBuffer = 4 << 20
	// maxChunk keeps each hold of the kernel's lock to a few milliseconds, and
	// fits the default buffer, which is all that a rootless node may have.
	maxChunk = 128 << 10
)

// Conn writes the tables of the network namespace that it was opened in. Only one goroutine at a time may use it,
// except for the methods of its [Reader], which any may call.
type Conn struct {
	Reader
	writer    netfilter.Socket
	chunkSize int
	monitor   *Monitor // nil if there is none

	// serving is the table and generation that the last successful Load made, in all families. skeleton is that
	// Load's first part, which has the sets and chains.
	serving  rule.Table
	skeleton *rule.Delta
	stale    model.PerFamily[stale]
}

// Open changes nothing in the kernel.
func Open() (*Conn, error) {
	c := new(Conn)
	if err := errors.Join(c.socket.Open(), c.writer.Open()); err != nil {
		c.Close()
		return nil, err
	}
	c.chunkSize = min(maxChunk, c.writer.GrowSendBuffer(sendBuffer)/2)
	return c, nil
}

// Close leaves the rules in place.
func (c *Conn) Close() {
	c.socket.Close()
	c.writer.Close()
	if c.monitor != nil {
		c.monitor.socket.Close()
	}
}

// Generation returns the generation that the last successful Load made.
func (c *Conn) Generation() int { return c.serving.Generation }

// transaction returns a batch that is committed as a whole.
func (c *Conn) transaction(table rule.TableName) *batch {
	return &batch{socket: &c.writer, table: table}
}

// chunked returns a batch that commits whenever it has grown to chunkSize, and so is not atomic.
func (c *Conn) chunked(table rule.TableName) *batch {
	return &batch{socket: &c.writer, table: table, chunkSize: c.chunkSize}
}

// Update applies d as one transaction.
func (c *Conn) Update(d *rule.Delta) error {
	b := c.transaction(c.serving.Name)
	b.delta(c.serving.Generation, d)
	err := b.commit()
	switch {
	case errors.Is(err, unix.EEXIST), errors.Is(err, unix.ENOENT), errors.Is(err, unix.EBUSY):
		// d was computed against what we believe the tables hold, and they hold something else.
		return fmt.Errorf("%w: %w", ErrOutOfSync, err)
	case errors.Is(err, unix.ENFILE): // a set is full
		return fmt.Errorf("%w: %w", ErrTooLarge, err)
	}
	return err
}

// Try reports whether the kernel would accept d, and commits nothing. It tries d in a new, empty table, so d must
// create every object that it uses.
func (c *Conn) Try(d *rule.Delta) error {
	b := c.transaction("nftproxy-probe")
	for _, family := range model.FamiliesIn(familiesOf(d)) {
		b.addTable(family)
	}
	b.delta(1, d)
	if b.err != nil {
		return b.err
	}
	return b.describe(c.writer.Check(&b.Batch))
}

// Unsupported reports whether an error may mean that the kernel lacks a module.
func Unsupported(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT)
}

func familiesOf(d *rule.Delta) (families model.PerFamily[bool]) {
	for _, c := range d.PutChains {
		families[c.Family] = true
	}
	return families
}
