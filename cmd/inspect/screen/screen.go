// Package screen prints what the commands report, for people and for scripts.
//
// Names and messages come from objects that anyone may have written, so all
// text is escaped on its way out. Only a [Style] reaches the terminal as a
// control sequence.
package screen

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/term"
)

// Style is how a terminal shows a cell.
type Style string

// The styles, as SGR parameters.
const (
	Plain   Style = ""
	Heading Style = "1"
	Faint   Style = "2"
	Good    Style = "32"
	Doubt   Style = "33"
	Bad     Style = "1;31"
)

// Cell is a piece of text in one style.
type Cell struct {
	text  string
	style Style
}

// Text returns a cell in style s.
func (s Style) Text(text string) Cell { return Cell{Escape(text), s} }

// Textf is Text with a format.
func (s Style) Textf(format string, args ...any) Cell { return s.Text(fmt.Sprintf(format, args...)) }

// Blank is the cell of a column that a row leaves empty.
var Blank Cell

// Row is a line of a table.
type Row []Cell

// Row returns a row whose cells are all in style s.
func (s Style) Row(texts ...string) (row Row) {
	for _, text := range texts {
		row = append(row, s.Text(text))
	}
	return row
}

// Screen writes blocks of aligned rows, with a blank line between them.
type Screen struct {
	to            io.Writer
	out           bytes.Buffer
	colour, begun bool
}

// New returns a screen that uses colour if w is a terminal that wants it.
func New(w io.Writer) *Screen {
	f, isFile := w.(*os.File)
	colour := isFile && term.IsTerminal(int(f.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
	return &Screen{to: w, colour: colour}
}

// Block writes rows with their columns aligned. A row's last cell widens no column.
func (s *Screen) Block(rows ...Row) {
	if s.begun && len(rows) > 0 {
		s.out.WriteByte('\n')
	}
	widths := map[int]int{}
	for _, row := range rows {
		for i, cell := range row[:len(row)-1] {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell.text))
		}
	}
	for _, row := range rows {
		const gap = 2
		for i, cell := range row {
			s.cell(cell)
			if i < len(row)-1 {
				s.out.WriteString(strings.Repeat(" ", widths[i]+gap-utf8.RuneCountInString(cell.text)))
			}
		}
		s.out.WriteByte('\n')
		s.begun = true
	}
}

// Table writes rows under the names of their columns. Without rows it writes nothing.
func (s *Screen) Table(rows []Row, columns ...string) {
	if len(rows) > 0 {
		s.Block(append([]Row{Heading.Row(columns...)}, rows...)...)
	}
}

func (s *Screen) cell(c Cell) {
	if s.colour && c.style != Plain {
		fmt.Fprintf(&s.out, "\x1b[%sm%s\x1b[0m", c.style, c.text)
	} else {
		s.out.WriteString(c.text)
	}
}

// Flush writes the blocks out.
func (s *Screen) Flush() error {
	_, err := s.out.WriteTo(s.to)
	return err
}

// Escape spells out, as Go does, every character that is not visible text.
func Escape(text string) string {
	var escaped strings.Builder
	for _, c := range text { // a stray byte becomes U+FFFD
		if unicode.IsPrint(c) {
			escaped.WriteRune(c)
		} else {
			escaped.WriteString(strings.Trim(strconv.QuoteRune(c), "'"))
		}
	}
	return escaped.String()
}

// JSON writes v indented. It also escapes the control and format characters
// that JSON allows in a string, since terminals act on some of them.
func JSON(w io.Writer, v any) error {
	text, err := json.MarshalIndent(v, "", "  ")
	if err != nil {
		return err
	}
	out := new(bytes.Buffer)
	for _, c := range string(text) + "\n" {
		if c == '\n' || unicode.IsPrint(c) {
			out.WriteRune(c)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, c) {
			fmt.Fprintf(out, `\u%04x`, unit)
		}
	}
	_, err = out.WriteTo(w)
	return err
}

// Endpoint gives an address with its pod and node, as far as they are known.
func Endpoint(addr netip.AddrPort, pod, node string) string {
	switch {
	case pod != "" && node != "":
		return fmt.Sprintf("%s (%s on %s)", addr, pod, node)
	case pod != "":
		return fmt.Sprintf("%s (%s)", addr, pod)
	case node != "":
		return fmt.Sprintf("%s (on %s)", addr, node)
	}
	return addr.String()
}
