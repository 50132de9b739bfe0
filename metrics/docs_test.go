package metrics

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
)

var (
	ownName = regexp.MustCompile(`\b(?:kubeproxy|nftproxy|rest_client)_[a-z_]+[a-z]\b`)
	docRow  = regexp.MustCompile("(?m)^\\| `(\\w+)` \\| (counter|gauge|histogram) \\| ([^|]+) \\|")
)

// The tests of the alerts and the dashboard rely on this one: they take the manual's word for what is exported.
func TestTheManualListsEveryMetricAndNoOther(t *testing.T) {
	manual, err := os.ReadFile("../docs/metrics.md")
	if err != nil {
		t.Fatal(err)
	}
	documented := map[string]string{}
	for _, row := range docRow.FindAllStringSubmatch(string(manual), -1) {
		labels := strings.Fields(strings.NewReplacer("`", "", ",", "", "none", "").Replace(row[3]))
		slices.Sort(labels)
		documented[row[1]] = fmt.Sprint(row[2], " ", labels)
	}

	s := newScraped(t)
	s.exercise()
	families, err := s.registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	exported := map[string]string{}
	for _, family := range families {
		var labels []string
		for _, label := range family.GetMetric()[0].GetLabel() {
			labels = append(labels, label.GetName())
		}
		if ownName.MatchString(family.GetName()) {
			exported[family.GetName()] = fmt.Sprint(strings.ToLower(family.GetType().String()), " ", labels)
		}
	}
	if diff := cmp.Diff(exported, documented); diff != "" {
		t.Errorf("-exported +documented:\n%s", diff)
	}
	for _, name := range registeredNames(s.registry) {
		if exported[name] == "" {
			t.Errorf("exercise must give %s a series", name)
		}
	}

	// Metrics that kube-proxy alone has are named in the last section.
	ours, theirs, _ := strings.Cut(string(manual), "\n## Not exported\n")
	for _, name := range ownName.FindAllString(ours, -1) {
		if exported[name] == "" {
			t.Errorf("the manual names %s, which is not exported", name)
		}
	}
	for _, name := range ownName.FindAllString(theirs, -1) {
		if exported[name] != "" {
			t.Errorf("the manual says that %s is not exported", name)
		}
	}
}

// registeredNames includes the metrics that have no series yet.
func registeredNames(registry *prometheus.Registry) (names []string) {
	descriptions := make(chan *prometheus.Desc, 1000)
	registry.Describe(descriptions)
	close(descriptions)
	for d := range descriptions {
		names = append(names, ownName.FindAllString(d.String(), 1)...)
	}
	return names
}
