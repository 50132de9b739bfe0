package yamljson

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"
)

func convert(text string) ([]Document, error) {
	return (&Converter{MaxExpansion: 1 << 20}).Convert([]byte(text), 11)
}

func TestReadsWhatKubectlReads(t *testing.T) {
	for _, text := range []string{
		`[yes, No, on, OFF, y, "yes", 'no', !!str on, true, False, ~, null, "", '', tRUE]`,
		`[1, -1, +1, 010, 0x10, 0o10, 0b11, 08, 1_000, 1.5, 1e3, .5, 1.0, 9223372036854775807, "1", 1.2.3.4, 10:20, fd00::1]`,
		`[2026-01-02, 2026-01-02T03:04:05Z, !!binary aGk=, !other text, <<, "<<", =]`,
		`["a\tb\n\"c\"\\ \u00e9 \x01 <&>", é, 'it''s']`,
		"a: |\n  one\n  two\nb: >-\n  one\n  two\nc:\nd: []\ne: {}\n80: f\n",
		`{a: 1, b: 2, a: {c: 3}}`,
		`{base: &b {p: 1, q: {r: 2}}, over: {<<: *b, q: {s: 3}}, under: {p: 0, <<: *b}, same: *b}`,
		`{a: &a {p: 1}, b: &b {<<: *a, p: 2, q: 2}, list: {<<: [*a, *b, {r: 3}]}, quoted: {"<<": *a}}`,
		`{a: &k key, *k : 1, b: [&v "x,", *v]}`,
	} {
		var got, want any
		documents, err := convert(text)
		if err != nil {
			t.Errorf("%s: %v", text, err)
			continue
		}
		theirs, err := yaml.YAMLToJSON([]byte(text))
		if err != nil || json.Unmarshal(theirs, &want) != nil || json.Unmarshal(documents[0].JSON, &got) != nil {
			t.Fatalf("%s: %v: got %s, want %s", text, err, documents[0].JSON, theirs)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s: -kubectl +ours:\n%s", text, diff)
		}
	}
}

func TestRepeatedKeysAreNotMergedOnes(t *testing.T) {
	documents, err := convert("a: &a\n  p: 1\n  p: 2\nb:\n  <<: *a\n  <<: *a\n  p: 3\nb: *a\n")
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff([]Key{{"p", 13}, {"b", 18}}, documents[0].Repeated); diff != "" {
		t.Error(diff)
	}
}

func TestErrors(t *testing.T) {
	doubling := "a0: &a0 {k: v}\n"
	for i := range 100 {
		doubling += fmt.Sprintf("a%d: &a%[1]d {<<: [*a%d, *a%[2]d]}\n", i+1, i)
	}
	long := "a: &a " + strings.Repeat("x", 100_000) + "\n"
	for text, want := range map[string]string{
		long + "b: [" + strings.Repeat("*a,", 5000) + "]": "line 12: aliases such as *a add over 1 MiB to the file",
		strings.Repeat(long+"b: *a\n---\n", 11):           "line 42: aliases such as *a add over 1 MiB to the file",
		doubling:                                          "add over 1 MiB to the file",
		"a: &a [*a]":                                      "line 11: the alias *a must follow the end of its anchor",
		"a: &a 1\n---\nb: *a":                             "line 13: the alias *a must follow the end of its anchor",
		"a:\n  <<: 1":                                     "line 12: << needs a mapping",
		"a: 1\nb: {{ .Values.b }}":                        "line 12: a key is a list or a mapping, as in a {{ template }}",
		"a: .inf":                                         `line 11: ".inf" is not a value that JSON has`,
		"a:\n  b: 1\n  c: 2\n  d: e: f\n":                 "line 14: not valid YAML: mapping values are not allowed",
		"```yaml\na: 1\n```":                              "(line 11 has a Markdown fence)",
		"// note\n{\"a\": 1}":                             "(line 11 has a comment that does not start with #)",
		"a:\n\tb: 1":                                      "(line 12 has a tab",
	} {
		if _, err := convert(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q\ngot  %v\nwant %s", text, err, want)
		}
	}
}
