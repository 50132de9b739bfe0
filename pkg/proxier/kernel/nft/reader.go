package nft

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// attempts bounds the repeats of a dump that changes disturbed. Their results
// add up, and on a busy node the sum has to do.
const attempts = 3

// Reader reads the tables of the network namespace that it was opened in. Its
// calls take turns, so a user that must not wait needs its own.
type Reader struct {
	mu     sync.Mutex
	socket *socket
}

// OpenReader opens a reader.
func OpenReader() (*Reader, error) {
	s, err := openSocket(0)
	if err != nil {
		return nil, err
	}
	return &Reader{socket: s}, nil
}

// Close releases the reader's socket.
func (r *Reader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.socket.close()
	r.socket.fd = -1 // a late caller must not reach whatever reuses the number
	return err
}

// ask may visit an answer more than once. What does not exist has no answers.
func (r *Reader) ask(q query, visit func(attributes)) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := errInterrupted
	for i := 0; i < attempts && errors.Is(err, errInterrupted); i++ {
		err = r.socket.ask(q, visit)
	}
	if errors.Is(err, errInterrupted) || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// Serving reports whether a family's table, ours or kube-proxy's, sends packets
// to Services.
func (r *Reader) Serving(family model.Family) (bool, error) {
	t, err := r.table(family)
	if !t.exists || t.dormant {
		return false, err
	}
	targets, err := r.jumpedTo(family, "nat-prerouting")
	return len(targets) > 0, err
}

// lookUp passes on the kernel's element with e's key, if there is one.
func (r *Reader) lookUp(t rule.Table, e rule.Element, visit func(element attributes)) error {
	return r.ask(query{kind: unix.NFT_MSG_GETSETELEM, family: t.Family, fill: func(q *encoder) {
		q.string(unix.NFTA_SET_ELEM_LIST_SET, t.SetName(e.Set))
		list := q.nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		q.element(t, &e, false)
		q.close(list)
	}}, func(a attributes) { visit(a.get(unix.NFTA_SET_ELEM_LIST_ELEMENTS, unix.NFTA_LIST_ELEM)) })
}

// Has reports whether the kernel holds e, with the same value.
func (r *Reader) Has(t rule.Table, e rule.Element) (found bool, err error) {
	var encoded encoder
	encoded.element(t, &e, true)
	want := attributes(encoded.buf).get(unix.NFTA_LIST_ELEM, unix.NFTA_SET_ELEM_DATA)
	err = r.lookUp(t, e, func(element attributes) {
		same := func(path ...uint16) bool {
			return bytes.Equal(element.get(unix.NFTA_SET_ELEM_DATA).get(path...), want.get(path...))
		}
		found = same(unix.NFTA_DATA_VALUE) && same(unix.NFTA_DATA_VERDICT, unix.NFTA_VERDICT_CHAIN)
	})
	return found, err
}

// HasKey reports whether the kernel holds an element with e's key.
func (r *Reader) HasKey(t rule.Table, e rule.Element) (found bool, err error) {
	err = r.lookUp(t, e, func(attributes) { found = true })
	return found, err
}

// eachElement visits each element of a set once. A dump during which the set's
// hash table is resized repeats some elements and misses as many, unflagged.
func (r *Reader) eachElement(family model.Family, set string, visit func(key []byte, element attributes)) error {
	q := query{kind: unix.NFT_MSG_GETSETELEM, family: family, dump: true, fill: func(e *encoder) {
		e.string(unix.NFTA_SET_ELEM_LIST_SET, set)
	}}
	seenIn := map[string]int{}
	for attempt, repeated := 1, true; repeated && attempt <= attempts; attempt++ {
		repeated = false
		err := r.ask(q, func(a attributes) {
			for _, element := range a.get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).all() {
				key := element.get(unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
				if seenIn[string(key)] == 0 {
					visit(key, element)
				}
				repeated = repeated || seenIn[string(key)] == attempt
				seenIn[string(key)] = attempt
			}
		})
		if err != nil {
			return fmt.Errorf("list set %s (%s): %w", set, family, err)
		}
		if repeated {
			time.Sleep(5 * time.Millisecond)
		}
	}
	return nil
}

// Count returns the packets that an element of a set with counters has matched.
func (r *Reader) Count(t rule.Table, e rule.Element) (count uint64, err error) {
	err = r.lookUp(t, e, func(element attributes) { count = packets(element) })
	return count, err
}

// Counts is Count for a whole set of frontends.
func (r *Reader) Counts(t rule.Table, set *rule.Set, visit func(f model.Frontend, packets uint64)) error {
	return r.eachElement(t.Family, t.SetName(set), func(key []byte, element attributes) {
		if f, ok := frontendOf(key, t.Family); ok {
			visit(f, packets(element))
		}
	})
}

func packets(element attributes) uint64 {
	return element.get(unix.NFTA_SET_ELEM_EXPR, unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS).number()
}

// Former lists the frontends of the rules that the last Load replaced, which
// may be kube-proxy's. Call it before Collect. frontends is where we keep ours.
func (c *Conn) Former(frontends *rule.Set) (list []model.Frontend, err error) {
	if !c.litter {
		return nil, nil
	}
	for _, family := range model.Families {
		found, err := c.inventory(family)
		if err != nil {
			return nil, err
		}
		for set := range found.sets {
			name, generation := rule.GenerationOf(set)
			if name == frontends.Name && generation != c.generation || set == "service-ips" || set == "service-nodeports" {
				err = errors.Join(err, c.eachElement(family, set, func(key []byte, _ attributes) {
					if f, ok := frontendOf(key, family); ok {
						list = append(list, f)
					}
				}))
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return list, nil
}
