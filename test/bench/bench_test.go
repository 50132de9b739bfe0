package main

import (
	"encoding/xml"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestEverythingServedMeansEveryAddress(t *testing.T) {
	n, w := newNetwork(t), newWorkload(shape{fewestServices, 2, plain})
	for i, svc := range w.bulk[:20] {
		w.diversify(svc, mixedServices+i)
		svc.Endpoints = w.pool(2)
	}
	files := lab.NewFiles(t, append(w.objects(), n.node.Object())...)
	p := launch(n, peers[0], files.Flag())
	if _, ok := p.serveAll(n, w.targets(n.node.IP), lab.Patience); !ok {
		t.Fatal("the Services were not all served")
	}

	// The last Service, a UDP one, gets a pool of which the proxy has not heard.
	last := w.bulk[len(w.bulk)-1]
	last.Endpoints = w.pool(2)
	if _, ok := p.serveAll(n, w.targets(n.node.IP), time.Since(p.launched)+time.Second); ok {
		t.Error("a Service with the wrong endpoints passed for served")
	}
}

func TestUsageIncludesChildren(t *testing.T) {
	const held = 32 << 20
	cmd := exec.Command("sh", "-c", "dd if=/dev/zero bs=32M count=1 | sleep 600")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	shell := &proxy{Process: lab.Start(t, "shell", cmd)}
	defer shell.signalAll(syscall.SIGKILL)
	lab.Eventually(t, "the usage of dd to count", func() error {
		if u := usageOf(shell.Pid()); u.resident < held || u.cpu <= cpuClock(shell.Pid()) {
			return fmt.Errorf("usage is %+v", u)
		}
		return nil
	})
}

func TestBadSizes(t *testing.T) {
	for _, text := range []string{"10000", "0x2", "1000x0", "10x2", "1000x2+fast", "1000x1001", "100000x100", "99999999999999999999x2"} {
		if _, err := parseShape(text); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%s: error %v, want one that names it", text, err)
		}
	}
}

func TestRedrawKeepsOtherResultsAndText(t *testing.T) {
	out, size := filepath.Join(t.TempDir(), "page"), shape{5000, 50, plain}
	check(t, os.WriteFile(out+".md", []byte("intro\n"+tablesBegin+"stale\n"+tablesEnd+"method\n"), 0o600))
	for name, r := range map[peerName]*result{
		nftproxy: {Samples: map[figure][]float64{coldStart: {9, 1, 2}, churnCPU: {1}, connectionRate: {30_000}, rateShare: {.9}}},
		nftables: {Samples: map[figure][]float64{coldStart: {200}, churnCPU: {30}, connectionRate: {20_000}, rateShare: {.6}}},
		iptables: {
			Samples:  map[figure][]float64{churnCPU: {8}, connectionRate: {5000}, rateShare: {.15}},
			Exceeded: map[figure]float64{coldStart: 300},
		},
		newer: {Samples: map[figure][]float64{coldStart: {40}}},
	} {
		all, err := loadResults(out)
		check(t, err)
		check(t, all.claim("this machine"))
		all.put(size, name, r)
		check(t, all.save(out))
	}

	page, err := os.ReadFile(out + ".md")
	check(t, err)
	for _, want := range []string{
		"intro\n", "method\n",
		"| 2.0 s | 200 s | over 300 s | 100x | 50x: met | 40 s | 20.0x |",
		"| 1.0 s | 30 s | 8.0 s | 8.00x | 10x: **missed** |",
		"| 30,000 | 20,000 | 5,000 | 1.50x |",
		"| 90.0% | 60.0% | 15.0% | 1.50x | 1x: met |",
	} {
		if strings.Count(string(page), want) != 1 || strings.Contains(string(page), "stale") {
			t.Fatalf("want %q once, and nothing stale, in:\n%s", want, page)
		}
	}

	svg, err := os.ReadFile(out + ".svg")
	check(t, err)
	var chart struct {
		Text []string `xml:"text"`
	}
	check(t, xml.Unmarshal(svg, &chart))
	if !slices.Contains(chart.Text, "2.0 s (20.0x better)") || !slices.Contains(chart.Text, "over 300 s") {
		t.Errorf("the chart says %q", chart.Text)
	}

	all, err := loadResults(out)
	check(t, err)
	if all.claim("another machine") == nil {
		t.Error("results of two machines were mixed")
	}
}
