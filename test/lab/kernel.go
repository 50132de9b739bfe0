package lab

import (
	"testing"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"
)

// NeedOwnedTables skips the test on a kernel whose tables cannot belong to a process.
func NeedOwnedTables(t *testing.T) {
	t.Helper()
	var name unix.Utsname
	Must(t, unix.Uname(&name))
	if version.MustParseGeneric(unix.ByteSliceToString(name.Release[:])).LessThan(version.MajorMinor(5, 12)) {
		t.Skip("owned tables need Linux 5.12")
	}
}
