package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/nftproxy/nftproxy/test/sandbox"
)

// Program is a Service proxy.
type Program string

// The proxies that a node can run.
const (
	// NFTProxy is $NFTPROXY_BIN, or else is built from this tree on first use.
	NFTProxy Program = "nftproxy"
	// Released is the last release of nftproxy: $NFTPROXY_RELEASED_BIN, or else see [BuildReleased].
	Released Program = "released nftproxy"
	// KubeProxy is on PATH.
	KubeProxy Program = "kube-proxy"
)

// releasedCommit is the version whose kernel state an upgrade must take over.
const releasedCommit = "5fd04f0"

// Path returns the program's file.
func (p Program) Path(t TB) string {
	t.Helper()
	if p == KubeProxy {
		return Tool(t, string(p))
	}
	build := buildCurrent
	if p == Released {
		build = BuildReleased
	}
	path, err := build()
	Must(t, err)
	return path
}

var buildCurrent = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("NFTPROXY_BIN"); path != "" {
		return exec.LookPath(path)
	}
	const source, path = "github.com/nftproxy/nftproxy/cmd/proxy", "/run/nftproxy-build/nftproxy"
	if err := sandbox.Check(); err != nil {
		return "", err
	}
	if _, err := output("go", "build", "-buildvcs=false", "-o", path, source); err != nil {
		return "", err
	}
	// go test reuses a result until a file that the test itself opened changes.
	dirs, err := output("go", "list", "-deps", "-f", "{{if and .Module .Module.Main}}{{.Dir}}{{end}}", source)
	for dir := range strings.Lines(dirs) {
		_, _ = os.ReadDir(strings.TrimSpace(dir))
	}
	return path, err
})

// BuildReleased returns the file of [Released], which it builds from git and keeps in the user's cache folder.
// The build may download modules, and a sandbox has no network, so TestMain calls it before entering one.
var BuildReleased = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("NFTPROXY_RELEASED_BIN"); path != "" {
		return exec.LookPath(path)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	path := filepath.Join(cache, "nftproxy-tests", releasedCommit, "nftproxy")
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := buildCommit(releasedCommit, path); err != nil {
		return "", fmt.Errorf("building commit %s (NFTPROXY_RELEASED_BIN can name a binary of it): %w", releasedCommit, err)
	}
	return path, nil
})

func buildCommit(commit, path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	work, err := os.MkdirTemp(filepath.Dir(path), "build")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	const script = `set -e
git -C "$(git rev-parse --show-toplevel)" archive --output="$2/source.tar" "$1"
cd "$2"
tar -xf source.tar
go build -buildvcs=false -o nftproxy ./cmd/proxy`
	if _, err := output("sh", "-c", script, "sh", commit, work); err != nil {
		return err
	}
	// Test binaries may build at the same time, so the file appears whole.
	return os.Rename(filepath.Join(work, "nftproxy"), path)
}

func output(name string, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.Command(name, args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", name, err, &stderr)
	}
	return string(out), nil
}
