package nft

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// grace is the wait before old chains are emptied. A packet that entered them just before the switch may still be
// in them.
const grace = 20 * time.Millisecond

// allTables lists the tables that any mode has used. An older nftproxy (format 2 in docs/architecture.md) left a copy
// of its rules in the last.
var allTables = []rule.TableName{rule.SharedTable, rule.OwnTable, "nftproxy-standby"}

// stale is what the last load has put out of use in one family.
type stale struct {
	// inventory is what the loaded table held before the load.
	inventory
	// unlisted is set if that table may hold stale objects that inventory lacks, so that it must be listed again.
	unlisted bool
	// tables are the tables of other modes and versions. They go on serving until Retire, which sets retired.
	tables  []rule.TableName
	retired bool
}

// tablesBut lists those of allTables that exist, but for one.
func (r *Reader) tablesBut(own rule.TableName, family model.Family) (tables []rule.TableName, err error) {
	for _, name := range allTables {
		found, err := r.table(name, family)
		if netfilter.IgnoreInterruption(err) != nil {
			return nil, err
		}
		if found.exists && name != own {
			tables = append(tables, name)
		}
	}
	return tables, nil
}

// Retire makes a family's tables of other modes and versions dormant, so that packets no longer meet them. Call it
// once packets reach the rules of the last Load. It reports whether there were any.
func (c *Conn) Retire(family model.Family) (bool, error) {
	s := &c.stale[family]
	if s.retired || len(s.tables) == 0 {
		return false, nil
	}
	b := c.transaction(c.serving.Name)
	for _, table := range s.tables {
		b.putTable(family, table, unix.NFT_TABLE_F_DORMANT)
	}
	err := b.commit()
	s.retired = err == nil
	return s.retired, err
}

// Replaced lists the frontends of the rules that the last Load replaced. Call it before DeleteStale. Those of an
// earlier nftproxy are in the set frontends, of any generation. Those of kube-proxy are in sets without a
// generation whose key is an address, a protocol and a port or, for NodePorts, a protocol and a port.
func (c *Conn) Replaced(frontends *rule.Set) (list []model.Frontend, failures error) {
	for _, family := range model.Families {
		addressKey, _ := concatenate(frontends.Key, family)
		nodePortKey, _ := concatenate(frontends.Key[1:], family)
		read := func(table rule.TableName, found inventory) {
			for set, s := range found.sets {
				name, generation := rule.GenerationOf(set)
				ours := name == frontends.Name
				anotherProxys := generation == 0 && (s.keyType == addressKey || s.keyType == nodePortKey)
				if !ours && !anotherProxys {
					continue
				}
				failures = errors.Join(failures, c.eachElement(table, family, set, func(key, _ netfilter.Attributes) {
					if f, ok := frontendOf(key, family); ok {
						list = append(list, f)
					}
				}))
			}
		}
		read(c.serving.Name, c.stale[family].inventory)
		for _, table := range c.stale[family].tables {
			found, err := c.sets(table, family)
			failures = errors.Join(failures, err)
			read(table, found)
		}
	}
	return list, failures
}

// DeleteStale deletes what loads have put out of use: other generations, objects that are not
// ours, and retired tables. After an error it should be called again; with nothing to do it
// costs nothing.
func (c *Conn) DeleteStale() (failures error) {
	if c.Generation() == 0 {
		return nil
	}
	for _, family := range model.FamiliesIn(familiesOf(c.skeleton)) {
		s := &c.stale[family]
		failures = errors.Join(failures, c.deleteUnused(family, s))
		if s.retired && len(s.tables) > 0 {
			err := c.deleteTables(family, s.tables...)
			if err == nil {
				s.tables = nil
			}
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

// deleteUnused deletes the stale objects of the loaded table, by the names that the load found. It lists the table
// again, which is slow beside a large ruleset, only if those names may be incomplete or their deletion fails.
func (c *Conn) deleteUnused(family model.Family, s *stale) error {
	unused := func(name string) bool {
		_, generation := rule.GenerationOf(name)
		return generation != c.Generation() && !slices.ContainsFunc(c.skeleton.AddSets, func(set rule.Change[*rule.Set]) bool {
			return set.Object.Dynamic && set.Object.Name == name
		})
	}
	if known := s.only(unused); !known.empty() {
		time.Sleep(grace)
		if err := c.remove(c.serving.Name, family, known); err != nil {
			s.unlisted = true
		}
	}
	s.inventory = inventory{}
	if !s.unlisted {
		return nil
	}
	found, err := c.inventory(c.serving.Name, family)
	err = errors.Join(err, c.remove(c.serving.Name, family, found.only(unused)))
	s.unlisted = err != nil
	return err
}

// remove deletes chains and sets. The kernel refuses to delete an object that is in use, so the rules go first,
// then the sets, whose elements may jump to chains, and then the chains.
func (c *Conn) remove(table rule.TableName, family model.Family, unused inventory) error {
	b := c.chunked(table)
	for name := range unused.chains {
		b.delete(unix.NFT_MSG_DELRULE, family, name)
	}
	for name, s := range unused.sets {
		// Older kernels release a deleted map's chains only later: https://git.kernel.org/torvalds/c/628bd3e49cba
		if s.dataType == unix.NFT_DATA_VERDICT {
			b.delete(unix.NFT_MSG_DELSETELEM, family, name)
		}
		b.delete(unix.NFT_MSG_DELSET, family, name)
	}
	if err := b.commit(); err != nil {
		return err
	}
	for name := range unused.chains {
		b.delete(unix.NFT_MSG_DELCHAIN, family, name)
	}
	return b.commit()
}

// deleteTables deletes those of the tables that exist.
func (c *Conn) deleteTables(family model.Family, tables ...rule.TableName) error {
	b := c.transaction("")
	for _, table := range tables {
		found, err := c.table(table, family)
		if err != nil {
			return err
		}
		if found.exists {
			b.deleteTable(family, table)
		}
	}
	return b.commit()
}

// DeleteOwnTable deletes the table of iptables and ipvs modes, if it exists.
func (c *Conn) DeleteOwnTable(family model.Family) error {
	return c.deleteTables(family, rule.OwnTable)
}

// Cleanup deletes the tables of all modes.
func (c *Conn) Cleanup() error {
	return errors.Join(c.deleteTables(model.IPv4, allTables...), c.deleteTables(model.IPv6, allTables...))
}
