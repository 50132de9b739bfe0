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
	// Format1 and Format2 are the releases that stored those formats, by commit. See [BuildReleases].
	Format1 Program = "5fd04f0"
	Format2 Program = "80b6e41"
	// KubeProxy is on PATH.
	KubeProxy Program = "kube-proxy"
)

// Releases lists the versions whose kernel state an upgrade must take over.
var Releases = []Program{Format1, Format2}

// Rejection returns what a client gets from the program at a Service without endpoints.
func (p Program) Rejection(protocol Protocol) Verdict {
	if p == NFTProxy && protocol == TCP {
		return Refused
	}
	return Rejected
}

// Path returns the program's file.
func (p Program) Path(t TB) string {
	t.Helper()
	if p == KubeProxy {
		return Tool(t, string(p))
	}
	if p == NFTProxy {
		path, err := buildCurrent()
		Must(t, err)
		return path
	}
	folder, err := BuildReleases()
	Must(t, err)
	return p.in(folder)
}

func (p Program) in(folder string) string {
	return filepath.Join(folder, string(p), "nftproxy")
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

// BuildReleases returns the folder of the [Releases], which it builds from git as COMMIT/nftproxy. That is
// $NFTPROXY_RELEASES, or else one in the user's cache folder. A build may download modules, and a
// sandbox has no network, so TestMain calls it before entering one.
var BuildReleases = sync.OnceValues(func() (folder string, err error) {
	folder = os.Getenv("NFTPROXY_RELEASES")
	if folder == "" {
		folder, err = os.UserCacheDir()
		folder = filepath.Join(folder, "nftproxy-tests")
	}
	if err != nil {
		return "", err
	}
	for _, release := range Releases {
		if _, err := os.Stat(release.in(folder)); err == nil {
			continue
		}
		if err := buildCommit(string(release), release.in(folder)); err != nil {
			return "", fmt.Errorf("building commit %s as %s: %w", release, release.in(folder), err)
		}
	}
	return folder, nil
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
