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

// unusedZone is one that no packet is in. The zones that Open vSwitch's users give out are mostly low, or above 64,000.
const unusedZone = 28276

// KeepReplies goes on translating the replies of a deleted UDP flow, for some whole seconds.
//
// It makes an entry like the old one, whose original direction alone is in another zone. So the
// server's packets find it, while the client's do not, and meet the rules as a new flow.
// It does nothing for a flow that had a zone, and fails on a kernel without zones.
func (t *Table) KeepReplies(f Flow, d time.Duration) error {
	if f.Zoned() {
		return nil
	}
	return t.edit(msgNew, model.FamilyOf(f.Destination.Addr()), func(e *netfilter.Encoder) {
		original := openTuple(e, nl.CTA_TUPLE_ORIG, f.Protocol, f.Source, f.Destination)
		e.Uint16(ctaTupleZone, unusedZone)
		e.Close(original)
		// The kernel applies the translations to this tuple.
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
