package options

import (
	"encoding/json"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/spf13/pflag"
	"k8s.io/kube-proxy/config/v1alpha1"
)

const manualPath = "../../../docs/configuration.md"

// row is a line of one of the manual's tables of settings.
type row struct {
	flags, fields []string
	literalZero   bool
	defaults      []string // nil in a table without that column
}

func manualRows(t *testing.T) (rows []row) {
	t.Helper()
	code := regexp.MustCompile("`([^`]+)`")
	spans := func(cell string) []string {
		list := []string{}
		for _, match := range code.FindAllStringSubmatch(cell, -1) {
			list = append(list, match[1])
		}
		return list
	}
	for paragraph := range strings.SplitSeq(readText(t, manualPath), "\n\n") {
		if !strings.HasPrefix(paragraph, "| Flag | Field |") {
			continue
		}
		for _, line := range strings.Split(strings.TrimSpace(paragraph), "\n")[2:] {
			cells := strings.Split(line[1:len(line)-1], "|")
			r := row{flags: spans(cells[0]), fields: spans(cells[1]), literalZero: strings.Contains(cells[1], "†")}
			if len(cells) > 2 {
				r.defaults = spans(cells[2])
			}
			rows = append(rows, r)
		}
	}
	return rows
}

// addFields adds the type of each setting in a structure, under its path.
func addFields(types map[string]reflect.Type, prefix string, structure reflect.Type) {
	for field := range structure.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		isGroup := field.Type.Kind() == reflect.Struct && !reflect.PointerTo(field.Type).Implements(reflect.TypeFor[json.Unmarshaler]())
		switch {
		case field.Name == "TypeMeta":
		case name == "":
			addFields(types, prefix, field.Type)
		case isGroup:
			addFields(types, prefix+name+".", field.Type)
		default:
			types[prefix+name] = field.Type
		}
	}
}

func TestManualListsEveryFlagAndField(t *testing.T) {
	var want, got []string
	NewFlags().set.VisitAll(func(flag *pflag.Flag) { want = append(want, "--"+flag.Name) })
	types := map[string]reflect.Type{}
	addFields(types, "", reflect.TypeFor[v1alpha1.KubeProxyConfiguration]())
	for path := range types {
		want = append(want, path)
	}
	for _, r := range manualRows(t) {
		got = slices.Concat(got, r.flags, r.fields)
		for _, path := range r.fields {
			if typ, ok := types[path]; ok && r.literalZero != (typ.Kind() == reflect.Pointer) {
				t.Errorf("the manual is wrong about a zero in %s", path)
			}
		}
	}
	if diff := cmp.Diff(want, got, cmpopts.SortSlices(strings.Compare)); diff != "" {
		t.Errorf("%s (-missing +surplus):\n%s", manualPath, diff)
	}
	for _, gate := range []string{gateExternalIPs, gateLocalhostNodePorts} {
		if !strings.Contains(readText(t, manualPath), "| `"+gate+"` |") {
			t.Errorf("the manual lacks the gate %s", gate)
		}
	}
}

func TestManualGivesEachFlagItsFieldAndDefault(t *testing.T) {
	f := NewFlags()
	for _, r := range manualRows(t) {
		for _, name := range r.flags {
			flag := f.set.Lookup(strings.TrimPrefix(name, "--"))
			if flag == nil {
				t.Fatalf("there is no flag %s", name)
			}
			if len(r.fields) > 0 && r.fields[0] != f.fields[flag.Name] {
				t.Errorf("%s sets %q, but the manual says %s", name, f.fields[flag.Name], r.fields[0])
			}
			if stated := strings.Join(r.defaults, ""); r.defaults != nil && stated != strings.Trim(flag.DefValue, "[]") {
				t.Errorf("%s defaults to %q, but the manual says %q", name, flag.DefValue, stated)
			}
		}
	}
}
