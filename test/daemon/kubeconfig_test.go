//go:build e2e

package daemon

import (
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// changeKubeconfig points a running proxy at a kubeconfig that is missing, at
// one whose server is not there, and at another that works.
func changeKubeconfig(r *lab.Rig, c *cluster.Cluster) {
	web, moving, doomed := lab.NewService(lab.UniqueID(), r.A, r.B, r.C), lab.NewService(lab.UniqueID(), r.A), lab.NewService(lab.UniqueID(), r.A)
	r.Apply(web, moving, doomed)
	using := func(path string) string { return "clientConnection: {kubeconfig: " + path + "}" }
	config := r.NewConfig(using(c.Kubeconfig), lab.AsConfigMap)
	p := r.Node.StartProxy(lab.NFTProxy, config.Flag())
	r.Proxy = p
	l := r.StartLoad(web)

	missing := filepath.Join(r.TempDir(), "missing")
	config.Reload(using(missing), "failure")
	p.AwaitLog(missing)
	moving.Endpoints = lab.Endpoints(r.B)
	c.Apply(moving.Slices()...)
	r.AwaitPod(r.Client, moving.ClusterIP.Both(lab.ServicePort), "b")

	text, err := os.ReadFile(c.Kubeconfig)
	r.Must(err)
	nowhere, absent := netip.AddrPortFrom(c.Addr.Addr(), 1).String(), filepath.Join(r.TempDir(), "kubeconfig")
	r.Must(os.WriteFile(absent, []byte(strings.ReplaceAll(string(text), c.Addr.String(), nowhere)), 0o600))
	config.Set(using(absent) + "\niptables: {masqueradeAll: true}")
	p.AwaitLog(nowhere + `"`) // without the quote, the real server's port would match too
	moving.Endpoints = lab.Endpoints(r.C)
	c.Apply(moving.Slices()...)
	c.Delete(doomed.Objects()...)
	l.Flow()
	r.AwaitPod(r.Client, moving.ClusterIP.Both(lab.ServicePort), "b")
	r.AwaitPod(r.Client, doomed.ClusterIP.Both(lab.ServicePort), "a")
	r.Must(r.Node.WantStatus(lab.HealthURL+"/healthz", http.StatusOK))
	// Nothing of that file is in force, so nothing may say that it is.
	awaitMasquerade(r, web, false)
	wantBody(r, lab.MetricsURL+"/configz", c.Kubeconfig)
	if n := p.Metric("nftproxy_config_reloads_total", `result="success"`); n != 0 {
		r.Errorf("%v reloads are counted as a success", n)
	}

	// The refusal of a missing kubeconfig ends when it appears.
	config.Reload(using(missing)+"\niptables: {masqueradeAll: true}", "failure")
	r.Must(lab.RenameOver(missing, text))
	r.AwaitMetric(1, "nftproxy_config_reloads_total", `result="success"`)
	r.AwaitMetric(0, "nftproxy_config_refused")
	wantBody(r, lab.MetricsURL+"/configz", missing)
	awaitMasquerade(r, web, true)
	r.AwaitPod(r.Client, moving.ClusterIP.Both(lab.ServicePort), "c")
	for _, f := range lab.Families {
		r.Outside.AwaitVerdict(lab.TCP, r.Node.IP.At(f, doomed.NodePort()), lab.Refused)
	}
	r.Must(r.Node.WantStatus(lab.HealthURL+"/healthz", http.StatusOK))
	l.WantNoLoss("reloads")
}
