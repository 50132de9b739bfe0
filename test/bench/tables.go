package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// goal is a row of a table, and the ratio that it should reach; zero is none.
type goal struct {
	figure figure
	ratio  float64
}

// versus says how many times better than kube-proxy's better mode nftproxy should be.
var versus = []goal{
	{coldStart, 50}, {warmStart, 25}, {quietChange, 50}, {churnChange, 25}, {churnCPU, 10},
	{steadyMemory, 4}, {peakMemory, 3}, {connectionRate, 0}, {rateShare, 1},
	{eagerChange, 0}, {eagerCPU, 0}, {addService, 0}, {growPool, 0}, {shrinkPool, 0}, {deleteService, 0}, {rulesMemory, 0},
}

// watchMargin is how many seconds a change may take beyond a bare watch.
const watchMargin = 0.005

// contrast sets nftproxy in one cluster against nftproxy in another. Its ratios
// are the most that a cost may grow.
type contrast struct {
	title       string
	base, other shape
	goals       []goal
}

var contrasts = []contrast{
	{"Growth", shape{4500, 2, plain}, shape{45000, 2, plain}, []goal{
		{coldStart, 12}, {steadyMemory, 12}, {peakMemory, 12}, {quietChange, 2}, {connectionRate, 0}, {rateShare, noise},
		{addService, 0}, {growPool, 0}, {shrinkPool, 0}, {deleteService, 0},
	}},
	{"A mixed cluster", shape{10000, 10, plain}, shape{mixedServices, 0, mixed}, []goal{
		{elements, 0}, {coldStart, 3}, {warmStart, 3}, {quietChange, 3}, {churnChange, 3}, {churnCPU, 3},
		{steadyMemory, 3}, {peakMemory, 3}, {connectionRate, 3}, {addService, 3}, {growPool, 3}, {shrinkPool, 3}, {deleteService, 3},
	}},
	{"100 hashed and counted Services beside plain ones", shape{10000, 2, plain}, shape{10000, 2, hashed}, []goal{
		{quietChange, noise}, {connectionRate, 0}, {rateShare, noise},
		{elements, 0}, {coldStart, 0}, {steadyMemory, 0}, {peakMemory, 0}, {rulesMemory, 0},
	}},
	{"Counting every Service", shape{10000, 2, plain}, shape{10000, 2, counted}, []goal{
		{series, 0}, {scrape, 0}, {coldStart, 0}, {connectionRate, 0}, {rateShare, 0}, {steadyMemory, 0}, {peakMemory, 0}, {rulesMemory, 0},
	}},
}

// noise is the ratio within which two runs count as the same.
const noise = 1.1

// cost returns how many times worse r is than base.
func cost(f figure, r, base *result) (ratio float64, ok bool) {
	value, measured := r.median(f)
	baseValue, baseMeasured := base.median(f)
	if f == connectionRate || f == rateShare {
		value, baseValue = baseValue, value
	}
	return value / baseValue, measured && baseMeasured && value > 0 && baseValue > 0
}

// lead returns how many times better nftproxy is than the best of its rivals.
func lead(f figure, runs map[peerName]*result, rivals ...peerName) (least float64, ok bool) {
	for _, rival := range rivals {
		if ratio, measured := cost(f, runs[rival], runs[nftproxy]); measured && (!ok || ratio < least) {
			least, ok = ratio, true
		}
	}
	return least, ok
}

// page is Markdown in the making.
type page struct{ strings.Builder }

func (p *page) table(title string, columns ...string) {
	fmt.Fprintf(p, "\n### %s\n\n", title)
	p.row(columns...)
	fmt.Fprintf(p, "|---|%s\n", strings.Repeat("--:|", len(columns)-1))
}

func (p *page) row(cells ...string) { fmt.Fprintf(p, "| %s |\n", strings.Join(cells, " | ")) }

func verdict(target string, met bool) string {
	if met {
		return target + ": met"
	}
	return target + ": **missed**"
}

func (all *results) shapes() []shape {
	return slices.SortedFunc(maps.Keys(all.Runs), func(a, b shape) int {
		return cmp.Or(cmp.Compare(a.variant, b.variant), a.endpoints-b.endpoints, a.services-b.services)
	})
}

// contested lists the clusters in which kube-proxy was measured.
func (all *results) contested() []shape {
	return slices.DeleteFunc(all.shapes(), func(s shape) bool {
		return cmp.Or(all.Runs[s][nftables], all.Runs[s][iptables], all.Runs[s][newer]) == nil
	})
}

func (s shape) title() string {
	if s.variant != plain {
		return s.String()
	}
	return fmt.Sprintf("%s Services x %d endpoints", thousands(float64(s.services)), s.endpoints)
}

func (all *results) tables() string {
	var p page
	fmt.Fprintf(&p, "\nMeasured on %s.\n", all.Machine)
	for _, s := range all.contested() {
		p.sideBySide(s, all.Runs[s])
	}
	for _, c := range contrasts {
		if base, other := all.Runs[c.base][nftproxy], all.Runs[c.other][nftproxy]; base != nil && other != nil {
			p.contrast(c, base, other)
		}
	}
	p.overview(all)
	return p.String() + "\n"
}

func (p *page) sideBySide(s shape, runs map[peerName]*result) {
	p.table(s.title(), "", "Floor", "nftproxy", "1.34, nftables", "1.34, iptables", "Times better", "Target", "1.37, nftables", "Times better")
	// nftproxy's minimum sync period is zero by default.
	if ours := runs[nftproxy]; ours != nil {
		samples := maps.Clone(ours.Samples)
		samples[eagerChange], samples[eagerCPU] = samples[churnChange], samples[churnCPU]
		runs = maps.Clone(runs)
		runs[nftproxy] = &result{Samples: samples, Exceeded: ours.Exceeded}
	}
	for _, g := range versus {
		f, times, target, timesNewer := g.figure, "", "", ""
		if ratio, ok := lead(f, runs, nftables, iptables); ok {
			if times = formatRatio(ratio); g.ratio > 0 {
				target = verdict(fmt.Sprintf("%gx", g.ratio), ratio >= g.ratio)
			}
		}
		if ratio, ok := lead(f, runs, newer); ok {
			timesNewer = formatRatio(ratio)
		}
		cell := func(name peerName) string { return runs[name].cell(f) }
		p.row(titles[f], cell(floor), cell(nftproxy), cell(nftables), cell(iptables), times, target, cell(newer), timesNewer)
		ours, measured := runs[nftproxy].median(f)
		if bare, ok := runs[floor].median(f); f == quietChange && measured && ok {
			p.row("The same, beyond a bare watch", "", f.format(ours-bare), "", "", "", verdict(f.format(watchMargin), ours-bare <= watchMargin), "", "")
		}
	}
}

func (p *page) contrast(c contrast, base, other *result) {
	p.table(c.title, "", c.base.String(), c.other.String(), "Cost", "At most")
	for _, g := range c.goals {
		times, target := "", ""
		if ratio, ok := cost(g.figure, other, base); ok {
			if times = formatRatio(ratio); g.ratio > 0 {
				target = verdict(fmt.Sprintf("%gx", g.ratio), ratio <= g.ratio)
			}
		}
		p.row(titles[g.figure], base.cell(g.figure), other.cell(g.figure), times, target)
	}
}

func (p *page) overview(all *results) {
	figures, columns := []figure{coldStart, quietChange, steadyMemory, idleTime, idleWrites, idleCPU}, []string{""}
	for _, f := range figures {
		columns = append(columns, titles[f])
	}
	p.table("nftproxy in every cluster", columns...)
	for _, s := range all.shapes() {
		if r := all.Runs[s][nftproxy]; r != nil {
			cells := []string{s.String()}
			for _, f := range figures {
				cells = append(cells, r.cell(f))
			}
			p.row(cells...)
		}
	}
}

// formatRatio shows enough digits to tell a near miss from a target.
func formatRatio(ratio float64) string {
	if ratio < 100 {
		return fmt.Sprintf("%#.3gx", ratio)
	}
	return thousands(ratio) + "x"
}
