package wire

import (
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// Fields says, by protobuf field number, which fields of a message are wanted.
// Most of an object is of no use to a proxy (managedFields, targetRef, the last
// applied configuration), and cutting that out is far cheaper than decoding it.
// A nil Fields wants everything.
type Fields []Field

// Field says which part of a field is wanted. The zero value wants none.
type Field struct {
	wanted bool
	fields Fields
	keys   []string
}

// All wants the whole of a field.
var All = Field{wanted: true}

// Message wants some fields of a message.
func Message(fields Fields) Field { return Field{wanted: true, fields: fields} }

// Keys wants some entries of a map.
func Keys(keys ...string) Field { return Field{wanted: true, keys: keys} }

const mapKey = 1

// prune copies the wanted fields of src to dst, and returns their size. Nothing
// moves forward, so dst may overlap src if it starts no later.
func (f Fields) prune(dst, src []byte) (n int, ok bool) {
	if f == nil {
		return copy(dst, src), true
	}
	for len(src) > 0 {
		number, tagEnd, valueStart, end := split(src)
		if end < 0 {
			return 0, false
		}
		field, value := src[:end], src[valueStart:end]
		src = src[end:]
		if int(number) >= len(f) {
			continue
		}
		switch want := &f[number]; {
		case !want.wanted:
		case want.keys != nil && !slices.Contains(want.keys, string(find(value, mapKey))):
		case want.fields == nil || tagEnd == valueStart:
			n += copy(dst[n:], field)
		default:
			copy(dst[n:], field[:tagEnd])
			size, ok := want.fields.prune(dst[n+valueStart:], value)
			if !ok {
				return 0, false
			}
			putPaddedVarint(dst[n+tagEnd:n+valueStart], size)
			n += valueStart + size
		}
	}
	return n, true
}

// putPaddedVarint fills b, so that a length can shrink without moving what follows it.
func putPaddedVarint(b []byte, v int) {
	for i := range b {
		b[i] = byte(v>>(7*i)) | 0x80
	}
	b[len(b)-1] &^= 0x80
}

// split measures the first field of message. Its length, if it has one, lies
// between tagEnd and valueStart. If it is malformed, end is negative.
func split(message []byte) (number protowire.Number, tagEnd, valueStart, end int) {
	number, kind, tagEnd := protowire.ConsumeTag(message)
	if tagEnd < 0 {
		return 0, 0, 0, -1
	}
	var value []byte
	var size int
	if kind == protowire.BytesType {
		value, size = protowire.ConsumeBytes(message[tagEnd:])
		valueStart = tagEnd + size - len(value)
	} else {
		size = protowire.ConsumeFieldValue(number, kind, message[tagEnd:])
		valueStart = tagEnd
	}
	if size < 0 {
		return 0, 0, 0, -1
	}
	return number, tagEnd, valueStart, tagEnd + size
}

// find returns the value of a field, or nil.
func find(message []byte, wanted protowire.Number) []byte {
	for len(message) > 0 {
		number, _, valueStart, end := split(message)
		if end < 0 {
			break
		}
		if number == wanted {
			return message[valueStart:end]
		}
		message = message[end:]
	}
	return nil
}
