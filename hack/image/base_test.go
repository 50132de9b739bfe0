package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"io"
	"log"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

var (
	baseSettings = v1.Config{Entrypoint: []string{"/go-runner"}, Env: []string{"PATH=/bin"}, User: "0", WorkingDir: "/"}
	goRunner     = tar.Header{Name: "go-runner", Mode: 0o755}
	kubeProxy    = tar.Header{Name: "usr/local/bin/kube-proxy", Mode: 0o755}
)

func startRegistry(t *testing.T) string {
	t.Helper()
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// baseImage is in Docker's format, with a layer for each file. A regular file holds the architecture's name.
func baseImage(arch string, headers ...tar.Header) v1.Image {
	image := must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: arch, Config: baseSettings}))
	for _, header := range headers {
		var content string
		if header.Typeflag == 0 {
			content = arch
		}
		header.Size = int64(len(content))
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		must(0, w.WriteHeader(&header))
		must(io.WriteString(w, content))
		must(0, w.Close())
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
		image = must(mutate.AppendLayers(image, must(tarball.LayerFromOpener(open))))
	}
	return image
}

func pushBase(reference string, archs []string, headers ...tar.Header) {
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, arch := range archs {
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add:        baseImage(arch, headers...),
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch}},
		})
	}
	must(0, remote.WriteIndex(must(name.ParseReference(reference)), index))
}

func TestBase(t *testing.T) {
	host := startRegistry(t)
	pushBase(host+"/kube-proxy:v1", []string{"s390x", "arm64", "amd64"}, goRunner, kubeProxy,
		tar.Header{Name: "./opt/kube-proxy", Mode: 0o700},
		tar.Header{Name: "usr/bin/kube-proxy", Typeflag: tar.TypeSymlink, Linkname: "hyperkube"},
		tar.Header{Name: "etc/default/kube-proxy", Mode: 0o644},
		tar.Header{Name: "etc/kube-proxy", Typeflag: tar.TypeSymlink, Linkname: "/var/lib/kube-proxy"},
		tar.Header{Name: "var/lib/kube-proxy/", Typeflag: tar.TypeDir, Mode: 0o755},
	)
	must(pack(t, "-base="+host+"/kube-proxy:v1", "-push="+host+"/nftproxy:v1"))
	index := must(remote.Index(must(name.NewTag(host + "/nftproxy:v1"))))
	if err := validate.Index(index); err != nil {
		t.Fatal(err)
	}

	entries := must(index.IndexManifest()).Manifests
	if len(entries) != len(machines) {
		t.Fatalf("the index has %v", entries)
	}
	for _, entry := range entries {
		arch, image := entry.Platform.Architecture, must(index.Image(entry.Digest))
		want := map[string]string{
			"go-runner":                "755 " + arch,
			"etc/default/kube-proxy":   "644 " + arch,
			"etc/kube-proxy":           "0 /var/lib/kube-proxy",
			"opt/kube-proxy":           "755 /usr/local/bin/nftproxy",
			"usr/bin/kube-proxy":       "755 /usr/local/bin/nftproxy",
			"usr/local/bin/kube-proxy": "755 nftproxy",
			"usr/local/bin/nftproxy":   "755 " + string(program(machines[arch], elf.PT_LOAD)),
		}
		if diff := cmp.Diff(want, files(t, image)); diff != "" {
			t.Errorf("files of %s (-want +got):\n%s", arch, diff)
		}
		settings := must(image.ConfigFile()).Config
		settings.Labels = nil
		if diff := cmp.Diff(baseSettings, settings); diff != "" {
			t.Errorf("settings of %s (-want +got):\n%s", arch, diff)
		}
		for _, layer := range must(image.Manifest()).Layers {
			if layer.MediaType != types.OCILayer {
				t.Errorf("the %s of %s has a %s", entry.MediaType, arch, layer.MediaType)
			}
		}
	}

	// An archive must hold the base's layers too.
	dir := t.TempDir()
	archive := filepath.Join(dir, "image.tar")
	must(pack(t, "-base="+host+"/kube-proxy:v1", "-archive="+archive))
	must(exec.Command("tar", "-C", dir, "-xf", archive).Output())
	if err := validate.Index(must(must(layout.ImageIndexFromPath(dir)).ImageIndex(must(index.Digest())))); err != nil {
		t.Error(err)
	}
}

func TestUnfitBasesAreRefused(t *testing.T) {
	host := startRegistry(t)
	pushBase(host+"/shell", []string{"amd64", "arm64"}, goRunner)
	pushBase(host+"/short-index", []string{"amd64"}, kubeProxy)
	must(0, remote.Write(must(name.NewTag(host+"/single")), baseImage("amd64", kubeProxy)))
	for repository, want := range map[string]string{
		"shell":       "no program named kube-proxy",
		"short-index": "linux/arm64",
		"single":      "ARCHS=amd64",
		"absent":      "NAME_UNKNOWN",
		"no name":     "could not parse",
	} {
		_, err := pack(t, "-base="+host+"/"+repository, "-archive="+filepath.Join(t.TempDir(), "image.tar"))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", repository, err, want)
		}
	}
}
