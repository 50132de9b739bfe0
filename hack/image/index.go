package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	binaryPath = "usr/local/bin/nftproxy"
	proxyPath  = "usr/local/bin/kube-proxy"
)

// newIndex makes an image of each binary. Nothing that it adds is dated, so the
// same base and binaries always give the same digest.
func newIndex(version, baseReference string, binaries []string) (v1.ImageIndex, error) {
	var images []mutate.IndexAddendum
	for _, path := range binaries {
		binary, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		arch, err := architecture(binary)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		base, err := newBase(baseReference, arch)
		if err != nil {
			return nil, err
		}
		image, err := newImage(version, base, binary)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		images = append(images, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: base.config.Platform()}})
	}
	return mutate.AppendManifests(empty.Index, images...), nil
}

func architecture(binary []byte) (string, error) {
	file, err := elf.NewFile(bytes.NewReader(binary))
	if err != nil {
		return "", fmt.Errorf("not a Linux program: %w", err)
	}
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return "", errors.New("the image has no C library; build with CGO_ENABLED=0")
	}
	switch file.Machine {
	case elf.EM_X86_64:
		return "amd64", nil
	case elf.EM_AARCH64:
		return "arm64", nil
	}
	return "", fmt.Errorf("built for %v, but only amd64 and arm64 are supported", file.Machine)
}

// newImage keeps the base's layers and settings, but always writes an OCI manifest: registries refuse mixed formats.
func newImage(version string, b base, binary []byte) (v1.Image, error) {
	top, err := newLayer(binary, b.proxies)
	if err != nil {
		return nil, err
	}
	var layers []mutate.Addendum
	for _, layer := range append(b.layers, top) {
		format, err := layer.MediaType()
		if err != nil {
			return nil, err
		}
		if format == types.DockerLayer {
			format = types.OCILayer
		}
		layers = append(layers, mutate.Addendum{Layer: layer, MediaType: format})
	}
	blank := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.Append(blank, layers...)
	if err != nil {
		return nil, err
	}
	stacked, err := image.ConfigFile()
	if err != nil {
		return nil, err
	}

	config := b.config.DeepCopy()
	config.RootFS = stacked.RootFS
	config.History = stacked.History
	config.Config.Labels = map[string]string{
		"org.opencontainers.image.title":    "nftproxy",
		"org.opencontainers.image.version":  version,
		"org.opencontainers.image.licenses": "Apache-2.0",
	}
	return mutate.ConfigFile(image, config)
}

// newLayer holds the binary, and links to it in the place of every kube-proxy.
func newLayer(binary []byte, proxies []string) (v1.Layer, error) {
	headers := []tar.Header{
		{Name: "usr/", Typeflag: tar.TypeDir},
		{Name: "usr/local/", Typeflag: tar.TypeDir},
		{Name: "usr/local/bin/", Typeflag: tar.TypeDir},
		{Name: proxyPath, Typeflag: tar.TypeSymlink, Linkname: "nftproxy"},
	}
	for _, path := range proxies {
		if path != proxyPath {
			headers = append(headers, tar.Header{Name: path, Typeflag: tar.TypeSymlink, Linkname: "/" + binaryPath})
		}
	}
	headers = append(headers, tar.Header{Name: binaryPath, Typeflag: tar.TypeReg, Size: int64(len(binary))})

	var files bytes.Buffer
	w := tar.NewWriter(&files)
	for _, header := range headers {
		header.Mode = 0o755
		if err := w.WriteHeader(&header); err != nil {
			return nil, err
		}
	}
	if _, err := w.Write(binary); err != nil {
		return nil, err
	}
	if err := w.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
}
