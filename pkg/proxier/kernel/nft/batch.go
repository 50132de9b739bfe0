package nft

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// perMessage is the most elements in one message. They share one netlink attribute, which can hold 64 KiB.
const perMessage = 128

// batch is a list of changes to one table, in either family. After an error it
// takes no more, and commit returns that error.
type batch struct {
	netfilter.Batch
	socket *netfilter.Socket
	table  rule.TableName
	// chunkSize, if positive, is the size at which the batch commits what it has.
	// With zero it is one transaction.
	chunkSize int

	subjects []subject // one for each message
	commits  uint32    // how many of its transactions have applied
	err      error
}

// subject says what a message is about, in case the kernel refuses it.
type subject struct {
	kind   int
	table  rule.TableName
	family model.Family
	name   string // of a chain or a set
}

var verbs = map[int]string{
	unix.NFT_MSG_NEWTABLE: "add table", unix.NFT_MSG_DELTABLE: "delete table",
	unix.NFT_MSG_NEWCHAIN: "add chain", unix.NFT_MSG_DELCHAIN: "delete chain",
	unix.NFT_MSG_NEWRULE: "add a rule to", unix.NFT_MSG_DELRULE: "flush chain",
	unix.NFT_MSG_NEWSET: "add set", unix.NFT_MSG_DELSET: "delete set",
	unix.NFT_MSG_NEWSETELEM: "add elements to", unix.NFT_MSG_DELSETELEM: "delete elements from",
}

// add appends a message, which is about the batch's table unless s names another.
func (b *batch) add(s subject, flags uint16, fill func()) {
	if b.chunkSize > 0 && len(b.Buf) >= b.chunkSize {
		b.err = b.commit()
	}
	if b.err != nil {
		return
	}
	s.table = cmp.Or(s.table, b.table)
	b.Add(tableOf(s.family, s.table), s.kind, flags, s.name, fill)
	b.subjects = append(b.subjects, s)
}

// commit sends what the batch holds as one transaction, and empties it.
func (b *batch) commit() error {
	if b.err != nil || b.Len() == 0 {
		return b.err
	}
	err := b.describe(b.socket.Commit(&b.Batch))
	if err == nil {
		b.commits++
	}
	b.subjects = b.subjects[:0]
	return err
}

// describe says which change an error is about.
func (b *batch) describe(err error) error {
	if refused, ok := errors.AsType[*netfilter.BatchError](err); ok {
		s := b.subjects[refused.Index]
		err = fmt.Errorf("%s %s (%s): %w", verbs[s.kind], cmp.Or(s.name, string(s.table)), s.family, refused.Err)
	}
	switch {
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("%w (the proxy needs CAP_NET_ADMIN)", err)
	case errors.Is(err, netfilter.ErrUnknownOutcome):
		return fmt.Errorf("%w: %w", ErrOutOfSync, err)
	}
	return err
}

// addTable changes nothing if the table exists.
func (b *batch) addTable(family model.Family) {
	b.add(subject{kind: unix.NFT_MSG_NEWTABLE, family: family}, unix.NLM_F_CREATE, nil)
}

// putTable adds a table, or sets the flags of one that exists.
func (b *batch) putTable(family model.Family, table rule.TableName, flags uint32) {
	b.add(subject{kind: unix.NFT_MSG_NEWTABLE, family: family, table: table}, unix.NLM_F_CREATE, func() {
		b.Uint32(unix.NFTA_TABLE_FLAGS, flags)
	})
}

func (b *batch) deleteTable(family model.Family, table rule.TableName) {
	b.add(subject{kind: unix.NFT_MSG_DELTABLE, family: family, table: table}, 0, nil)
}

// delete deletes a chain or a set or, as kind says, all of its rules or elements.
func (b *batch) delete(kind int, family model.Family, name string) {
	b.add(subject{kind: kind, family: family, name: name}, 0, nil)
}

// addSets declares sets. A dynamic set may exist already, and then keeps its elements. Any other must be new.
func (b *batch) addSets(generation int, sets []rule.Change[*rule.Set]) {
	for i, c := range sets {
		t, flags := rule.Table{Family: c.Family, Generation: generation}, uint16(unix.NLM_F_CREATE)
		if !c.Object.Dynamic {
			flags |= unix.NLM_F_EXCL
		}
		s := subject{kind: unix.NFT_MSG_NEWSET, family: c.Family, name: t.SetName(c.Object)}
		b.add(s, flags, func() { encodeSet(&b.Encoder, c.Family, c.Object, uint32(i+1)) })
	}
}

// putChains declares all chains before any rule, since rules jump between them.
func (b *batch) putChains(generation int, chains []rule.Change[*rule.Chain]) {
	for _, c := range chains {
		name := rule.Table{Generation: generation}.ChainName(c.Object)
		b.add(subject{kind: unix.NFT_MSG_NEWCHAIN, family: c.Family, name: name}, unix.NLM_F_CREATE, func() {
			if c.Object.Hook != nil {
				b.Hook(hookOf(c.Object))
				b.Uint32(unix.NFTA_CHAIN_POLICY, netfilter.VerdictAccept)
			}
		})
	}
	for _, c := range chains {
		t := rule.Table{Family: c.Family, Generation: generation}
		name := t.ChainName(c.Object)
		b.delete(unix.NFT_MSG_DELRULE, c.Family, name)
		for _, r := range c.Object.Rules {
			b.addRule(t, subject{kind: unix.NFT_MSG_NEWRULE, family: c.Family, name: name}, r)
		}
	}
}

func hookOf(base *rule.Chain) netfilter.Hook {
	return netfilter.Hook{Type: base.Hook.Type(), Point: uint32(base.Hook.Point), Priority: base.Hook.Priority}
}

func (b *batch) addRule(t rule.Table, s subject, r rule.Rule) {
	b.add(s, unix.NLM_F_CREATE|unix.NLM_F_APPEND, func() {
		c := compiler{table: t}
		for _, statement := range r {
			c.statement(statement)
		}
		b.Rule(t.Family, c.expressions)
		b.err = c.err
	})
}

// elements adds or deletes elements, as kind says. They are grouped by set,
// because the kernel finds the set of each message by walking a list.
func (b *batch) elements(kind, generation int, changes []rule.Change[rule.Element]) {
	type groupKey struct {
		family model.Family
		set    *rule.Set
	}
	var groups [][]*rule.Change[rule.Element]
	filling := map[groupKey]int{}
	for i := range changes {
		c := &changes[i]
		key := groupKey{c.Family, c.Object.Set}
		g, ok := filling[key]
		if !ok || len(groups[g]) == perMessage {
			g = len(groups)
			filling[key] = g
			groups = append(groups, nil)
		}
		groups[g] = append(groups[g], c)
	}
	for _, group := range groups {
		b.elementMessage(kind, rule.Table{Family: group[0].Family, Generation: generation}, group)
	}
}

func (b *batch) elementMessage(kind int, t rule.Table, group []*rule.Change[rule.Element]) {
	set, adding := group[0].Object.Set, kind == unix.NFT_MSG_NEWSETELEM
	s := subject{kind: kind, family: t.Family, name: t.SetName(set)}
	var flags uint16
	if adding && !set.Dynamic {
		// If the element exists, the table is not as we believe. Have the kernel report that, so that a Load
		// follows.
		flags = unix.NLM_F_CREATE | unix.NLM_F_EXCL
	}
	b.add(s, flags, func() {
		list := b.Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		for _, c := range group {
			b.Close(openElement(&b.Encoder, &c.Object, adding))
		}
		b.Close(list)
	})
}

func (b *batch) delta(generation int, d *rule.Delta) {
	b.addSets(generation, d.AddSets)
	b.putChains(generation, d.PutChains)
	b.elements(unix.NFT_MSG_DELSETELEM, generation, d.Delete)
	b.elements(unix.NFT_MSG_NEWSETELEM, generation, d.Add)
	// Declare and flush the chains first. The kernel refuses to delete one that is missing, or that a rule jumps to.
	b.putChains(generation, d.DeleteChains)
	for _, c := range d.DeleteChains {
		b.delete(unix.NFT_MSG_DELCHAIN, c.Family, rule.Table{Generation: generation}.ChainName(c.Object))
	}
}
