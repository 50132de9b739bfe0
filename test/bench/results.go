package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// results holds every sample, so that tables and chart can be drawn again when
// only some peers or sizes have been measured anew.
type results struct {
	Machine string                       `json:"machine"`
	Runs    map[clusterName]runs         `json:"runs"`
	Paths   map[clusterName]*pathResults `json:"paths,omitempty"`
}

// runs are the results of one cluster.
type runs map[peerName]*result

// result is one peer's with one cluster.
type result struct {
	Version string               `json:"version,omitempty"`
	Short   bool                 `json:"short,omitempty"`
	Samples map[figure][]float64 `json:"samples"`
	// Exceeded holds the time limit at which the trial was given up.
	Exceeded map[figure]float64 `json:"exceeded,omitempty"`
}

// median reports false if f was not measured. A nil result has no figures.
func (r *result) median(f figure) (float64, bool) {
	f = r.resolve(f)
	if r == nil || len(r.Samples[f]) == 0 || r.Exceeded[f] > 0 {
		return 0, false
	}
	sorted := slices.Sorted(slices.Values(r.Samples[f]))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2, true
}

// slowest returns the kind of change that takes longest.
func (r *result) slowest() figure {
	return slices.MaxFunc(kinds, func(a, b figure) int { return cmp.Compare(r.atLeast(a), r.atLeast(b)) })
}

// atLeast returns the median, or the limit at which f was given up, or zero.
func (r *result) atLeast(f figure) float64 {
	if r == nil {
		return 0
	}
	f = r.resolve(f)
	value, _ := r.median(f)
	return max(value, r.Exceeded[f])
}

func (r *result) resolve(f figure) figure {
	if f == slowestChange {
		return r.slowest()
	}
	return f
}

func (r *result) cell(f figure) string {
	f = r.resolve(f)
	if value, ok := r.median(f); ok {
		return f.format(value)
	}
	if r != nil && r.Exceeded[f] > 0 {
		return "over " + f.format(r.Exceeded[f])
	}
	return ""
}

func loadResults(out string) (*results, error) {
	all := &results{Runs: map[clusterName]runs{}, Paths: map[clusterName]*pathResults{}}
	text, err := os.ReadFile(out + ".json")
	if errors.Is(err, fs.ErrNotExist) {
		return all, nil
	}
	if err == nil {
		err = json.Unmarshal(text, all)
	}
	if err != nil {
		return nil, fmt.Errorf("earlier results in %s.json: %w", out, err)
	}
	return all, nil
}

// claim keeps figures of different machines from being compared.
func (all *results) claim(machine string) error {
	if len(all.Runs)+len(all.Paths) > 0 && all.Machine != machine {
		return fmt.Errorf("the earlier results are from %s, and this is %s: delete their .json file, or choose another -out",
			all.Machine, machine)
	}
	all.Machine = machine
	return nil
}

func (all *results) put(s clusterName, name peerName, r *result) {
	if all.Runs[s] == nil {
		all.Runs[s] = runs{}
	}
	all.Runs[s][name] = r
}

// The tables go between these lines of the page, which may have other text.
const tablesBegin, tablesEnd = "<!-- make bench writes from here -->\n", "<!-- to here -->\n"

func (all *results) save(out string) error {
	data, err := json.Marshal(all)
	if err != nil {
		return err
	}
	return errors.Join(
		os.MkdirAll(filepath.Dir(out), 0o755),
		os.WriteFile(out+".json", append(data, '\n'), 0o644),
		writeTables(out+".md", all.summary()),
		writeTables(out+"-details.md", all.details()),
		os.WriteFile(out+".svg", []byte(all.chart()), 0o644))
}

func writeTables(path, tables string) error {
	page, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	before, rest, _ := strings.Cut(string(page), tablesBegin)
	_, after, _ := strings.Cut(rest, tablesEnd)
	return os.WriteFile(path, []byte(before+tablesBegin+tables+tablesEnd+after), 0o644)
}
