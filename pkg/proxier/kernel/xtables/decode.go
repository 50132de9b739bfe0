package xtables

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The library's decoder gives up on a whole chain when it meets an expression
// that it does not know, and these chains hold other people's rules. The
// decoders here take the few facts that we need and pass over the rest.

type chain struct {
	table, name string
	dropPolicy  bool
	use         int // its own rules, plus the rules that jump to it
	rules       []rule
}

func (c chain) exists() bool { return c.name != "" }

type rule struct {
	handle  uint64
	comment string
	target  string // the chain that it jumps or goes to
	accepts bool
	refuses bool // it drops or rejects
	matches bool // it applies to some packets only
	// nativeConntrack is what loading the output of "nft list" makes of a
	// conntrack match. It works, but iptables then refuses to list the table.
	nativeConntrack bool
}

// attributes calls f for each attribute of a netfilter message.
func attributes(message []byte, f func(*netlink.AttributeDecoder)) error {
	const headerSize = 4
	if len(message) < headerSize {
		return errors.New("short message")
	}
	d, err := netlink.NewAttributeDecoder(message[headerSize:])
	if err != nil {
		return err
	}
	d.ByteOrder = binary.BigEndian
	for d.Next() {
		f(d)
	}
	return d.Err()
}

// nested calls f for each attribute inside the current one.
func nested(outer *netlink.AttributeDecoder, f func(*netlink.AttributeDecoder)) {
	outer.Nested(func(d *netlink.AttributeDecoder) error {
		for d.Next() {
			f(d)
		}
		return nil
	})
}

func decodeGeneration(message []byte) (generation uint32, err error) {
	err = attributes(message, func(d *netlink.AttributeDecoder) {
		if d.Type() == unix.NFTA_GEN_ID {
			generation = d.Uint32()
		}
	})
	return generation, err
}

func decodeChain(message []byte) (c chain, err error) {
	err = attributes(message, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case unix.NFTA_CHAIN_TABLE:
			c.table = d.String()
		case unix.NFTA_CHAIN_NAME:
			c.name = d.String()
		case unix.NFTA_CHAIN_POLICY:
			c.dropPolicy = expr.VerdictKind(d.Uint32()) == expr.VerdictDrop
		case unix.NFTA_CHAIN_USE:
			c.use = int(d.Uint32())
		}
	})
	return c, err
}

func decodeRule(message []byte) (r rule, err error) {
	err = attributes(message, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case unix.NFTA_RULE_HANDLE:
			r.handle = d.Uint64()
		case unix.NFTA_RULE_EXPRESSIONS:
			nested(d, r.decodeExpression)
		case unix.NFTA_RULE_USERDATA:
			// Type, length, value; nft and iptables write only a comment here.
			if data := d.Bytes(); len(data) > 2 && data[0] == commentUserData {
				r.comment = cString(data[2:])
			}
		}
	})
	return r, err
}

func (r *rule) decodeExpression(element *netlink.AttributeDecoder) {
	var name string
	nested(element, func(d *netlink.AttributeDecoder) {
		if d.Type() == unix.NFTA_EXPR_NAME {
			name = d.String()
			return
		}
		switch name {
		case "counter", "log":
		case "immediate":
			nested(d, r.decodeImmediate)
		case "reject":
			r.refuses = true
		case "target":
			target, _ := decodeExtension(d)
			r.refuses = target == "REJECT"
		case "match":
			if match, info := decodeExtension(d); match == "comment" {
				r.comment = cString(info)
			} else {
				r.matches = true
			}
		case "ct":
			r.matches, r.nativeConntrack = true, true
		default:
			r.matches = true
		}
	})
}

func (r *rule) decodeImmediate(d *netlink.AttributeDecoder) {
	if d.Type() != unix.NFTA_IMMEDIATE_DATA {
		return
	}
	nested(d, func(d *netlink.AttributeDecoder) {
		if d.Type() == unix.NFTA_DATA_VERDICT {
			nested(d, r.decodeVerdict)
		}
	})
}

func (r *rule) decodeVerdict(d *netlink.AttributeDecoder) {
	switch d.Type() {
	case unix.NFTA_VERDICT_CODE:
		kind := expr.VerdictKind(d.Int32())
		r.accepts, r.refuses = kind == expr.VerdictAccept, kind == expr.VerdictDrop
	case unix.NFTA_VERDICT_CHAIN:
		r.target = d.String()
	}
}

// decodeExtension reads an iptables match or target, which number their
// attributes alike.
func decodeExtension(data *netlink.AttributeDecoder) (name string, info []byte) {
	nested(data, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case unix.NFTA_MATCH_NAME:
			name = d.String()
		case unix.NFTA_MATCH_INFO:
			info = d.Bytes()
		}
	})
	return name, info
}

func cString(b []byte) string {
	s, _, _ := bytes.Cut(b, []byte{0})
	return string(s)
}
