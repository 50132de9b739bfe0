package objects

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/cmd/inspect/target"
	"github.com/nftproxy/nftproxy/cmd/internal/cli"
	"github.com/nftproxy/nftproxy/pkg/proxier/model"
)

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

// web is a sound Service with the pods a and b, of which b is not ready.
func web(t *testing.T) Input {
	const pod = `{metadata: {name: %s, labels: {app: web, tier: front}},
  spec: {containers: [{name: c, ports: [{name: http, containerPort: 8080, protocol: TCP}]}]}}`
	return Input{
		Target: target.Target{Name: model.Name{Namespace: "shop", Name: "web"}},
		Service: decode[*v1.Service](t, `{metadata: {namespace: shop, name: web}, spec: {selector: {app: web},
  clusterIP: 10.96.0.1, clusterIPs: [10.96.0.1], ports: [{port: 80, targetPort: http, protocol: TCP}]}}`),
		Pods: []v1.Pod{decode[v1.Pod](t, fmt.Sprintf(pod, "a")), decode[v1.Pod](t, fmt.Sprintf(pod, "b"))},
		Slices: decode[[]discoveryv1.EndpointSlice](t, `[{metadata: {name: web-1, labels: {kubernetes.io/service-name: web}},
  addressType: IPv4, ports: [{name: "", port: 8080}], endpoints: [
    {addresses: [10.244.1.2], nodeName: n1, targetRef: {name: a}},
    {addresses: [10.244.2.2], nodeName: n2, targetRef: {name: b}, conditions: {ready: false, serving: false}}]}]`),
	}
}

func TestPlan(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(*Input)
		bad  bool
		want []string
	}{
		"sound": {func(*Input) {}, false, []string{
			"OK every port", "80/TCP 10.244.2.2:8080 b n2 no: conditions.ready is false 80/TCP 10.244.1.2:8080 a n1 yes",
			"is declared by every pod", "not checked the nodes"}},
		"none is ready": {func(in *Input) { in.Slices[0].Endpoints = in.Slices[0].Endpoints[1:] }, true,
			[]string{"FAILING connections to port 80/TCP are rejected in IPv4, since no endpoint is usable: conditions.ready is false"}},
		"a typo in the selector": {func(in *Input) {
			other := decode[v1.Pod](t, `{metadata: {name: db-0, labels: {app: database}}}`)
			in.Service.Spec.Selector["app"], in.Slices, in.Pods, in.OtherPods = "wbe", nil, nil, append([]v1.Pod{other}, in.Pods...)
		}, true, []string{"spec.selector app=wbe matches no pod in namespace shop; the nearest labels are app=web, on a, b could be"}},
		"a pod lacks the named port": {func(in *Input) { in.Pods[1].Spec.Containers[0].Ports[0].Name = "web" }, false,
			[]string{"LIMITED targetPort http of port 80/TCP is not declared by 1 of 2 pods (b), which declare web 8080/TCP"}},
		"an undeclared number": {func(in *Input) { in.Service.Spec.Ports[0].TargetPort = intstr.FromInt32(80) }, false,
			[]string{"OK", "note targetPort 80 of port 80/TCP is not declared by 2 of 2 pods (a, b), which declare http 8080/TCP"}},
		"a Local policy": {func(in *Input) { in.Service.Spec.InternalTrafficPolicy = new(v1.ServiceInternalTrafficPolicyLocal) }, false,
			[]string{"dropped on every node but: n1 "}},
		"another port": {func(in *Input) { in.Target.Port = 8080 }, true, []string{"UNKNOWN spec.ports has no such port; it has 80/TCP"}},
		"pods are hidden": {func(in *Input) { in.Pods, in.PodsErr = nil, errors.New("forbidden") }, false,
			[]string{"OK", "not checked the selector and targetPort: forbidden"}},
		"events": {func(in *Input) {
			in.Events = decode[[]v1.Event](t, `[{reason: OverLimit, message: big, lastTimestamp: "2027-01-01T10:00:00Z"},
  {reason: OverLimit, message: big, lastTimestamp: "2027-01-01T11:00:00Z"}]`)
		}, false, []string{"MESSAGE 2027-01-01T11:00:00Z OverLimit big note"}},
	} {
		in := web(t)
		c.edit(&in)
		r := Plan(in)
		text := cli.Text(r, false)
		for _, want := range c.want {
			if !strings.Contains(strings.Join(strings.Fields(text), " "), want) || r.IsBad() != c.bad {
				t.Errorf("%s: want %q, and bad to be %t, in\n%s", name, want, c.bad, text)
			}
		}
	}
}

func TestCheckSpeaksOnlyWhenItMatters(t *testing.T) {
	if r := Check(web(t), false); r != nil {
		t.Errorf("of a sound Service: %+v", r)
	}
	if r := Check(web(t), true); r == nil || !strings.Contains(cli.Text(r, false), "is declared by every pod") {
		t.Errorf("of one that refuses: %+v", r)
	}
}
