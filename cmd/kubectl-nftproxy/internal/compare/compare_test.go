package compare

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
)

func nodesOf(r Report) string {
	var names []string
	for _, g := range r.Groups {
		names = append(names, screen.List(g, len(g)))
	}
	return strings.Join(names, " | ")
}

func TestNodesWithoutAReport(t *testing.T) {
	groups := Sort([]Answer{
		{Node: "n1", Error: "dial tcp 10.0.0.1:10250: no route to host"},
		{Node: "n2", Error: "dial tcp 10.0.0.22:10250: no route to host"},
		{Node: "n3", Error: "pod kube-proxy-x7k2p is not running: ImagePullBackOff"},
		{Node: "n4", Error: "pod kube-proxy-9qzbd is not running: ImagePullBackOff"},
		{Node: "n5", Good: true, Report: json.RawMessage(`{}`)}, // no facts, so it agrees with no other
		{Node: "n6", Good: true, Report: json.RawMessage(`{}`)},
		{Node: "n7", Good: true, Skipped: "kube-proxy runs here"},
	})
	if got, want := nodesOf(groups), "n7 | n5 | n6 | n1, n2 | n3, n4"; got != want {
		t.Fatalf("got %s, want %s", got, want)
	}
}

func TestParse(t *testing.T) {
	exit := errors.New("exit status 2")
	for output, want := range map[string]Answer{
		"careful\n" + `{"good":true,"report":{},"text":"FIT\n"}` + "\n": {
			Good: true, Report: json.RawMessage(`{}`), Text: "FIT\n", Warnings: []string{"careful"},
		},
		`{"msg":"a log line"}`:  {Error: `{"msg":"a log line"}`},
		"nftproxy: no daemon\n": {Error: "nftproxy: no daemon"},
		"":                      {Error: exit.Error()},
	} {
		if diff := cmp.Diff(want, Parse([]byte(output), exit)); diff != "" {
			t.Errorf("%q (-want +got):\n%s", output, diff)
		}
	}
}

func TestPrint(t *testing.T) {
	var many Group
	for i := range 9 {
		many = append(many, Answer{Node: fmt.Sprint("n", i), Good: true, Text: "OK\n"})
	}
	many[4].Text = "OK\n\n3 open\n"
	var text strings.Builder
	out := screen.New(&text)
	Report{[]Group{many, {{Node: "odd", Error: "one\n\x1b[2Jtwo"}}}}.Print(out, false)
	if err := out.Flush(); err != nil {
		t.Fatal(err)
	}
	want := `== 9 nodes: n0, n1, n2, n3, n4, n5 and 3 more  (they agree; this is from n4)
OK

3 open

== 1 node: odd
NO ANSWER  one
           \x1b[2Jtwo
`
	if diff := cmp.Diff(want, text.String()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
