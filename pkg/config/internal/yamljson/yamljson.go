// Package yamljson reads YAML as kubectl does, by way of JSON.
//
// Unlike sigs.k8s.io/yaml it parses a document once, tells a repeated key from
// a merged one, and knows how far aliases expand before it expands them.
package yamljson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Converter converts the documents of one file.
type Converter struct {
	// MaxExpansion is how many bytes aliases may add to the whole file.
	MaxExpansion int
	expansion    int
}

// Document is a YAML document.
type Document struct {
	JSON []byte
	// Repeated lists the keys that a mapping has more than once. The last value counts.
	Repeated []Key
}

// Key is a key of a mapping.
type Key struct {
	Name string
	Line int
}

// Convert returns the documents in text that are not empty. The text starts on
// firstLine of its file. An error is an [*Error].
func (c *Converter) Convert(text []byte, firstLine int) ([]Document, error) {
	var documents []Document
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for {
		var root yaml.Node
		err := decoder.Decode(&root)
		switch {
		case errors.Is(err, io.EOF):
			return documents, nil
		case err != nil:
			return nil, syntaxError(text, firstLine, err)
		}
		w := writer{Converter: c, lineOffset: firstLine - 1, sizes: map[*yaml.Node]int{}}
		if _, err := w.measure(root.Content[0]); err != nil {
			return nil, err
		}
		if err := w.write(root.Content[0]); err != nil {
			return nil, err
		}
		if string(w.JSON) != "null" {
			documents = append(documents, w.Document)
		}
	}
}

// writer converts one document.
type writer struct {
	*Converter
	Document
	lineOffset int
	sizes      map[*yaml.Node]int // of the anchors that have ended
}

func (w *writer) errorAt(n *yaml.Node, format string, args ...any) error {
	return &Error{Line: n.Line + w.lineOffset, Message: fmt.Sprintf(format, args...)}
}

// measure returns about how long n is as JSON, and fails if aliases expand too far. For an alias it uses the size
// that it recorded for the anchor, so a small file of nested aliases cannot make it slow. It also notes repeated
// keys.
func (w *writer) measure(n *yaml.Node) (int, error) {
	if n.Kind == yaml.AliasNode {
		size, ended := w.sizes[n.Alias]
		if !ended {
			return 0, w.errorAt(n, "the alias *%.64s must follow the end of its anchor, in the same document", n.Value)
		}
		w.expansion += size
		if w.expansion > w.MaxExpansion {
			return 0, w.errorAt(n, "aliases such as *%.64s add over %d MiB to the file, which is the limit",
				n.Value, w.MaxExpansion>>20)
		}
		return size, nil
	}
	size := len(n.Value) + len(`"",`)
	for _, child := range n.Content {
		childSize, err := w.measure(child)
		if err != nil {
			return 0, err
		}
		size += childSize
	}
	if n.Anchor != "" {
		w.sizes[n] = size
	}
	if n.Kind == yaml.MappingNode {
		w.noteRepeats(n)
	}
	return size, nil
}

func (w *writer) noteRepeats(mapping *yaml.Node) {
	seen := map[string]bool{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key := pair[0]
		if seen[key.Value] && key.Tag != mergeTag {
			w.Repeated = append(w.Repeated, Key{key.Value, key.Line + w.lineOffset})
		}
		seen[key.Value] = true
	}
}

func (w *writer) write(n *yaml.Node) error {
	switch n.Kind {
	case yaml.AliasNode:
		return w.write(n.Alias)
	case yaml.MappingNode:
		return w.writeMapping(n)
	case yaml.ScalarNode:
		return w.writeScalar(n)
	}
	w.JSON = append(w.JSON, '[')
	for _, item := range n.Content {
		if err := w.write(item); err != nil {
			return err
		}
		w.JSON = append(w.JSON, ',')
	}
	w.close(']')
	return nil
}

func (w *writer) close(bracket byte) {
	w.JSON = append(bytes.TrimSuffix(w.JSON, []byte(",")), bracket)
}

const mergeTag = "!!merge"

type member struct {
	key   string
	value *yaml.Node
}

func (w *writer) writeMapping(n *yaml.Node) error {
	members, err := w.appendMembers(make([]member, 0, len(n.Content)/2), n)
	if err != nil {
		return err
	}
	slices.SortStableFunc(members, func(a, b member) int { return strings.Compare(a.key, b.key) })
	w.JSON = append(w.JSON, '{')
	for i, m := range members {
		if i+1 < len(members) && members[i+1].key == m.key {
			continue
		}
		w.JSON = append(appendString(w.JSON, m.key), ':')
		if err := w.write(m.value); err != nil {
			return err
		}
		w.JSON = append(w.JSON, ',')
	}
	w.close('}')
	return nil
}

// appendMembers appends a mapping's members, with those that it merges in with "<<". Of several members with one key,
// the caller uses the last.
func (w *writer) appendMembers(members []member, n *yaml.Node) ([]member, error) {
	if n.Kind != yaml.MappingNode {
		return nil, w.errorAt(n, "<< needs a mapping, or a list of them")
	}
	for pair := range slices.Chunk(n.Content, 2) {
		key, value := resolve(pair[0]), resolve(pair[1])
		if key.Kind != yaml.ScalarNode {
			return nil, w.errorAt(key, "a key is a list or a mapping, as in a {{ template }} that was not filled in")
		}
		if key.Tag != mergeTag {
			members = append(members, member{key.Value, value})
			continue
		}
		merged := []*yaml.Node{value}
		if value.Kind == yaml.SequenceNode {
			merged = value.Content
		}
		for _, mapping := range slices.Backward(merged) {
			var err error
			members, err = w.appendMembers(members, resolve(mapping))
			if err != nil {
				return nil, err
			}
		}
	}
	return members, nil
}

func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// oldBooleans are the booleans of YAML 1.1. Kubernetes reads them as booleans, but version 3 of the parser as
// strings.
var oldBooleans = map[string]string{
	"y": "true", "Y": "true", "yes": "true", "Yes": "true", "YES": "true", "on": "true", "On": "true", "ON": "true",
	"n": "false", "N": "false", "no": "false", "No": "false", "NO": "false", "off": "false", "Off": "false", "OFF": "false",
}

func (w *writer) writeScalar(n *yaml.Node) error {
	if boolean, ok := oldBooleans[n.Value]; ok && n.Style == 0 {
		w.JSON = append(w.JSON, boolean...)
		return nil
	}
	if n.Tag == "!!str" || n.Tag == "!!timestamp" {
		w.JSON = appendString(w.JSON, n.Value)
		return nil
	}
	var value any
	decodeErr := n.Decode(&value)
	text, encodeErr := json.Marshal(value)
	if decodeErr != nil || encodeErr != nil {
		return w.errorAt(n, "%.64q is not a value that JSON has; put it in quotes", n.Value)
	}
	w.JSON = append(w.JSON, text...)
	return nil
}

func appendString(to []byte, s string) []byte {
	if strings.ContainsFunc(s, func(c rune) bool { return c < ' ' || c == '"' || c == '\\' }) {
		quoted, _ := json.Marshal(s) // a string always encodes
		return append(to, quoted...)
	}
	return append(append(append(to, '"'), s...), '"')
}
