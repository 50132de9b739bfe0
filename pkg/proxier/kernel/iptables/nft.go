package iptables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// maxBatchBytes fits the default send buffer, which a rootless node cannot
	// raise, and holds the kernel's lock only briefly.
	maxBatchBytes = 32 << 10

	attrTableHandle = 4 // NFTA_TABLE_HANDLE
)

// nft is the back end of iptables-nft.
type nft struct{ socket *netfilter.Socket }

// nftTable is a table as it was read, with the handles by which it is edited.
type nftTable struct {
	Table
	handle  uint64
	handles map[string][]uint64 // of each chain's rules
}

func (id ID) nftables() netfilter.Table { return netfilter.TableOf(id.Family, id.Name) }

// list accepts an interrupted dump. A commit to any nftables table interrupts one, so on a busy node it might never
// succeed otherwise. If the commit was to this very chain, the list may miss or repeat a rule.
func (n nft) list(id ID, operation int, chain string, visit func(netfilter.Attributes)) error {
	return netfilter.IgnoreInterruption(n.socket.List(id.nftables(), operation, chain, visit))
}

// tableHandle returns zero if there is no such table.
func (n nft) tableHandle(id ID) (handle uint64, err error) {
	err = n.socket.Get(id.nftables(), unix.NFT_MSG_GETTABLE, "", nil, func(a netfilter.Attributes) {
		handle = a.Get(attrTableHandle).Number()
	})
	return handle, err
}

func (n nft) read(id ID, chains []string) (Table, error) {
	t, err := n.readHandles(id, chains)
	return t.Table, err
}

func (n nft) readHandles(id ID, chains []string) (nftTable, error) {
	handle, err := n.tableHandle(id)
	if err != nil || handle == 0 {
		return nftTable{}, err
	}
	t := nftTable{Table{true, map[string]Chain{}}, handle, map[string][]uint64{}}
	for _, name := range chains {
		if err := n.readChain(id, name, t); err != nil {
			return nftTable{}, err
		}
	}
	return t, nil
}

func (n nft) readChain(id ID, name string, into nftTable) error {
	var c Chain
	exists := false
	err := n.socket.Get(id.nftables(), unix.NFT_MSG_GETCHAIN, name, nil, func(a netfilter.Attributes) {
		exists = true
		c.DropPolicy = netfilter.DropPolicy(a)
		c.References = int(a.Get(unix.NFTA_CHAIN_USE).Number())
	})
	if err != nil || !exists {
		return err
	}
	var handles []uint64
	err = n.list(id, unix.NFT_MSG_GETRULE, name, func(a netfilter.Attributes) {
		c.Rules = append(c.Rules, decodeRule(id.Family, a))
		c.Packets = append(c.Packets, packetsOf(a))
		handles = append(handles, a.Get(unix.NFTA_RULE_HANDLE).Number())
	})
	c.References -= len(c.Rules) // the kernel counts both as uses
	into.Chains[name], into.handles[name] = c, handles
	return err
}

func (n nft) uses(id ID) (map[string]int, error) {
	handle, err := n.tableHandle(id)
	if err != nil || handle == 0 {
		return nil, err
	}
	uses := map[string]int{}
	err = n.list(id, unix.NFT_MSG_GETCHAIN, "", func(a netfilter.Attributes) {
		uses[a.Get(unix.NFTA_CHAIN_NAME).String()] = int(a.Get(unix.NFTA_CHAIN_USE).Number())
	})
	return uses, err
}

func packetsOf(rule netfilter.Attributes) uint64 {
	for name, data := range netfilter.Expressions(rule) {
		if name == "counter" {
			return data.Get(unix.NFTA_COUNTER_PACKETS).Number()
		}
	}
	return 0
}

func (n nft) edit(ctx context.Context, id ID, chains []string, plan Plan) (changed bool, err error) {
	t, err := n.readHandles(id, chains)
	if err != nil {
		return false, err
	}
	changes := plan(t.Table)
	for len(changes) > 0 {
		if err := ctx.Err(); err != nil {
			return changed, err
		}
		count, err := n.commitSome(id, t, changes)
		if err != nil && n.changedSince(id, chains, t) {
			return changed, errConflict
		}
		if err != nil {
			return changed, err
		}
		changed = true
		changes = changes[count:]
	}
	return changed, nil
}

// changedSince reports whether the chains have gained or lost a rule, or a jump to them, since t was read. The
// kernel gives the same error for a rule that another program has just deleted as for a missing module, and only
// this tells the two apart.
func (n nft) changedSince(id ID, chains []string, t nftTable) bool {
	now, err := n.readHandles(id, chains)
	if err != nil {
		return false
	}
	sameReferences := func(a, b Chain) bool { return a.References == b.References }
	return !maps.EqualFunc(t.handles, now.handles, slices.Equal) || !maps.EqualFunc(t.Chains, now.Chains, sameReferences)
}

// commitSome commits as many changes as fit in one transaction, and returns their number.
//
// The changes name rules by their handles. iptables-restore deletes a table and makes it anew, after which the
// same handle can be another program's rule. So commitSome checks that the table's own handle is still the one
// that was read. It also sets GenID, so that the kernel refuses the transaction if anybody commits after that
// check.
func (n nft) commitSome(id ID, t nftTable, changes []Change) (count int, err error) {
	for range maxAttempts {
		var b netfilter.Batch
		b.GenID, err = n.socket.GenID()
		if err != nil {
			return 0, err
		}
		handle, err := n.tableHandle(id)
		if err != nil {
			return 0, err
		}
		if t.Exists && handle != t.handle {
			break
		}
		if handle == 0 {
			b.Add(id.nftables(), unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, "", nil)
		}
		for count = 0; count < len(changes) && len(b.Buf) < maxBatchBytes; count++ {
			t.encode(&b, id, changes[count])
		}
		err = n.socket.Commit(&b)
		switch {
		case errors.Is(err, unix.ERESTART):
		case errors.Is(err, unix.EEXIST):
			return 0, errConflict
		case errors.Is(err, unix.ENOENT) && slices.ContainsFunc(changes[:count], Change.addsRule):
			return 0, fmt.Errorf("%w: the kernel may lack one of the modules nft_compat %s", err, Modules[id.Family])
		default:
			return count, err
		}
	}
	return 0, errConflict
}

// Modules names the kernel modules that our rules use in either back end.
var Modules = model.PerFamily[string]{commonModules + " ipt_REJECT", commonModules + " ip6t_REJECT"}

const commonModules = "xt_comment xt_connmark xt_conntrack xt_mark xt_MASQUERADE xt_tcpudp"

// builtinHook returns the hook that iptables-nft gives a built-in chain of table filter or nat.
func builtinHook(table string, point uint32) netfilter.Hook {
	hook := netfilter.Hook{Type: table, Point: point}
	if table == NAT {
		hook.Priority = [...]int32{-100, 100, 0, -100, 100}[point]
	}
	return hook
}

// try is [Conn.Try].
func (n nft) try(id ID, rules []Rule) error {
	const chain = "nftproxy-probe"
	var b netfilter.Batch
	b.Add(id.nftables(), unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, "", nil)
	nftTable{}.encode(&b, id, AddChain(chain))
	for _, r := range rules {
		nftTable{}.encode(&b, id, InsertRule(chain, 0, r))
	}
	return n.socket.Check(&b)
}

func (c Change) addsRule() bool { return c.op == insertRule }

func (t nftTable) encode(b *netfilter.Batch, id ID, c Change) {
	table, handles := id.nftables(), t.handles[c.chain]
	switch c.op {
	case addChain:
		b.Add(table, unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE|unix.NLM_F_EXCL, c.chain, func() {
			if point := slices.Index(Builtins[:], c.chain); point >= 0 {
				b.Hook(builtinHook(id.Name, uint32(point)))
			}
		})
	case deleteChain:
		b.Add(table, unix.NFT_MSG_DELCHAIN, unix.NLM_F_NONREC, c.chain, nil)
	case flushChain:
		b.Add(table, unix.NFT_MSG_DELRULE, 0, c.chain, nil)
	case deleteRule:
		b.Add(table, unix.NFT_MSG_DELRULE, 0, c.chain, func() { b.Uint64(unix.NFTA_RULE_HANDLE, handles[c.index]) })
	case insertRule:
		flags := uint16(unix.NLM_F_CREATE)
		if c.index == len(handles) {
			flags |= unix.NLM_F_APPEND
		}
		b.Add(table, unix.NFT_MSG_NEWRULE, flags, c.chain, func() {
			if c.index < len(handles) {
				b.Uint64(unix.NFTA_RULE_POSITION, handles[c.index])
			}
			encodeRule(b, id.Family, c.rule)
		})
	}
}
