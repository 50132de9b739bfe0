package files

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"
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

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// decode reads the documents of a file.
func (f *file) decode(content []byte) error {
	text, _, err := transform.String(unicode.BOMOverride(unicode.UTF8.NewDecoder()), string(content))
	if err != nil {
		return pathError(f.path, err)
	}
	f.blank = strings.TrimSpace(text) == ""
	documents := utilyaml.NewYAMLReader(bufio.NewReader(strings.NewReader(lineEnds.Replace(text))))
	for at := (place{path: f.path, line: 1}); ; at.line++ { // the separator's line
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%s: at the end of this document: %w", at, err)
		}
		if err := f.decodeDocument(at, document); err != nil {
			return err
		}
		at = at.after(document)
	}
}

func (f *file) decodeDocument(at place, document []byte) error {
	// YAML covers one JSON value, but slowly, and not several in a row.
	if start := bytes.TrimSpace(bytes.TrimPrefix(document, []byte("---\n"))); isJSON(start) {
		return f.decodeJSON(at.after(document[:bytes.IndexByte(document, '{')]), start)
	}
	value, err := f.yamlToJSON(at, document)
	if err != nil {
		return err
	}
	return f.decodeValue(at, value, typeMeta{})
}

// isJSON tells JSON from YAML's flow style by the quotes on the first key.
func isJSON(text []byte) bool {
	rest, ok := bytes.CutPrefix(text, []byte("{"))
	return ok && bytes.HasPrefix(bytes.TrimSpace(rest), []byte(`"`))
}

func (f *file) decodeJSON(start place, text []byte) error {
	d := json.NewDecoder(bytes.NewReader(text))
	for at, counted := start, int64(0); ; {
		var value json.RawMessage
		err := d.Decode(&value)
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return fmt.Errorf("%s: not valid JSON: %w", start.after(text[:max(syntax.Offset-1, 0)]), err)
		} else if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%s: not valid JSON: it is cut short", start.after(text))
		}
		offset := d.InputOffset() - int64(len(value))
		at, counted = at.after(text[counted:offset]), offset
		if err := f.decodeValue(at, value, typeMeta{}); err != nil {
			return err
		}
	}
}

func (f *file) yamlToJSON(at place, document []byte) ([]byte, error) {
	value, err := yaml.YAMLToJSONStrict(document)
	if err == nil {
		return value, nil
	}
	// With the lines before it, the parser's line numbers are those of the file.
	document = append(bytes.Repeat([]byte("\n"), at.line-1), document...)
	if value, err = yaml.YAMLToJSON(document); err != nil {
		return nil, fmt.Errorf("%s: not valid YAML: %s", at.path, yamlMessage(err))
	}
	// Only the strict parser refused it, so a key is repeated.
	_, err = yaml.YAMLToJSONStrict(document)
	switch repeated := yamlMessage(err); {
	case strings.Contains(repeated, `key "metadata"`) && strings.Contains(repeated, `key "kind"`):
		return nil, fmt.Errorf("%s: the document holds more than one object: put a line with --- between them", at)
	case !bytes.Contains(document, []byte("<<:")): // a merge repeats keys on purpose
		f.warnings = append(f.warnings, fmt.Sprintf("%s: %.200s; the last value is used", at.path, repeated))
	}
	return value, nil
}

// yamlMessage puts the parser's error on one line.
func yamlMessage(err error) string {
	message := strings.TrimPrefix(strings.TrimPrefix(err.Error(), "yaml: "), "unmarshal errors:\n  ")
	return strings.ReplaceAll(message, "\n  ", "; ")
}
