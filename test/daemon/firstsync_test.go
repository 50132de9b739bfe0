package daemon

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// The API server never answers here, so only what is in the kernel counts.
func TestHealthBeforeFirstSync(t *testing.T) {
	r := lab.NewRig(t)
	want := func(status int, with string) {
		t.Helper()
		p := r.Node.LaunchProxy(lab.NFTProxy, "--master=https://127.0.0.1:1")
		if got := r.FirstHealthAnswer(); got != status {
			t.Errorf("with %s, /healthz first answered %d, want %d", with, got, status)
		}
		p.Stop()
	}
	want(http.StatusServiceUnavailable, "no rules")

	r.Apply(lab.NewService(1, r.A))
	r.Start().Stop()
	want(http.StatusOK, "the rules of an earlier run")
	r.RunDaemon(nil, "--cleanup").Want(0)
	want(http.StatusServiceUnavailable, "the rules cleaned up")

	// So many chains take a while to list, and the answer must not depend on that.
	for batch := range 10 {
		var chains strings.Builder
		for i := range 500 {
			fmt.Fprintf(&chains, ":KUBE-SEP-%d-%d -\n", batch, i)
		}
		r.Node.Restore(lab.IPTablesNFT, "*nat\n"+chains.String()+"COMMIT\n")
	}
	r.Node.Restore(lab.IPTablesNFT, "*nat\n:KUBE-SERVICES -\n-A PREROUTING -j KUBE-SERVICES\nCOMMIT\n")
	want(http.StatusServiceUnavailable, "an empty chain of iptables mode")
	r.Node.Restore(lab.IPTablesNFT, "*nat\n-A KUBE-SERVICES -j KUBE-SEP-0-0\nCOMMIT\n")
	want(http.StatusOK, "the rules of iptables mode")
}
