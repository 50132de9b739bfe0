//go:build e2e || vm

package inspect

import (
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// TestOtherUsers takes real root, since a user namespace has no second user.
func TestOtherUsers(t *testing.T) {
	r := lab.NewRig(t, lab.NFTablesMode)
	r.Apply(webService(r, 1, "secret"))
	r.Start()

	// The binary may be in a folder that others cannot enter.
	const copied = "/run/nftproxy-for-all"
	r.Node.Run("install", "-m", "755", lab.NFTProxy.Path(t), copied)
	asStranger := func(args ...string) lab.Result {
		return lab.Exec(t, r.Node.NS.Command("setpriv",
			append([]string{"--reuid=12345", "--regid=12345", "--clear-groups", copied}, args...)...))
	}
	asStranger("explain", "10.96.1.1:80").Want(1, "only root may query it").WantNo("secret")
	asStranger("status").Want(1, "only root may query it")
	asStranger("__complete", "explain", "").Want(0).WantNo("secret")
	asStranger("doctor").Want(badNews, "needs CAP_NET_ADMIN").WantNo("FAIL ports")
	r.Command("explain", "10.96.1.1:80").Want(0, "secret")
}
