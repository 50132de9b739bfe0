package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// program returns the headers of an executable with one segment.
func program(machine elf.Machine, segment elf.ProgType) []byte {
	header := elf.Header64{
		Ident:   [16]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
		Machine: uint16(machine), Version: uint32(elf.EV_CURRENT), Phoff: 64, Phentsize: 56, Phnum: 1,
	}
	return must(binary.Append(must(binary.Append(nil, binary.LittleEndian, header)), binary.LittleEndian, elf.Prog64{Type: uint32(segment)}))
}

func save(t *testing.T, name string, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// pack runs the command on a program of each architecture.
func pack(t *testing.T, flags ...string) (string, error) {
	t.Helper()
	var out strings.Builder
	err := run(append(flags,
		"-version=v1.2.3+local",
		save(t, "a", program(elf.EM_X86_64, elf.PT_LOAD)), save(t, "b", program(elf.EM_AARCH64, elf.PT_LOAD)),
	), &out)
	return out.String(), err
}

func checkIndex(t *testing.T, index v1.ImageIndex) {
	t.Helper()
	if err := validate.Index(index); err != nil {
		t.Fatal(err)
	}
	var platforms []string
	for _, entry := range must(index.IndexManifest()).Manifests {
		platforms = append(platforms, entry.Platform.String())
		image := must(index.Image(entry.Digest))
		if c := must(image.ConfigFile()); c.Architecture != entry.Platform.Architecture || c.Config.Labels["org.opencontainers.image.version"] != "v1.2.3+local" {
			t.Errorf("%s has the configuration %+v", entry.Platform, c)
		}
		want := map[string]string{
			"usr/local/bin/nftproxy":   "755 " + string(program(machines[entry.Platform.Architecture], elf.PT_LOAD)),
			"usr/local/bin/kube-proxy": "755 nftproxy",
		}
		if diff := cmp.Diff(want, files(t, image)); diff != "" {
			t.Errorf("files of %s (-want +got):\n%s", entry.Platform, diff)
		}
	}
	if got := strings.Join(platforms, " "); got != "linux/amd64 linux/arm64" {
		t.Errorf("the platforms are %s", got)
	}
}

// files gives the mode, and the content or target, of everything but folders.
func files(t *testing.T, image v1.Image) map[string]string {
	t.Helper()
	found, r := map[string]string{}, tar.NewReader(mutate.Extract(image))
	for {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return found
		}
		if must(header, err).Typeflag != tar.TypeDir {
			found[header.Name] = fmt.Sprintf("%o %s%s", header.Mode, header.Linkname, must(io.ReadAll(r)))
		}
	}
}

func TestArchive(t *testing.T) {
	dir := t.TempDir()
	archive := filepath.Join(dir, "image.tar")
	first := must(pack(t, "-archive="+archive))
	if again := must(pack(t, "-archive="+archive)); again != first {
		t.Errorf("the same binaries gave %q and then %q", first, again)
	}
	must(exec.Command("tar", "-C", dir, "-xf", archive).Output())
	root := must(layout.ImageIndexFromPath(dir))
	entry := must(root.IndexManifest()).Manifests[0]
	if got := entry.Annotations["io.containerd.image.name"]; got != "localhost/nftproxy:v1.2.3_local" {
		t.Errorf("the image is named %q", got)
	}
	checkIndex(t, must(root.ImageIndex(entry.Digest)))
}

func TestPush(t *testing.T) {
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "sesame" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		store.ServeHTTP(w, r)
	}))
	defer server.Close()
	host := server.Listener.Addr().String()
	logIn := func(password string) {
		config := fmt.Appendf(nil, `{"auths": {%q: {"username": "ops", "password": %q}}}`, host, password)
		t.Setenv("DOCKER_CONFIG", filepath.Dir(save(t, "config.json", config)))
	}

	logIn("wrong")
	if _, err := pack(t, "-push="+host+"/ops/proxy"); err == nil || !strings.Contains(err.Error(), "401") {
		t.Errorf("with a wrong password: %v", err)
	}
	logIn("sesame")
	for given, want := range map[string]string{"/ops/proxy": "/ops/proxy:v1.2.3_local", "/ops/proxy:trial": "/ops/proxy:trial"} {
		said := must(pack(t, "-push="+host+given))
		index := must(remote.Index(must(name.NewTag(host+want)), remote.WithAuth(&authn.Basic{Username: "ops", Password: "sesame"})))
		checkIndex(t, index)
		if want := fmt.Sprintf("pushed %s%s@%s\n", host, want, must(index.Digest())); said != want {
			t.Errorf("said %q, want %q", said, want)
		}
	}
}

func TestNameWithoutRegistryIsRefused(t *testing.T) {
	if _, err := imageName("team/nftproxy", "v1"); err == nil || !strings.Contains(err.Error(), "names no registry") {
		t.Errorf("got %v", err)
	}
}

func TestUnfitBinariesAreRefused(t *testing.T) {
	for want, content := range map[string][]byte{
		"CGO_ENABLED=0":       program(elf.EM_X86_64, elf.PT_INTERP),
		"EM_RISCV":            program(elf.EM_RISCV, elf.PT_LOAD),
		"not a Linux program": bytes.Repeat([]byte("text"), 20),
	} {
		if _, err := newIndex("v1", "", []string{save(t, "binary", content)}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
