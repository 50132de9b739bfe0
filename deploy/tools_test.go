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

// During a canary, kube-proxy's nodes have the same job and many of the same metrics.
func TestDashboardLeavesOutKubeProxy(t *testing.T) {
	variables := strings.NewReplacer("$__rate_interval", "5m", "$job", "kube-proxy", "$instance", ".+")
	var tests strings.Builder
	for _, query := range dashboardQueries(t) {
		for proxy, results := range map[string]string{"nftproxy": "[{labels: '{}', value: 1}]", "kube-proxy": "[]"} {
			tests.WriteString("- interval: 1m\n  input_series:\n")
			for _, name := range metricsIn(query) {
				if proxy == "kube-proxy" && strings.HasPrefix(name, "nftproxy_") {
					continue
				}
				for _, labels := range []string{`le="1", outcome="forwarded"`, `le="+Inf", outcome="rejected"`} {
					fmt.Fprintf(&tests, "  - {series: '%s{job=\"kube-proxy\", instance=\"a\", %s}', values: 1+1x5}\n", name, labels)
				}
			}
			fmt.Fprintf(&tests, "  promql_expr_test: [{expr: %q, eval_time: 5m, exp_samples: %s}]\n",
				"group("+variables.Replace(query)+")", results)
		}
	}
	path := filepath.Join(t.TempDir(), "tests.yaml")
	if err := os.WriteFile(path, []byte("tests:\n"+tests.String()), 0o600); err != nil {
		t.Fatal(err)
	}
	run(t, "promtool", "test", "rules", path)
}

func TestChartLints(t *testing.T) {
	run(t, "helm", "lint", "--strict", "--values=manifest-values.yaml", "chart")
}

func TestWorkflows(t *testing.T) {
	for _, c := range [][2]string{
		{"ci.yaml", ".ci/run"}, {"release.yaml", "make release"}, {"scheduled.yaml", "make soak"}, {"scheduled.yaml", "make test-oldkernel"},
	} {
		name, command := c[0], c[1]
		workflow := "../.github/workflows/" + name
		run(t, "actionlint", workflow)
		if !strings.Contains(readText(t, workflow), " "+command) {
			t.Errorf("%s does not run %s", name, command)
		}
	}
}
