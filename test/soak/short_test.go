//go:build e2e

package soak

import (
	"testing"
	"time"
)

func TestNodeFaultsBesideKubeProxyBriefly(t *testing.T) { sideBySide(t, 1, 35*time.Second) }
