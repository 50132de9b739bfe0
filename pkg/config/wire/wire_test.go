package wire

import (
	"bytes"
	"io"
	"reflect"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	serializer "k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/watch"
)

var nameAndOneLabel = Fields{1: Message(Fields{1: All, 11: Keys("wanted")})}

var sample = v1.Service{
	ObjectMeta: metav1.ObjectMeta{
		Name: "web", Namespace: "shop", Generation: 7,
		Labels: map[string]string{"other": strings.Repeat("x", 20000), "wanted": "yes"},
	},
	Spec: v1.ServiceSpec{ClusterIP: "10.96.0.1"},
}

func encodeList(t testing.TB, items ...v1.Service) []byte {
	var b bytes.Buffer
	if err := serializer.NewSerializer(nil, nil).Encode(&v1.ServiceList{ListMeta: metav1.ListMeta{ResourceVersion: "5"}, Items: items}, &b); err != nil {
		t.Fatal(err)
	}
	return b.Bytes()
}

func TestListHandsOutItemsBeforeItEnds(t *testing.T) {
	r := bytes.NewReader(encodeList(t, sample, sample, sample, sample, sample, sample))
	want := v1.Service{ObjectMeta: metav1.ObjectMeta{Name: "web", Labels: map[string]string{"wanted": "yes"}}}
	var unread []int
	version, err := protobuf{}.List(r, func(raw []byte) error {
		var got v1.Service
		err := protobuf{}.Decode(raw, nameAndOneLabel, &got)
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
		unread = append(unread, r.Len())
		return err
	})
	if err != nil || version != "5" || len(unread) != 6 || unread[0] == 0 {
		t.Errorf("version %q, error %v, bytes unread at each item %v", version, err, unread)
	}
}

func TestGarbledLengthIsRefused(t *testing.T) {
	err := protobuf{}.Watch(strings.NewReader("<html>"), nil)
	if err == nil || !strings.Contains(err.Error(), "over the limit of 64 MiB") {
		t.Errorf("got %v", err)
	}
}

// Whatever the generated code decodes must give the same wanted fields when pruned first.
func FuzzDecode(f *testing.F) {
	raw, _ := sample.Marshal()
	f.Add(raw)
	f.Add(raw[:50])
	f.Fuzz(func(t *testing.T, raw []byte) {
		var whole, part v1.Service
		wholeErr := whole.Unmarshal(raw)
		partErr := protobuf{}.Decode(bytes.Clone(raw), Fields{1: Message(Fields{1: All})}, &part)
		if wholeErr == nil && partErr == nil && part.Name != whole.Name {
			t.Errorf("name %q, want %q", part.Name, whole.Name)
		}
	})
}

// No input may cause a panic, or an item that the input does not hold.
func FuzzStreams(f *testing.F) {
	f.Add(encodeList(f, v1.Service{}))
	f.Add([]byte(`{"metadata":{"resourceVersion":"1"},"items":[{}]}`))
	f.Add([]byte(`{"type":"ADDED","object":{}}`))
	f.Fuzz(func(t *testing.T, input []byte) {
		each := func(raw []byte) error {
			if !bytes.Contains(input, raw) {
				t.Errorf("item %q is not in the input", raw)
			}
			return protobuf{}.Decode(bytes.Clone(raw), nameAndOneLabel, new(v1.Service))
		}
		for _, format := range []Format{protobuf{}, jsonFormat{}} {
			open := func() io.Reader { return bytes.NewReader(input) }
			_, _ = format.List(open(), each)
			_ = format.Watch(open(), func(_ watch.EventType, raw []byte) error { return each(raw) })
		}
	})
}
