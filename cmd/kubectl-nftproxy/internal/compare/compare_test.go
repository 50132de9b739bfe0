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

func nodesOf(groups []Group) string {
	var names []string
	for _, g := range groups {
		names = append(names, g.names(true))
	}
	return strings.Join(names, " | ")
}

// Each case has two reports of healthy nodes, and edits that make a third differ from the first.
var reports = []struct {
	name  string
	facts Facts
	a, b  string
	odd   map[string]string
}{{
	name:  "status",
	facts: Status,
	a: `{"version":"v1","node":"a","ready":true,"time":"2027-01-01T12:00:00Z","lastSync":"2027-01-01T11:59:00Z",
		"services":10,"watches":[{"resource":"services","staleSeconds":0}],"pending":0}`,
	b: `{"version":"v1","node":"b","ready":true,"time":"2027-01-01T12:00:01Z","lastSync":"2027-01-01T12:00:00Z",
		"services":11,"pending":1,"repairs":1,"lastRepair":"2027-01-01T08:00:00Z"}`,
	odd: map[string]string{
		`"node":"a"`:       `"waiting":{}`,
		`"v1"`:             `"v2"`,
		`"ready":true`:     `"ready":false`,
		`"staleSeconds":0`: `"staleSeconds":40`,
		`"lastSync"`:       `"lastRepair"`,
		`"pending":0`:      `"problems":[{"service":"default/web","reason":"OverLimit"}]`,
		`"services":10`:    `"withoutEndpoints":["default/web"]`,
	},
}, {
	name:  "explain",
	facts: Explain,
	a: `{"node":"a","services":[{"name":"default/web","verdict":"ok","kernel":{"agrees":true,"lookups":18},
		"addresses":[{"ip":"0.0.0.0","port":30080,"on":["192.168.0.1"],"paths":[{"from":"pod","outcome":"forwarded"}]}],
		"pools":[{"name":"http/local","endpoints":["10.244.1.5:80"],"unused":[{"ip":"10.244.2.5","port":80,"node":"b"}]}],
		"traffic":[{"address":"10.244.1.5:80","open":3,"silent":false,"probe":"answered"}],"connections":[{"count":3}]}]}`,
	b: `{"node":"b","services":[{"name":"default/web","verdict":"ok","kernel":{"agrees":true,"lookups":21},
		"addresses":[{"ip":"0.0.0.0","port":30080,"on":["192.168.0.2"],"paths":[{"from":"pod","outcome":"forwarded"}]}],
		"pools":[{"name":"http/local","endpoints":["10.244.2.5:80"],"unused":[{"ip":"10.244.1.5","port":80,"node":"a"}]}],
		"traffic":[{"address":"10.244.2.5:80","open":90,"unanswered":1,"probe":"answered"}]}]}`,
	odd: map[string]string{
		`"ok"`:                        `"failing"`,
		`"forwarded"`:                 `"dropped"`,
		`"10.244.2.5"`:                `"10.244.2.4"`,
		`"silent":false`:              `"silent":true`,
		`"answered"`:                  `"no-route"`,
		`"connections":[{"count":3}]`: `"intercepted":["NodeLocal DNSCache"]`,
	},
}, {
	name:  "flows",
	facts: Flows,
	a:     `{"services":[{"name":"default/web","endpoints":[{"address":"10.244.1.5:80","open":7,"left":false,"silent":false}]}]}`,
	b:     `{"services":[{"name":"default/db","endpoints":[{"address":"10.244.2.9:5432","open":1}]}]}`,
	odd:   map[string]string{`"left":false`: `"left":true`, `"silent":false`: `"silent":true`},
}, {
	name:  "doctor",
	facts: Doctor,
	a: `{"findings":[{"check":"kernel","level":"ok","message":"Linux 6.1.0-aws"},
		{"check":"node","level":"warn","message":"Node a has 10.244.1.0/24 and fd00:1::/64, for 3m2s; see default/web-1"}]}`,
	b: `{"findings":[{"check":"kernel","level":"ok","message":"Linux 6.12.3-gcp"},
		{"check":"node","level":"warn","message":"Node b has 10.244.22.0/24 and fd00:1:0:a::/64, for 9s; see default/web-1"}]}`,
	odd: map[string]string{`"ok"`: `"unknown"`, `"warn"`: `"fail"`, `web-1`: `web-2`},
}}

func TestOnlyTheOddNodeStandsOut(t *testing.T) {
	for _, c := range reports {
		for from, to := range c.odd {
			odd := strings.NewReplacer(from, to, "Node a", "Node a0").Replace(c.a)
			groups := Sort([]Answer{
				{Node: "b", Report: json.RawMessage(c.b)},
				{Node: "a0", Report: json.RawMessage(odd)},
				{Node: "a", Report: json.RawMessage(c.a)},
			}, c.facts)
			if got := nodesOf(groups); got != "a, b | a0" || groups[1][0].Error != "" {
				t.Errorf("%s with %s: got %s, and last %q", c.name, to, got, groups[len(groups)-1][0].Error)
			}
		}
	}
}

func TestNodesWithoutAReport(t *testing.T) {
	groups := Sort([]Answer{
		{Node: "n1", Error: "dial tcp 10.0.0.1:10250: no route to host"},
		{Node: "n2", Error: "dial tcp 10.0.0.22:10250: no route to host"},
		{Node: "n3", Error: "pod kube-proxy-x7k2p is not running: ImagePullBackOff"},
		{Node: "n4", Error: "pod kube-proxy-9qzbd is not running: ImagePullBackOff"},
		{Node: "n5", Good: true, Report: json.RawMessage(`{"findings":7}`)},
		{Node: "n6", Good: true, Report: json.RawMessage(`{}`)},
		{Node: "n7", Good: true, Skipped: "kube-proxy runs here"},
	}, Doctor)
	if got, want := nodesOf(groups), "n7 | n6 | n1, n2 | n3, n4 | n5"; got != want {
		t.Fatalf("got %s, want %s", got, want)
	}
	if last := groups[4][0]; last.Good || !strings.Contains(last.Error, "another version") {
		t.Errorf("a report that does not decode gave %+v", last)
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
	Print(out, []Group{many, {{Node: "odd", Error: "one\n\x1b[2Jtwo"}}}, false)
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
