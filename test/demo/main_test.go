package main

import (
	"regexp"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestDemo(t *testing.T) {
	var out strings.Builder
	run(t, &out)
	before, after, _ := strings.Cut(out.String(), "the same UDP flow is answered by web-")
	for _, want := range []string{"web-a, which saw", "web-b, which saw", "web-c, which saw", "5432: refused", "no: conditions.ready is false", "agrees"} {
		if !strings.Contains(before, want) {
			t.Errorf("no %q before the change", want)
		}
	}
	for _, want := range []string{"/healthz: 200", "nftproxy_services 2", "went to api-b; 0 failed", " connections, 0 failed", "1 node set aside"} {
		if !strings.Contains(after, want) {
			t.Errorf("no %q after the change", want)
		}
	}
	removed := regexp.MustCompile(`deleting (web-.) `).FindStringSubmatch(before)
	if removed == nil || strings.Contains(after, removed[1]) || strings.Count(after, "which saw") != 2 {
		t.Errorf("traffic did not move to the other two pods")
	}
	if t.Failed() {
		t.Log(out.String())
	}
}
