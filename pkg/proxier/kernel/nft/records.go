package nft

import (
	"errors"
	"net/netip"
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

// AddrRecords visits the elements of the shared table's sets whose names start with prefix.
func (r *Reader) AddrRecords(prefix string, visit func(AddrRecord)) (failures error) {
	for _, family := range model.Families {
		if t, err := r.table(rule.SharedTable, family); !t.exists {
			failures = errors.Join(failures, err)
			continue
		}
		timeouts := map[string]time.Duration{}
		err := r.list(rule.SharedTable, family, unix.NFT_MSG_GETSET, "", func(set netfilter.Attributes) {
			if name := set.Get(unix.NFTA_SET_NAME).String(); strings.HasPrefix(name, prefix) {
				timeouts[name] = milliseconds(set.Get(unix.NFTA_SET_TIMEOUT))
			}
		})
		failures = errors.Join(failures, err)
		for set, timeout := range timeouts {
			failures = errors.Join(failures, r.eachElement(rule.SharedTable, family, set, func(key, element netfilter.Attributes) {
				visit(AddrRecord{set, key.Addr(), valueOf(element).Addr(), timeout, timeLeft(element)})
			}))
		}
	}
	return failures
}

// AddRecords adds those records whose keys the kernel does not have yet.
func (c *Conn) AddRecords(table rule.TableName, records []rule.Record) error {
	// A packet may add a key between the listing and the write. The kernel then refuses the write, so list again.
	var err error
	for range dumpAttempts {
		b := c.chunked(table)
		b.elements(unix.NFT_MSG_NEWSETELEM, 0, c.absent(table, records))
		err = b.commit()
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.EEXIST) {
			break
		}
	}
	return err
}

// absent returns the records that can be added. It leaves out one that has expired, and one whose key is in the
// kernel or in an earlier record.
func (c *Conn) absent(table rule.TableName, records []rule.Record) (list []rule.Record) {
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
			// If the listing fails and misses a key, the write fails and AddRecords tries again.
			_ = c.eachElement(table, r.Family, set.name, func(key, _ netfilter.Attributes) { keys[string(key)] = true })
		}
		if key := string(bytesOf(e, e.Set.Key)); !keys[key] && e.Left >= time.Millisecond {
			keys[key] = true
			list = append(list, r)
		}
	}
	return list
}
