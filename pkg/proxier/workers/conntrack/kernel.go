package conntrack

import (
	"errors"
	"fmt"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Names from nfnetlink_conntrack.h that package nl lacks.
const (
	ctaFilter          = 25
	ctaStatusMask      = 26
	ctaFilterOrigFlags = 1
	filterProtocol     = 1 << 3 // CTA_FILTER_FLAG_CTA_PROTO_NUM
)

// kernelTable is one scope of the kernel's table. It needs two sockets, since
// flows are deleted while a dump is under way.
type kernelTable struct {
	scope
	dumps, edits socket
}

func (t *kernelTable) dump(visit func(flow) error) error {
	err := t.dumps.exchange(t.dumpRequest(), func(f flow) error {
		if f.protocol != t.protocol {
			return nil
		}
		return visit(f)
	})
	if err != nil {
		return fmt.Errorf("scan the conntrack table: %w", err)
	}
	return nil
}

func (t *kernelTable) dumpRequest() *nl.NetlinkRequest {
	// Filter on the protocol alone: older kernels invert the match of IPv6
	// addresses.
	request := t.request(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil).AddRtAttr(nl.CTA_PROTO_NUM, []byte{byte(t.protocol)})
	filter := nl.NewRtAttr(unix.NLA_F_NESTED|ctaFilter, nil)
	filter.AddRtAttr(ctaFilterOrigFlags, nl.Uint32Attr(filterProtocol))
	request.AddData(tuple)
	request.AddData(filter)
	if t.protocol == model.TCP {
		// Kernels before 5.15 ignore this, and send answered flows too.
		request.AddData(nl.NewRtAttr(nl.CTA_STATUS, nl.BEUint32Attr(0)))
		request.AddData(nl.NewRtAttr(ctaStatusMask, nl.BEUint32Attr(statusSeenReply)))
	}
	return request
}

func (t *kernelTable) get(f flow) (now flow, err error) {
	err = t.edit(nl.IPCTNL_MSG_CT_GET, f, func(reply flow) error {
		now = reply
		return nil
	})
	return now, err
}

func (t *kernelTable) delete(f flow) error {
	return t.edit(nl.IPCTNL_MSG_CT_DELETE, f, func(flow) error { return nil })
}

// edit sends a request about one flow.
func (t *kernelTable) edit(operation int, f flow, visit func(flow) error) error {
	if len(f.tuple) == 0 {
		return errMalformed // a deletion without a tuple flushes the table
	}
	request := t.request(operation, unix.NLM_F_ACK)
	request.AddData(nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, f.tuple))
	request.AddData(nl.NewRtAttr(nl.CTA_ID, nl.BEUint32Attr(f.id))) // spares a newer flow with the same tuple
	if f.zone != 0 {
		request.AddData(nl.NewRtAttr(nl.CTA_ZONE, nl.BEUint16Attr(f.zone)))
	}
	switch err := t.edits.exchange(request, visit); {
	case errors.Is(err, unix.ENOENT):
		return errGone
	case err != nil:
		return fmt.Errorf("flow to %s: %w", f.destination, err)
	}
	return nil
}

func (t *kernelTable) request(operation, flags int) *nl.NetlinkRequest {
	family := model.PerFamily[uint8]{model.IPv4: unix.AF_INET, model.IPv6: unix.AF_INET6}[t.family]
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	return request
}

func (*kernelTable) spent() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used) // fails only for a bad pointer
	return time.Duration(used.Nano())
}

func (t *kernelTable) close() {
	t.dumps.close()
	t.edits.close()
}

// socket is a netfilter socket that opens on first use. It then stays open,
// because closing one waits for the lock that nftables commits hold.
type socket struct {
	handles map[int]*nl.SocketHandle
}

// exchange sends a request, and streams the flows of the answer to visit.
func (s *socket) exchange(request *nl.NetlinkRequest, visit func(flow) error) error {
	if s.handles == nil {
		conn, err := nl.Subscribe(unix.NETLINK_NETFILTER) // to no group
		if err != nil {
			return fmt.Errorf("open a netfilter socket: %w", err)
		}
		_ = conn.SetReceiveTimeout(&unix.Timeval{Sec: 30}) // only stores the value
		s.handles = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: conn}}
	}
	request.Sockets = s.handles

	var visitErr error
	err := request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(msg []byte) bool {
		var f flow
		if f, visitErr = decodeFlow(msg); visitErr == nil {
			visitErr = visit(f)
		}
		return visitErr == nil
	})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		s.close() // a dump may be left half read
	}
	return errors.Join(err, visitErr)
}

func (s *socket) close() {
	for _, handle := range s.handles {
		handle.Close()
	}
	s.handles = nil
}
