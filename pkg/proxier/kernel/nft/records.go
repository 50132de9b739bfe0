package nft

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// Records lists an affinity map. One that does not exist is empty.
func (r *Reader) Records(family model.Family, set *rule.Set) (records []rule.Record, err error) {
	err = r.eachElement(family, set.Name, func(key []byte, element attributes) {
		if record, ok := recordOf(key, element); ok {
			records = append(records, record)
		}
	})
	return records, err
}

// Records is [Reader.Records], and holds up none of c's other calls.
func (c *Conn) Records(family model.Family, set *rule.Set) ([]rule.Record, error) {
	return c.slow.Records(family, set)
}

func recordOf(key []byte, element attributes) (rule.Record, bool) {
	client, clientOK := netip.AddrFromSlice(key)
	endpoint, endpointOK := netip.AddrFromSlice(element.get(unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE))
	return rule.Record{
		Client: client, Endpoint: endpoint,
		Timeout: time.Duration(element.get(unix.NFTA_SET_ELEM_TIMEOUT).number()) * time.Millisecond,
		Left:    time.Duration(element.get(unix.NFTA_SET_ELEM_EXPIRATION).number()) * time.Millisecond,
	}, clientOK && endpointOK
}

// RewriteRecords replaces records of an affinity map, and deletes those with
// no time left. It fails if packets have given a client another endpoint since.
func (c *Conn) RewriteRecords(family model.Family, set *rule.Set, records []rule.Record) error {
	b := c.transaction()
	write := func(kind int, records []rule.Record, timed bool) {
		b.add(subject{kind: kind, family: family, name: set.Name}, 0, func() {
			b.string(unix.NFTA_SET_ELEM_LIST_SET, set.Name)
			list := b.nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
			for _, r := range records {
				b.record(set, r, kind == unix.NFT_MSG_NEWSETELEM, timed)
			}
			b.close(list)
		})
	}
	for chunk := range slices.Chunk(records, perMessage) {
		// Deleting a record that has just expired would fail them all.
		write(unix.NFT_MSG_NEWSETELEM, chunk, false)
		write(unix.NFT_MSG_DELSETELEM, chunk, false)
		if kept := slices.DeleteFunc(slices.Clone(chunk), func(r rule.Record) bool { return r.Left < time.Millisecond }); len(kept) > 0 {
			write(unix.NFT_MSG_NEWSETELEM, kept, true)
		}
		if err := b.commit(); err != nil {
			return err
		}
	}
	return nil
}

func (e *encoder) record(set *rule.Set, r rule.Record, withValue, timed bool) {
	element := rule.Element{Frontend: model.Frontend{Addr: r.Client}, Target: netip.AddrPortFrom(r.Endpoint, 0)}
	start := e.nest(unix.NFTA_LIST_ELEM)
	e.columns(unix.NFTA_SET_ELEM_KEY, &element, set.Key)
	if withValue {
		e.columns(unix.NFTA_SET_ELEM_DATA, &element, set.Value)
	}
	if timed {
		e.uint64(unix.NFTA_SET_ELEM_TIMEOUT, uint64(r.Timeout.Milliseconds()))
		e.uint64(unix.NFTA_SET_ELEM_EXPIRATION, uint64(r.Left.Milliseconds()))
	}
	e.close(start)
}
