package nft

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// dumpAttempts bounds the repeats of a dump that changes interrupt. Their results
// add up, but the sum is still reported as [netfilter.ErrInterrupted].
const dumpAttempts = 3

// Reader reads our tables. The zero value is ready for use. Its calls take turns,
// so a user that must not wait needs its own.
type Reader struct{ socket netfilter.Socket }

// Close releases the reader's socket.
func (r *Reader) Close() { r.socket.Close() }

// list is [netfilter.Socket.List] for our table. It may visit an answer more than once.
func (r *Reader) list(family model.Family, operation int, name string, visit func(netfilter.Attributes)) error {
	return r.listIn(netfilter.TableOf(family, rule.TableName), operation, name, visit)
}

func (r *Reader) listIn(t netfilter.Table, operation int, name string, visit func(netfilter.Attributes)) error {
	return netfilter.Repeat(dumpAttempts, netfilter.ErrInterrupted, func() error { return r.socket.List(t, operation, name, visit) })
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

// Stored is what the kernel holds under the key of an element. It is zero if that is nothing.
type Stored struct {
	// Found is set if there is such an element, and Same if it has the same value too.
	Found, Same bool
	// Token is the value in a map of clients.
	Token uint32
	// Left is the time until it expires. Older kernels show it until they collect it.
	Left time.Duration
	// Packets counts the matches in a set with counters.
	Packets uint64
}

// LookUp reads the element that has e's key. A dynamic set needs no generation.
func (r *Reader) LookUp(t rule.Table, e rule.Element) (s Stored, err error) {
	table := netfilter.TableOf(t.Family, rule.TableName)
	err = r.socket.Get(table, unix.NFT_MSG_GETSETELEM, t.SetName(e.Set), func(q *netfilter.Encoder) {
		list := q.Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		q.Close(openElement(q, &e, false), list)
	}, func(a netfilter.Attributes) {
		element := a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS, unix.NFTA_LIST_ELEM)
		value := valueOf(element)
		s = Stored{Found: true, Same: bytes.Equal(value, bytesOf(&e, e.Set.Value)), Left: timeLeft(element), Packets: packets(element)}
		if len(value) == 4 {
			s.Token = native.Uint32(value)
		}
	})
	return s, err
}

// TimeLeft returns how long an address stays in a dynamic set of addresses, or zero if it is not there.
func (r *Reader) TimeLeft(set *rule.Set, addr netip.Addr) (time.Duration, error) {
	s, err := r.LookUp(rule.Table{Family: model.FamilyOf(addr)}, rule.Element{Set: set, Frontend: model.Frontend{Addr: addr}})
	return s.Left, err
}

func valueOf(element netfilter.Attributes) netfilter.Attributes {
	return element.Get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE)
}

// eachElement visits each element of a set once. A dump during which the set's
// hash table is resized repeats some elements and misses as many, unflagged.
func (r *Reader) eachElement(family model.Family, set string, visit func(key, element netfilter.Attributes)) error {
	seenIn := map[string]int{}
	var err error
	for attempt := 1; attempt <= dumpAttempts; attempt++ {
		repeated := false
		err = r.list(family, unix.NFT_MSG_GETSETELEM, set, func(a netfilter.Attributes) {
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

// Counts reads the counters of a set of frontends. On a busy node it may pass some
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
// before DeleteStale. frontends is where we keep ours. Another proxy's are in any
// set with the same key, or with that key less the address.
func (c *Conn) Replaced(frontends *rule.Set) (list []model.Frontend, failures error) {
	if !c.hasStale {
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
