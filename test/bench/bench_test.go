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

func TestServedMeansEveryAddress(t *testing.T) {
	size, err := parseShape("20x3+ports=2+ranges=3+nodeports+weighted")
	lab.Must(t, err)
	n, w := newNetwork(t), newWorkload(size)
	files := lab.NewFiles(t, append(w.objects(), n.node.Object())...)
	p := launch(n, peers[0], files.Flag())
	if _, ok := p.serveAll(n, targetsOf(w.all(), n.node.IP), p.launched, lab.Patience); !ok {
		t.Fatal("the Services were not all served")
	}
	if _, ok := p.serveAll(n, closed(w.subject.inside()), time.Now(), time.Second/4); ok {
		t.Error("a Service that is served passed for deleted")
	}

	// The last Service, a UDP one, gets a pool of which the proxy has not heard.
	w.bulk[len(w.bulk)-1].Endpoints = w.pool(3)
	if _, ok := p.serveAll(n, targetsOf(w.all(), n.node.IP), time.Now(), time.Second); ok {
		t.Error("a Service with the wrong endpoints passed for served")
	}
}

// A change that showed before it was written would be measured as instant.
func TestChangesShowOnlyOnceWritten(t *testing.T) {
	size, err := parseShape("1x150+affinity+hashed")
	lab.Must(t, err)
	n, w := newNetwork(t), newWorkload(size)
	files := lab.NewFiles(t, append(w.objects(), n.node.Object())...)
	p := launch(n, peers[0], files.Flag())
	if _, ok := p.serveAll(n, targetsOf(w.all(), n.node.IP), p.launched, lab.Patience); !ok {
		t.Fatal("the Services were not all served")
	}
	var made []figure
	w.lifecycle(files, func(c change) {
		made = append(made, c.figure)
		if len(n.remaining(c.targets[:1])) == 0 {
			t.Errorf("%s shows before it is written", c.figure)
		}
		c.write(c.object)
		if _, ok := p.serveAll(n, c.targets, time.Now(), lab.Patience); !ok {
			t.Fatalf("%s does not show", c.figure)
		}
	})
	if !slices.Equal(made, kinds) {
		t.Errorf("the changes were %v, want %v", made, kinds)
	}
}

func TestRoundsShowWhatARuleCosts(t *testing.T) {
	size, err := parseShape("20x2")
	lab.Must(t, err)
	w := newWorkload(size)
	targets := map[path][]target{toNoService: straightToPods(w.sample(lab.TCP))}
	bare, slow := &lane{net: newNetwork(t), targets: targets}, &lane{title: "slow", net: newNetwork(t), targets: targets}
	slow.net.node.NFT("table ip slow { chain forward { type filter hook forward priority 0\n" + strings.Repeat("counter\n", 10_000) + "}; }")
	r := runRounds([]*lane{bare, slow}, time.Second)
	if share := r.Shares["slow"][toNoService]; share <= 0 || share > 0.8 {
		t.Errorf("10,000 rules leave a share of %v", share)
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
	for _, text := range []string{
		"10000", "0x2", "1000x0", "1000x2+fast", "1000x2+ports=0", "3000x2+local", "100000x100", "99999999999999999999x2",
	} {
		if _, err := parseShape(text); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%s: error %v, want one that names it", text, err)
		}
	}
}

func TestCatalogueGrowsTenfold(t *testing.T) {
	for _, s := range catalogue {
		var sizes []int
		for _, name := range []clusterName{s.usual, s.large} {
			size, err := parseShape(string(name))
			lab.Must(t, err)
			sizes = append(sizes, size.services*size.endpoints*max(size.traits[flows], 1))
		}
		if sizes[1] != 10*sizes[0] {
			t.Errorf("%s is not ten times %s", s.large, s.usual)
		}
	}
}

func TestRedrawKeepsOtherResultsAndText(t *testing.T) {
	out := filepath.Join(t.TempDir(), "page")
	lab.Must(t, os.WriteFile(out+".md", []byte("intro\n"+tablesBegin+"stale\n"+tablesEnd+"method\n"), 0o600))
	type samples = map[figure][]float64
	for name, r := range (runs{
		floor:    {Samples: samples{growPool: {.003}, addService: {.04}}},
		nftproxy: {Samples: samples{coldStart: {9, 1, 2}, churnCPU: {1}, growPool: {.02}, addService: {.045}}},
		nftables: {Samples: samples{coldStart: {200}, churnCPU: {8}, growPool: {.15}, addService: {.12}}},
		iptables: {Exceeded: map[figure]float64{coldStart: 300}},
		gated:    {Samples: samples{coldStart: {3}}},
	}) {
		all, err := loadResults(out)
		lab.Must(t, err)
		lab.Must(t, all.claim("this machine"))
		all.put("5000x50", name, r)
		lab.Must(t, all.save(out))
	}

	page, err := os.ReadFile(out + ".md")
	lab.Must(t, err)
	for _, want := range []string{
		"intro\n", "method\n",
		"| Start | 2.0 s / 200 s | 100x |",
		"| Slowest kind of change | 45 ms / 0.15 s | 3.33x |",
	} {
		if strings.Count(string(page), want) != 1 || strings.Contains(string(page), "stale") {
			t.Fatalf("want %q once, and nothing stale, in:\n%s", want, page)
		}
	}

	if strings.Contains(string(page), "Target") {
		t.Errorf("the page speaks of targets:\n%s", page)
	}

	details, err := os.ReadFile(out + "-details.md")
	lab.Must(t, err)
	for _, want := range []string{"| Start | 3.0 s / over 300 s | over 100x |", "| Slowest kind of change | 40 ms |"} {
		if !strings.Contains(string(details), want) {
			t.Errorf("want %q in:\n%s", want, details)
		}
	}

	svg, err := os.ReadFile(out + ".svg")
	lab.Must(t, err)
	var chart struct {
		Text []string `xml:"text"`
	}
	lab.Must(t, xml.Unmarshal(svg, &chart))
	if !slices.Contains(chart.Text, "2.0 s") || !slices.Contains(chart.Text, "over 300 s") {
		t.Errorf("the chart says %q", chart.Text)
	}

	all, err := loadResults(out)
	lab.Must(t, err)
	for _, want := range []string{
		"| 2.0 s | 200 s | 100x | 10x | met |",
		"| 1.0 s | 8.0 s | 8.00x | 10x | MISSED |",
		"| 3.0 ms | 20 ms | 0.15 s | 7.50x | 10x, or floor + 10 ms | MISSED |",
		"| 40 ms | 45 ms | 0.12 s | 2.67x | 10x, or floor + 10 ms | met |",
	} {
		if verdicts := all.verdicts(); !strings.Contains(verdicts, want) {
			t.Errorf("want %q in:\n%s", want, verdicts)
		}
	}
	if all.claim("another machine") == nil {
		t.Error("results of two machines were mixed")
	}
}
