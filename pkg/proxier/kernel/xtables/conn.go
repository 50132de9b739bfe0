package xtables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

const (
	// maxBatch messages fit the default send buffer, which a rootless node
	// cannot raise, and hold the kernel's lock only briefly.
	maxBatch = 400
	// maxAttempts bounds how often an edit is planned again because someone
	// else committed first.
	maxAttempts = 100
	// dumpBuffer is the most that the kernel puts in one part of a dump. It
	// walks its lists from the start for each part, so small parts are slow.
	dumpBuffer = 32 << 10
	// anyGeneration commits whatever has happened since the ruleset was read.
	anyGeneration = 0

	replyTimeout = time.Minute
)

var netfilterFamily = model.PerFamily[uint8]{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}

// table is one of iptables-nft's tables, and a socket to reach it. The table
// need not exist: it then reads as empty.
type table struct {
	conn   *netlink.Conn
	family model.Family
	name   string
}

// eachTable calls f for the named tables of both families. A failure ends the
// work on that family, and its socket, which may hold unread replies.
func eachTable(names []string, f func(table) error) error {
	visit := func(family model.Family) error {
		conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: dumpBuffer})
		if err != nil {
			return fmt.Errorf("open a netfilter socket: %w", err)
		}
		defer conn.Close()
		for _, name := range names {
			if err := f(table{conn, family, name}); err != nil {
				return fmt.Errorf("iptables table %s (%s): %w", name, family, err)
			}
		}
		return nil
	}
	return errors.Join(visit(model.IPv4), visit(model.IPv6))
}

// message builds a request. Attributes are made of our own short names and
// numbers, so encoding them cannot fail.
func (t table) message(kind uint16, flags netlink.HeaderFlags, attrs ...netlink.Attribute) netlink.Message {
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind), Flags: netlink.Request | flags},
		Data:   append([]byte{netfilterFamily[t.family], unix.NFNETLINK_V0, 0, 0}, must(netlink.MarshalAttributes(attrs))...),
	}
}

func (t table) chainMessage(kind uint16, flags netlink.HeaderFlags, name string) netlink.Message {
	return t.message(kind, flags, text(unix.NFTA_CHAIN_TABLE, t.name), text(unix.NFTA_CHAIN_NAME, name))
}

func (t table) ruleMessage(kind uint16, flags netlink.HeaderFlags, chain string, attrs ...netlink.Attribute) netlink.Message {
	return t.message(kind, flags, append(attrs, text(unix.NFTA_RULE_TABLE, t.name), text(unix.NFTA_RULE_CHAIN, chain))...)
}

func (t table) addChain(name string) netlink.Message {
	return t.chainMessage(unix.NFT_MSG_NEWCHAIN, netlink.Create, name)
}

func (t table) deleteChain(name string) netlink.Message {
	return t.chainMessage(unix.NFT_MSG_DELCHAIN, 0, name)
}

func (t table) flushChain(name string) netlink.Message {
	return t.ruleMessage(unix.NFT_MSG_DELRULE, 0, name)
}

func (t table) deleteRule(chain string, r rule) netlink.Message {
	handle := netlink.Attribute{Type: unix.NFTA_RULE_HANDLE, Data: binary.BigEndian.AppendUint64(nil, r.handle)}
	return t.ruleMessage(unix.NFT_MSG_DELRULE, 0, chain, handle)
}

// query sends a request and decodes each reply. A missing object gives none.
func query[T any](t table, request netlink.Message, decode func([]byte) (T, error)) ([]T, error) {
	if err := t.conn.SetDeadline(time.Now().Add(replyTimeout)); err != nil {
		return nil, err
	}
	if _, err := t.conn.Send(request); err != nil {
		return nil, err
	}
	var all []T
	for reply, err := range t.conn.ReceiveIter() {
		if errors.Is(err, unix.ENOENT) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		one, err := decode(reply.Data)
		if err != nil {
			return nil, fmt.Errorf("decode the kernel's reply: %w", err)
		}
		all = append(all, one)
	}
	return all, nil
}

// chain reads one chain and its rules. A missing chain is the zero value.
func (t table) chain(name string) (chain, error) {
	found, err := query(t, t.chainMessage(unix.NFT_MSG_GETCHAIN, 0, name), decodeChain)
	if len(found) == 0 {
		return chain{}, err
	}
	c := found[0]
	c.rules, err = query(t, t.ruleMessage(unix.NFT_MSG_GETRULE, netlink.Dump, name), decodeRule)
	return c, err
}

// chainHeaders lists the table's chains, without their rules. A commit by
// someone else during the dump can make it miss some.
func (t table) chainHeaders() (map[string]chain, error) {
	all, err := query(t, t.message(unix.NFT_MSG_GETCHAIN, netlink.Dump), decodeChain)
	chains := make(map[string]chain)
	for _, c := range all {
		if c.table == t.name {
			chains[c.name] = c
		}
	}
	return chains, err
}

// edit commits the changes that plan returns, provided nobody else has
// committed since plan began to read; otherwise it plans again. Rules are
// deleted by handle, and after an iptables-restore the same handle can be
// someone else's rule. A long plan goes in parts, so each prefix must be safe.
func (t table) edit(plan func() ([]netlink.Message, error)) (changed bool, err error) {
	for attempt := 0; attempt < maxAttempts; {
		generation, err := query(t, t.message(unix.NFT_MSG_GETGEN, 0), decodeGeneration)
		if len(generation) == 0 {
			return changed, fmt.Errorf("read the ruleset's generation: %w", err)
		}
		changes, err := plan()
		if err != nil || len(changes) == 0 {
			return changed, err
		}
		switch err := t.commit(generation[0], changes[:min(len(changes), maxBatch)]); {
		case errors.Is(err, unix.ERESTART):
			attempt++
		case err != nil:
			return changed, err
		case len(changes) <= maxBatch:
			return true, nil
		default:
			changed = true
		}
	}
	return changed, errors.New("other programs keep changing the ruleset")
}

// commit applies changes as one transaction.
func (t table) commit(generation uint32, changes []netlink.Message) error {
	guard := netlink.Attribute{Type: unix.NFNL_BATCH_GENID, Data: binary.BigEndian.AppendUint32(nil, generation)}
	batch := slices.Concat([]netlink.Message{boundary(unix.NFNL_MSG_BATCH_BEGIN, guard)}, changes,
		[]netlink.Message{boundary(unix.NFNL_MSG_BATCH_END)})
	// Refusals come first and are always sent, so one acknowledgement will do.
	batch[len(changes)].Header.Flags |= netlink.Acknowledge

	err := t.conn.SetDeadline(time.Now().Add(replyTimeout))
	if err == nil {
		_, err = t.conn.SendMessages(batch)
	}
	if err == nil {
		_, err = t.conn.Receive()
	}
	if err != nil {
		return fmt.Errorf("commit %d changes: %w", len(changes), err)
	}
	return nil
}

func boundary(kind netlink.HeaderType, attrs ...netlink.Attribute) netlink.Message {
	return netlink.Message{
		Header: netlink.Header{Type: kind, Flags: netlink.Request},
		Data:   append([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}, must(netlink.MarshalAttributes(attrs))...),
	}
}

func text(kind uint16, s string) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: append([]byte(s), 0)}
}

func must(encoded []byte, err error) []byte {
	if err != nil {
		panic(fmt.Sprintf("xtables: encode a request: %v", err))
	}
	return encoded
}
