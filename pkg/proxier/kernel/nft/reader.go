package nft

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// dumpAttempts bounds the repeats of a dump that changes interrupt. Their results
// add up, but the sum is still reported as [netfilter.ErrInterrupted].
const dumpAttempts = 3

// Reader reads the tables of the network namespace that it was opened in. Its
// calls take turns, so a user that must not wait needs its own.
type Reader struct{ socket *netfilter.Socket }

// OpenReader opens a reader.
func OpenReader() (*Reader, error) {
	socket, err := netfilter.Open()
	return &Reader{socket}, err
}

// Close releases the reader's socket.
func (r *Reader) Close() error { return r.socket.Close() }

// query is a request about one table.
type query struct {
	kind   int
	table  string // the main one, if empty
	family model.Family
	dump   bool
	fill   func(*netfilter.Encoder) // adds attributes besides the table; may be nil
}

// ask may visit an answer more than once. What does not exist has no answers.
func (r *Reader) ask(q query, visit func(netfilter.Attributes)) error {
	table := cmp.Or(q.table, rule.TableName)
	header := netfilter.Header{Type: netfilter.NFTables(q.kind), Proto: netfilter.Proto[q.family]}
	if q.dump {
		header.Flags = unix.NLM_F_DUMP
	}
	fill := func(e *netfilter.Encoder) {
		e.String(attrTable, table)
		if q.fill != nil {
			q.fill(e)
		}
	}
	err := netfilter.ErrInterrupted
	for i := 0; i < dumpAttempts && errors.Is(err, netfilter.ErrInterrupted); i++ {
		err = r.socket.Do(header, fill, func(m netfilter.Message) {
			if m.Attributes().Get(attrTable).String() == table {
				visit(m.Attributes())
			}
		})
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// Serving reports whether a family's table, ours or kube-proxy's, sends packets
// to Services.
func (r *Reader) Serving(family model.Family) (bool, error) {
	t, err := r.table(rule.TableName, family)
	if !t.exists || t.dormant {
		return false, err
	}
	targets, err := r.jumpedTo(family, "nat-prerouting")
	return len(targets) > 0, err
}

// lookUp passes on the kernel's element with e's key, if there is one.
func (r *Reader) lookUp(t rule.Table, e rule.Element, visit func(element netfilter.Attributes)) error {
	fill := func(q *netfilter.Encoder) {
		q.String(unix.NFTA_SET_ELEM_LIST_SET, t.SetName(e.Set))
		list := q.Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		q.Close(openElement(q, &e, false), list)
	}
	return r.ask(query{kind: unix.NFT_MSG_GETSETELEM, family: t.Family, fill: fill}, func(a netfilter.Attributes) {
		visit(a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS, unix.NFTA_LIST_ELEM))
	})
}

func valueOf(element netfilter.Attributes) netfilter.Attributes {
	return element.Get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE)
}

// Has reports whether the kernel holds e, with the same value.
func (r *Reader) Has(t rule.Table, e rule.Element) (found bool, err error) {
	err = r.lookUp(t, e, func(element netfilter.Attributes) { found = bytes.Equal(valueOf(element), bytesOf(&e, e.Set.Value)) })
	return found, err
}

// HasKey reports whether the kernel holds an element with e's key.
func (r *Reader) HasKey(t rule.Table, e rule.Element) (found bool, err error) {
	err = r.lookUp(t, e, func(netfilter.Attributes) { found = true })
	return found, err
}

// eachElement visits each element of a set once. A dump during which the set's
// hash table is resized repeats some elements and misses as many, unflagged.
func (r *Reader) eachElement(family model.Family, set string, visit func(key, element netfilter.Attributes)) error {
	q := query{kind: unix.NFT_MSG_GETSETELEM, family: family, dump: true, fill: func(e *netfilter.Encoder) {
		e.String(unix.NFTA_SET_ELEM_LIST_SET, set)
	}}
	seenIn := map[string]int{}
	var err error
	for attempt := 1; attempt <= dumpAttempts; attempt++ {
		repeated := false
		err = r.ask(q, func(a netfilter.Attributes) {
			for _, element := range a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				key := element.Get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
				if seenIn[string(key)] == 0 {
					visit(key, element)
				}
				repeated = repeated || seenIn[string(key)] == attempt
				seenIn[string(key)] = attempt
			}
		})
		if err != nil || !repeated {
			break
		}
		err = netfilter.ErrInterrupted
		time.Sleep(5 * time.Millisecond)
	}
	if err != nil {
		return fmt.Errorf("list set %s (%s): %w", set, family, err)
	}
	return nil
}

// Count returns the packets that an element of a set with counters has matched.
func (r *Reader) Count(t rule.Table, e rule.Element) (count uint64, err error) {
	err = r.lookUp(t, e, func(element netfilter.Attributes) { count = packets(element) })
	return count, err
}

// Counts is Count for a whole set of frontends. On a busy node it may pass some
// over, which costs nothing but delay, as counters keep counting.
func (r *Reader) Counts(t rule.Table, set *rule.Set, visit func(f model.Frontend, packets uint64)) error {
	err := r.eachElement(t.Family, t.SetName(set), func(key, element netfilter.Attributes) {
		if f, ok := frontendOf(key, t.Family); ok {
			visit(f, packets(element))
		}
	})
	if errors.Is(err, netfilter.ErrInterrupted) {
		return nil
	}
	return err
}

func packets(element netfilter.Attributes) uint64 {
	return element.Get(unix.NFTA_SET_ELEM_EXPR, unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS).Number()
}

// Replaced lists the frontends of the rules that the last Load replaced. Call it
// before Collect. frontends is where we keep ours. Another proxy's are in any
// set with the same key, or with that key less the address.
func (c *Conn) Replaced(frontends *rule.Set) (list []model.Frontend, failures error) {
	if !c.garbage {
		return nil, nil
	}
	for _, family := range model.Families {
		found, err := c.inventory(family)
		failures = errors.Join(failures, err)
		addressKey, _ := concatenate(frontends.Key, family)
		nodePortKey, _ := concatenate(frontends.Key[1:], family)
		for set, s := range found.sets {
			name, generation := rule.GenerationOf(set)
			ours := name == frontends.Name && generation != c.generation
			if ours || generation == 0 && (s.keyType == addressKey || s.keyType == nodePortKey) {
				failures = errors.Join(failures, c.eachElement(family, set, func(key, _ netfilter.Attributes) {
					if f, ok := frontendOf(key, family); ok {
						list = append(list, f)
					}
				}))
			}
		}
	}
	return list, failures
}
