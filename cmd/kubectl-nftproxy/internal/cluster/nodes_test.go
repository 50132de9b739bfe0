package cluster

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

func pod(t *testing.T, metadata, node, status string) v1.Pod {
	t.Helper()
	return decode[v1.Pod](t, fmt.Sprintf(`{metadata: {%s}, spec: {nodeName: %s, containers: [{name: nftproxy}]},
  status: {containerStatuses: [{name: nftproxy, %s}]}}`, metadata, node, status))
}

func TestAssign(t *testing.T) {
	const running, waiting = "state: {running: {}}", "state: {waiting: {}}"
	nodes := decode[[]v1.Node](t, `
- {metadata: {name: a}, status: {conditions: [{type: Ready, status: "True"}]}}
- {metadata: {name: b}, status: {conditions: [{type: Ready, status: Unknown}]}}
- {metadata: {name: c}}
- {metadata: {name: d, labels: {eks.amazonaws.com/compute-type: fargate}}}`)
	var got []string
	for _, node := range assign(nodes, []v1.Pod{
		pod(t, "name: chart-a", "a", running),
		pod(t, "name: surging", "b", waiting),
		pod(t, "name: leaving, deletionTimestamp: 2027-01-01T00:00:00Z", "b", running),
		pod(t, "name: chart-a", "a", running), // it has both labels
		pod(t, "name: kube-proxy-a", "a", running),
		pod(t, "name: kube-proxy-b", "b", running),
	}) {
		got = append(got, fmt.Sprintf("%s=%t", node.Name, node.Ready))
		if node.NoDaemonSets {
			got = append(got, "exempt")
		}
		for _, pod := range node.Pods {
			got = append(got, pod.Name)
		}
	}
	if want := "a=true chart-a kube-proxy-a b=false kube-proxy-b leaving surging c=false d=false exempt"; strings.Join(got, " ") != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestACrashingPodGivesItsLastWords(t *testing.T) {
	p := pod(t, "name: p", "a", `state: {waiting: {reason: CrashLoopBackOff}},
  lastState: {terminated: {exitCode: 1, message: unknown mode}}`)
	if got, want := fmt.Sprint(CheckRunning(&p)), "pod p is not running: it exited with status 1: unknown mode"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
