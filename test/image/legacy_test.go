//go:build e2e

package image

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// testWithoutXtablesLock takes over from kube-proxy in legacy iptables, in a pod
// that mounts no lock, as RKE2's does not.
func testWithoutXtablesLock(t *testing.T, c *cluster.Cluster, image image) {
	for _, readOnly := range []bool{false, true} {
		t.Run(fmt.Sprint("read-only root ", readOnly), func(t *testing.T) {
			lab.Must(t, os.RemoveAll(filepath.Join(image.rootfs, "run"))) // earlier pods have left their mount point
			s := newSite(t, c)
			s.UseIPTables(lab.IPTablesLegacy)
			s.Restore(lab.IPTablesLegacy, lab.ClosedFirewall)
			s.StartProxy(lab.KubeProxy, c.Flag(), lab.IPTablesMode).Stop()
			saved := func() string { return strings.Join(s.IPTables(lab.IPTablesLegacy), "\n") }
			if !strings.Contains(saved(), "KUBE-SVC-") {
				t.Fatalf("kube-proxy has left only\n%s", saved())
			}

			p := install(t, c, image, s.Node, strings.Replace(plainManifest(t, c), "mode: nftables", "mode: iptables", 1))
			main := &p.spec.Containers[0]
			main.VolumeMounts = slices.DeleteFunc(main.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == "xtables-lock" })
			main.SecurityContext.ReadOnlyRootFilesystem = &readOnly
			process := p.run(t)
			process.Await(lab.Patience, func() error {
				if rules := saved(); strings.Contains(rules, "KUBE-SVC-") {
					return errors.New(rules)
				}
				return nil
			})
			s.wantServed()

			// After the firewall's own reload, only our accept rules let outside clients in.
			for _, family := range lab.Families {
				s.Feed(lab.ClosedFirewall, lab.IPTablesLegacy.Tool(family)+"-restore")
			}
			for _, family := range lab.Families {
				s.outside.AwaitPod(lab.TCP, s.IP.At(family, nodePort), "web")
			}
			if n := strings.Count(process.Log(), "without the xtables lock"); n != 1 {
				t.Errorf("the log mentions the missing lock %d times, want once", n)
			}
		})
	}
}
