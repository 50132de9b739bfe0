package iptables

import (
	"bytes"
	"math"
	"net"
	"net/netip"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/netfilter"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// extension is an xt match or target. Its data is the same in both back ends.
type extension struct {
	name     string
	revision uint8
	data     []byte
}

// The structs of linux/netfilter/xt_*.h. Go lays them out as C does.
type (
	commentInfo [256]byte

	tcpInfo struct {
		sourcePorts, destinationPorts [2]uint16
		_                             [4]uint8
	}

	markInfo struct { // xt_mark_mtinfo1 and xt_connmark_mtinfo1
		mark, mask uint32
		inverted   uint8
		_          [3]uint8
	}

	connmarkTargetInfo struct { // xt_connmark_tginfo2, in the mode that sets
		mark, _, packetMask uint32
		_                   [4]uint8
	}

	markTargetInfo struct{ mark, mask uint32 } // xt_mark_tginfo2

	conntrackInfo struct { // xt_conntrack_mtinfo3
		_                          [2][16]byte
		originalAddr, originalMask [16]byte
		_                          [4][16]byte
		_                          [2]uint32
		protocol                   uint16
		_, originalPort, _, _      uint16
		flags, invertedFlags       uint16
		states, _                  uint16
		_, originalPortHigh, _, _  uint16
	}
)

// The data of the targets, for IPv4 and IPv6. REJECT takes its --reject-with value, from ipt_REJECT.h or ip6t_REJECT.h.
// MASQUERADE takes a struct nf_nat_ipv4_multi_range_compat or nf_nat_range.
var (
	portUnreachable = model.PerFamily[uint32]{3, 4}
	tcpReset        = model.PerFamily[uint32]{7, 6}
	masqueradeInfo  = model.PerFamily[[]byte]{aligned([5]uint32{1, fullyRandom}), aligned([10]uint32{fullyRandom})}
)

const fullyRandom = unix.NF_NAT_RANGE_PROTO_RANDOM_FULLY

// Flags of conntrackInfo.
const (
	byState        = 1 << 0
	byProtocol     = 1 << 1
	byOriginalAddr = 1 << 3
	byOriginalPort = 1 << 9
)

// bytesOf returns the memory of a struct that holds no pointers.
func bytesOf[T any](v *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)) }

// load reads a struct. What b is too short for is zero.
func load[T any](b []byte) (v T) {
	copy(bytesOf(&v), b)
	return v
}

// aligned returns a struct's bytes, padded as by XT_ALIGN.
func aligned[T any](v T) []byte {
	b := bytesOf(&v)
	return append(b, make([]byte, -len(b)&7)...)
}

// matches returns r's conditions other than its addresses and protocol. They are in the order that kubelet and
// kube-proxy write them in. Both look for a rule with "iptables -C", which finds it only if the order is the same,
// and would otherwise add a duplicate.
func (r Rule) matches() (list []extension) {
	if r.TCPPort != 0 {
		info := tcpInfo{sourcePorts: [2]uint16{0, math.MaxUint16}, destinationPorts: [2]uint16{r.TCPPort, r.TCPPort}}
		list = append(list, extension{"tcp", 0, aligned(info)})
	}
	if r.Mark != 0 {
		info := markInfo{mark: r.Mark, mask: r.Mark}
		if r.NotMark {
			info.inverted = 1
		}
		list = append(list, extension{"mark", 1, aligned(info)})
	}
	if r.Tag != model.NoTag {
		list = append(list, extension{"connmark", 1, aligned(markInfo{mark: uint32(r.Tag), mask: model.TagMask})})
	}
	if r.States != 0 {
		list = append(list, extension{"conntrack", 3, aligned(r.conntrack())})
	}
	if r.Comment == "" {
		return list
	}
	var text commentInfo
	copy(text[:len(text)-1], r.Comment)
	comment := extension{"comment", 0, text[:]}
	if r.Target == Jump {
		return append(list, comment)
	}
	return slices.Insert(list, 0, comment)
}

func (m Match) conntrack() conntrackInfo {
	info := conntrackInfo{flags: byState, states: uint16(m.States)}
	if m.NotStates {
		info.invertedFlags = byState
	}
	if to := m.Original; to.Addr.IsValid() {
		info.flags |= byProtocol | byOriginalPort
		info.protocol = uint16(to.Protocol)
		info.originalPort, info.originalPortHigh = to.Port, to.Port
		if !to.IsNodePort() {
			info.flags |= byOriginalAddr
			copy(info.originalAddr[:], to.Addr.AsSlice())
			copy(info.originalMask[:], net.CIDRMask(to.Addr.BitLen(), to.Addr.BitLen()))
		}
	}
	return info
}

// targetExtension reports false if r's target is a plain verdict.
func (r Rule) targetExtension(family model.Family) (extension, bool) {
	switch r.Target {
	case SetMark:
		return extension{"MARK", 2, aligned(markTargetInfo{r.Bits, r.Bits})}, true
	case FlipMark:
		return extension{"MARK", 2, aligned(markTargetInfo{r.Bits, 0})}, true
	case FlipConnMark:
		return extension{"CONNMARK", 2, aligned(connmarkTargetInfo{mark: r.Bits, packetMask: math.MaxUint32})}, true
	case Reject:
		return extension{"REJECT", 0, aligned(portUnreachable[family])}, true
	case Reset:
		return extension{"REJECT", 0, aligned(tcpReset[family])}, true
	case Masquerade:
		return extension{"MASQUERADE", 0, masqueradeInfo[family]}, true
	}
	return extension{}, false
}

func (e extension) equal(o extension) bool {
	return e.name == o.name && e.revision == o.revision && bytes.Equal(e.data, o.data)
}

// readMatch adds an xt match to r. It then encodes what it has read, and sets r.Unknown unless that gives the same
// bytes. So an option or inversion that this code does not know cannot be overlooked.
func (r *Rule) readMatch(family model.Family, e extension) {
	repeated := false
	switch e.name {
	case "comment":
		r.Comment = unix.ByteSliceToString(e.data)
		return
	case "tcp":
		repeated = r.TCPPort != 0
		r.TCPPort = load[tcpInfo](e.data).destinationPorts[0]
	case "mark":
		repeated = r.Mark != 0
		info := load[markInfo](e.data)
		r.Mark, r.NotMark = info.mark, info.inverted != 0
	case "connmark":
		repeated = r.Tag != model.NoTag
		r.Tag = model.Tag(load[markInfo](e.data).mark)
	case "conntrack":
		repeated = r.States != 0
		r.readConntrack(family, load[conntrackInfo](e.data))
	case "state": // the older spelling of --ctstate
		if r.States == 0 {
			r.States = State(load[uint32](e.data))
			return
		}
	}
	if repeated || !slices.ContainsFunc(Rule{Match: r.Match}.matches(), e.equal) {
		r.Unknown = true
	}
}

func (m *Match) readConntrack(family model.Family, info conntrackInfo) {
	m.States = State(info.states)
	m.NotStates = info.invertedFlags&byState != 0
	if info.flags&byOriginalPort != 0 {
		addr, _ := netip.AddrFromSlice(info.originalAddr[:netfilter.AddrLen[family]])
		m.Original = model.Frontend{Addr: addr, Port: info.originalPort, Protocol: model.Protocol(info.protocol)}
	}
}

// ReadStates reads the data of a conntrack match of revision 2 or 3. It reports false if that tests more than --ctstate.
func ReadStates(data []byte) (states State, inverted, ok bool) {
	const stateAlias = 1 << 13 // it was written as -m state
	info := load[conntrackInfo](data)
	return State(info.states), info.invertedFlags&byState != 0, info.flags&^stateAlias == byState
}

// readTarget sets r's target from an extension.
func (r *Rule) readTarget(family model.Family, e extension) {
	if e.name == "REJECT" {
		r.Target = Reject // with any ICMP error
	}
	value := load[uint32](e.data)
	for _, c := range []Rule{
		{Target: SetMark, Bits: value}, {Target: FlipMark, Bits: value}, {Target: FlipConnMark, Bits: value},
		{Target: Masquerade}, {Target: Reset},
	} {
		if written, _ := c.targetExtension(family); e.equal(written) {
			r.Target, r.Bits = c.Target, c.Bits
		}
	}
}

// readPrefix turns an address and its mask into a prefix.
func (m *Match) readPrefix(addr, mask []byte) netip.Prefix {
	ip, _ := netip.AddrFromSlice(addr)
	ones, size := net.IPMask(mask).Size()
	if size == 0 { // the mask has holes
		m.Unknown = true
	}
	if ones == 0 {
		return netip.Prefix{}
	}
	return netip.PrefixFrom(ip, ones)
}

func (r Rule) protocol() uint8 {
	if r.TCPPort != 0 || r.Target == Reset {
		return unix.IPPROTO_TCP
	}
	return 0
}

func maskOf(p netip.Prefix) []byte { return net.CIDRMask(p.Bits(), p.Addr().BitLen()) }
