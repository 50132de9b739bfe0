package main

import (
	"fmt"
	"maps"
	"slices"
)

// goal says how far nftproxy should be ahead of kube-proxy's nftables mode. It
// is met by either of its measures, and a zero measure is none.
type goal struct {
	figure figure
	times  float64 // as many times better
	margin float64 // at most so many seconds beyond a bare watch
}

func goals(start, restart float64) []goal {
	list := []goal{{coldStart, start, 0}, {warmStart, restart, 0}, {quietChange, 0, 0.002}}
	for _, f := range kinds {
		list = append(list, goal{f, 10, 0.010})
	}
	return append(list, goal{churnCPU, 10, 0}, goal{steadyMemory, 5, 0}, goal{peakMemory, 5, 0})
}

var goalsAt = map[clusterName][]goal{"10000x2": goals(50, 20), "5000x50": goals(10, 10), "2000x10+balancers": {{coldStart, 20, 0}, {warmStart, 20, 0}}}

// Ten times the size may cost so many times as much.
const maxLoadGrowth, maxChangeGrowth = 12, 2

// cost returns how many times worse r is than base. It is at least that, if r was given up.
func cost(f figure, r, base *result) (ratio float64, ok bool) {
	value := r.atLeast(f)
	baseValue, _ := base.median(f)
	return value / baseValue, value > 0 && baseValue > 0
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "MISSED"
}

// verdicts are for developers, and so are printed but not saved.
func (all *results) verdicts() string {
	var p page
	for _, name := range slices.Sorted(maps.Keys(all.Paths)) {
		p.judgePaths(name, all.Paths[name])
	}
	for _, name := range slices.Sorted(maps.Keys(all.Runs)) {
		if goalsAt[name] == nil {
			continue
		}
		p.table("Targets at "+name.title(), "", "Floor", peers[0].title, peers[1].title, "Times better", "Target", "")
		for _, g := range goalsAt[name] {
			p.judge(g, all.Runs[name])
		}
	}

	loads := []figure{coldStart, warmStart}
	judged, reported := slices.Concat(loads, kinds), []figure{steadyMemory, scrape, explainLive, render, filesStart}
	p.table(fmt.Sprintf("Ten times the size: at most %dx to load, and %dx to change", maxLoadGrowth, maxChangeGrowth),
		cells(slices.Concat(judged, reported), func(f figure) string { return string(f) }, "")...)
	for _, s := range catalogue {
		usual, large := all.Runs[s.usual][nftproxy], all.Runs[s.large][nftproxy]
		if usual == nil || large == nil {
			continue
		}
		p.row(cells(slices.Concat(judged, reported), func(f figure) string {
			ratio, ok := cost(f, large, usual)
			switch {
			case !ok:
				return ""
			case slices.Contains(loads, f):
				return formatRatio(ratio) + " " + verdict(ratio <= maxLoadGrowth)
			case slices.Contains(kinds, f):
				return formatRatio(ratio) + " " + verdict(ratio <= maxChangeGrowth)
			}
			return formatRatio(ratio)
		}, s.title)...)
	}
	return p.String()
}

// maxBystanderCost is what one Service's feature may cost the others, as a share of a bare node's rate.
const maxBystanderCost = 0.01

func (p *page) judgePaths(name clusterName, r *pathResults) {
	p.table("Data path at "+name.title()+", in points", append([]string{""}, pathTitles...)...)
	compare := func(title string, a, b setup, least float64) {
		if r.Shares[a.title] == nil || r.Shares[b.title] == nil {
			return
		}
		p.row(cells(paths, func(p path) string {
			lead := r.Shares[a.title][p] - r.Shares[b.title][p]
			return fmt.Sprintf("%+.1f %s", 100*lead, verdict(lead > least))
		}, title)...)
	}
	compare("Ahead of kube-proxy", ours, theirs, 0)
	compare("Cost of retries", ours, noRetries, -maxBystanderCost)
	for _, s := range setups {
		if s.beside != "" {
			compare(s.title, s, ours, -maxBystanderCost)
		}
	}
}

func (p *page) judge(g goal, r runs) {
	f := g.figure
	lead, compared := cost(f, r[nftables], r[nftproxy])
	ours, measured := r[nftproxy].median(f)
	bare, watched := r[floor].median(f)
	if !compared || !measured {
		return
	}
	target := fmt.Sprintf("%gx", g.times)
	switch {
	case g.times == 0:
		target = "floor + " + f.format(g.margin)
	case g.margin > 0:
		target += ", or floor + " + f.format(g.margin)
	}
	met := g.times > 0 && lead >= g.times || g.margin > 0 && watched && ours-bare <= g.margin
	p.row(titles[f], r[floor].cell(f), r[nftproxy].cell(f), r[nftables].cell(f), formatRatio(lead), target, verdict(met))
}

// formatRatio shows enough digits to tell a near miss from a target.
func formatRatio(ratio float64) string {
	if ratio < 100 {
		return fmt.Sprintf("%#.3gx", ratio)
	}
	return thousands(ratio) + "x"
}
