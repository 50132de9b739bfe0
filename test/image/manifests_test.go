//go:build e2e

package image

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

func podSpec(t *testing.T, c *cluster.Cluster, daemonSet string) v1.PodSpec {
	t.Helper()
	return decode[appsv1.DaemonSet](t, c.Kubectl("-n", "kube-system", "get", "-o=json", "daemonset", daemonSet)).Spec.Template.Spec
}

func configMap(t *testing.T, c *cluster.Cluster, name string) map[string]string {
	t.Helper()
	var object v1.ConfigMap
	c.Read("/api/v1/namespaces/kube-system/configmaps/"+name, &object)
	return object.Data
}

// install applies a manifest, and makes a pod of what the API server stored.
func install(t *testing.T, c *cluster.Cluster, image image, node *lab.Node, manifest string) pod {
	t.Helper()
	c.Kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", file(t, manifest))
	p := pod{image: image, node: node, spec: podSpec(t, c, "nftproxy"), volumes: map[string]string{}}
	if !p.spec.HostNetwork {
		t.Fatal("the pod is not in the node's network")
	}
	p.account = folder(t, map[string]string{
		"token":  strings.TrimSpace(c.Kubectl("-n", "kube-system", "create", "token", p.spec.ServiceAccountName)),
		"ca.crt": readText(t, c.CAFile),
	})
	for _, volume := range p.spec.Volumes {
		if volume.HostPath != nil { // the xtables lock
			p.volumes[volume.Name] = file(t, "")
			continue
		}
		p.volumes[volume.Name] = t.TempDir()
		project(t, p.volumes[volume.Name], configMap(t, c, volume.ConfigMap.Name))
	}
	return p
}

// run runs the init containers, starts the main one, and waits until it passes its probes.
func (p pod) run(t *testing.T) *lab.Process {
	t.Helper()
	for _, c := range p.spec.InitContainers {
		if state := p.start(t, c).Wait(); !state.Success() {
			t.Fatalf("container %s: %v", c.Name, state)
		}
	}
	main := p.spec.Containers[0]
	process := p.start(t, main)
	for _, probe := range []*v1.Probe{main.ReadinessProbe, main.LivenessProbe} {
		process.Await(lab.Patience, func() error { return process.exec(probe.Exec.Command) })
	}
	return process.Process
}

// plainManifest makes the edits that the manual asks for.
func plainManifest(t *testing.T, c *cluster.Cluster) string {
	t.Helper()
	return strings.NewReplacer("api-server.example", c.Addr.Addr().String(), "6443", fmt.Sprint(c.Addr.Port()), "mode: MODE", "mode: nftables").
		Replace(readText(t, root+"/deploy/nftproxy.yaml"))
}

func testPrivileged(t *testing.T, c *cluster.Cluster, image image) {
	s := newSite(t, c)
	p := install(t, c, image, s.Node, plainManifest(t, c))
	process := p.run(t)
	s.wantServed()

	// NFTProxySyncStale takes a request that is newer than the last sync for a waiting change.
	process.Await(lab.Patience, func() error {
		m, err := s.Scrape(lab.MetricsURL + "/metrics")
		lab.Must(t, err)
		const rules = "kubeproxy_sync_proxy_rules_"
		if queued, synced := m.Sum(rules+"last_queued_timestamp_seconds"), m.Sum(rules+"last_timestamp_seconds"); queued == 0 || queued > synced {
			return fmt.Errorf("an idle proxy queued at %f and synced at %f", queued, synced)
		}
		return nil
	})
	if state := process.Stop(); !state.Success() {
		t.Errorf("after SIGTERM: %v", state)
	}
	s.wantServed()

	swapped := p.spec.Containers[0]
	swapped.Command = []string{"/usr/local/bin/kube-proxy", "--version"}
	if process := p.start(t, swapped); !process.Wait().Success() || !strings.Contains(process.Log(), version) {
		t.Errorf("%q printed %q, want %s", swapped.Command, process.Log(), version)
	}
}

func testUnprivileged(t *testing.T, c *cluster.Cluster, image image) {
	chart := func(nodePortAddresses string) string {
		return run(t, "helm", "template", "nftproxy", root+"/deploy/chart", "--namespace=kube-system", "--values="+file(t, fmt.Sprintf(`
image: {repository: localhost/nftproxy, tag: %s}
apiServer: {host: %s, port: %d}
privileged: false
dashboard: {enabled: true}
extraArgs: [--service-metrics]
config:
  mode: nftables
  healthzBindAddress: 0.0.0.0:9256
  nodePortAddresses: [%s]
  conntrack: {maxPerCore: 0, udpTimeout: 77s}
`, version, c.Addr.Addr(), c.Addr.Port(), nodePortAddresses)))
	}
	s := newSite(t, c)
	p := install(t, c, image, s.Node, chart("primary"))
	p.sysctls = true
	security := p.spec.Containers[0].SecurityContext
	if got := capabilities(security); !slices.Equal(got, []string{"CAP_NET_ADMIN", "CAP_NET_RAW"}) ||
		!slices.Equal(security.Capabilities.Drop, []v1.Capability{"ALL"}) || !*security.ReadOnlyRootFilesystem {
		t.Fatalf("the main container has %v", security)
	}
	process := p.run(t)
	s.wantServed()
	if got := s.Run("cat", "/proc/sys/net/netfilter/nf_conntrack_udp_timeout"); got != "77\n" {
		t.Errorf("after the init container, the UDP timeout is %q", got)
	}
	process.Await(lab.Patience, func() error {
		m, err := s.Scrape(lab.MetricsURL + "/metrics")
		lab.Must(t, err)
		if m.Sum("nftproxy_service_connections_total", `namespace="default"`, `service="web"`, `outcome="forwarded"`) == 0 {
			return errors.New("the dashboard would not show the Service as busy")
		}
		return nil
	})

	// An upgrade that changes only the ConfigMap needs no restart.
	held := s.client.Hold(s.service.ClusterIP.At(lab.IPv4, 80))
	c.Kubectl("apply", "-f", file(t, chart("primary, localhost")))
	project(t, p.volumes["config"], configMap(t, c, "nftproxy"))
	s.AwaitPod(lab.TCP, lab.Loopback.At(lab.IPv4, nodePort), "web")
	lab.Must(t, held.Ask().WantPod("web"))
}

// testTrialPatch checks that each Linux node is given exactly one of the two proxies.
func testTrialPatch(t *testing.T, c *cluster.Cluster) {
	c.Kubectl("apply", "-f", file(t, plainManifest(t, c)+`
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kube-proxy, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: kube-proxy}}
  template:
    metadata: {labels: {k8s-app: kube-proxy}}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      containers: [{name: kube-proxy, image: localhost/kube-proxy}]
`))
	c.Kubectl("-n", "kube-system", "patch", "daemonset", "kube-proxy", "--patch-file", root+"/deploy/kube-proxy-patch.yaml")
	ours, theirs := nodeSelector(t, podSpec(t, c, "nftproxy")), nodeSelector(t, podSpec(t, c, "kube-proxy"))
	for label, onTrial := range map[string]bool{"": false, ",nftproxy/enabled=false": false, ",nftproxy/enabled=true": true} {
		node, err := labels.ConvertSelectorToLabelsMap("kubernetes.io/os=linux" + label)
		lab.Must(t, err)
		if ours.Matches(node) != onTrial || theirs.Matches(node) == onTrial {
			t.Errorf("a node with %s, where nftproxy selects %s and kube-proxy %s", node, ours, theirs)
		}
	}
}

// nodeSelector joins a pod's selector and the first term of its node affinity.
func nodeSelector(t *testing.T, spec v1.PodSpec) labels.Selector {
	t.Helper()
	text := labels.Set(spec.NodeSelector).String()
	if spec.Affinity != nil {
		for _, e := range spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0].MatchExpressions {
			text += fmt.Sprintf(",%s %s (%s)", e.Key, strings.ToLower(string(e.Operator)), strings.Join(e.Values, ","))
		}
	}
	selector, err := labels.Parse(text)
	lab.Must(t, err)
	return selector
}
