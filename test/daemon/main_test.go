package daemon

import (
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) {
	_, _ = lab.BuildReleases() // the tests that need them report a failure
	sandbox.Main(m)
}
