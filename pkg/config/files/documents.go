package files

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"

	"github.com/nftproxy/nftproxy/pkg/config/internal/yamljson"
)

const (
	// maxYAMLDocument is lower than maxFileSize, as parsing takes 40 times the size in memory.
	maxYAMLDocument = 32 << 20
	// maxExpansion is what YAML aliases may add to a file.
	maxExpansion = 16 << 20
)

// place is where an object is: the line on which its document starts and, in a
// list, the path to it.
type place struct {
	path string
	line int
	item string
}

func (p place) String() string {
	if p.item == "" {
		return fmt.Sprintf("%s:%d", p.path, p.line)
	}
	return fmt.Sprintf("%s:%d: %s", p.path, p.line, p.item)
}

func (p place) after(text []byte) place {
	p.line += bytes.Count(text, []byte("\n"))
	return p
}

// decode reads the documents of a file.
func (f *file) decode(content []byte) error {
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), content)
	if err != nil {
		return pathError(f.path, err)
	}
	// A large dump from kubectl is one JSON value, and mostly indentation. Compact it once, so that the later passes
	// have less to read.
	var compact bytes.Buffer
	if jsonStart.Match(text) && json.Compact(&compact, text) == nil {
		return f.decodeValue(place{path: f.path, line: 1}, compact.Bytes(), typeMeta{})
	}

	text = bytes.ReplaceAll(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
	converter := &yamljson.Converter{MaxExpansion: maxExpansion}
	documents := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(text)))
	f.empty = true
	for at := (place{path: f.path, line: 1}); ; at.line++ { // the separator's line
		document, err := documents.Read()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf("%s: at the end of this document: %w", at, err)
		}
		if err := f.decodeDocument(at, document, converter); err != nil {
			return err
		}
		at = at.after(document)
	}
}

// value is a document as JSON.
type value struct {
	at  place
	raw json.RawMessage
}

// directives matches a part of a file that has only YAML directives, comments and empty lines, and so is no document.
var directives = regexp.MustCompile(`^(?:(?:[%#].*)?\n)*$`)

func (f *file) decodeDocument(at place, document []byte, converter *yamljson.Converter) error {
	if directives.Match(document) {
		return nil
	}
	// Try JSON first. The YAML parser reads a JSON value too, but slowly, and it cannot read several in a row.
	values, jsonErr := jsonValues(at, document)
	if values == nil {
		var err error
		values, err = f.yamlValues(at, document, converter)
		if err != nil {
			return cmp.Or(jsonErr, err)
		}
	}
	for _, v := range values {
		f.empty = false
		if err := f.decodeValue(v.at, v.raw, typeMeta{}); err != nil {
			return err
		}
	}
	return nil
}

// jsonStart tells JSON from YAML's flow style by the quotes on the first key.
var jsonStart = regexp.MustCompile(`^(?:---\n)?\s*((?:\[\s*)?\{\s*")`)

// jsonValues returns nothing, and no error, if document does not look like JSON.
func jsonValues(at place, document []byte) ([]value, error) {
	match := jsonStart.FindSubmatchIndex(document)
	if match == nil {
		return nil, nil
	}
	start, text := at.after(document[:match[2]]), bytes.TrimSpace(document[match[2]:])
	d := json.NewDecoder(bytes.NewReader(text))
	var values []value
	for at, counted := start, int64(0); ; {
		var raw json.RawMessage
		err := d.Decode(&raw)
		switch syntax, invalid := errors.AsType[*json.SyntaxError](err); {
		case invalid:
			return nil, fmt.Errorf("%s: not valid JSON: %w", start.after(text[:max(syntax.Offset-1, 0)]), err)
		case errors.Is(err, io.EOF):
			return values, nil
		case err != nil:
			return nil, fmt.Errorf("%s: not valid JSON: it is cut short", start.after(text))
		}
		offset := d.InputOffset() - int64(len(raw))
		at, counted = at.after(text[counted:offset]), offset
		values = append(values, value{at, raw})
	}
}

func (f *file) yamlValues(at place, text []byte, converter *yamljson.Converter) ([]value, error) {
	if len(text) > maxYAMLDocument {
		return nil, fmt.Errorf("%s: %d bytes is over the limit of %d MiB for one YAML document: split it, or use JSON",
			at, len(text), maxYAMLDocument>>20)
	}
	documents, err := converter.Convert(text, at.line)
	if bad, ok := errors.AsType[*yamljson.Error](err); ok {
		return nil, fmt.Errorf("%s: %s", place{path: at.path, line: bad.Line}, bad.Message)
	}
	var values []value
	for _, d := range documents {
		repeats := func(name string) bool {
			return slices.ContainsFunc(d.Repeated, func(k yamljson.Key) bool { return k.Name == name })
		}
		if repeats("kind") && repeats("metadata") {
			return nil, fmt.Errorf("%s: the document holds more than one object: put a line with --- between them", at)
		}
		for _, key := range d.Repeated[:min(len(d.Repeated), 10)] {
			f.warn(place{path: at.path, line: key.Line}, "the key %.64q is repeated; the last value is used", key.Name)
		}
		values = append(values, value{at, d.JSON})
	}
	return values, err
}
