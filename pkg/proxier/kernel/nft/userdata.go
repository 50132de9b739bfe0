package nft

import (
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/pkg/proxier/ruleset/rule"
)

// userData is what nft stores beside an object for its own use: a list of
// type, length and value. The kernel does not read it, but nft needs it to list
// a set in a form that it can load again.
type userData []byte

// Types of user data, from libnftnl's include/libnftnl/udata.h, and the nft tool's own numbers for what they describe.
// nft reads those back to print a set's "typeof".
const (
	elementComment = 0

	setKeyOrder, setDataOrder   = 0, 1
	setKeyTypeof, setDataTypeof = 3, 4
	setComment                  = 7
	orderHost, orderBigEndian   = 1, 2

	exprPayload, exprMeta, exprConcat, exprNumgen = 7, 9, 13, 23

	headerTransport, headerIP, headerIP6     = 11, 12, 13
	fieldDestPort, fieldIPDest, fieldIP6Dest = 2, 12, 9
)

func (u userData) put(kind int, value []byte) userData {
	return append(append(u, byte(kind), byte(len(value))), value...)
}

func (u userData) text(kind int, s string) userData { return u.put(kind, append([]byte(s), 0)) }

// comment returns an element's comment. Neither we nor nft store any other user data with an element.
func (u userData) comment() string {
	if len(u) < 2 || u[0] != elementComment {
		return ""
	}
	return unix.ByteSliceToString(u[2:])
}

func setUserData(s *rule.Set, family model.Family) (u userData) {
	if len(s.Key) == 1 {
		u = u.put(setKeyOrder, word(orderBigEndian))
	}
	if len(s.Value) == 1 && s.Value[0].Field().Source == rule.MetaPriority {
		u = u.put(setDataOrder, word(orderHost))
	} else if len(s.Value) == 1 {
		u = u.put(setDataOrder, word(orderBigEndian))
	}
	if s.Typeof() {
		u = u.put(setKeyTypeof, typeof(s.Key, family))
		if s.Value != nil {
			u = u.put(setDataTypeof, typeof(s.Value, family))
		}
	}
	if s.Comment != "" {
		u = u.text(setComment, s.Comment)
	}
	return u
}

// typeof encodes the expression that nft prints after "typeof" in a set's declaration.
func typeof(columns []rule.Column, family model.Family) userData {
	var parts userData
	for i, c := range columns {
		var part userData
		switch field := c.Field(); {
		case field.Source == rule.Protocol:
			part = expression(exprMeta, words(unix.NFT_META_L4PROTO))
		case field.Source == rule.MetaPriority:
			part = expression(exprMeta, words(unix.NFT_META_PRIORITY))
		case field.Source == rule.DestPort:
			part = expression(exprPayload, words(headerTransport, fieldDestPort))
		case field.Source == rule.Random:
			part = expression(exprNumgen, words(unix.NFT_NG_RANDOM, field.N, 0))
		case family == model.IPv4:
			part = expression(exprPayload, words(headerIP, fieldIPDest))
		default:
			part = expression(exprPayload, words(headerIP6, fieldIP6Dest))
		}
		if len(columns) == 1 {
			return part
		}
		parts = parts.put(i, part)
	}
	return expression(exprConcat, parts)
}

func expression(kind uint32, body userData) userData { return words(kind).put(1, body) }

// words encodes each value as an item of user data, with the types 0, 1, 2 and so on.
func words(values ...uint32) (u userData) {
	for i, v := range values {
		u = u.put(i, word(v))
	}
	return u
}
