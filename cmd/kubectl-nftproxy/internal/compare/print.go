package compare

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// maxNames bounds the nodes that the heading of a group names.
const maxNames = 6

// Print writes the names of each group's nodes, and the longest of their answers.
func (r Report) Print(out *screen.Screen, all bool) {
	for _, g := range r.Groups {
		a := slices.MaxFunc(g, func(a, b Answer) int { return cmp.Compare(len(a.Text), len(b.Text)) })
		style := screen.Heading
		if !a.Good {
			style = screen.Bad
		}
		heading := screen.Row{style.Textf("== %s: %s", model.Count(len(g), "node"), screen.List(g, screen.Limit(maxNames, all)))}
		if len(g) > 1 && a.Skipped == "" {
			heading = append(heading, screen.Faint.Textf("(they agree; this is from %s)", a.Node))
		}
		rows := []screen.Row{heading}
		add := func(style screen.Style, label, text string) {
			for line := range strings.Lines(text) {
				rows = append(rows, screen.Row{style.Text(label + strings.TrimSuffix(line, "\n"))})
				label = strings.Repeat(" ", len(label))
			}
		}
		add(screen.Faint, "SKIPPED  ", a.Skipped)
		add(screen.Bad, "NO ANSWER  ", a.Error)
		add(screen.Bad, "BLOCKED  ", a.Blocker)
		add(screen.Doubt, "", strings.Join(a.Warnings, "\n"))
		add(screen.Plain, "", a.Text)
		out.Block(rows...)
	}
}

// String gives the name of the node.
func (a Answer) String() string { return a.Node }
