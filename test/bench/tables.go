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
	headline = []figure{coldStart, warmStart, quietChange, slowestChange, churnChange, churnCPU, steadyMemory, peakMemory}
	lesser   = []figure{rulesMemory, idleWakeUps}
	floored  = []figure{coldStart, quietChange, slowestChange}
	byShape  = []figure{coldStart, warmStart, replacePod, slowestChange, steadyMemory}
	oursOnly = []figure{scrape, explainLive, explainFiles, render, filesStart}
)

const theirName = "kube-proxy " + kubeProxyVersion

var pathTitles = cells(paths, func(p path) string { return string(p) })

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

// summary has the results of nftables mode. Like details it is for users, and so says nothing of targets.
func (all *results) summary() string {
	var p page
	fmt.Fprintf(&p, "\nMeasured on %s, with both proxies in `nftables` mode.\n", all.Machine)
	p.versus(all, "Control plane: nftproxy / "+theirName, nftproxy, nftables, headline)

	p.table("Data path, as a share of a bare node's rate: nftproxy / "+theirName, slices.Concat([]string{""}, pathTitles, []string{"Noise"})...)
	for _, name := range slices.Sorted(maps.Keys(all.Paths)) {
		r := all.Paths[name]
		row := cells(paths, func(p path) string {
			return percent(r.Shares[ours.title][p]) + " / " + percent(r.Shares[theirs.title][p])
		}, name.title())
		p.row(append(row, fmt.Sprintf("%.1f", 100*r.disagreement()))...)
	}
	return p.String() + "\n"
}

// versus has two columns for each cluster that had the whole trial: both peers' figures, and their ratio.
func (p *page) versus(all *results, title string, our, their peerName, figures []figure) {
	columns := []string{""}
	for _, name := range all.thorough() {
		columns = append(columns, name.title(), "Ratio")
	}
	p.table(title, columns...)
	for _, f := range figures {
		row := []string{titles[f]}
		for _, name := range all.thorough() {
			r, lead := all.Runs[name], ""
			if ratio, ok := cost(f, r[their], r[our]); ok {
				lead = formatRatio(ratio)
				if _, finished := r[their].median(f); !finished {
					lead = "over " + lead
				}
			}
			row = append(row, pair(f, r[our], r[their]), lead)
		}
		p.row(row...)
	}
}

// details has all other results.
func (all *results) details() string {
	var p page
	p.versus(all, "`iptables` mode: nftproxy / "+theirName, gated, iptables, slices.Concat(headline, lesser))
	p.versus(all, "More of `nftables` mode: nftproxy / "+theirName, nftproxy, nftables, lesser)
	for _, name := range slices.Sorted(maps.Keys(all.Paths)) {
		p.paths(name, all.Paths[name])
	}
	thorough := all.thorough()
	if len(thorough) > 0 {
		p.table("Floors", cells(thorough, clusterName.title, "")...)
		for _, f := range floored {
			p.row(cells(thorough, func(name clusterName) string { return all.Runs[name][floor].cell(f) }, titles[f])...)
		}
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
	p.table("Data path at "+name.title()+", as a share of a bare node's rate", append([]string{""}, pathTitles...)...)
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
			p.row(cells(byShape, func(f figure) string { return pair(f, r.ours(), r[nftables]) }, title, "`"+string(name)+"`")...)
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

func pair(f figure, our, their *result) string {
	return cmp.Or(our.cell(f), "-") + " / " + cmp.Or(their.cell(f), "-")
}
