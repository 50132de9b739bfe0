//go:build e2e

package swap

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
func changeKubeconfig(s *site, c *cluster.Cluster) {
	web, moving, doomed := newService(s.a, s.b, s.c), newService(s.a), newService(s.a)
	c.Apply(append(objectsOf(web, moving, doomed), s.node.Object())...)
	using := func(path string) string { return "clientConnection: {kubeconfig: " + path + "}" }
	config := s.newConfigMap(using(c.Kubeconfig))
	p := s.node.StartProxy(lab.NFTProxy, config.flag())
	l := s.startLoad(web)

	missing := filepath.Join(s.TempDir(), "missing")
	s.reload(p, config, using(missing), "failure")
	p.AwaitLog(missing)
	moving.Endpoints = lab.Endpoints(s.b)
	c.Apply(moving.Slices()...)
	s.awaitPod(moving, "b")

	text, err := os.ReadFile(c.Kubeconfig)
	s.must(err)
	nowhere, absent := netip.AddrPortFrom(c.Addr.Addr(), 1).String(), filepath.Join(s.TempDir(), "kubeconfig")
	s.must(os.WriteFile(absent, []byte(strings.ReplaceAll(string(text), c.Addr.String(), nowhere)), 0o600))
	s.reload(p, config, using(absent), "success")
	p.AwaitLog(nowhere)
	moving.Endpoints = lab.Endpoints(s.c)
	c.Apply(moving.Slices()...)
	c.Delete(doomed.Objects()...)
	l.flow()
	s.awaitPod(moving, "b")
	s.awaitPod(doomed, "a")
	s.must(s.node.WantStatus(lab.HealthURL+"/healthz", http.StatusOK))

	s.reload(p, config, using(c.AdminKubeconfig), "success")
	s.awaitPod(moving, "c")
	for _, f := range lab.Families {
		s.outside.AwaitVerdict(lab.TCP, s.node.IP.At(f, nodePort(doomed)), lab.Refused)
	}
	s.must(s.node.WantStatus(lab.HealthURL+"/healthz", http.StatusOK))
	l.wantNoLoss("reloads")
}
