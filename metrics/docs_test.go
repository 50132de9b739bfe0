package metrics

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

func TestTheManualListsEveryMetricAndNoOther(t *testing.T) {
	const path = "../docs/metrics.md"
	manual, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	b := &builder{registry: prometheus.NewRegistry()}
	define(b, "")
	defineREST(b)
	for _, d := range b.definitions {
		labels := "none"
		if len(d.labels) > 0 {
			labels = "`" + strings.Join(d.labels, "`, `") + "`"
		}
		if row := fmt.Sprintf("| `%s` | %s | %s | ", d.name, d.kind, labels); !strings.Contains(string(manual), "\n"+row) {
			t.Errorf("%s needs a row that begins %s", path, row)
		}
	}

	// Metrics that kube-proxy alone has are named in the last section.
	ours, theirs, _ := strings.Cut(string(manual), "\n## Not exported\n")
	names, mention := Names(), regexp.MustCompile(`\b(kubeproxy|nftproxy|rest_client|process|go)_[a-z_]+[a-z]\b`)
	for _, name := range mention.FindAllString(ours, -1) {
		if !slices.Contains(names, name) && name != "go_version" { // a label
			t.Errorf("%s names %s, which is not exported", path, name)
		}
	}
	for _, name := range mention.FindAllString(theirs, -1) {
		if slices.Contains(names, name) {
			t.Errorf("%s says that %s is not exported", path, name)
		}
	}
}
