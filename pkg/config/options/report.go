package options

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// report collects what is wrong with a configuration, so that one run shows it all.
type report struct {
	file     string
	flagOf   map[string]string // the flag that set a field, if one did
	problems []string
	warnings []string
}

func (r *report) setBy(path, flag string) {
	if r.flagOf[path] == "" {
		r.flagOf[path] = flag
	}
}

// name gives a field's path, with the flag that set it.
func (r *report) name(path string) string {
	if flag := r.flagOf[path]; flag != "" {
		return fmt.Sprintf("%s (--%s)", path, flag)
	}
	return path
}

func (r *report) invalid(path, format string, args ...any) {
	r.problems = append(r.problems, r.name(path)+": "+fmt.Sprintf(format, args...))
}

func (r *report) warn(format string, args ...any) {
	r.warnings = append(r.warnings, oneLine(fmt.Sprintf(format, args...)))
}

// warnOf adds one warning for all the names, if there are any.
func (r *report) warnOf(what string, names []string) {
	if len(names) > 0 {
		r.warn("%s: %s", what, strings.Join(names, ", "))
	}
}

func (r *report) err() error {
	if len(r.problems) == 0 {
		return nil
	}
	subject := "invalid configuration"
	if r.file != "" {
		subject += " in " + r.file
	}
	return errors.New(oneLine(subject + ": " + strings.Join(r.problems, "; ")))
}

// oneLine keeps a user's text from breaking a line or driving a terminal.
func oneLine(text string) string {
	return strings.Join(strings.FieldsFunc(text, func(c rune) bool { return c == ' ' || !unicode.IsPrint(c) }), " ")
}
