//go:build e2e

package metrics

import (
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var (
	compared = regexp.MustCompile(`^(kubeproxy|rest_client_(request|response|rate))`)
	// The values of these labels depend on what has happened.
	incidental = regexp.MustCompile(`\b(code|host|method|verb)="[^"]*"`)
)

// shapes returns the types, and the series without their values, of a scrape.
func shapes(lines []string) map[string]bool {
	found := map[string]bool{}
	for _, line := range lines {
		if declared, ok := strings.CutPrefix(line, "# TYPE "); ok && compared.MatchString(declared) {
			found[declared] = true
		} else if compared.MatchString(line) {
			found[incidental.ReplaceAllString(line[:strings.LastIndexByte(line, ' ')], "$1")] = true
		}
	}
	return found
}

func TestEverySeriesOfTheRealKubeProxyIsExported(t *testing.T) {
	node := lab.New(t).AddNode("n")
	c := cluster.Start(t)
	c.Apply(node.Object())
	proxy := node.StartProxy(lab.KubeProxy, c.Flag(), "--proxy-mode=nftables")

	// A UDP Service with a trigger time brings out the remaining histograms.
	dns := lab.Service{
		Name: "dns", ClusterIP: lab.ClusterIP(1), Ports: []lab.Port{{Protocol: lab.UDP}}, Endpoints: lab.Endpoints(node.AddPod("a")),
	}
	c.Apply(dns.Object())
	for _, slice := range dns.Slices() {
		slice.SetAnnotations(map[string]string{v1.EndpointsLastChangeTriggerTime: time.Now().Format(time.RFC3339Nano)})
		c.Apply(slice)
	}
	lab.Eventually(t, "the change", func() error {
		m := proxy.Metrics()
		if m.Sum("kubeproxy_network_programming_duration_seconds_count") == 0 ||
			m.Sum("kubeproxy_conntrack_reconciler_sync_duration_seconds_count") == 0 {
			return errors.New("not measured yet")
		}
		return errors.Join(node.WantStatus(lab.HealthURL+"/healthz", 200), node.WantStatus(lab.HealthURL+"/livez", 200))
	})
	scrape, err := node.Get(lab.MetricsURL + "/metrics")
	if err != nil {
		t.Fatal(err)
	}

	s := newScraped(t)
	s.exercise()
	ours, theirs := shapes(s.lines()), shapes(strings.Split(scrape.Body, "\n"))
	if len(theirs) < 200 {
		t.Fatalf("only %d series to compare", len(theirs))
	}
	for shape := range theirs {
		if !ours[shape] {
			t.Errorf("kube-proxy has %s", shape)
		}
	}
}
