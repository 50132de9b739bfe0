package xtables

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// signature starts the comment of each of our rules. The comment says all
	// that the rule does, and is how we know it: iptables-restore writes the
	// same rule with other expressions, which vary with its version.
	signature = "nftproxy: "

	commentUserData = 0
)

// newRule is a rule to be written.
type newRule struct {
	comment string
	match   []expr.Any
	verdict expr.Verdict
}

func accept(what string, match ...expr.Any) newRule {
	return newRule{signature + what, match, expr.Verdict{Kind: expr.VerdictAccept}}
}

// -m mark --mark M/M -j ACCEPT
func acceptMark(mark uint32) newRule {
	value := binary.NativeEndian.AppendUint32(nil, mark)
	return accept(fmt.Sprintf("Service traffic marked %#x", mark),
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: value, Xor: make([]byte, 4)},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value})
}

// -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
func acceptEstablished() newRule {
	var info xt.ConntrackMtinfo3
	info.MatchFlags = uint16(xt.ConntrackState)
	info.StateMask = uint16(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED)
	return accept("established connections", &expr.Match{Name: "conntrack", Rev: 3, Info: &info})
}

// -p tcp --dport PORT -j ACCEPT
func acceptHealthPort(port uint16) newRule {
	return accept(fmt.Sprintf("health check node port %d", port),
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Payload{Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2, DestRegister: 1},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: binary.BigEndian.AppendUint16(nil, port)})
}

// -j CHAIN
func jump(chain, comment string) newRule {
	return newRule{comment: comment, verdict: expr.Verdict{Kind: expr.VerdictJump, Chain: chain}}
}

// addRule puts r at the head of a chain, or with netlink.Append at its end.
func (t table) addRule(chain string, where netlink.HeaderFlags, r newRule) netlink.Message {
	var list []netlink.Attribute
	for _, e := range slices.Concat(r.match, []expr.Any{&expr.Counter{}, &r.verdict}) {
		encoded := must(expr.Marshal(netfilterFamily[t.family], e))
		list = append(list, netlink.Attribute{Type: netlink.Nested | unix.NFTA_LIST_ELEM, Data: encoded})
	}
	// Both iptables and nft show a comment in this form; nft loses a comment match.
	comment := slices.Concat([]byte{commentUserData, byte(len(r.comment) + 1)}, []byte(r.comment), []byte{0})
	return t.ruleMessage(unix.NFT_MSG_NEWRULE, netlink.Create|where, chain,
		netlink.Attribute{Type: netlink.Nested | unix.NFTA_RULE_EXPRESSIONS, Data: must(netlink.MarshalAttributes(list))},
		netlink.Attribute{Type: unix.NFTA_RULE_USERDATA, Data: comment})
}
