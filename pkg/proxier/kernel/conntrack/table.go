// Package conntrack reads and deletes the kernel's tracked flows.
//
// Flows are streamed one at a time and cost no allocation, so memory does not
// depend on the size of the table. The kernel walks its whole hash table for
// each dump, however few flows match, so nothing should poll.
package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Names from linux/netfilter/nfnetlink_conntrack.h that package nl lacks.
const (
	msgNew, msgGetStatsCPU = 0, 4

	ctaFilter, ctaStatusMask = 25, 26
	ctaFilterOrigFlags       = 1
	filterProtocol           = 1 << 3 // CTA_FILTER_FLAG_CTA_PROTO_NUM

	ctaStatsInsertFailed, ctaStatsDrop, ctaStatsEarlyDrop = 9, 10, 11
)

// Settle is how long after a commit a packet that met the old rules may still add its entry to the table.
const Settle = 100 * time.Millisecond

// Spent returns the processor time that the calling thread has used. Callers measure the cost of a dump with it,
// and must lock the goroutine to its thread. Wall time would also count the wait for a processor on a busy node.
func Spent() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used) // fails only for a bad pointer
	return time.Duration(used.Nano())
}

// ErrGone means that a flow has ended.
var ErrGone = errors.New("the flow has ended")

// Table is the conntrack table of a network namespace. The zero value is ready
// for use.
type Table struct {
	// There are two, so that flows can be deleted while a dump is under way.
	dumps, edits netfilter.Socket
}

// Filter chooses the flows of a dump.
type Filter struct {
	Family model.Family
	// Protocol is zero for all.
	Protocol model.Protocol
	// Unanswered keeps only flows that have had no reply.
	Unanswered bool
	// Translated keeps only flows that have DNAT.
	Translated bool
}

// Dump calls visit for each flow that passes the filter, until visit returns an error. visit may call Get and
// Delete. To pass a flow to those after visit has returned, keep a [Flow.Clone] of it.
func (t *Table) Dump(filter Filter, visit func(Flow) error) error {
	header := netfilter.Header{
		Type:  netfilter.Conntrack(nl.IPCTNL_MSG_CT_GET),
		Flags: unix.NLM_F_DUMP,
		Proto: netfilter.Proto[filter.Family],
	}
	var stopped error
	err := t.dumps.Do(header, filter.encode, func(m netfilter.Message) {
		if stopped != nil {
			return
		}
		var f Flow
		f, stopped = decodeFlow(m.Attributes())
		if stopped == nil && filter.matches(f) {
			stopped = visit(f)
		}
	})
	if err != nil {
		return fmt.Errorf("read the conntrack table: %w", err)
	}
	return stopped
}

// DumpAll calls visit for every flow of both families.
func (t *Table) DumpAll(visit func(Flow)) (err error) {
	for _, family := range model.Families {
		err = errors.Join(err, t.Dump(Filter{Family: family}, func(f Flow) error {
			visit(f)
			return nil
		}))
	}
	return err
}

// matches applies the filter in user space, because kernels before 5.15 ignore a filter by status:
// https://git.kernel.org/torvalds/c/9344988d2979
func (filter Filter) matches(f Flow) bool {
	return (!filter.Unanswered || f.State == Unanswered) && (!filter.Translated || f.Target != f.Destination)
}

// encode asks the kernel to filter the dump by protocol and status. There is no filter by address, because many kernels
// invert the comparison of IPv6 addresses, and return every entry but the wanted ones. See ctnetlink_filter_match_tuple
// in https://github.com/torvalds/linux/blob/v5.10/net/netfilter/nf_conntrack_netlink.c.
func (filter Filter) encode(e *netfilter.Encoder) {
	if filter.Protocol != 0 {
		tuple := e.Nest(nl.CTA_TUPLE_ORIG)
		proto := e.Nest(nl.CTA_TUPLE_PROTO)
		e.Bytes(nl.CTA_PROTO_NUM, []byte{byte(filter.Protocol)})
		e.Close(proto, tuple)

		flags := e.Nest(ctaFilter)
		e.Bytes(ctaFilterOrigFlags, binary.NativeEndian.AppendUint32(nil, filterProtocol))
		e.Close(flags)
	}
	var set, unset uint32
	if filter.Unanswered {
		unset = statusSeenReply
	}
	if filter.Translated {
		set = statusDNAT
	}
	if set|unset != 0 {
		e.Uint32(nl.CTA_STATUS, set)
		e.Uint32(ctaStatusMask, set|unset)
	}
}

// Get reads the entry that now has f's addresses and ports, in either direction. It may be a newer flow than f,
// which its ID shows. The error is [ErrGone] if there is none.
func (t *Table) Get(f Flow) (Flow, error) {
	return t.get(model.FamilyOf(f.Destination.Addr()), f.identify)
}

func (t *Table) get(family model.Family, identify func(*netfilter.Encoder)) (Flow, error) {
	var now Flow
	decodeErr := errMalformed
	err := t.edit(nl.IPCTNL_MSG_CT_GET, family, identify, func(m netfilter.Message) {
		now, decodeErr = decodeFlow(m.Attributes())
		now = now.Clone()
	})
	if err != nil {
		return Flow{}, err
	}
	return now, decodeErr
}

// Find reads the flow that a client has opened to a frontend, in the default
// zone. The error is [ErrGone] if there is none.
func (t *Table) Find(client netip.AddrPort, to model.Frontend) (Flow, error) {
	return t.get(to.Family(), func(e *netfilter.Encoder) {
		e.Close(openTuple(e, nl.CTA_TUPLE_ORIG, to.Protocol, client, netip.AddrPortFrom(to.Addr, to.Port)))
	})
}

// openTuple writes a tuple, and leaves it for the caller to close.
func openTuple(e *netfilter.Encoder, kind uint16, protocol model.Protocol, from, to netip.AddrPort) (start int) {
	source, destination := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if to.Addr().Is6() {
		source, destination = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	start = e.Nest(kind)
	addresses := e.Nest(nl.CTA_TUPLE_IP)
	e.Bytes(source, from.Addr().AsSlice())
	e.Bytes(destination, to.Addr().AsSlice())
	e.Close(addresses)
	ports := e.Nest(nl.CTA_TUPLE_PROTO)
	e.Bytes(nl.CTA_PROTO_NUM, []byte{byte(protocol)})
	e.Uint16(nl.CTA_PROTO_SRC_PORT, from.Port())
	e.Uint16(nl.CTA_PROTO_DST_PORT, to.Port())
	e.Close(ports)
	return start
}

// Delete deletes f. The request carries f's ID, so the kernel spares a newer flow with the same addresses. The
// error is [ErrGone] if f has ended.
func (t *Table) Delete(f Flow) error {
	if len(f.tuple) == 0 {
		// The kernel takes a deletion without a tuple as a flush of the whole table. See ctnetlink_del_conntrack in
		// https://github.com/torvalds/linux/blob/0134e89c7bcc9fde1da962c82a120691e185619f/net/netfilter/nf_conntrack_netlink.c
		return errMalformed
	}
	return t.edit(nl.IPCTNL_MSG_CT_DELETE, model.FamilyOf(f.Destination.Addr()), f.identify, nil)
}

func (f Flow) identify(e *netfilter.Encoder) {
	e.Bytes(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, f.tuple)
	e.Uint32(nl.CTA_ID, f.ID)
	if f.zone != 0 {
		e.Uint16(nl.CTA_ZONE, f.zone)
	}
}

func (t *Table) edit(operation int, family model.Family, identify func(*netfilter.Encoder), visit func(netfilter.Message)) error {
	header := netfilter.Header{Type: netfilter.Conntrack(operation), Flags: unix.NLM_F_ACK, Proto: netfilter.Proto[family]}
	if operation == msgNew {
		header.Flags |= unix.NLM_F_CREATE | unix.NLM_F_EXCL
	}
	err := t.edits.Do(header, identify, visit)
	switch {
	case errors.Is(err, unix.ENOENT):
		return ErrGone
	case err != nil:
		return fmt.Errorf("conntrack entry: %w", err)
	}
	return nil
}

// Stats counts what conntrack has lost since the network namespace was made.
type Stats struct {
	// InsertFailed counts new flows that clashed with another, as when SNAT finds no free port.
	InsertFailed uint64
	// Dropped counts packets that conntrack dropped, and EarlyDropped flows that a full table evicted.
	Dropped, EarlyDropped uint64
}

// Stats sums the counters of all processors.
func (t *Table) Stats() (Stats, error) {
	var s Stats
	header := netfilter.Header{Type: netfilter.Conntrack(msgGetStatsCPU), Flags: unix.NLM_F_DUMP}
	err := t.dumps.Do(header, nil, func(m netfilter.Message) {
		s.InsertFailed += m.Attributes().Get(ctaStatsInsertFailed).Number()
		s.Dropped += m.Attributes().Get(ctaStatsDrop).Number()
		s.EarlyDropped += m.Attributes().Get(ctaStatsEarlyDrop).Number()
	})
	if err != nil {
		return Stats{}, fmt.Errorf("read conntrack's counters: %w", err)
	}
	return s, nil
}

// Close releases the sockets.
func (t *Table) Close() {
	t.dumps.Close()
	t.edits.Close()
}
