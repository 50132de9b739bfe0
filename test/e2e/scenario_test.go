//go:build e2e

package e2e

import (
	"testing"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
	"github.com/nftproxy/nftproxy/test/scenario"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// TestScenarios runs kube-proxy too, to show that the expectations are right.
func TestScenarios(t *testing.T) {
	c := cluster.Start(t)
	for _, program := range []lab.Program{lab.NFTProxy, lab.KubeProxy} {
		t.Run(string(program), func(t *testing.T) {
			scenario.Run(t, scenario.Target{Program: program, Store: func(t *testing.T) lab.Store { return c.For(t) }, Observe: scenario.Explained})
		})
	}
}
