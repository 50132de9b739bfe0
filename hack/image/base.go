package main

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// base is what the binary is laid over.
type base struct {
	config  *v1.ConfigFile
	layers  []v1.Layer
	proxies []string // the paths of its kube-proxy, without the leading slash
}

// newBase pulls an architecture's image from a registry. Without a reference, the base is empty.
func newBase(reference, arch string) (base, error) {
	if reference == "" {
		return base{config: &v1.ConfigFile{
			OS:           "linux",
			Architecture: arch,
			RootFS:       v1.RootFS{Type: "layers"},
			Config: v1.Config{
				Entrypoint: []string{"/" + binaryPath},
				Env:        []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
			},
		}}, nil
	}
	b, err := pullBase(reference, arch)
	if err != nil {
		return base{}, fmt.Errorf("base %s: %w", reference, err)
	}
	return b, nil
}

func pullBase(reference, arch string) (base, error) {
	source, err := name.ParseReference(reference)
	if err != nil {
		return base{}, err
	}
	image, err := remote.Image(source,
		remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch}),
		remote.WithAuthFromKeychain(authn.DefaultKeychain))
	if err != nil {
		return base{}, err
	}
	config, err := image.ConfigFile()
	if err != nil {
		return base{}, err
	}
	// An image that is not in an index is returned for any platform.
	if config.Architecture != arch {
		return base{}, fmt.Errorf("it is only for %[1]s, not %[2]s; set ARCHS=%[1]s", config.Architecture, arch)
	}
	layers, err := image.Layers()
	if err != nil {
		return base{}, err
	}
	proxies, err := findProxies(image)
	if err != nil {
		return base{}, err
	}
	if len(proxies) == 0 {
		return base{}, errors.New("it has no program named kube-proxy; name the image that your kube-proxy pods run")
	}
	return base{config: config, layers: layers, proxies: proxies}, nil
}

// findProxies lists the programs named kube-proxy. One that stayed would run instead of nftproxy, unnoticed.
func findProxies(image v1.Image) ([]string, error) {
	files := mutate.Extract(image)
	defer files.Close()
	r := tar.NewReader(files)
	var paths []string
	for {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return paths, nil
		}
		if err != nil {
			return nil, err
		}
		file := path.Join("/", header.Name)
		if path.Base(file) == "kube-proxy" && isProgram(file, header) {
			paths = append(paths, file[1:])
		}
	}
}

func isProgram(file string, header *tar.Header) bool {
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeLink:
		return header.Mode&0o111 != 0
	case tar.TypeSymlink:
		// Elsewhere it may lead to a folder, such as that of the configuration.
		return strings.HasSuffix(path.Dir(file), "bin")
	}
	return false
}
