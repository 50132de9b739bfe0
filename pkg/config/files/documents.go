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
	"strconv"
	"strings"

	yamlv2 "go.yaml.in/yaml/v2"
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
	if f.blank = strings.TrimSpace(text) == ""; f.blank {
		f.warnings = append(f.warnings, f.path+": the file is empty")
	}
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

// value is a document as JSON.
type value struct {
	at  place
	raw json.RawMessage
}

// directives matches what may stand before the first separator, and is no document.
var directives = regexp.MustCompile(`^(?:(?:[%#].*)?\n)*$`)

func (f *file) decodeDocument(at place, document []byte) error {
	if directives.Match(document) {
		return nil
	}
	// YAML covers one JSON value, but slowly, and not several in a row.
	values, jsonErr := jsonValues(at, document)
	if values == nil {
		raw, err := f.yamlToJSON(at, document)
		if err != nil {
			return cmp.Or(jsonErr, err)
		}
		values = []value{{at, raw}}
	}
	for _, v := range values {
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
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return nil, fmt.Errorf("%s: not valid JSON: %w", start.after(text[:max(syntax.Offset-1, 0)]), err)
		} else if errors.Is(err, io.EOF) {
			return values, nil
		} else if err != nil {
			return nil, fmt.Errorf("%s: not valid JSON: it is cut short", start.after(text))
		}
		offset := d.InputOffset() - int64(len(raw))
		at, counted = at.after(text[counted:offset]), offset
		values = append(values, value{at, raw})
	}
}

// maxYAMLDocument is lower than MaxFileSize, as parsing takes 60 times the size in memory.
const maxYAMLDocument = 32 << 20

func (f *file) yamlToJSON(at place, document []byte) ([]byte, error) {
	if len(document) > maxYAMLDocument {
		return nil, fmt.Errorf("%s: %d bytes is over the limit of %d MiB for one YAML document: split it, or use JSON", at, len(document), maxYAMLDocument>>20)
	}
	if checkSyntax(document) == nil {
		if raw, err := yaml.YAMLToJSONStrict(document); err == nil {
			return raw, nil
		}
	}
	// With the lines before it, the parser's line numbers are those of the file.
	document = append(bytes.Repeat([]byte("\n"), at.line-1), document...)
	raw, err := yaml.YAMLToJSON(document)
	if err = cmp.Or(err, checkSyntax(document)); err != nil {
		return nil, syntaxError(at, err)
	}
	// Only the strict parser refused it, so a key is repeated.
	_, err = yaml.YAMLToJSONStrict(document)
	switch repeated := yamlMessage(err); {
	case strings.Contains(repeated, `key "metadata"`) && strings.Contains(repeated, `key "kind"`):
		return nil, fmt.Errorf("%s: the document holds more than one object: put a line with --- between them", at)
	case !bytes.Contains(document, []byte("<<:")): // a merge repeats keys on purpose
		f.warn(at, "%.200s; the last value is used", repeated)
	}
	return raw, nil
}

// checkSyntax reads a document to its end. YAMLToJSON stops where the first value
// ends, and would pass over what follows a wrongly indented first line.
func checkSyntax(document []byte) error {
	for d := yamlv2.NewDecoder(bytes.NewReader(document)); ; {
		if err := d.Decode(new(unread)); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

type unread struct{}

func (*unread) UnmarshalYAML(func(any) error) error { return nil }

var yamlLine = regexp.MustCompile(`^line (\d+): (.*)`)

// syntaxError moves the parser's line, if it gives one, to the front.
func syntaxError(at place, err error) error {
	message := yamlMessage(err)
	if match := yamlLine.FindStringSubmatch(message); match != nil {
		at.line, _ = strconv.Atoi(match[1])
		message = match[2]
	}
	if strings.HasSuffix(message, "cannot start any token") {
		message += ", such as a tab in the indentation or a backquote"
	}
	return fmt.Errorf("%s: not valid YAML: %s", at, message)
}

// yamlMessage puts the parser's error on one line.
func yamlMessage(err error) string {
	message := strings.TrimPrefix(strings.TrimPrefix(err.Error(), "yaml: "), "unmarshal errors:\n  ")
	return strings.ReplaceAll(message, "\n  ", "; ")
}
