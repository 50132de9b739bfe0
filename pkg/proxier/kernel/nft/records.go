package nft

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

func timeLeft(element netfilter.Attributes) time.Duration {
	return milliseconds(element.Get(unix.NFTA_SET_ELEM_EXPIRATION))
}

func milliseconds(a netfilter.Attributes) time.Duration {
	return time.Duration(a.Number()) * time.Millisecond
}

// AddrRecord is an element of a dynamic set whose key, and value if any, are addresses.
type AddrRecord struct {
	Set        string
	Key, Value netip.Addr
	// Timeout is the set's.
	Timeout, Left time.Duration
}

// AddrRecords visits the elements of the sets whose names start with prefix.
func (r *Reader) AddrRecords(prefix string, visit func(AddrRecord)) (failures error) {
	for _, family := range model.Families {
		if t, err := r.table(rule.TableName, family); !t.exists {
			failures = errors.Join(failures, err)
			continue
		}
		timeouts := map[string]time.Duration{}
		err := r.list(family, unix.NFT_MSG_GETSET, "", func(set netfilter.Attributes) {
			if name := set.Get(unix.NFTA_SET_NAME).String(); strings.HasPrefix(name, prefix) {
				timeouts[name] = milliseconds(set.Get(unix.NFTA_SET_TIMEOUT))
			}
		})
		failures = errors.Join(failures, err)
		for set, timeout := range timeouts {
			failures = errors.Join(failures, r.eachElement(family, set, func(key, element netfilter.Attributes) {
				visit(AddrRecord{set, key.Addr(), valueOf(element).Addr(), timeout, timeLeft(element)})
			}))
		}
	}
	return failures
}

// AddRecords adds those records whose keys the kernel does not have yet. It may
// be called from any goroutine.
func (c *Conn) AddRecords(records []rule.Record) error {
	// A packet may write a key between our look and our write.
	var err error
	for range dumpAttempts {
		b := c.chunked(rule.TableName)
		b.elements(unix.NFT_MSG_NEWSETELEM, 0, c.absent(records))
		err = b.commit()
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.EEXIST) {
			break
		}
	}
	return err
}

// absent leaves out the records whose keys the kernel, or an earlier record, has.
func (c *Conn) absent(records []rule.Record) (list []rule.Record) {
	type setKey struct {
		family model.Family
		name   string
	}
	taken := map[setKey]map[string]bool{}
	for _, r := range records {
		e, set := &r.Object, setKey{r.Family, r.Object.Set.Name}
		keys := taken[set]
		if keys == nil {
			keys = map[string]bool{}
			taken[set] = keys
			// A key that this misses makes the write fail.
			_ = c.eachElement(r.Family, set.name, func(key, _ netfilter.Attributes) { keys[string(key)] = true })
		}
		if key := string(bytesOf(e, e.Set.Key)); !keys[key] && e.Left >= time.Millisecond {
			keys[key] = true
			list = append(list, r)
		}
	}
	return list
}

// Retime gives each record of a map of clients the time that left returns for
// it. It may be called from any goroutine, and fails if a packet gives one of
// those clients another token meanwhile.
func (c *Conn) Retime(family model.Family, set *rule.Set, left func(rule.Element) time.Duration) error {
	// The dump can take seconds, which a load must not wait for.
	var reader Reader
	defer reader.Close()
	var changed []rule.Element
	dumpErr := reader.eachElement(family, set.Name, func(key, element netfilter.Attributes) {
		if e, ok := clientRecord(set, key, element); ok && left(e) != e.Left {
			e.Left = left(e)
			changed = append(changed, e)
		}
	})

	b := c.transaction()
	for chunk := range slices.Chunk(changed, perMessage) {
		var d rule.Delta
		for _, e := range chunk {
			if e.Left > 0 {
				d.Add = append(d.Add, rule.Record{Object: e, Family: family})
			}
			e.Left = 0
			d.Delete = append(d.Delete, rule.Record{Object: e, Family: family})
		}
		// Deleting a record that has just expired would fail them all, so each is added first.
		b.elements(unix.NFT_MSG_NEWSETELEM, 0, d.Delete)
		b.delta(0, &d)
		if err := b.commit(); err != nil {
			return err
		}
	}
	return dumpErr
}

// clientRecord reads a key of an IPv4 address or a hash, and an id.
func clientRecord(set *rule.Set, key, element netfilter.Attributes) (rule.Element, bool) {
	value := valueOf(element)
	if len(key) != 8 || len(value) != 4 {
		return rule.Element{}, false
	}
	return rule.Element{
		Set: set, Frontend: model.Frontend{Addr: key[:4].Addr()}, Number: native.Uint32(key),
		ID: native.Uint32(key[4:]), Token: native.Uint32(value),
		Timeout: milliseconds(element.Get(unix.NFTA_SET_ELEM_TIMEOUT)), Left: timeLeft(element),
	}, true
}
