package nft

import (
	"bytes"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// dumpAttempts bounds the tries of a dump that commits keep interrupting. The caller sees the objects of every
// try. If the last was interrupted too, it also gets [netfilter.ErrInterrupted].
const dumpAttempts = 3

// Reader reads our tables. The zero value is ready for use. Its calls take turns,
// so a user that must not wait needs its own.
type Reader struct{ socket netfilter.Socket }

// Close releases the reader's socket.
func (r *Reader) Close() { r.socket.Close() }

func tableOf(family model.Family, name rule.TableName) netfilter.Table {
	return netfilter.TableOf(family, string(name))
}

// list is [netfilter.Socket.List], repeated if it is interrupted. So it may visit an object more than once.
func (r *Reader) list(table rule.TableName, family model.Family, operation int, name string, visit func(netfilter.Attributes)) error {
	return netfilter.Repeat(dumpAttempts, netfilter.ErrInterrupted, func() error {
		return r.socket.List(tableOf(family, table), operation, name, visit)
	})
}

// Serving reports whether a table sends packets to Services. The generation is zero if the rules are kube-proxy's, or
// those of an older nftproxy (format 1 in docs/architecture.md).
func (r *Reader) Serving(table rule.TableName, family model.Family) (serving bool, generation int, err error) {
	t, err := r.table(table, family)
	if !t.exists || t.dormant {
		return false, 0, err
	}
	targets, err := r.jumpedTo(table, family, "nat-prerouting")
	if len(targets) == 0 {
		return false, 0, err
	}
	_, generation = rule.GenerationOf(targets[0])
	return true, generation, nil
}

// Stored is what the kernel holds under the key of an element. It is zero if that is nothing.
type Stored struct {
	// Found is set if there is such an element, and Same if it has the same value too.
	Found, Same bool
	// Token is the value in a map of clients.
	Token uint32
	// Left is the time until it expires. Older kernels still find an expired element until they have collected it.
	Left time.Duration
	// Packets counts the matches in a set with counters.
	Packets uint64
}

// LookUp reads the element that has e's key. A dynamic set needs no generation.
func (r *Reader) LookUp(t rule.Table, e rule.Element) (s Stored, err error) {
	table := tableOf(t.Family, t.Name)
	err = r.socket.Get(table, unix.NFT_MSG_GETSETELEM, t.SetName(e.Set), func(q *netfilter.Encoder) {
		list := q.Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		q.Close(openElement(q, &e, false), list)
	}, func(a netfilter.Attributes) {
		element := a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS, unix.NFTA_LIST_ELEM)
		value := valueOf(element)
		same := bytes.Equal(value, bytesOf(&e, e.Set.Value))
		s = Stored{Found: true, Same: same, Left: timeLeft(element), Packets: packets(element)}
		if len(value) == 4 {
			s.Token = native.Uint32(value)
		}
	})
	return s, err
}

// TimeLeft returns how long an address stays in a dynamic set of addresses, or zero if it is not there.
func (r *Reader) TimeLeft(table rule.TableName, set *rule.Set, addr netip.Addr) (time.Duration, error) {
	t := rule.Table{Name: table, Family: model.FamilyOf(addr)}
	s, err := r.LookUp(t, rule.Element{Set: set, Frontend: model.Frontend{Addr: addr}})
	return s.Left, err
}

// Sample is a connection as its client opened it.
type Sample struct {
	Frontend model.Frontend
	Client   netip.AddrPort
	// Left is the time until its element expires.
	Left time.Duration
}

// Samples reads a dynamic set whose key is a frontend and a client. It may pass
// some elements over while packets add others.
func (r *Reader) Samples(table rule.TableName, family model.Family, set *rule.Set) (list []Sample, err error) {
	const paddedPort = 4
	err = r.eachElement(table, family, set.Name, func(key, element netfilter.Attributes) {
		port := len(key) - paddedPort
		client := port - int(netfilter.AddrLen[family])
		if f, ok := frontendOf(key[:max(client, 0)], family); ok {
			list = append(list, Sample{f, netip.AddrPortFrom(key[client:port].Addr(), big.Uint16(key[port:])), timeLeft(element)})
		}
	})
	return list, netfilter.IgnoreInterruption(err)
}

func valueOf(element netfilter.Attributes) netfilter.Attributes {
	return element.Get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE)
}

// eachElement visits each element of a set once.
//
// For each datagram of a dump, the kernel walks the set's hash table from the start and skips as many elements as
// it has sent. If the hash table is resized in between, the dump repeats some elements and misses others, and is
// not flagged as interrupted. So a repeated key is taken as the sign to dump again. See nft_hash_walk
// (nft_rhash_walk in later kernels) in
// https://github.com/torvalds/linux/blob/0337966d121ebebf73a1c346123e8112796e684e/net/netfilter/nft_set_hash.c
func (r *Reader) eachElement(table rule.TableName, family model.Family, set string, visit func(key, element netfilter.Attributes)) error {
	seenIn := map[string]int{}
	var err error
	for attempt := 1; attempt <= dumpAttempts; attempt++ {
		repeated := false
		err = r.list(table, family, unix.NFT_MSG_GETSETELEM, set, func(a netfilter.Attributes) {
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

// Elements visits the elements of a set. One that does not exist has none.
func (r *Reader) Elements(t rule.Table, set *rule.Set, visit func(rule.Element)) error {
	return r.eachElement(t.Name, t.Family, t.SetName(set), func(_, element netfilter.Attributes) {
		if e, ok := decodeElement(set, t.Family, element); ok {
			visit(e)
		}
	})
}

// Counts reads the counters of a set of frontends. On a busy node it may miss some. No count is lost by that,
// since the next reading includes it.
func (r *Reader) Counts(t rule.Table, set *rule.Set, visit func(f model.Frontend, packets uint64)) error {
	err := r.eachElement(t.Name, t.Family, t.SetName(set), func(key, element netfilter.Attributes) {
		if f, ok := frontendOf(key, t.Family); ok {
			visit(f, packets(element))
		}
	})
	return netfilter.IgnoreInterruption(err)
}

func packets(element netfilter.Attributes) uint64 {
	return element.Get(unix.NFTA_SET_ELEM_EXPR, unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS).Number()
}
