//go:build e2e

package daemon

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// changeKubeconfig points a running proxy at kubeconfigs that are of no use, and then at one that works.
func changeKubeconfig(r *lab.Rig, c *cluster.Cluster) {
	const syncPeriod = 2 * time.Second
	web, moving := lab.NewService(lab.UniqueID(), r.A, r.B, r.C), lab.NewService(lab.UniqueID(), r.A)
	r.Apply(web, moving)
	using := func(path string, masquerade bool) string {
		return fmt.Sprintf("clientConnection: {kubeconfig: %s}\niptables: {syncPeriod: %v, masqueradeAll: %v}", path, syncPeriod, masquerade)
	}
	config := r.NewConfig(using(c.Kubeconfig, false), lab.AsConfigMap)
	p := r.Node.StartProxy(lab.NFTProxy, config.Flag())
	r.Proxy = p
	l := r.StartLoad(web)
	wantUpdatesFollowed := func() {
		for _, pod := range []*lab.Pod{r.B, r.C} {
			moving.Endpoints = lab.Endpoints(pod)
			c.Apply(moving.Slices()...)
			r.AwaitPod(r.Client, moving.ClusterIP.Both(lab.ServicePort), pod.Name)
		}
	}

	text, err := os.ReadFile(c.Kubeconfig)
	r.Must(err)
	missing, nowhere := filepath.Join(r.TempDir(), "missing"), netip.AddrPortFrom(c.Addr.Addr(), 1).String()
	for _, bad := range []struct{ path, reason string }{
		{missing, missing},
		{r.File("absent", strings.ReplaceAll(string(text), c.Addr.String(), nowhere)), "connection refused"},
		{c.KubeconfigFor("stranger"), "does not accept these credentials"},
	} {
		config.Reload(using(bad.path, true), "failure")
		p.AwaitLog(bad.reason)
		wantUpdatesFollowed()
		r.AwaitMetric(1, "nftproxy_config_refused")
	}
	time.Sleep(2 * syncPeriod) // after which a change that is held up would fail the health checks
	l.Flow()
	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))
	// Nothing of those files is in force, so nothing may say that it is.
	awaitMasquerade(r, web, false)
	wantBody(r, lab.MetricsURL+"/configz", c.Kubeconfig)
	if n := p.Metric("nftproxy_config_reloads_total", `result="success"`); n != 0 {
		r.Errorf("%v reloads are counted as a success", n)
	}

	// The refusal of a missing kubeconfig ends when it appears.
	config.Reload(using(missing, true), "failure")
	r.Must(lab.RenameOver(missing, text))
	r.AwaitMetric(1, "nftproxy_config_reloads_total", `result="success"`)
	r.AwaitMetric(0, "nftproxy_config_refused")
	wantBody(r, lab.MetricsURL+"/configz", missing)
	awaitMasquerade(r, web, true)
	wantUpdatesFollowed()
	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))
	l.WantNoLoss("reloads")
}
