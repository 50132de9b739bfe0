package iptables

import (
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// blob is a legacy table. The kernel keeps it as one run of entries:
//
//	each built-in chain:     its rules, then its policy
//	each user-defined chain: an ERROR entry with its name, its rules, then a RETURN
//	at the end:              an ERROR entry
//
// Jumps are offsets into that run. Here they are names, and all else stays as bytes.
type blob struct {
	family model.Family
	info   tableInfo
	chains map[string]*blobChain
	end    entry
}

type blobChain struct {
	head  entry // empty for a built-in chain
	rules []entry
	tail  entry
}

// parseBlob fails if data does not fit info, which happens when the table is
// replaced by one of the same size between the two requests.
func parseBlob(family model.Family, info tableInfo, data []byte) (*blob, error) {
	b := &blob{family: family, info: info, chains: map[string]*blobChain{}}
	starts := map[int]string{} // where jumps to each chain lead
	var current *blobChain
	for offset, index := 0, 0; offset < len(data); index++ {
		e, ok := cutEntry(family, data[offset:], index)
		if !ok {
			return nil, errConflict
		}
		for hook, name := range Builtins {
			if info.validHooks&(1<<hook) != 0 && int(info.starts[hook]) == offset {
				current = new(blobChain)
				b.chains[name] = current
			}
		}
		offset += len(e.data)
		switch target := e.target(); {
		case offset == len(data):
			b.end = e
		case target.name == errorTarget:
			name := unix.ByteSliceToString(target.data)
			current = &blobChain{head: e}
			b.chains[name], starts[offset] = current, name
		case current == nil:
			return nil, errConflict
		default:
			current.rules = append(current.rules, e)
		}
	}
	for _, c := range b.chains {
		if len(c.rules) == 0 {
			return nil, errConflict
		}
		last := len(c.rules) - 1
		c.rules, c.tail = c.rules[:last], c.rules[last]
		for i, e := range c.rules {
			if verdict, ok := e.verdict(); ok {
				c.rules[i].jump = starts[int(verdict)]
			}
		}
	}
	return b, nil
}

func (b *blob) references() map[string]int {
	counts := map[string]int{}
	for _, c := range b.chains {
		for _, e := range c.rules {
			if e.jump != "" {
				counts[e.jump]++
			}
		}
	}
	return counts
}

func (b *blob) table(chains []string) Table {
	t := Table{Exists: true, Chains: map[string]Chain{}}
	references := b.references()
	for _, name := range chains {
		if c := b.chains[name]; c != nil {
			chain := Chain{DropPolicy: c.tail.rule().Target == Drop, References: references[name]}
			for _, e := range c.rules {
				chain.Rules = append(chain.Rules, e.rule())
				chain.Packets = append(chain.Packets, e.counter().packets)
			}
			t.Chains[name] = chain
		}
	}
	return t
}

func (b *blob) apply(changes []Change) error {
	// A change's index counts the rules as they were read, so no rule may move until all changes are applied.
	// Until then a deleted rule is an empty entry, and new rules are collected in inserted.
	type place struct {
		chain string
		index int
	}
	inserted := map[place][]entry{}
	for _, change := range changes {
		c := b.chains[change.chain]
		switch {
		case change.op == addChain && c == nil:
			b.chains[change.chain] = &blobChain{
				head: newHead(b.family, change.chain),
				tail: newEntry(b.family, Rule{Target: Return}),
			}
		case c == nil: // someone has deleted it since it was listed
		case change.op == deleteChain:
			delete(b.chains, change.chain)
		case change.op == flushChain:
			clear(c.rules)
		case change.op == deleteRule:
			c.rules[change.index] = entry{}
		case change.op == insertRule:
			at := place{change.chain, change.index}
			inserted[at] = append(inserted[at], newEntry(b.family, change.rule))
		}
	}
	for name, c := range b.chains {
		var rules []entry
		for i, e := range append(c.rules, entry{}) {
			rules = append(rules, inserted[place{name, i}]...)
			if e.data != nil {
				rules = append(rules, e)
			}
		}
		c.rules = rules
	}
	for name := range b.references() {
		if b.chains[name] == nil {
			return fmt.Errorf("a rule refers to chain %s: %w", name, unix.EBUSY)
		}
	}
	return nil
}

// assemble encodes the table for the kernel. origins has each entry's index in the old table, or noOrigin for a
// new one.
func (b *blob) assemble() (info tableInfo, data []byte, origins []int) {
	info = b.info
	starts := map[string]int{}
	jumps := map[int]string{} // by the offset of their verdict
	add := func(e entry) {
		if verdict, ok := e.verdict(); ok && verdict >= 0 {
			jumps[len(data)+e.verdictOffset()] = e.jump
		}
		data = append(data, e.data...)
		origins = append(origins, e.origin)
	}
	for hook, name := range Builtins {
		if info.validHooks&(1<<hook) == 0 {
			continue
		}
		info.starts[hook] = uint32(len(data))
		for _, e := range b.chains[name].rules {
			add(e)
		}
		info.policies[hook] = uint32(len(data))
		add(b.chains[name].tail)
	}
	for _, name := range slices.Sorted(maps.Keys(b.chains)) {
		c := b.chains[name]
		if c.head.data == nil {
			continue
		}
		add(c.head)
		starts[name] = len(data)
		for _, e := range c.rules {
			add(e)
		}
		add(c.tail)
	}
	add(b.end)

	for offset, chain := range jumps {
		verdict := int32(starts[chain])
		if chain == "" { // a rule with no target jumps to the next entry
			verdict = int32(offset + len(aligned(verdict)))
		}
		copy(data[offset:], bytesOf(&verdict))
	}
	info.entries, info.size = uint32(len(origins)), uint32(len(data))
	return info, data, origins
}
