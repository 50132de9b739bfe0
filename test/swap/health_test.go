package swap

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
)

// firstHealthAnswer asks without pause, since a load balancer may ask at any moment.
func (s *site) firstHealthAnswer() int {
	s.Helper()
	for deadline := time.Now().Add(lab.Patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if r, err := s.node.Get(lab.HealthURL + "/healthz"); err == nil {
			return r.Status
		}
	}
	s.Fatal("no answer on the health port")
	return 0
}

// The API server never answers here, so only what is in the kernel counts.
func TestHealthBeforeFirstSync(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	want := func(status int, with string) {
		t.Helper()
		p := s.node.LaunchProxy(lab.NFTProxy, "--master=https://127.0.0.1:1")
		if got := s.firstHealthAnswer(); got != status {
			t.Errorf("with %s, /healthz first answered %d, want %d", with, got, status)
		}
		p.Stop()
	}
	want(http.StatusServiceUnavailable, "no rules")

	s.node.StartProxy(lab.NFTProxy, s.files(newService(s.a)).Flag()).Stop()
	want(http.StatusOK, "the rules of an earlier run")
	s.mustRun("--cleanup")
	want(http.StatusServiceUnavailable, "the rules cleaned up")

	// So many chains take a while to list, and the answer must not depend on that.
	for batch := range 10 {
		var chains strings.Builder
		for i := range 500 {
			fmt.Fprintf(&chains, ":KUBE-SEP-%d-%d -\n", batch, i)
		}
		s.restore("*nat\n" + chains.String() + "COMMIT\n")
	}
	s.restore("*nat\n:KUBE-SERVICES -\n-A PREROUTING -j KUBE-SERVICES\nCOMMIT\n")
	want(http.StatusOK, "the rules of iptables mode")
}
