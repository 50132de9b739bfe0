package preflight

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	value := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), value); err != nil {
		t.Fatal(err)
	}
	return value
}

func TestCommandLine(t *testing.T) {
	for _, c := range []struct{ container, wrapper, err string }{
		{container: `command: [/usr/local/bin/kube-proxy, --v=2, "--node=$(NODE_NAME)"]`},
		{container: `{command: [kube-proxy, --v=2], args: ["--node=$(NODE_NAME)"]}`},
		{container: `command: [/usr/bin/kube-proxy, --v=2, "--node=$(NODE_NAME)"]`, wrapper: "/usr/bin/kube-proxy"},
		{container: `args: [--v=2, "--node=$(NODE_NAME)"]`},
		{
			container: `{command: [/go-runner], args: [--log-file=/log/kube-proxy, /bin/kube-proxy, --v=2, "--node=$(NODE_NAME)"]}`,
			wrapper:   "/go-runner",
		},
		{
			container: `command: [/bin/sh, -c, "exec kube-proxy --v=2 --node=$(NODE_NAME) 1>>/var/log/kube-proxy.log 2>&1"]`,
			wrapper:   "/bin/sh",
		},
		{
			container: `command: [sh, -c, "mkdir /run/kube-proxy\nkube-proxy --v=2 \\\n  --node=$(NODE_NAME)\n"]`,
			wrapper:   "sh",
		},
		{container: `command: [sh, -c, "kube-proxy --node=$(hostname)"]`, err: "only its shell can expand --node=$(hostname)"},
		{container: `command: [sh, -c, "kube-proxy ${FLAGS}"]`, err: "only its shell"},
		{container: `command: [sh, -c, "sleep 1"]`, err: "does not run kube-proxy"},
		{container: `command: [/start.sh]`, err: "does not name kube-proxy"},
	} {
		flags, wrapper, err := commandLine(decode[v1.Container](t, c.container))
		switch {
		case c.err != "":
			if err == nil || !strings.Contains(err.Error(), c.err) {
				t.Errorf("%s: got error %v, want %q", c.container, err, c.err)
			}
		case err != nil || wrapper != c.wrapper || !cmp.Equal(flags, []string{"--v=2", "--node=$(NODE_NAME)"}):
			t.Errorf("%s: got %q, wrapper %q, error %v", c.container, flags, wrapper, err)
		}
	}
}

func TestPodTakesOnlyWhatTheDoctorNeeds(t *testing.T) {
	kubeProxy := decode[v1.Pod](t, `
metadata: {name: kube-proxy-x, namespace: kube-system, uid: u1, labels: {k8s-app: kube-proxy}}
spec:
  nodeName: node1
  hostNetwork: true
  serviceAccountName: kube-proxy
  priorityClassName: system-node-critical
  volumes: [{name: config, configMap: {name: kube-proxy}}]
  initContainers: [{name: sysctls}]
  containers:
  - {name: sidecar}
  - name: kube-proxy
    command: [kube-proxy, --config=/c/config.conf]
    env: [{name: A, value: b}]
    volumeMounts: [{name: config, mountPath: /c}]
    securityContext: {privileged: true}
    ports: [{containerPort: 10256, hostPort: 10256}]
    resources: {requests: {cpu: 100m}}
    livenessProbe: {httpGet: {port: 10256}}`)
	want := decode[v1.Pod](t, `
metadata:
  namespace: kube-system
  labels: {app.kubernetes.io/name: nftproxy-preflight}
  ownerReferences: [{apiVersion: v1, kind: Pod, name: kube-proxy-x, uid: u1}]
spec:
  nodeName: node1
  hostNetwork: true
  serviceAccountName: kube-proxy
  restartPolicy: Never
  activeDeadlineSeconds: 61
  tolerations: [{operator: Exists}]
  imagePullSecrets: [{name: registry}]
  volumes: [{name: config, configMap: {name: kube-proxy}}]
  containers:
  - name: nftproxy
    image: r.example/nftproxy:v1
    command: [nftproxy, doctor, --config=/c/config.conf]
    env: [{name: A, value: b}]
    volumeMounts: [{name: config, mountPath: /c}]
    securityContext: {privileged: true}`)

	got, err := Pod(kubeProxy, Options{
		Image: "r.example/nftproxy:v1", PullSecrets: []string{"registry"},
		Command: []string{"nftproxy", "doctor"}, Timeout: time.Minute,
	})
	if err != nil {
		t.Fatal(err)
	}
	want.Name = got.Name
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestOnlyAMissingWrapperBlocks(t *testing.T) {
	pod, err := Pod(decode[v1.Pod](t, `spec: {containers: [{command: [/go-runner, kube-proxy]}]}`), Options{})
	if err != nil {
		t.Fatal(err)
	}
	for state, blocked := range map[string]bool{
		`terminated: {reason: Error, exitCode: 2}`:        false,
		`terminated: {reason: StartError, exitCode: 128}`: true,
		`waiting: {reason: CreateContainerError}`:         true,
	} {
		pod.Status = *decode[v1.PodStatus](t, `containerStatuses: [{name: wrapper, state: {`+state+`}}]`)
		if got := Blocker(pod); strings.HasPrefix(got, "/go-runner starts kube-proxy") != blocked {
			t.Errorf("%s: got %q", state, got)
		}
	}
}
