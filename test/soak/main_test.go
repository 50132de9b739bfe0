//go:build soak || e2e

package soak

import (
	"testing"
	"time"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) {
	lab.Patience = 2 * time.Minute
	sandbox.Main(m)
}
