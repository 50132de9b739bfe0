package yamljson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"

	yamlv2 "go.yaml.in/yaml/v2"
)

// Error is a fault in a file of YAML.
type Error struct {
	Line    int
	Message string
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %s", e.Line, e.Message) }

// The parser has no error type that holds the line.
var linePrefix = regexp.MustCompile(`^yaml: (?:line (\d+): )?`)

// commonMistakes are causes that the parser's messages do not name.
var commonMistakes = []struct {
	pattern *regexp.Regexp
	what    string
}{
	{regexp.MustCompile("(?m)^```"), "a Markdown fence"},
	{regexp.MustCompile(`(?m)^[ \t]*/[/*]`), "a comment that does not start with #"},
	{regexp.MustCompile(`(?m)^ *\t|\x{a0}`), "a tab or a no-break space, which YAML does not take for a space"},
}

// syntaxError turns the parser's err into an [*Error]. To find the line, it parses the text again with version 2 of
// the parser, which kubectl uses. Version 3 gives the start of the enclosing block, which may be far from the
// mistake.
func syntaxError(text []byte, firstLine int, err error) error {
	var precise error
	for decoder := yamlv2.NewDecoder(bytes.NewReader(text)); precise == nil; {
		precise = decoder.Decode(new(unread))
	}
	if !errors.Is(precise, io.EOF) {
		err = precise
	}

	e := &Error{Line: firstLine, Message: err.Error()}
	if match := linePrefix.FindStringSubmatch(e.Message); match != nil {
		line, _ := strconv.Atoi(match[1]) // there is none for the first line
		e.Line += max(line-1, 0)
		e.Message = e.Message[len(match[0]):]
	}
	e.Message = "not valid YAML: " + e.Message
	for _, mistake := range commonMistakes {
		if at := mistake.pattern.FindIndex(text); at != nil {
			e.Message += fmt.Sprintf(" (line %d has %s)", firstLine+bytes.Count(text[:at[0]], []byte("\n")), mistake.what)
			break
		}
	}
	return e
}

// unread is parsed but not decoded, so its aliases are not expanded.
type unread struct{}

func (*unread) UnmarshalYAML(func(any) error) error { return nil }

// Expectation says what a value must be, given the error from decoding its JSON.
// It avoids Go's names for things.
func Expectation(err error) string {
	if bad, ok := errors.AsType[*time.ParseError](err); ok {
		return fmt.Sprintf("the timestamp %.64q must be written like 2026-01-02T03:04:05Z", bad.Value)
	}
	wrong, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return err.Error()
	}
	switch kind := wrong.Type.Kind(); {
	case kind == reflect.String && (wrong.Value == "array" || wrong.Value == "object"):
		return "must be one string"
	case kind == reflect.String:
		return "must be a string (put it in quotes)"
	case kind == reflect.Bool:
		return "must be true or false, without quotes"
	case kind == reflect.Slice:
		return "must be a list"
	case strings.Contains(kind.String(), "int"):
		return "must be a whole number in range, without quotes"
	case kind == reflect.Float32:
		return "must be a number, without quotes"
	}
	return "must be a mapping"
}
