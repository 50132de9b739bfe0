//go:build e2e || vm

package explain

import (
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// TestOtherUsers takes real root, since a user namespace has no second user.
func TestOtherUsers(t *testing.T) {
	r := newRig(t)
	r.files.Apply(r.service(1, "secret").Objects()...)
	r.start()

	// The binary may be in a folder that others cannot enter.
	const copied = "/run/nftproxy-for-all"
	r.node.Run("install", "-m", "755", lab.NFTProxy.Path(t), copied)
	asStranger := func(args ...string) result {
		return execute(t, r.node.NS.Command("setpriv", append([]string{"--reuid=12345", "--regid=12345", "--clear-groups", copied}, args...)...))
	}
	asStranger("explain", "10.96.1.1:80").want(1, "only root may query it").wantNo("secret")
	asStranger("status").want(1, "only root may query it")
	asStranger("__complete", "explain", "").want(0).wantNo("secret")
	asStranger("doctor").want(badNews, "needs CAP_NET_ADMIN").wantNo("FAIL ports")
	r.nftproxy("explain", "10.96.1.1:80").want(0, "secret")
}
