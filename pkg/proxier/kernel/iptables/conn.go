package iptables

import (
	"context"
	"errors"
	"fmt"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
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

// Plan decides what to change in a table. It is called again with a fresh reading if the table has changed meanwhile.
// In iptables-nft, that is noticed only if the table was made anew, or if the kernel refuses the changes, as it does when
// they name a rule that has gone. A long list of changes may be split over several transactions, so the rules must be
// safe to run after any of its steps.
type Plan func(Table) []Change

// Conn reaches both back ends. The zero value is ready, and safe for concurrent use.
type Conn struct{ socket netfilter.Socket }

// Close releases the socket.
func (c *Conn) Close() { c.socket.Close() }

func (c *Conn) backend(id ID) backend {
	return [...]backend{NFT: nft{&c.socket}, Legacy: legacy{}}[id.Backend]
}

// Read returns the named chains with their rules.
func (c *Conn) Read(id ID, chains ...string) (Table, error) {
	table, err := c.backend(id).read(id, chains)
	return table, annotate("read", id, err)
}

// Uses lists all chains of a table, without their rules, of which kube-proxy leaves too many to read in a large
// cluster. For each chain it gives the number of its rules plus the number of jumps to it, so zero means that the
// chain can be deleted. It can miss chains if other programs add or delete some meanwhile.
func (c *Conn) Uses(id ID) (map[string]int, error) {
	uses, err := c.backend(id).uses(id)
	return uses, annotate("list", id, err)
}

// Edit reads the named chains, and makes the changes that plan returns. If there
// are none it writes nothing and takes no lock.
func (c *Conn) Edit(ctx context.Context, id ID, chains []string, plan Plan) (changed bool, err error) {
	err = netfilter.Repeat(maxAttempts, errConflict, func() error {
		wrote, err := c.backend(id).edit(ctx, id, chains, plan)
		changed = changed || wrote
		return err
	})
	return changed, annotate("edit", id, err)
}

// Try reports whether iptables-nft would take rules, which must not jump, in a table. It commits nothing.
func (c *Conn) Try(family model.Family, table string, rules []Rule) error {
	id := ID{NFT, family, table}
	return annotate("try", id, nft{&c.socket}.try(id, rules))
}

func annotate(verb string, id ID, err error) error {
	if err != nil {
		return fmt.Errorf("%s %s: %w", verb, id, err)
	}
	return nil
}
