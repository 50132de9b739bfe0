package compare

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/cmd/inspect/doctor"
	"github.com/nftproxy/nftproxy/cmd/inspect/explain"
	"github.com/nftproxy/nftproxy/cmd/inspect/flows"
	"github.com/nftproxy/nftproxy/cmd/inspect/query"
	"github.com/nftproxy/nftproxy/cmd/inspect/screen"
)

func factsOf[T any, P interface {
	*T
	Facts() screen.Facts
}](t *testing.T, text string) *screen.Facts {
	decoder, report := json.NewDecoder(strings.NewReader(text)), P(new(T))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(report); err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return new(report.Facts())
}

// Each case has two reports of healthy nodes, and edits that make a third differ from the first.
var reports = []struct {
	name  string
	facts func(*testing.T, string) *screen.Facts
	a, b  string
	odd   map[string]string
}{{
	name:  "status",
	facts: factsOf[query.Status],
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
	facts: factsOf[explain.Report],
	a: `{"node":"a","services":[{"name":"default/web","verdict":"ok","kernel":{"agrees":true,"lookups":18},
		"addresses":[{"ip":"0.0.0.0","port":30080,"on":["192.168.0.1"],"paths":[{"from":"pod","outcome":"forwarded"}]}],
		"pools":[{"name":"http/local","endpoints":["10.244.1.5:80"],"unused":[{"ip":"10.244.2.5","port":80,"node":"b"}]}],
		"traffic":[{"address":"10.244.1.5:80","listed":true,"open":3,"silent":false,"probe":"answered"},
			{"address":"10.244.2.5:80","listed":true}],"connections":[{"count":3}]}]}`,
	b: `{"node":"b","services":[{"name":"default/web","verdict":"ok","kernel":{"agrees":true,"lookups":21},
		"addresses":[{"ip":"0.0.0.0","port":30080,"on":["192.168.0.2"],"paths":[{"from":"pod","outcome":"forwarded"}]}],
		"pools":[{"name":"http/local","endpoints":["10.244.2.5:80"],"unused":[{"ip":"10.244.1.5","port":80,"node":"a"}]}],
		"traffic":[{"address":"10.244.2.5:80","listed":true,"open":90,"unanswered":1,"probe":"answered"},
			{"address":"10.244.1.5:80","listed":true}]}]}`,
	odd: map[string]string{
		`"ok"`:                        `"failing"`,
		`"forwarded"`:                 `"dropped"`,
		`10.244.2.5`:                  `10.244.2.4`,
		`"silent":false`:              `"silent":true`,
		`"answered"`:                  `"no-route"`,
		`"connections":[{"count":3}]`: `"intercepted":["NodeLocal DNSCache"]`,
	},
}, {
	name:  "flows",
	facts: factsOf[flows.Report],
	a:     `{"services":[{"name":"default/web","endpoints":[{"address":"10.244.1.5:80","open":7,"left":false,"silent":false}]}]}`,
	b:     `{"services":[{"name":"default/db","endpoints":[{"address":"10.244.2.9:5432","open":1}]}]}`,
	odd:   map[string]string{`"left":false`: `"left":true`, `"silent":false`: `"silent":true`},
}, {
	name:  "doctor",
	facts: factsOf[doctor.Report],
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
			got := nodesOf(Sort([]Answer{
				{Node: "b", Facts: c.facts(t, c.b)},
				{Node: "a0", Facts: c.facts(t, odd)},
				{Node: "a", Facts: c.facts(t, c.a)},
			}))
			if got != "a, b | a0" {
				t.Errorf("%s with %s: got %s", c.name, to, got)
			}
		}
	}
}

func TestNodesAgreeOnAFaultOfOneOfTheirPods(t *testing.T) {
	const seen = "connections are refused by every endpoint, though ready: 10.244.1.2:9999 (web-fn6ww on n1), 10.244.2.3:9999 (on n2)"
	facts := factsOf[explain.Report](t, `{"services":[{"verdict":"failing","summary":"`+seen+`","findings":[{"seen":"`+seen+`"}]}]}`)
	if got := nodesOf(Sort([]Answer{{Node: "n1", Facts: facts}, {Node: "n2", Facts: facts}, {Node: "n3", Facts: facts}})); got != "n1, n2, n3" {
		t.Errorf("got %s", got)
	}
}
