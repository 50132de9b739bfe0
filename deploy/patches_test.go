//go:build e2e

package deploy

import (
	"os"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/test/lab"
)

// Without the probe, a pod that crashes at its start counts as ready for a moment, and the update goes on.
func TestTheSwapGivesEveryDaemonSetTheProbe(t *testing.T) {
	for _, container := range []string{"{name: kube-proxy}", "{name: kube-proxy, readinessProbe: {httpGet: {port: 10256}}}"} {
		original, err := yaml.YAMLToJSON([]byte("spec: {template: {spec: {containers: [" + container + "]}}}"))
		lab.Must(t, err)
		var set []byte
		probeAfter := func(file string) *v1.Probe {
			text, err := os.ReadFile(file)
			lab.Must(t, err)
			patch, err := yaml.YAMLToJSON(text)
			lab.Must(t, err)
			set, err = strategicpatch.StrategicMergePatch(set, patch, appsv1.DaemonSet{})
			lab.Must(t, err)
			return decode[appsv1.DaemonSet](t, string(set)).Spec.Template.Spec.Containers[0].ReadinessProbe
		}
		for _, file := range []string{"swap-in.yaml", "upgrade.yaml"} {
			set = original // the swap may have been made with kubectl set image
			if probe := probeAfter(file); probe == nil || probe.Exec == nil || probe.HTTPGet != nil {
				t.Errorf("%s after %s: the probe is %v", container, file, probe)
			}
		}
		if probe := probeAfter("swap-out.yaml"); probe != nil {
			t.Errorf("%s: kube-proxy keeps the probe %v", container, probe)
		}
	}
}
