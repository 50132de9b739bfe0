package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// The figures of the page's tables.
var (
	sideBySide = []figure{
		coldStart, warmStart, quietChange, slowestChange, churnChange, churnCPU,
		steadyMemory, peakMemory, rulesMemory, idleWakeUps,
	}
	byShape  = []figure{coldStart, warmStart, replacePod, slowestChange, steadyMemory}
	oursOnly = []figure{scrape, explainLive, explainFiles, render, filesStart}
)

// hardCases are figures that only some clusters have, or that their row would hide.
var hardCases = []struct {
	title   string
	cluster clusterName
	figure  figure
}{
	{"Delete one of 20 load balancers with 2 ports and 300 ranges", "20x2+ports=2+ranges=300", deleteService},
	{"Delete a fifth of 4,800 load balancers with 10 ranges", "4800x2+ranges=10", deleteFifth},
	{"CPU for 15 s of UDP churn, with 240,000 flows", "1000x10+flows=240000", churnCPU},
	{"One change under that churn", "1000x10+flows=240000", churnChange},
}

// page is Markdown in the making.
type page struct{ strings.Builder }

func (p *page) table(title string, columns ...string) {
	fmt.Fprintf(p, "\n### %s\n\n", title)
	p.row(columns...)
	fmt.Fprintf(p, "|---|%s\n", strings.Repeat("--:|", len(columns)-1))
}

func (p *page) row(cells ...string) { fmt.Fprintf(p, "| %s |\n", strings.Join(cells, " | ")) }

// cells returns the first cells of a row, and then one for each item.
func cells[T any](items []T, cell func(T) string, first ...string) []string {
	for _, item := range items {
		first = append(first, cell(item))
	}
	return first
}

func titleOf(f figure) string { return titles[f] }

func (name clusterName) title() string {
	s, err := parseShape(string(name))
	if err != nil || len(s.traits) > 0 {
		return string(name)
	}
	return fmt.Sprintf("%s Services x %d endpoints", thousands(float64(s.services)), s.endpoints)
}

// thorough lists the clusters in which some proxy had the whole trial.
func (all *results) thorough() []clusterName {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all.Runs)), func(name clusterName) bool {
		return !slices.ContainsFunc(peers, func(p peer) bool {
			r := all.Runs[name][p.name]
			return r != nil && !r.Short
		})
	})
}

// tables are for users, and so say nothing of targets.
func (all *results) tables() string {
	var p page
	fmt.Fprintf(&p, "\nMeasured on %s.\n", all.Machine)
	for _, name := range slices.Sorted(maps.Keys(all.Paths)) {
		p.paths(name, all.Paths[name])
	}
	thorough := all.thorough()
	for _, name := range thorough {
		r := all.Runs[name]
		p.table(name.title(), cells(peers, func(p peer) string { return p.title }, "", "Floor")...)
		for _, f := range sideBySide {
			p.row(cells(peers, func(p peer) string { return r[p.name].cell(f) }, titles[f], r[floor].cell(f))...)
		}
	}
	if len(thorough) > 0 {
		p.table("nftproxy's commands and options", cells(thorough, clusterName.title, "")...)
		for _, f := range oursOnly {
			p.row(cells(thorough, func(name clusterName) string { return all.Runs[name].ours().cell(f) }, titles[f])...)
		}
	}
	if len(all.Runs) > len(thorough) {
		p.shapes(all, thorough)
	}
	return p.String() + "\n"
}

func (p *page) paths(name clusterName, r *pathResults) {
	p.table("Data path at "+name.title()+", as a share of a bare node's rate", cells(paths, func(p path) string { return string(p) }, "")...)
	for _, s := range setups {
		if shares := r.Shares[s.title]; shares != nil {
			p.row(cells(paths, func(p path) string { return percent(shares[p]) }, s.title)...)
		}
	}
	if r.Shares[twin.title] != nil {
		fmt.Fprintf(p, "\nOver %s rounds, the two identical setups agree within %.2f points.\n", thousands(float64(r.Rounds)), 100*r.disagreement())
	}
}

// percent leaves out what was not measured.
func percent(share float64) string {
	if share == 0 {
		return ""
	}
	return fmt.Sprintf("%.1f%%", 100*share)
}

func (p *page) shapes(all *results, shown []clusterName) {
	p.table("Other clusters: nftproxy / "+peers[1].title, cells(byShape, titleOf, "", "Cluster")...)
	row := func(title string, name clusterName) {
		if r := all.Runs[name]; r != nil && !slices.Contains(shown, name) {
			shown = append(slices.Clip(shown), name)
			p.row(cells(byShape, r.pair, title, "`"+string(name)+"`")...)
		}
	}
	for _, s := range catalogue {
		row(s.title, s.usual)
		row("", s.large)
	}
	for _, name := range slices.Sorted(maps.Keys(all.Runs)) {
		row("", name)
	}

	p.table("Hard cases", "", "nftproxy", peers[1].title)
	for _, c := range hardCases {
		if r := all.Runs[c.cluster]; r != nil {
			p.row(c.title, r.ours().cell(c.figure), r[nftables].cell(c.figure))
		}
	}
}

// ours is for figures that depend little on the mode.
func (r runs) ours() *result { return cmp.Or(r[nftproxy], r[gated]) }

func (r runs) pair(f figure) string {
	return cmp.Or(r.ours().cell(f), "-") + " / " + cmp.Or(r[nftables].cell(f), "-")
}
