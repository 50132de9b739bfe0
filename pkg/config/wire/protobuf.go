package wire

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// An object or list is sent as magic and a runtime.Unknown that wraps it.
const magic = "k8s\x00"

// Field numbers of runtime.Unknown, any list, metav1.WatchEvent and runtime.RawExtension.
const (
	unknownRaw              = 2
	listMetadata, listItems = 1, 2
	eventType, eventObject  = 1, 2
	extensionRaw            = 1
)

// maxObject is far above what etcd stores. It keeps a garbled length from
// exhausting memory.
const maxObject = 64 << 20

var errMalformed = errors.New("malformed protobuf")

type protobuf struct{}

func (protobuf) List(r io.Reader, each func([]byte) error) (string, error) {
	s := &stream{Reader: bufio.NewReaderSize(r, 64<<10)}
	size, err := s.enterEnvelope()
	if err != nil {
		return "", err
	}
	var meta metav1.ListMeta
	for end := s.offset + size; s.offset < end; {
		number, size, err := s.header()
		if err != nil {
			return "", err
		}
		value, err := s.next(size)
		switch {
		case err != nil:
		case number == listMetadata:
			err = meta.Unmarshal(value)
		case number == listItems:
			err = each(value)
		}
		if err != nil {
			return "", err
		}
	}
	return meta.ResourceVersion, nil
}

func (p protobuf) Watch(r io.Reader, each func(watch.EventType, []byte) error) error {
	s := &stream{Reader: bufio.NewReader(r)}
	for {
		if _, err := s.Peek(1); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		length, err := s.next(4)
		if err != nil {
			return err
		}
		event, err := s.next(uint64(binary.BigEndian.Uint32(length)))
		if err != nil {
			return err
		}
		raw, err := p.Body(find(find(event, eventObject), extensionRaw))
		if err != nil {
			return err
		}
		if err := each(watch.EventType(find(event, eventType)), raw); err != nil {
			return err
		}
	}
}

func (protobuf) Body(body []byte) ([]byte, error) {
	envelope, ok := bytes.CutPrefix(body, []byte(magic))
	if raw := find(envelope, unknownRaw); ok && raw != nil {
		return raw, nil
	}
	return nil, errMalformed
}

func (protobuf) Decode(raw []byte, keep Fields, into Object) error {
	n, ok := keep.prune(raw, raw)
	if !ok {
		return errMalformed
	}
	return into.Unmarshal(raw[:n])
}

// stream reads messages whose fields are all length-delimited.
type stream struct {
	*bufio.Reader
	offset uint64
	buffer []byte
}

// enterEnvelope reads up to the wrapped message, and returns its size.
func (s *stream) enterEnvelope() (uint64, error) {
	if start, err := s.next(uint64(len(magic))); err != nil {
		return 0, err
	} else if string(start) != magic {
		return 0, errMalformed
	}
	for {
		number, size, err := s.header()
		if err != nil || number == unknownRaw {
			return size, err
		}
		if _, err := s.next(size); err != nil {
			return 0, err
		}
	}
}

func (s *stream) header() (protowire.Number, uint64, error) {
	tag, err := binary.ReadUvarint(s)
	if err != nil {
		return 0, 0, cutShort(err)
	}
	number, kind := protowire.DecodeTag(tag)
	if kind != protowire.BytesType {
		return 0, 0, errMalformed
	}
	size, err := binary.ReadUvarint(s)
	return number, size, cutShort(err)
}

func (s *stream) ReadByte() (byte, error) {
	s.offset++
	return s.Reader.ReadByte()
}

// next returns the next size bytes, in a buffer that the call after it reuses.
func (s *stream) next(size uint64) ([]byte, error) {
	if size > maxObject {
		return nil, fmt.Errorf("an object of %d bytes is over the limit of %d MiB", size, maxObject>>20)
	}
	s.offset += size
	s.buffer = slices.Grow(s.buffer[:0], int(size))[:size]
	_, err := io.ReadFull(s.Reader, s.buffer)
	return s.buffer, cutShort(err)
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
