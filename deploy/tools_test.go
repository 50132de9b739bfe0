//go:build e2e

package deploy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

func run(t *testing.T, tool string, args ...string) {
	t.Helper()
	if out, err := exec.Command(lab.Tool(t, tool), args...).CombinedOutput(); err != nil {
		t.Errorf("%s %q: %v\n%s", tool, args, err, out)
	}
}

func TestAlerts(t *testing.T) {
	run(t, "promtool", "check", "rules", alertsFile)
	run(t, "promtool", "test", "rules", "testdata/alerts_test.yaml")
}

func TestDashboardQueriesParse(t *testing.T) {
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, query := range dashboardQueries(t) {
		rules += fmt.Sprintf("  - {record: query%d, expr: %q}\n", i, strings.ReplaceAll(query, "$__rate_interval", "5m"))
	}
	path := filepath.Join(t.TempDir(), "rules.yaml")
	if err := os.WriteFile(path, []byte(rules), 0o600); err != nil {
		t.Fatal(err)
	}
	run(t, "promtool", "check", "rules", path)
}

func TestChartLints(t *testing.T) {
	run(t, "helm", "lint", "--strict", "--values=manifest-values.yaml", "chart")
}

func TestWorkflow(t *testing.T) {
	const workflow = "../.github/workflows/ci.yaml"
	run(t, "actionlint", workflow)
	if !strings.Contains(readText(t, workflow), " .ci/run\n") {
		t.Error("the workflow does not run .ci/run")
	}
}
