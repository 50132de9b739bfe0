package config

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// apiObject is a pointer to an API type.
type apiObject[T any] interface {
	*T
	runtime.Object
	Unmarshal([]byte) error
}

var errListCut = errors.New("the answer is not a whole list")

// listEach sends a list request, and decodes the items one at a time as they arrive. client-go would decode them all
// at once, which takes ten times the memory that the proxy needs otherwise. Asking for pages would not help, because
// older API servers read each page from etcd instead of from their cache.
func listEach[T any, P apiObject[T]](ctx context.Context, request *rest.Request, each func(P)) (metav1.ListMeta, error) {
	var meta metav1.ListMeta
	body, err := request.Stream(ctx)
	if err != nil {
		return meta, err
	}
	defer body.Close()

	r := bufio.NewReader(body)
	if start, _ := r.Peek(len(protobufMagic)); string(start) == protobufMagic {
		err = splitProtobuf(r, &meta, each)
	} else {
		err = splitJSON(json.NewDecoder(r), &meta, each)
	}
	switch {
	case err != nil:
		return meta, fmt.Errorf("%w: %w", errListCut, err)
	case meta.ResourceVersion == "":
		// Some other server may have answered "{}". Taking that for an empty list would delete every Service.
		return meta, errors.New("the answer is not a list: it has no resourceVersion")
	}
	return meta, nil
}

// A list in protobuf is four magic bytes, and then a runtime.Unknown whose Raw field holds the list. See
// https://github.com/kubernetes/apimachinery/blob/v0.37.2/pkg/runtime/serializer/protobuf/protobuf.go
const (
	protobufMagic = "k8s\x00"
	unknownRaw    = 2 // the field of runtime.Unknown
	listMetadata  = 1 // the fields of every list
	listItems     = 2
)

func splitProtobuf[T any, P apiObject[T]](r *bufio.Reader, meta *metav1.ListMeta, each func(P)) error {
	_, _ = r.Discard(len(protobufMagic)) // the caller has seen it
	return eachField(r, func(number protowire.Number, list io.Reader) error {
		if number != unknownRaw {
			return nil
		}
		var value bytes.Buffer
		return eachField(bufio.NewReader(list), func(number protowire.Number, field io.Reader) error {
			value.Reset()
			if _, err := value.ReadFrom(field); err != nil {
				return err
			}
			switch number {
			case listMetadata:
				return meta.Unmarshal(value.Bytes())
			case listItems:
				item := P(new(T))
				if err := item.Unmarshal(value.Bytes()); err != nil {
					return err
				}
				each(item)
			}
			return nil
		})
	})
}

// eachField calls read for each field of a protobuf message. All fields must be length-delimited, as those of
// runtime.Unknown and of lists are.
func eachField(r *bufio.Reader, read func(protowire.Number, io.Reader) error) error {
	for {
		tag, err := binary.ReadUvarint(r)
		if errors.Is(err, io.EOF) {
			return nil
		}
		size, sizeErr := binary.ReadUvarint(r)
		if err != nil || sizeErr != nil {
			return io.ErrUnexpectedEOF
		}
		number, _ := protowire.DecodeTag(tag)
		field := &io.LimitedReader{R: r, N: int64(size)}
		if err := read(number, field); err != nil {
			return err
		}
		if _, err := r.Discard(int(field.N)); err != nil {
			return io.ErrUnexpectedEOF
		}
	}
}

func splitJSON[T any, P apiObject[T]](d *json.Decoder, meta *metav1.ListMeta, each func(P)) error {
	return eachMember(d, '{', func() error {
		key, err := d.Token()
		switch {
		case err != nil:
			return err
		case key == "metadata":
			return d.Decode(meta)
		case key != "items":
			return d.Decode(new(json.RawMessage))
		}
		return eachMember(d, '[', func() error {
			item := P(new(T))
			if err := d.Decode(item); err != nil {
				return err
			}
			each(item)
			return nil
		})
	})
}

// eachMember calls read for each member of the next JSON object or array, as open says. null counts as empty.
func eachMember(d *json.Decoder, open json.Delim, read func() error) error {
	token, err := d.Token()
	if err != nil || token == nil {
		return err
	}
	if token != open {
		return fmt.Errorf("found %.64v in place of %v", token, open)
	}
	for d.More() {
		if err := read(); err != nil {
			return err
		}
	}
	_, err = d.Token()
	return err
}
