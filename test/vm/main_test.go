//go:build vm

package vm

import (
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) {
	lab.Patience = 5 * time.Minute // an emulated CPU has an API server to start
	sandbox.Main(m)
}
