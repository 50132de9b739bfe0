package iptables

import (
	"context"
	"errors"
	"fmt"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
)

// maxAttempts bounds how often a step is repeated because of other writers.
const maxAttempts = 100

// errConflict means that another program changed the table since it was read.
var errConflict = errors.New("other programs keep changing it")

// backend is what the two implementations have in common. A table that does not
// exist reads as empty, and reading does not create it.
type backend interface {
	read(id ID, chains []string) (Table, error)
	uses(id ID) (map[string]int, error)
	edit(ctx context.Context, id ID, chains []string, plan Plan) (changed bool, err error)
}

// Plan decides what to change in a table. It is called again if another program
// gets in the way. A long list of changes may go in as several
// transactions, so every prefix of it must be safe.
type Plan func(Table) []Change

// Conn reaches both back ends. It is safe for concurrent use.
type Conn struct {
	socket   *netfilter.Socket
	backends [len(Backends)]backend
}

// Open changes nothing in the kernel.
func Open() (*Conn, error) {
	socket, err := netfilter.Open()
	if err != nil {
		return nil, err
	}
	return &Conn{socket, [...]backend{NFT: nft{socket}, Legacy: legacy{}}}, nil
}

// Close releases the socket.
func (c *Conn) Close() error { return c.socket.Close() }

// Read returns the named chains with their rules.
func (c *Conn) Read(id ID, chains ...string) (Table, error) {
	table, err := c.backends[id.Backend].read(id, chains)
	return table, annotate("read", id, err)
}

// Uses lists all chains of a table without their rules, which a large cluster
// has too many of to read. A chain's number is its rules plus the references to
// it, so zero means that it can be deleted. Chains that others add or delete
// meanwhile can make it miss some.
func (c *Conn) Uses(id ID) (map[string]int, error) {
	uses, err := c.backends[id.Backend].uses(id)
	return uses, annotate("list", id, err)
}

// Edit reads the named chains, and makes the changes that plan returns. If there
// are none it writes nothing and takes no lock.
func (c *Conn) Edit(ctx context.Context, id ID, chains []string, plan Plan) (changed bool, err error) {
	for range maxAttempts {
		var wrote bool
		wrote, err = c.backends[id.Backend].edit(ctx, id, chains, plan)
		changed = changed || wrote
		if !errors.Is(err, errConflict) {
			break
		}
	}
	return changed, annotate("edit", id, err)
}

func annotate(verb string, id ID, err error) error {
	if err != nil {
		return fmt.Errorf("%s %s: %w", verb, id, err)
	}
	return nil
}
