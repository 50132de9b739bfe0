// Package doctor judges whether a node is fit to run the proxy. It has three steps:
//
//  1. [NeedsOf] works out what a configuration and its objects ask of the node. A running daemon does this itself, and
//     sends the result to the command.
//  2. [Observe] reads the node. It binds no port, takes no lock and commits no transaction, so it is safe beside a
//     running proxy.
//  3. [Judge] compares the two. It is pure, so tests can give it faults that a real kernel cannot be made to have.
//
// [Swap] adds what would change if nftproxy replaced kube-proxy, and is pure too.
package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

// Level says how much a finding matters.
type Level string

// The levels. Only Fail makes a node unfit.
const (
	OK   Level = "ok"
	Note Level = "note"
	Warn Level = "warn"
	Fail Level = "fail"
	// Unknown is for a check that could not tell.
	Unknown Level = "unknown"
)

// Finding is one result of a check.
type Finding struct {
	Check   string `json:"check"`
	Level   Level  `json:"level"`
	Message string `json:"message"`
	// Fix is set for every finding that is not OK.
	Fix string `json:"fix,omitempty"`
}

// Report is the verdict on a node.
type Report struct {
	Fit bool `json:"fit"`
	// Basis says where the configuration and the objects came from.
	Basis    string    `json:"basis"`
	Findings []Finding `json:"findings"`
}

// NewReport sums findings up.
func NewReport(basis string, findings []Finding) *Report {
	return &Report{!slices.ContainsFunc(findings, func(f Finding) bool { return f.Level == Fail }), basis, findings}
}

// Facts returns what the plugin compares between nodes: the findings that are not OK. The OK ones hold details, such as
// the kernel's version, in which healthy nodes may differ.
func (r *Report) Facts() (f screen.Facts) {
	for _, finding := range r.Findings {
		if finding.Level != OK {
			f.AddMessage(finding.Check, finding.Level, finding.Message)
		}
	}
	return f
}

// findings collects the results of one check.
type findings struct {
	check string
	list  []Finding
}

func (f *findings) add(level Level, fix, format string, args ...any) {
	if finding := (Finding{f.check, level, fmt.Sprintf(format, args...), fix}); !slices.Contains(f.list, finding) {
		f.list = append(f.list, finding)
	}
}

// otherwise adds an OK finding if there is no other.
func (f *findings) otherwise(format string, args ...any) {
	if len(f.list) == 0 {
		f.add(OK, "", format, args...)
	}
}

// unknown records that the check could not read the node. It does nothing if err is nil.
func (f *findings) unknown(err error) {
	if err != nil {
		f.add(Unknown, "run doctor as root with CAP_NET_ADMIN, in the host's network namespace", "cannot tell: %v", err)
	}
}

var styles = map[Level]screen.Style{
	OK: screen.Good, Note: screen.Plain, Warn: screen.Doubt, Unknown: screen.Doubt, Fail: screen.Bad,
}

// Print writes the report for people. Unless all is set, it shows only the
// first few findings that have the same fix.
func (r *Report) Print(out *screen.Screen, all bool) {
	const maxAlike = 10
	count := map[Level]int{}
	var rows []screen.Row
	for rest := r.Findings; len(rest) > 0; {
		first := rest[0]
		n := slices.IndexFunc(rest, func(f Finding) bool {
			return f.Check != first.Check || f.Level != first.Level || f.Fix != first.Fix
		})
		if n < 0 {
			n = len(rest)
		}
		shown, more := screen.Cut(rest[:n], screen.Limit(maxAlike, all), "of these", screen.Blank, screen.Blank)
		for _, f := range shown {
			level := styles[f.Level].Text(strings.ToUpper(string(f.Level)))
			rows = append(rows, screen.Row{level, screen.Plain.Text(f.Check), screen.Plain.Text(f.Message)})
		}
		rows = append(rows, more...)
		if first.Fix != "" {
			rows = append(rows, screen.Row{screen.Blank, screen.Blank, screen.Heading.Text("fix: " + first.Fix)})
		}
		count[first.Level] += n
		rest = rest[n:]
	}

	verdict := screen.Good.Text("FIT")
	totals := model.Count(count[Fail], "failure") + ", " + model.Count(count[Warn], "warning")
	if count[Unknown] > 0 {
		verdict, totals = screen.Doubt.Text("UNSURE"), fmt.Sprintf("%s, %d unknown", totals, count[Unknown])
	}
	if !r.Fit {
		verdict = screen.Bad.Text("UNFIT")
	}
	out.Block(
		screen.Row{verdict, screen.Heading.Text(totals)},
		screen.Row{screen.Blank, screen.Plain.Text("judged by " + r.Basis)})
	out.Block(rows...)
}
