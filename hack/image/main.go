// Command image packs static nftproxy binaries, one for each architecture, into
// an OCI image. It needs no container daemon. "make image" runs it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

func main() {
	if err := run(os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(args []string, out io.Writer) error {
	flags := flag.NewFlagSet("image", flag.ExitOnError)
	version := flags.String("version", "dev", "version of the binaries, and the default tag")
	archive := flags.String("archive", "nftproxy.tar", "`file` to write, unless the image is pushed")
	push := flags.String("push", "", "push to this `registry/repository[:tag]`")
	base := flags.String("base", "", "lay the binaries over this kube-proxy `image`")
	_ = flags.Parse(args) // exits on an error
	if flags.NArg() == 0 {
		return errors.New("name a binary for each architecture")
	}

	tag, err := imageName(*push, *version)
	if err != nil {
		return err
	}
	index, err := newIndex(*version, *base, flags.Args())
	if err != nil {
		return err
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	if *push != "" {
		if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
			return fmt.Errorf("push %s: %w", tag.Name(), err)
		}
		fmt.Fprintf(out, "pushed %s@%s\n", tag.Name(), digest)
		return nil
	}
	if err := writeArchive(*archive, tag, index); err != nil {
		return fmt.Errorf("write %s: %w", *archive, err)
	}
	fmt.Fprintf(out, "wrote %s@%s to %s\n", tag.Name(), digest, *archive)
	return nil
}

var notInTags = regexp.MustCompile(`[^\w.-]`)

// imageName never assumes a registry: a short name must not publish the image by accident.
func imageName(push, version string) (name.Tag, error) {
	if push == "" {
		push = "localhost/nftproxy"
	}
	tag, err := name.NewTag(push, name.WithDefaultRegistry(""), name.WithDefaultTag(notInTags.ReplaceAllString(version, "_")))
	if err == nil && tag.RegistryStr() == "" {
		err = fmt.Errorf("%q names no registry; give one, as in registry.example/team/nftproxy", push)
	}
	return tag, err
}
