// Package deploy holds the tests of the chart, the manifest and the monitoring files.
package deploy

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

const (
	alertsFile    = "chart/files/alerts.yaml"
	dashboardFile = "chart/files/dashboard.json"
)

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := yaml.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}

type rule struct{ Alert, Expr string }

func rulesIn(t *testing.T, text string) (rules []rule) {
	t.Helper()
	for _, group := range decode[struct{ Groups []struct{ Rules []rule } }](t, text).Groups {
		rules = append(rules, group.Rules...)
	}
	return rules
}

// dashboardQueries returns the PromQL of every panel and variable.
func dashboardQueries(t *testing.T) (queries []string) {
	t.Helper()
	dashboard := decode[struct {
		Panels     []struct{ Targets []struct{ Expr string } }
		Templating struct {
			List []struct{ Type, Query string }
		}
	}](t, readText(t, dashboardFile))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, regexp.MustCompile(`^label_values\((.*), \w+\)$`).ReplaceAllString(variable.Query, "$1"))
		}
	}
	return queries
}

// Without matchers, strings, ranges, label lists, functions and operators, the words of a query are its metrics.
var (
	notMetrics = regexp.MustCompile(`\{[^}]*\}|"[^"]*"|\[[^]]*\]|\b(\w+ )?(by|without|on|ignoring) \([^)]*\)|\w+\(|\b(and|or|unless)\b`)
	words      = regexp.MustCompile(`\b[a-zA-Z_]\w*`)
)

// documentedMetrics returns the names in the manual, which a test of package metrics holds to what is exported.
func documentedMetrics(t *testing.T) (names []string) {
	manual, _, _ := strings.Cut(readText(t, "../docs/metrics.md"), "## Not exported")
	mention := regexp.MustCompile("`((?:kubeproxy|nftproxy|rest_client|process|go)_\\w+)`( \\| histogram)?")
	for _, match := range mention.FindAllStringSubmatch(manual, -1) {
		names = append(names, match[1])
		if match[2] != "" {
			names = append(names, match[1]+"_bucket", match[1]+"_count", match[1]+"_sum")
		}
	}
	return names
}

func metricsIn(query string) []string {
	return words.FindAllString(notMetrics.ReplaceAllString(query, " "), -1)
}

func TestQueriesNameExportedMetrics(t *testing.T) {
	queries := dashboardQueries(t)
	for _, rule := range rulesIn(t, readText(t, alertsFile)) {
		queries = append(queries, rule.Expr)
	}
	// Prometheus and kube-state-metrics add these.
	exported := append(documentedMetrics(t), "up", "kube_pod_container_info", "kube_pod_container_status_ready")
	var named []string
	for _, query := range queries {
		names := metricsIn(query)
		if len(names) == 0 {
			t.Errorf("found no metric in %s", query)
		}
		named = append(named, names...)
	}
	for _, name := range named {
		if !slices.Contains(exported, name) {
			t.Errorf("%s is not exported", name)
		}
	}
	for _, name := range []string{"nftproxy_service_connections_total", "kubeproxy_sync_proxy_rules_last_timestamp_seconds"} {
		if !slices.Contains(named, name) {
			t.Errorf("no query names %s", name)
		}
	}
}

func TestEveryAlertIsTestedAndDocumented(t *testing.T) {
	for _, path := range []string{"testdata/alerts_test.yaml", "../docs/deploying.md"} {
		for _, rule := range rulesIn(t, readText(t, alertsFile)) {
			if !strings.Contains(readText(t, path), rule.Alert) {
				t.Errorf("%s lacks %s", path, rule.Alert)
			}
		}
	}
}

func TestEveryValueIsDocumented(t *testing.T) {
	manual := readText(t, "../docs/deploying.md")
	for key := range decode[map[string]any](t, readText(t, "chart/values.yaml")) {
		if !regexp.MustCompile("(?m)^\\|.*`" + key + "[`.]").MatchString(manual) {
			t.Errorf("the table of values lacks %s", key)
		}
	}
}
