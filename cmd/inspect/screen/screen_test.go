package screen

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"

	"pgregory.net/rapid"
)

func TestBlocksAreAligned(t *testing.T) {
	var out strings.Builder
	s := New(&out)
	s.Block(Heading.Row("A", "B", "C"), Row{Bad.Text("zoné"), Plain.Text("x\t"), Plain.Text("y")}, Row{Plain.Text("a long last cell")})
	s.Block()
	s.Block(Row{Plain.Text("next")})
	const want = "A     B    C\nzoné  x\\t  y\na long last cell\n\nnext\n"
	if err := s.Flush(); err != nil || out.String() != want {
		t.Errorf("got %v and\n%s", err, &out)
	}
}

func TestTextStaysText(t *testing.T) {
	invisible := func(c rune) bool { return !unicode.IsPrint(c) }
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.String().Draw(t, "text")
		if got := Escape(text + "\x9b"); strings.ContainsFunc(got, invisible) || !strings.HasSuffix(got, "\ufffd") {
			t.Fatalf("Escape gives %q", got)
		}
		var out strings.Builder
		var back string
		if JSON(&out, text) != nil || json.Unmarshal([]byte(out.String()), &back) != nil || back != text || strings.ContainsFunc(strings.TrimSuffix(out.String(), "\n"), invisible) {
			t.Fatalf("JSON gives %q", out.String())
		}
	})
}
