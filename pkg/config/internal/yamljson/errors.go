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

var (
	// The parser has no error type that holds the line.
	linePrefix = regexp.MustCompile(`^yaml: (?:line (\d+): )?`)
	falseSpace = regexp.MustCompile(`(?m)^ *\t|\x{a0}`)
)

// syntaxError finds the line of err with version 2 of the parser, as kubectl
// does. Version 3 gives the start of the enclosing block, which may be far away.
func syntaxError(text []byte, firstLine int, err error) error {
	var closer error
	for decoder := yamlv2.NewDecoder(bytes.NewReader(text)); closer == nil; {
		closer = decoder.Decode(new(unread))
	}
	if !errors.Is(closer, io.EOF) {
		err = closer
	}

	e := &Error{Line: firstLine, Message: err.Error()}
	if match := linePrefix.FindStringSubmatch(e.Message); match != nil {
		line, _ := strconv.Atoi(match[1]) // there is none for the first line
		e.Line += max(line-1, 0)
		e.Message = e.Message[len(match[0]):]
	}
	e.Message = "not valid YAML: " + e.Message
	// An editor does not show these, and the parser does not name them.
	if at := falseSpace.FindIndex(text); at != nil {
		e.Message += fmt.Sprintf(" (line %d has a tab or a no-break space, which YAML does not take for a space)",
			firstLine+bytes.Count(text[:at[0]], []byte("\n")))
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
