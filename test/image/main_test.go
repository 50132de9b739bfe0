//go:build e2e

// Package image tests what an operator is given: the image, the manifests, and
// the configurations of other distributions, against a real API server.
package image

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

const root = "../.."

func TestMain(m *testing.M) {
	if sandbox.Check() != nil {
		// Fetch the image builder's modules while there is a network. The build reports a failure.
		_ = exec.Command("go", "list", "-deps", root+"/hack/image").Run()
	}
	sandbox.Main(m)
}

// TestShipping is one test so that its parts share an API server.
func TestShipping(t *testing.T) {
	c := cluster.Start(t)
	image := buildImage(t, "")
	showCgroups(t)
	t.Run("privileged", func(t *testing.T) { testPrivileged(t, c, image) })
	t.Run("unprivileged", func(t *testing.T) { testUnprivileged(t, c, image) })
	t.Run("no xtables lock", func(t *testing.T) { testWithoutXtablesLock(t, c, image) })
	t.Run("base", func(t *testing.T) { testBase(t, c) })
	t.Run("trial patch", func(t *testing.T) { testTrialPatch(t, c) })
	t.Run("configurations", func(t *testing.T) { testConfigurations(t, c) })
}

// site is a node with no proxy yet, and a Service for one to serve.
type site struct {
	*lab.Node
	client  *lab.Pod
	outside *lab.Host
	service lab.Service
}

const nodePort = 30080

// newSite makes a lab. All labs have the same addresses, so they can share the objects.
func newSite(t *testing.T, c *cluster.Cluster) site {
	t.Helper()
	l := lab.New(t)
	node := l.AddNode("worker")
	s := site{Node: node, client: node.AddPod("client"), outside: l.AddClient("outside", node), service: lab.Service{
		Name: "web", ClusterIP: lab.ClusterIP(1), Ports: []lab.Port{{NodePort: nodePort}}, Endpoints: lab.Endpoints(node.AddPod("web")),
	}}
	c.Apply(append(s.service.Objects(), node.Object())...)
	return s
}

func (s site) wantServed() {
	for _, family := range lab.Families {
		s.client.AwaitPod(lab.TCP, s.service.ClusterIP.At(family, 80), "web")
		s.client.AwaitPod(lab.TCP, s.IP.At(family, nodePort), "web")
	}
}

// run runs a program, which must succeed, and returns its output.
func run(t *testing.T, tool string, args ...string) string {
	t.Helper()
	out, err := exec.Command(lab.Tool(t, tool), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", tool, args, err, out)
	}
	return string(out)
}

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	lab.Must(t, err)
	return string(text)
}

// folder writes files into a new folder.
func folder(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		lab.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

func file(t *testing.T, text string) string {
	t.Helper()
	return filepath.Join(folder(t, map[string]string{"file": text}), "file")
}

func decode[T any](t *testing.T, text string) (value T) {
	t.Helper()
	lab.Must(t, yaml.Unmarshal([]byte(text), &value))
	return value
}
