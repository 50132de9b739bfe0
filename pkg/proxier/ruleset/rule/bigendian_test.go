package rule

import (
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"slices"
	"strings"
	"testing"
)

// A real build for each architecture would take minutes.
func TestOnlyBigEndianBuildsAreStopped(t *testing.T) {
	const name = "bigendian.go"
	big := []string{"mips", "mips64", "ppc64", "s390x"}
	for _, arch := range append([]string{"386", "amd64", "arm", "arm64", "loong64", "mips64le", "mipsle", "ppc64le", "riscv64"}, big...) {
		target := build.Context{GOOS: "linux", GOARCH: arch}
		if built, err := target.MatchFile(".", name); err != nil || built != slices.Contains(big, arch) {
			t.Errorf("%s: whether %s is built: %v, %v", arch, name, built, err)
		}
	}

	files := token.NewFileSet()
	file, err := parser.ParseFile(files, name, nil, 0)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := new(types.Config).Check("rule", files, []*ast.File{file}, nil); err == nil || !strings.Contains(err.Error(), "little-endian") {
		t.Errorf("got %v, want the compiler to name the cause", err)
	}
}
