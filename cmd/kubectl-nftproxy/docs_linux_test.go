package main

import (
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/journey"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
)

// jsonFields returns the names in the JSON tags of a type, at any depth.
func jsonFields(t reflect.Type) (names []string) {
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice:
		return jsonFields(t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			switch {
			case field.Anonymous:
				names = append(names, jsonFields(field.Type)...)
			case name != "" && name != "-":
				names = append(append(names, name), jsonFields(field.Type)...)
			}
		}
	}
	return names
}

func TestTheManualNamesEveryJSONField(t *testing.T) {
	manual, err := os.ReadFile("../../docs/json.md")
	if err != nil {
		t.Fatal(err)
	}
	for heading, report := range map[string]any{
		"explain": explain.Report{}, "trace": journey.Report{}, "flows": flows.Report{},
		"status": query.Status{}, "doctor": doctor.Report{}, "The plugin": explanation{},
	} {
		_, section, _ := strings.Cut(string(manual), "\n## "+heading+"\n")
		section, _, _ = strings.Cut(section, "\n## ")
		for _, name := range jsonFields(reflect.TypeOf(report)) {
			if !regexp.MustCompile("[`.]" + name + "[`[]").MatchString(section) {
				t.Errorf("the section %q lacks the field %s", heading, name)
			}
		}
	}
}
