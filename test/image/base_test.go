//go:build e2e

package image

import (
	"io"
	"log"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	v1 "k8s.io/api/core/v1"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

// goRunner stands in for Kubernetes' program of that name, which starts a child and passes signals on to it.
const goRunner = `#!/bin/sh
log=${1#--log-file=}
shift
"$@" >>"$log" 2>&1 &
trap 'kill $!' TERM
wait
`

// pushBase serves an image with a shell, /go-runner, and a kube-proxy that fails. It returns the image's name.
func pushBase(t *testing.T) string {
	t.Helper()
	scripts := folder(t, map[string]string{"go-runner": goRunner, "kube-proxy": "#!/bin/sh\nexit 1\n"})
	libraries := regexp.MustCompile(`/\S+`).FindAllString(run(t, "ldd", "/bin/sh"), -1)
	archive := filepath.Join(t.TempDir(), "layer.tar")
	run(t, "tar", append([]string{
		"-chf", archive, "--mode=755", "--transform=s,^kube-proxy,usr/local/bin/&,",
		"-C", scripts, "go-runner", "kube-proxy", "/bin/sh",
	}, libraries...)...)

	layer, err := tarball.LayerFromFile(archive)
	lab.Must(t, err)
	base, err := mutate.ConfigFile(empty.Image, &oci.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, Config: oci.Config{Env: []string{"PATH=/usr/local/bin:/bin"}},
	})
	lab.Must(t, err)
	base, err = mutate.AppendLayers(base, layer)
	lab.Must(t, err)

	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	tag, err := name.NewTag(server.Listener.Addr().String() + "/kube-proxy:v1")
	lab.Must(t, err)
	lab.Must(t, remote.Write(tag, base))
	return tag.Name()
}

// testBase starts kube-proxy as managed clusters do, from an image that was laid over theirs.
func testBase(t *testing.T, c *cluster.Cluster) {
	image := buildImage(t, pushBase(t))
	for name, command := range map[string][]string{
		"sh":        {"/bin/sh", "-c", `exec kube-proxy "$@" 1>>/proxy.log 2>&1`, "sh"},
		"go-runner": {"/go-runner", "--log-file=/proxy.log", "/usr/local/bin/kube-proxy"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, c)
			p := install(t, c, image, s.Node, plainManifest(t, c))
			main := &p.spec.Containers[0]
			main.Args = append(main.Command[1:], main.Args...)
			main.Command = command
			main.SecurityContext = &v1.SecurityContext{Privileged: new(true)}
			p.run(t)
			s.wantServed()
		})
	}
}
