//go:build e2e

package deploy

import (
	"os/exec"
	"regexp"
	"slices"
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
		`apiServer: {host: ""}`:                         "set apiServer.host",
		`apiServer: {host: "https://a.example"}`:        "host",
		`apiServer: {host: "a.example:6443"}`:           "host",
		`image: {repository: ""}`:                       "set image.repository",
		`image: {tag: ""}`:                              "set image.tag or image.digest",
		`image: {digest: abc}`:                          "digest",
		`config:`:                                       "proxyMode",
		`config: {mode: null, clusterCIDR: 10.0.0.0/8}`: "set config.mode",
		`podLabels: {app.kubernetes.io/name: x}`:        "podLabels cannot set",
		`extraVolumeMounts: [{name: a}]`:                "mountPath",
		`unprivileged: true`:                            "unprivileged",
		`trial: "false"`:                                "trial",
		`{podMonitor: {enabled: true}, config: {metricsBindAddress: "127.0.0.1:10249"}}`: "not a loopback one",
	} {
		if out, err := template(t, values); err == nil || !strings.Contains(out, want) {
			t.Errorf("%s: got %v, want an error with %q:\n%s", values, err, want, out)
		}
	}
}

func TestThePodMonitorFollowsTheConfiguration(t *testing.T) {
	for address, port := range map[string]string{"0.0.0.0:8000": "8000", "[::]:8000": "8000", "fd00::1": "10249", "192.0.2.1": "10249"} {
		monitor := render(t, `{podMonitor: {enabled: true}, config: {metricsBindAddress: "`+address+`"}}`)["PodMonitor/nftproxy"]
		if !strings.Contains(monitor, `"$1:`+port+`"`) || !strings.Contains(monitor, `"[$1]:`+port+`"`) {
			t.Errorf("%q gives\n%s", address, monitor)
		}
	}
}

func TestNodesThatRunNoDaemonSetsAreLeftOut(t *testing.T) {
	const own = "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: " +
		"[{matchExpressions: [{key: a, operator: Exists}]}, {matchFields: [{key: metadata.name, operator: In, values: [b]}]}]}}}"
	for values, want := range map[string][]int{"": {3}, own: {4, 3}} {
		var got []int
		for _, term := range render(t, values).pod(t).Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
			if slices.ContainsFunc(term.MatchExpressions, func(e v1.NodeSelectorRequirement) bool { return slices.Contains(e.Values, "fargate") }) {
				got = append(got, len(term.MatchExpressions))
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%q: the terms that leave Fargate out have %v expressions, want %v", values, got, want)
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

func TestUsualValues(t *testing.T) {
	digest := "sha256:" + strings.Repeat("a", 64)
	set := decode[appsv1.DaemonSet](t, render(t, `
privileged: false
image: {digest: "`+digest+`"}
affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 7}]}}
podAnnotations: {prometheus.io/scrape: true, prometheus.io/port: 10249, big: 20000000, note: "a: \"b\"\n# {{ c }}"}
podLabels: {team: net}
priorityClassName: ""
updateStrategy: {type: OnDelete}
minReadySeconds: 30
extraEnv: [{name: GOMEMLIMIT, value: 200MiB}]
extraVolumes: [{name: ca, secret: {secretName: ca}}]
extraVolumeMounts: [{name: ca, mountPath: /ca}]`)["DaemonSet/nftproxy"]).Spec
	pod := set.Template.Spec
	check := func(name string, got, want any) {
		t.Helper()
		if !cmp.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
	check("affinity", pod.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution[0].Weight, int32(7))
	check("annotations", set.Template.Annotations, map[string]string{
		"prometheus.io/scrape": "true", "prometheus.io/port": "10249", "big": "20000000", "note": "a: \"b\"\n# {{ c }}",
	})
	check("label", set.Template.Labels["team"], "net")
	check("label in the selector", set.Selector.MatchLabels["team"], "")
	check("priority", pod.PriorityClassName, "")
	check("strategy", set.UpdateStrategy, appsv1.DaemonSetUpdateStrategy{Type: "OnDelete"})
	check("minReadySeconds", set.MinReadySeconds, int32(30))
	check("volume", pod.Volumes[len(pod.Volumes)-1].Name, "ca")
	for _, c := range []v1.Container{pod.InitContainers[0], pod.Containers[0]} {
		check("image", c.Image, "registry.example/nftproxy:dev@"+digest)
		check("environment", c.Env[len(c.Env)-1], v1.EnvVar{Name: "GOMEMLIMIT", Value: "200MiB"})
		check("mount", c.VolumeMounts[len(c.VolumeMounts)-1], v1.VolumeMount{Name: "ca", MountPath: "/ca"})
	}
}

func TestUpdateStrategy(t *testing.T) {
	for values, want := range map[string]string{
		"":                    "1 0",
		"maxSurge: 10%":       "10% 0",
		"maxSurge: 0":         "0 1",
		"maxUnavailable: 10%": "0 10%",
		"updateStrategy: {rollingUpdate: {maxUnavailable: 10%}}":              "0 10%",
		"{maxUnavailable: 1, updateStrategy: {rollingUpdate: {maxSurge: 2}}}": "2 0",
	} {
		set := decode[appsv1.DaemonSet](t, render(t, values)["DaemonSet/nftproxy"]).Spec
		rolling := set.UpdateStrategy.RollingUpdate
		if got := rolling.MaxSurge.String() + " " + rolling.MaxUnavailable.String(); got != want || len(set.Template.Spec.Containers[0].Ports) > 0 {
			t.Errorf("%q: maxSurge and maxUnavailable are %s, want %s, and no port that the old pod holds", values, got, want)
		}
	}
}

func TestDualStackClusterCIDR(t *testing.T) {
	const want = "10.244.0.0/16,fd00:10:244::/56"
	if got := render(t, `config: {clusterCIDR: [10.244.0.0/16, "fd00:10:244::/56"]}`).config(t).ClusterCIDR; got != want {
		t.Errorf("a list gives %q", got)
	}

	command := regexp.MustCompile(`(?s)\nhelm install (.*?[^\\])\n`).FindStringSubmatch(readText(t, "../docs/deploying.md"))[1]
	helm := exec.Command("sh", "-c", lab.Tool(t, "helm")+" template "+command)
	helm.Dir = ".."
	out, err := helm.CombinedOutput()
	if err != nil {
		t.Fatalf("the manual's command: %v\n%s", err, out)
	}
	if got := split(t, string(out)).config(t).ClusterCIDR; got != want {
		t.Errorf("the manual's command gives %q", got)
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
			PodMetricsEndpoints []struct {
				Relabelings []struct{ Replacement string }
			}
		}
	}](t, m["PodMonitor/nftproxy"])
	if !cmp.Equal(monitor.Spec.Selector.MatchLabels, pod.Labels) || monitor.Metadata.Labels["release"] != "prom" ||
		monitor.Spec.PodMetricsEndpoints[0].Relabelings[1].Replacement != "$1:10249" {
		t.Errorf("the PodMonitor %+v misses pods with %v", monitor, pod.Labels)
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
