package foreign

import (
	"encoding/binary"
	"math"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/kernel/iptables"
)

// iptables-nft keeps most matches and targets as the structs of linux/netfilter/xt_*.h.

func (d *decoder) xtMatch(name string, revision uint64, info []byte) {
	const tcpSize, udpSize = 12, 10
	states, inverted, onlyStates := iptables.ReadStates(info)
	switch {
	case name == "comment":
		d.comment = unix.ByteSliceToString(info)
	case name == "udp" && len(info) >= udpSize:
		d.xtPorts(info, info[8])
	case name == "tcp" && len(info) >= tcpSize:
		d.xtPorts(info, info[11])
		if option, flagMask := info[8], info[9]; option != 0 || flagMask != 0 {
			d.add(match{field: "[tcp flags]"})
		}
	case name == "conntrack" && revision >= 2 && onlyStates:
		d.add(xtStates(states, inverted))
	default:
		d.add(match{field: field("[-m " + name + "]")})
	}
}

// xtPorts reads the ranges at the start of struct xt_tcp and struct xt_udp.
func (d *decoder) xtPorts(info []byte, inverted byte) {
	for i, f := range []field{sourcePort, destPort} {
		low, high := native.Uint16(info[4*i:]), native.Uint16(info[4*i+2:])
		if low != 0 || high != math.MaxUint16 {
			ports := span{binary.BigEndian.AppendUint16(nil, low), binary.BigEndian.AppendUint16(nil, high)}
			d.add(match{field: f, spans: []span{ports}, negated: inverted&(1<<i) != 0})
		}
	}
}

// xtStates turns --ctstate into the test that nft would make.
func xtStates(states iptables.State, inverted bool) match {
	const plainStates = iptables.Invalid | iptables.Established | iptables.Related | iptables.New // numbered as in nft
	none := make([]byte, 4)
	switch {
	case states&^plainStates == 0:
		return match{connState, native.AppendUint32(nil, uint32(states)), []span{{none, none}}, !inverted}
	case states == iptables.DNAT:
		return match{connStatus, native.AppendUint32(nil, statusDNAT), []span{{none, none}}, !inverted}
	}
	return match{field: "[--ctstate]"}
}

func (d *decoder) xtTarget(name string, info []byte) {
	const noTrackFlags = 1 | 2 // XT_CT_NOTRACK and its alias, first in struct xt_ct_target_info
	if name == "CT" && len(info) >= 2 && native.Uint16(info)&noTrackFlags != 0 {
		name = "NOTRACK"
	}
	actions := map[string]Action{
		"REJECT": Reject, "NOTRACK": NoTrack, "DNAT": DNAT, "REDIRECT": DNAT,
		"SNAT": Accept, "MASQUERADE": Accept, "NFQUEUE": undecided,
	}
	d.act(actions[name], name)
}
