//go:build e2e

package deploy

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/test/lab"
)

// template renders the chart with the plain manifest's values, and then these.
func template(t *testing.T, values string) (string, error) {
	t.Helper()
	helm := exec.Command(lab.Tool(t, "helm"), "template", "nftproxy", "chart", "--namespace=kube-system", "--values=manifest-values.yaml", "--values=-")
	helm.Stdin = strings.NewReader(values)
	out, err := helm.CombinedOutput()
	return string(out), err
}

// manifest holds the text of each object under "Kind/name".
type manifest map[string]string

func split(t *testing.T, text string) manifest {
	t.Helper()
	m := manifest{}
	for document := range strings.SplitSeq(text, "---\n") {
		if o := decode[metav1.PartialObjectMetadata](t, document); o.Kind != "" {
			m[o.Kind+"/"+o.Name] = strings.TrimSpace(document) + "\n"
		}
	}
	return m
}

func render(t *testing.T, values string) manifest {
	t.Helper()
	out, err := template(t, values)
	if err != nil {
		t.Fatalf("helm: %v\n%s", err, out)
	}
	return split(t, out)
}

func (m manifest) pod(t *testing.T) v1.PodTemplateSpec {
	t.Helper()
	return decode[appsv1.DaemonSet](t, m["DaemonSet/nftproxy"]).Spec.Template
}

func (m manifest) config(t *testing.T) v1alpha1.KubeProxyConfiguration {
	t.Helper()
	return decode[v1alpha1.KubeProxyConfiguration](t, decode[v1.ConfigMap](t, m["ConfigMap/nftproxy"]).Data["config.yaml"])
}

func TestManifestIsCurrent(t *testing.T) {
	if diff := cmp.Diff(render(t, ""), split(t, readText(t, "nftproxy.yaml"))); diff != "" {
		t.Errorf("run \"make manifests\" (-chart +file):\n%s", diff)
	}
}

func TestWrongValuesAreRefused(t *testing.T) {
	for values, want := range map[string]string{
		`apiServer: {host: ""}`:                  "set apiServer.host",
		`apiServer: {host: "https://a.example"}`: "host",
		`apiServer: {host: "a.example:6443"}`:    "host",
		`image: {repository: ""}`:                "set image.repository",
		`unprivileged: true`:                     "unprivileged",
		`trial: "false"`:                         "trial",
		`{podMonitor: {enabled: true}, config: {metricsBindAddress: "127.0.0.1:10249"}}`: "not a loopback one",
	} {
		if out, err := template(t, values); err == nil || !strings.Contains(out, want) {
			t.Errorf("%s: got %v, want an error with %q:\n%s", values, err, want, out)
		}
	}
}

func TestProbesFollowTheConfiguration(t *testing.T) {
	for address, want := range map[string]struct {
		host string
		port int32
	}{
		"":              {"", 10256},
		"0.0.0.0:8000":  {"", 8000},
		"[::]:8000":     {"", 8000},
		"127.0.0.1":     {"127.0.0.1", 10256},
		"::1":           {"::1", 10256},
		"[fd00::1]:800": {"fd00::1", 800},
	} {
		c := render(t, `config: {healthzBindAddress: "`+address+`"}`).pod(t).Spec.Containers[0]
		if c.Ports[0].ContainerPort != want.port || c.ReadinessProbe.HTTPGet.Host != want.host || c.LivenessProbe.HTTPGet.Host != want.host {
			t.Errorf("%q: port %d and probe %v, want %+v", address, c.Ports[0].ContainerPort, c.ReadinessProbe.HTTPGet, want)
		}
	}
}

func TestKubeProxysConfigurationCarriesOver(t *testing.T) {
	copied := decode[map[string]any](t, readText(t, "../pkg/config/options/testdata/every-field-zero.yaml"))
	copied["conntrack"] = map[string]int{"min": 2000000} // Helm holds numbers as floats
	values, err := yaml.Marshal(map[string]any{"config": copied})
	if err != nil {
		t.Fatal(err)
	}
	c := render(t, string(values)).config(t)
	if c.Mode != "" || c.ClusterCIDR != copied["clusterCIDR"] || *c.Conntrack.Min != 2000000 || c.ClientConnection.Kubeconfig != "" {
		t.Errorf("the configuration is %+v", c)
	}
}

func TestAfterTheTrial(t *testing.T) {
	got := render(t, "{trial: false, nodeSelector: {pool: edge}, apiServer: {host: 'fd00::1'}}").pod(t).Spec.NodeSelector
	if diff := cmp.Diff(map[string]string{"kubernetes.io/os": "linux", "pool": "edge"}, got); diff != "" {
		t.Errorf("node selector (-want +got):\n%s", diff)
	}
}

func TestMonitoring(t *testing.T) {
	m := render(t, "{podMonitor: {enabled: true, labels: {release: prom}}, alerts: {enabled: true}, dashboard: {enabled: true}}")
	if got := m.config(t).MetricsBindAddress; got != "0.0.0.0:10249" {
		t.Errorf("metrics are served on %q", got)
	}

	pod := m.pod(t)
	monitor := decode[struct {
		Metadata metav1.ObjectMeta
		Spec     struct {
			Selector            metav1.LabelSelector
			PodMetricsEndpoints []struct{ Port string }
		}
	}](t, m["PodMonitor/nftproxy"])
	port := pod.Spec.Containers[0].Ports[1]
	if !cmp.Equal(monitor.Spec.Selector.MatchLabels, pod.Labels) || monitor.Metadata.Labels["release"] != "prom" ||
		monitor.Spec.PodMetricsEndpoints[0].Port != port.Name || port.ContainerPort != 10249 {
		t.Errorf("the PodMonitor %+v misses pods with %v and %v", monitor, pod.Labels, port)
	}

	rules := decode[struct{ Spec any }](t, m["PrometheusRule/nftproxy"]).Spec
	if diff := cmp.Diff(decode[any](t, readText(t, alertsFile)), rules); diff != "" {
		t.Errorf("alerts (-file +chart):\n%s", diff)
	}
	dashboard := decode[v1.ConfigMap](t, m["ConfigMap/nftproxy-dashboard"])
	if dashboard.Data["nftproxy.json"] != readText(t, dashboardFile) || dashboard.Labels["grafana_dashboard"] != "1" {
		t.Errorf("the dashboard's ConfigMap, labelled %v, does not hold the file", dashboard.Labels)
	}
}
