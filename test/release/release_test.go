//go:build release

// Package release tests the files in dist/release, and an installation from a clone. "make release" runs it.
package release

import (
	"archive/zip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	utilversion "k8s.io/apimachinery/pkg/util/version"
	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

const (
	root = "../.."
	dist = root + "/dist/release"
)

var version = os.Getenv("VERSION")

func TestMain(m *testing.M) { sandbox.Main(m) }

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return strings.TrimSpace(string(out))
}

func archive(program, system, arch string) string {
	name := strings.Join([]string{program, version, system, arch}, "_")
	if system == "windows" {
		return name + ".zip"
	}
	return name + ".tar.gz"
}

// wantWorking expects the two programs in dir to know their version, and the proxy to serve a Service from there.
func wantWorking(r *lab.Rig, dir, version string) {
	for _, program := range []string{"nftproxy", "kubectl-nftproxy"} {
		if got := run(r.T, dir, "./"+program, "--version"); got != program+" "+version {
			r.Errorf("%s calls itself %q, want %s", program, got, version)
		}
	}
	service := lab.NewService(1, r.A)
	r.Apply(service)
	proxy := exec.Command(filepath.Join(dir, "nftproxy"), r.Args()...)
	proxy.Dir = dir
	r.Node.Start("nftproxy", proxy)
	r.AwaitPod(r.Client, r.Frontends(service), "a")
}

func TestUnpackedArchives(t *testing.T) {
	r := lab.NewRig(t)
	dir := t.TempDir()
	for _, program := range []string{"nftproxy", "kubectl-nftproxy"} {
		run(t, dist, "tar", "-xzf", archive(program, "linux", runtime.GOARCH), "-C", dir, "--no-same-owner")
	}
	wantWorking(r, dir, version)
}

func TestInstalledFromAClone(t *testing.T) {
	r := lab.NewRig(t)
	clone, dir := t.TempDir(), t.TempDir()
	run(t, root, "git", "clone", "--quiet", ".", clone)
	run(t, clone, "env", "-u", "VERSION", "-u", "MAKEFLAGS", "make", "install", "BINDIR="+dir)
	described := run(t, clone, "git", "describe", "--tags", "--always")
	lab.Must(t, os.RemoveAll(clone))
	wantWorking(r, dir, described)
	if offered := run(t, dir, "./kubectl_complete-nftproxy", "expl"); !strings.HasPrefix(offered, "explain\t") {
		t.Errorf("expl is completed as %q", offered)
	}
}

func TestChecksumsCoverEveryFile(t *testing.T) {
	checked := run(t, dist, "sha256sum", "--check", "checksums.txt")
	want := []string{"nftproxy_" + version + "_image.tar", "krew-nftproxy.yaml", ".tgz"}
	for _, arch := range []string{"amd64", "arm64"} {
		for _, name := range []string{
			archive("nftproxy", "linux", arch),
			archive("kubectl-nftproxy", "linux", arch),
			archive("kubectl-nftproxy", "darwin", arch),
			archive("kubectl-nftproxy", "windows", arch),
		} {
			want = append(want, name, name+".spdx.json")
			sbom, err := os.ReadFile(filepath.Join(dist, name+".spdx.json"))
			if err != nil || !strings.Contains(string(sbom), "k8s.io/client-go") {
				t.Errorf("the SBOM of %s does not list its modules: %v", name, err)
			}
		}
	}
	for _, name := range want {
		if !strings.Contains(checked, name+": OK") {
			t.Errorf("no checksum of %s in:\n%s", name, checked)
		}
	}
}

func TestKrewManifestMatchesTheArchives(t *testing.T) {
	var manifest struct {
		Spec struct {
			Version   string
			Platforms []struct {
				Selector         struct{ MatchLabels struct{ OS, Arch string } }
				URI, SHA256, Bin string
			}
		}
	}
	text, err := os.ReadFile(dist + "/krew-nftproxy.yaml")
	lab.Must(t, err)
	lab.Must(t, yaml.Unmarshal(text, &manifest))
	if _, err := utilversion.ParseSemantic(manifest.Spec.Version); err != nil || len(manifest.Spec.Platforms) != 6 {
		t.Fatalf("want a semantic version, and three systems on two architectures: %v\n%s", err, text)
	}
	for _, p := range manifest.Spec.Platforms {
		name := archive("kubectl-nftproxy", p.Selector.MatchLabels.OS, p.Selector.MatchLabels.Arch)
		if !strings.HasSuffix(p.URI, "/"+name) || run(t, dist, "sha256sum", name) != p.SHA256+"  "+name {
			t.Errorf("%+v does not describe %s", p, name)
		}
		if !slices.Contains(filesIn(t, name), p.Bin) {
			t.Errorf("%s lacks %s", name, p.Bin)
		}
	}
}

func filesIn(t *testing.T, archive string) (names []string) {
	if !strings.HasSuffix(archive, ".zip") {
		return strings.Fields(run(t, dist, "tar", "-tzf", archive))
	}
	r, err := zip.OpenReader(filepath.Join(dist, archive))
	lab.Must(t, err)
	defer r.Close()
	for _, f := range r.File {
		names = append(names, f.Name)
	}
	return names
}

func TestChartKnowsItsImage(t *testing.T) {
	charts, err := filepath.Glob(dist + "/nftproxy-*.tgz")
	if len(charts) != 1 {
		t.Fatalf("found the charts %q: %v", charts, err)
	}
	args := []string{"template", charts[0], "--set", "apiServer.host=10.0.0.10,config.mode=iptables"}
	repository := os.Getenv("REPOSITORY")
	if repository == "" {
		repository = "registry.example/nftproxy"
		args = append(args, "--set", "image.repository="+repository)
	}
	if manifest := run(t, ".", "helm", args...); !strings.Contains(manifest, `image: "`+repository+":"+version+`"`) {
		t.Errorf("the chart does not run %s:%s:\n%s", repository, version, manifest)
	}
}
