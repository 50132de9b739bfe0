package conntrack

import (
	"net/netip"
	"time"

	"github.com/vishvananda/netlink/nl"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Names from linux/netfilter/nfnetlink_conntrack.h that package nl lacks.
const (
	ctaNATSource, ctaNATDestination = 6, 13
	ctaTupleZone                    = 3

	ctaNATAddr4, ctaNATPorts, ctaNATAddr6 = 1, 3, 4
	ctaNATMinPort                         = 1
)

// unusedZone is a conntrack zone that no packet should be in. Network plugins built on Open vSwitch use zones too,
// but mostly low numbers or those above 64,000.
const unusedZone = 28276

// KeepReplies makes conntrack go on translating the replies of a deleted UDP flow, for d in whole seconds.
//
// It adds an entry like the deleted one, but puts the original direction in [unusedZone]. The server's packets
// match the reply direction, and are translated back. The client's packets match nothing, so they meet the rules
// as a new flow. It does nothing for a flow that had a zone, and fails on a kernel without zones.
func (t *Table) KeepReplies(f Flow, d time.Duration) error {
	if f.Zoned() {
		return nil
	}
	return t.edit(msgNew, model.FamilyOf(f.Destination.Addr()), func(e *netfilter.Encoder) {
		original := openTuple(e, nl.CTA_TUPLE_ORIG, f.Protocol, f.Source, f.Destination)
		e.Uint16(ctaTupleZone, unusedZone)
		e.Close(original)
		// The reply tuple is given untranslated. The kernel applies the two NAT attributes to it.
		e.Close(openTuple(e, nl.CTA_TUPLE_REPLY, f.Protocol, f.Destination, f.Source))
		encodeNAT(e, ctaNATDestination, f.Target)
		encodeNAT(e, ctaNATSource, f.ReplyTo)
		e.Uint32(nl.CTA_STATUS, statusConfirmed|statusFixedTimeout)
		e.Uint32(nl.CTA_TIMEOUT, uint32(d/time.Second))
		e.Uint32(nl.CTA_MARK, f.mark) // some network plugins route replies by it
	}, nil)
}

func encodeNAT(e *netfilter.Encoder, kind uint16, to netip.AddrPort) {
	nat := e.Nest(kind)
	e.Bytes(model.PerFamily[uint16]{ctaNATAddr4, ctaNATAddr6}[model.FamilyOf(to.Addr())], to.Addr().AsSlice())
	ports := e.Nest(ctaNATPorts)
	e.Uint16(ctaNATMinPort, to.Port())
	e.Close(ports, nat)
}
