// Package wire reads the API server's answers one object at a time, so that
// memory does not grow with the length of a list.
package wire

import (
	"fmt"
	"io"
	"mime"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
)

// Object is a pointer to an API type.
type Object interface {
	Unmarshal([]byte) error
}

// Format is an encoding of the API. The raw objects that it hands out are valid
// only until the callback returns.
type Format interface {
	// List calls each for every item, and returns the list's resourceVersion.
	// A list that is cut short is an error.
	List(r io.Reader, each func(raw []byte) error) (resourceVersion string, err error)
	// Watch calls each for every event, until r ends or each fails.
	Watch(r io.Reader, each func(event watch.EventType, raw []byte) error) error
	// Body returns the raw object of an answer that is a single object.
	Body(body []byte) (raw []byte, err error)
	// Decode fills in at least the fields that keep names. It overwrites raw.
	Decode(raw []byte, keep Fields, into Object) error
}

// For returns the format that a Content-Type header names.
func For(contentType string) (Format, error) {
	switch mediaType, _, _ := mime.ParseMediaType(contentType); mediaType {
	case runtime.ContentTypeProtobuf:
		return protobuf{}, nil
	case runtime.ContentTypeJSON:
		return jsonFormat{}, nil
	}
	return nil, fmt.Errorf("the answer has content type %q, not protobuf or JSON: is this an API server?", contentType)
}
