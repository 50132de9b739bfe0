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
	// Good is false if the node's report shows a fault, or if the node could not be asked.
	Good   bool            `json:"good"`
	Report json.RawMessage `json:"report,omitempty"`
	// Text is the node's own wording of Report.
	Text  string        `json:"-"`
	Facts *screen.Facts `json:"-"`
	// Warnings is what the command wrote beside its report.
	Warnings []string `json:"warnings,omitempty"`
	// Blocker is set by preflight if the swap would fail on this node for a reason that doctor cannot see.
	Blocker string `json:"blocker,omitempty"`
	// Skipped says why the question does not apply to the node.
	Skipped string `json:"skipped,omitempty"`
	Error   string `json:"error,omitempty"`
}

// Failed is the answer of a node that could not be asked.
func Failed(err error) Answer { return Answer{Error: err.Error()} }

// Skipped is the answer of a node that need not be asked.
func Skipped(reason string) Answer { return Answer{Good: true, Skipped: reason} }

// Parse reads the output of a command on a node. Lines other than the [screen.Envelope] become warnings or, if there is
// no envelope, the error. runErr is ignored if there is an envelope, since the command exits with status 2 for a bad
// report.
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

// facts returns what must be equal for two reports to agree. A report without facts agrees with no other.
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
	// podSuffix matches the random end of a pod's name: 5 characters for a DaemonSet's pod, and 10 for preflight's.
	// They include no vowel. See alphanums in
	// https://github.com/kubernetes/apimachinery/blob/v0.37.2/pkg/util/rand/rand.go.
	podSuffix = regexp.MustCompile(`-([b-df-hj-np-tv-xz2-9]{5}){1,2}\b`)
	ipv6      = regexp.MustCompile(`\b[0-9a-f]{1,4}(:[0-9a-f]{0,4}){2,}`)
	// A number, an IPv4 address or a duration, but not the digits that end a name such as web-2.
	number = regexp.MustCompile(`(^|[^\w-])\d[\d.hmnµs]*`)
)

// generic masks what is particular to a node in a message: its name, its pod's name, addresses and numbers. So "n1 has
// 750 entries" and "n2 has 812 entries" both become "NODE has # entries", and agree.
func generic(node, message string) string {
	message = regexp.MustCompile(`\b`+regexp.QuoteMeta(node)+`\b`).ReplaceAllString(message, "NODE")
	message = podSuffix.ReplaceAllString(message, "-POD")
	message = ipv6.ReplaceAllString(message, "#")
	return number.ReplaceAllString(message, "$1#")
}
