package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// perMessage elements stay well under the 64 KiB that an attribute can hold.
const perMessage = 128

// batch is a list of changes on their way to the kernel. After an error it
// takes no more, and commit returns that error.
type batch struct {
	encoder
	conn *Conn
	// stageAt, if positive, is the size at which the batch commits what it has.
	// With zero it is one transaction.
	stageAt int
	// apart keeps each Service's elements in messages of their own.
	apart bool

	subjects []subject
	commits  uint32 // how many of its transactions have applied
	err      error
}

// subject says what a message is about, in case the kernel refuses it.
type subject struct {
	offset  int
	kind    int
	family  model.Family
	name    string
	set     *rule.Set
	service *model.Name
	mixed   bool // it has elements of several Services
}

// failure is the kernel's refusal of one message. Nothing of its transaction applied.
type failure struct {
	subject
	err error
}

var verbs = map[int]string{
	unix.NFT_MSG_NEWTABLE: "add table", unix.NFT_MSG_DELTABLE: "delete table",
	unix.NFT_MSG_NEWCHAIN: "add chain", unix.NFT_MSG_DELCHAIN: "delete chain",
	unix.NFT_MSG_NEWRULE: "add a rule to", unix.NFT_MSG_DELRULE: "flush chain",
	unix.NFT_MSG_NEWSET: "add set", unix.NFT_MSG_DELSET: "delete set",
	unix.NFT_MSG_NEWSETELEM: "add elements to", unix.NFT_MSG_DELSETELEM: "delete elements from",
}

func (f *failure) Error() string {
	return fmt.Sprintf("%s %s (%s): %v", verbs[f.kind], f.name, f.family, f.err)
}

func (f *failure) Unwrap() error { return f.err }

// add appends a message about our table; fill, if not nil, adds the rest of it.
func (b *batch) add(s subject, flags uint16, fill func()) {
	if b.stageAt > 0 && len(b.buf) >= b.stageAt {
		b.err = b.commit()
	}
	if b.err != nil {
		return
	}
	if len(b.buf) == 0 {
		b.end(b.begin(unix.NFNL_MSG_BATCH_BEGIN, 0, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES))
	}
	s.offset = b.begin(messageType(s.kind), flags, 0, protoFamily[s.family], 0)
	b.string(attrTable, rule.TableName)
	if fill != nil {
		fill()
	}
	b.end(s.offset)
	b.subjects = append(b.subjects, s)
}

// commit sends what the batch holds as one transaction, and empties it.
func (b *batch) commit() error {
	if b.err != nil || len(b.subjects) == 0 {
		return b.err
	}
	b.end(b.begin(unix.NFNL_MSG_BATCH_END, 0, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES))
	err := b.send()
	if err == nil {
		b.commits++
	}
	return err
}

// send asks for an acknowledgement of the last message only, because thousands
// would overflow the socket. Errors are reported all the same.
func (b *batch) send() error {
	defer func() { b.buf, b.subjects = b.buf[:0], b.subjects[:0] }()
	if len(b.buf) > b.conn.largest {
		return ErrTooLarge
	}
	b.conn.mu.Lock()
	defer b.conn.mu.Unlock()

	const flagsAt, seqAt = 6, 8
	firstSeq := b.conn.writer.reserve(len(b.subjects))
	for i, s := range b.subjects {
		native.PutUint32(b.buf[s.offset+seqAt:], firstSeq+uint32(i))
	}
	last := b.buf[b.subjects[len(b.subjects)-1].offset+flagsAt:]
	native.PutUint16(last, native.Uint16(last)|unix.NLM_F_ACK)

	var refused error
	acknowledged := false
	err := b.conn.writer.exchange(b.buf, func(m message) {
		switch errno, i := m.errno(), m.seq-firstSeq; {
		case m.kind != unix.NLMSG_ERROR || refused != nil:
		case errno == nil:
			acknowledged = true
		case uint64(i) < uint64(len(b.subjects)):
			refused = &failure{b.subjects[i], errno}
		default:
			refused = fmt.Errorf("commit: %w", errno)
		}
	})
	switch {
	case errors.Is(refused, unix.EPERM):
		return fmt.Errorf("%w (the proxy needs CAP_NET_ADMIN)", refused)
	case refused != nil:
		return refused
	case err != nil:
		return fmt.Errorf("commit, with unknown outcome: %w", err)
	case !acknowledged:
		return errors.New("commit, with unknown outcome: the kernel did not answer")
	}
	return nil
}

// putTable also wakes a dormant table.
func (b *batch) putTable(family model.Family) {
	b.add(subject{kind: unix.NFT_MSG_NEWTABLE, family: family, name: rule.TableName}, unix.NLM_F_CREATE, func() {
		b.uint32(unix.NFTA_TABLE_FLAGS, 0)
	})
}

func (b *batch) deleteTable(family model.Family) {
	b.add(subject{kind: unix.NFT_MSG_DELTABLE, family: family, name: rule.TableName}, 0, nil)
}

// named adds a message that only names a chain or a set.
func (b *batch) named(kind int, attribute uint16, family model.Family, name string) {
	b.add(subject{kind: kind, family: family, name: name}, 0, func() { b.string(attribute, name) })
}

func (b *batch) flushChain(family model.Family, name string) {
	b.named(unix.NFT_MSG_DELRULE, unix.NFTA_RULE_CHAIN, family, name)
}

func (b *batch) deleteChain(family model.Family, name string) {
	b.named(unix.NFT_MSG_DELCHAIN, unix.NFTA_CHAIN_NAME, family, name)
}

func (b *batch) flushSet(family model.Family, name string) {
	b.named(unix.NFT_MSG_DELSETELEM, unix.NFTA_SET_ELEM_LIST_SET, family, name)
}

func (b *batch) deleteSet(family model.Family, name string) {
	b.named(unix.NFT_MSG_DELSET, unix.NFTA_SET_NAME, family, name)
}

// addSets takes over affinity maps that exist. Other sets must be new.
func (b *batch) addSets(generation int, sets []rule.Change[*rule.Set]) {
	for i, c := range sets {
		t, flags := rule.Table{Family: c.Family, Generation: generation}, uint16(unix.NLM_F_CREATE)
		if !c.Object.Records {
			flags |= unix.NLM_F_EXCL
		}
		s := subject{kind: unix.NFT_MSG_NEWSET, family: c.Family, name: t.SetName(c.Object), service: c.Service}
		b.add(s, flags, func() { b.set(t, c.Object, uint32(i+1)) })
	}
}

// putChains declares all chains before any rule, since rules jump between them.
func (b *batch) putChains(generation int, chains []rule.Change[*rule.Chain]) {
	const accept = 1
	for _, c := range chains {
		name := rule.Table{Generation: generation}.ChainName(c.Object)
		b.add(subject{kind: unix.NFT_MSG_NEWCHAIN, family: c.Family, name: name, service: c.Service}, unix.NLM_F_CREATE, func() {
			b.string(unix.NFTA_CHAIN_NAME, name)
			if h := c.Object.Hook; h != nil {
				hook := b.nest(unix.NFTA_CHAIN_HOOK)
				b.uint32(unix.NFTA_HOOK_HOOKNUM, uint32(h.Point))
				b.uint32(unix.NFTA_HOOK_PRIORITY, uint32(h.Priority))
				b.close(hook)
				b.string(unix.NFTA_CHAIN_TYPE, h.Type())
				b.uint32(unix.NFTA_CHAIN_POLICY, accept)
			}
		})
	}
	for _, c := range chains {
		t := rule.Table{Family: c.Family, Generation: generation}
		name := t.ChainName(c.Object)
		b.flushChain(c.Family, name)
		for _, r := range c.Object.Rules {
			b.addRule(t, subject{kind: unix.NFT_MSG_NEWRULE, family: c.Family, name: name, service: c.Service}, r)
		}
	}
}

func (b *batch) addRule(t rule.Table, s subject, r rule.Rule) {
	b.add(s, unix.NLM_F_CREATE|unix.NLM_F_APPEND, func() {
		b.string(unix.NFTA_RULE_CHAIN, s.name)
		list, c := b.nest(unix.NFTA_RULE_EXPRESSIONS), compiler{encoder: &b.encoder, table: t}
		for _, statement := range r {
			c.statement(statement)
		}
		b.close(list)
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
		if !ok || len(groups[g]) == perMessage || b.apart && groups[g][0].Service != c.Service {
			g, filling[key] = len(groups), len(groups)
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
	s := subject{kind: kind, family: t.Family, name: t.SetName(set), set: set, service: group[0].Service}
	for _, c := range group {
		s.mixed = s.mixed || c.Service != s.service
	}
	var flags uint16
	if adding {
		// An element that is there already shows that our picture is wrong.
		flags = unix.NLM_F_CREATE | unix.NLM_F_EXCL
	}
	b.add(s, flags, func() {
		b.string(unix.NFTA_SET_ELEM_LIST_SET, s.name)
		list := b.nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		for _, c := range group {
			b.element(t, &c.Object, adding)
		}
		b.close(list)
	})
}

func (b *batch) delta(generation int, d *rule.Delta) {
	t := rule.Table{Generation: generation}
	b.addSets(generation, d.AddSets)
	b.putChains(generation, d.PutChains)
	b.elements(unix.NFT_MSG_DELSETELEM, generation, d.Delete)
	b.elements(unix.NFT_MSG_NEWSETELEM, generation, d.Add)
	for _, c := range d.DeleteChains {
		b.flushChain(c.Family, t.ChainName(c.Object))
	}
	for _, c := range d.DeleteChains {
		b.deleteChain(c.Family, t.ChainName(c.Object))
	}
	for _, c := range d.DeleteSets {
		b.deleteSet(c.Family, t.SetName(c.Object))
	}
}
