package nft

import (
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// KubeProxyServes reports whether the shared table's base chains lead to the rules of
// kube-proxy's nftables mode.
func (r *Reader) KubeProxyServes(family model.Family) (bool, error) {
	targets, err := r.jumpedTo(rule.SharedTable, family, "nat-prerouting")
	return slices.Contains(targets, "services"), err
}

// Withdraw removes our rules from a family, for kube-proxy to serve it. It deletes our tables. If kube-proxy's
// nftables mode already serves from the shared table, it deletes only our chains and sets from that one.
func (c *Conn) Withdraw(family model.Family) error {
	unshared, err := c.tablesBut(rule.SharedTable, family)
	return errors.Join(err, c.deleteTables(family, unshared...),
		netfilter.Repeat(dumpAttempts, unix.ERESTART, func() error { return c.withdraw(family) }))
}

func (c *Conn) withdraw(family model.Family) error {
	found, err := c.inventory(rule.SharedTable, family)
	if err != nil || !found.exists {
		return err
	}
	// kube-proxy may write its first rules between the check below and the deletion of the table. With GenID set,
	// the kernel then refuses the deletion with ERESTART, and Withdraw looks again.
	b := c.transaction(rule.SharedTable)
	b.GenID, err = c.writer.GenID()
	if err != nil {
		return err
	}
	shared, err := c.KubeProxyServes(family)
	if err != nil {
		return err
	}
	if shared {
		return c.remove(b.table, family, found.only(func(name string) bool {
			_, generation := rule.GenerationOf(name)
			// Our dynamic sets have no generation. kube-proxy's differ from them by a slash in the name.
			ourDynamicSet := found.sets[name].flags&unix.NFT_SET_TIMEOUT != 0 && !strings.Contains(name, "/")
			return generation != 0 || ourDynamicSet
		}))
	}
	b.deleteTable(family, b.table)
	return b.commit()
}
