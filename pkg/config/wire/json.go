package wire

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// jsonFormat serves clientConnection.contentType: application/json, which some
// proxies in front of an API server need.
type jsonFormat struct{}

func (jsonFormat) List(r io.Reader, each func([]byte) error) (string, error) {
	d := json.NewDecoder(r)
	var meta metav1.ListMeta
	var raw json.RawMessage
	err := within(d, '{', func() error {
		key, err := d.Token()
		switch {
		case err != nil:
			return err
		case key == "metadata":
			return d.Decode(&meta)
		case key != "items":
			return d.Decode(&raw)
		}
		return within(d, '[', func() error {
			if err := d.Decode(&raw); err != nil {
				return err
			}
			return each(raw)
		})
	})
	return meta.ResourceVersion, cutShort(err)
}

// within calls member for each member of the next value, which must start with open or be null.
func within(d *json.Decoder, open json.Delim, member func() error) error {
	if token, err := d.Token(); err != nil || token == nil {
		return err
	} else if token != open {
		return fmt.Errorf("malformed JSON list: %v in place of %v", token, open)
	}
	for d.More() {
		if err := member(); err != nil {
			return err
		}
	}
	_, err := d.Token()
	return err
}

func (jsonFormat) Watch(r io.Reader, each func(watch.EventType, []byte) error) error {
	for d := json.NewDecoder(r); ; {
		var event metav1.WatchEvent
		if err := d.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := each(watch.EventType(event.Type), event.Object.Raw); err != nil {
			return err
		}
	}
}

func (jsonFormat) Body(body []byte) ([]byte, error) { return body, nil }

func (jsonFormat) Decode(raw []byte, _ Fields, into Object) error { return json.Unmarshal(raw, into) }
