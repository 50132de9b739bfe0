// Package compare sorts the answers of many nodes into groups that agree. It does no I/O.
package compare

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
)

// Answer is what came of asking one node. One of Report, Skipped and Error is set.
type Answer struct {
	Node string `json:"node"`
	// Good is false if the node gave bad news, or none.
	Good   bool            `json:"good"`
	Report json.RawMessage `json:"report,omitempty"`
	// Text is the node's own wording of Report.
	Text  string        `json:"-"`
	Facts *screen.Facts `json:"-"`
	// Warnings is what the command wrote beside its report.
	Warnings []string `json:"warnings,omitempty"`
	// Blocker is what the plugin has against the node, whatever its report says.
	Blocker string `json:"blocker,omitempty"`
	// Skipped says why the question does not apply to the node.
	Skipped string `json:"skipped,omitempty"`
	Error   string `json:"error,omitempty"`
}

// Failed is the answer of a node that could not be asked.
func Failed(err error) Answer { return Answer{Error: err.Error()} }

// Skipped is the answer of a node that need not be asked.
func Skipped(reason string) Answer { return Answer{Good: true, Skipped: reason} }

// Parse reads the output of a command, in which other lines may surround the
// envelope. With an envelope, runErr is only its exit status.
func Parse(output []byte, runErr error) Answer {
	var a Answer
	for line := range bytes.Lines(output) {
		var e screen.Envelope
		if json.Unmarshal(line, &e) == nil && e.Report != nil {
			a.Good, a.Report, a.Text, a.Facts = e.Good, e.Report, e.Text, e.Facts
		} else if text := string(bytes.TrimSpace(line)); text != "" {
			a.Warnings = append(a.Warnings, text)
		}
	}
	switch {
	case a.Report != nil:
		return a
	case a.Warnings != nil:
		return Answer{Error: strings.Join(a.Warnings, "\n")}
	}
	return Failed(cmp.Or(runErr, errors.New("the command wrote no report")))
}

// Group is the answers that agree, by node name.
type Group = []Answer

// Report is the answers of all nodes.
type Report struct {
	Groups []Group `json:"groups"`
}

// Sort groups answers. Skipped nodes come first, and then the larger groups, so
// that the odd node is at the end of the output, next to the prompt.
func Sort(answers []Answer) Report {
	answers = slices.SortedFunc(slices.Values(answers), func(a, b Answer) int { return strings.Compare(a.Node, b.Node) })
	groups := screen.GroupBy(answers, func(a Answer) string {
		return fmt.Sprintf("%t %q %q %q %q", a.Good, a.Skipped, a.Blocker, generic(a.Node, a.Error), a.facts())
	})
	slices.SortStableFunc(groups, func(a, b []Answer) int { return cmp.Or(a[0].rank()-b[0].rank(), len(b)-len(a)) })
	return Report{groups}
}

// facts is what must be equal for reports to agree. One without facts agrees with no other.
func (a Answer) facts() (known []string) {
	switch {
	case a.Facts != nil:
		known = slices.Clone(a.Facts.Exact)
		for _, message := range a.Facts.Messages {
			known = append(known, generic(a.Node, message))
		}
	case a.Report != nil:
		known = []string{a.Node}
	}
	slices.Sort(known)
	return slices.Compact(known)
}

func (a Answer) rank() int {
	switch {
	case a.Skipped != "":
		return 0
	case a.Good:
		return 1
	}
	return 2
}

var (
	// A DaemonSet's or a preflight's pod name ends in random characters, which include no vowel.
	podSuffix = regexp.MustCompile(`-([b-df-hj-np-tv-xz2-9]{5}){1,2}\b`)
	ipv6      = regexp.MustCompile(`\b[0-9a-f]{1,4}(:[0-9a-f]{0,4}){2,}`)
	// A number, an IPv4 address or a duration, but not the digits that end a name such as web-2.
	number = regexp.MustCompile(`(^|[^\w-])\d[\d.hmnµs]*`)
)

// generic takes out of a message what is particular to a node: its name, its
// pod's name, addresses and numbers.
func generic(node, message string) string {
	message = regexp.MustCompile(`\b`+regexp.QuoteMeta(node)+`\b`).ReplaceAllString(message, "NODE")
	message = podSuffix.ReplaceAllString(message, "-POD")
	message = ipv6.ReplaceAllString(message, "#")
	return number.ReplaceAllString(message, "$1#")
}
