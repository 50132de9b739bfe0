package dropin

import (
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

func TestUpgradeKeepsConnectionsAndAffinity(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{lab.IPTablesMode, lab.NFTablesMode} {
		t.Run(mode, func(t *testing.T) {
			r := lab.NewRig(t, mode)
			remote := r.Lab.AddNode("node2").AddPod("remote")
			web := lab.NewService(1, r.A, r.B, r.C)
			sticky := lab.NewService(2, r.A, r.B, r.C)
			sticky.AffinitySeconds = 600
			// Outside clients have a pool of their own here.
			local := lab.NewService(3, r.A, r.B, r.C, remote).WithHealthCheck()
			local.AffinitySeconds = 3600
			r.Apply(web, sticky, local)
			r.StartProgram(lab.Released)
			chosen := r.Choices(sticky, local)
			load := r.StartLoad(web)

			r.Proxy.Stop()
			load.Flow()
			r.Start()
			r.WantChoices("after the upgrade", chosen, sticky, local)
			load.Flow()
			r.Proxy.Restart()
			r.WantChoices("after the next restart", chosen, sticky, local)
			load.WantNoLoss("upgrade")
			r.WantQuietLog()
		})
	}
}
