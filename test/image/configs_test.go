//go:build e2e

package image

import (
	"flag"
	"fmt"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/test/cluster"
	"github.com/nftproxy/nftproxy/test/lab"
)

var samples = flag.String("samples", root+"/pkg/config/options/testdata", "`folder` of command lines (*.args) and their configuration files")

// testConfigurations starts the daemon with each sample command line.
func testConfigurations(t *testing.T, c *cluster.Cluster) {
	paths, _ := filepath.Glob(filepath.Join(*samples, "*.args"))
	if len(paths) == 0 {
		t.Fatalf("%s has no command lines", *samples)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			s, args := newSite(t, c), pointAt(t, c, strings.Fields(readText(t, path)))
			want := load(t, args)
			proxy := s.LaunchProxy(lab.NFTProxy, args...)
			if want.InitOnly || want.Cleanup {
				if state := proxy.Wait(); !state.Success() {
					t.Fatal(state)
				}
				return
			}
			proxy.Await(lab.Patience, func() error { return s.WantStatus(localURL(want.HealthzAddress, "/readyz"), http.StatusOK) })
			s.wantServed()

			response, err := s.Get(localURL(want.MetricsAddress, "/configz"))
			lab.Must(t, err)
			if strings.TrimSpace(response.Body) != string(want.Configz) {
				t.Errorf("/configz is %s, want %s", response.Body, want.Configz)
			}
			wantLog(t, proxy.Log(), want)
		})
	}
}

func wantLog(t *testing.T, log string, o *options.Options) {
	t.Helper()
	for _, warning := range o.Warnings {
		start, _, _ := strings.Cut(warning, `"`) // a log may escape quotes
		if n := strings.Count(log, start); n != 1 {
			t.Errorf("logged %d times: %s", n, warning)
		}
	}
	for line := range strings.Lines(log) {
		if strings.HasPrefix(line, "{") != o.Logging.JSON {
			t.Errorf("in the wrong format: %s", line)
		}
	}
}

// pointAt replaces the paths and the server of a command line with the test's,
// and keeps it from changing the machine's conntrack limit.
func pointAt(t *testing.T, c *cluster.Cluster, args []string) []string {
	t.Helper()
	for i, arg := range args {
		name, value, _ := strings.Cut(arg, "=")
		switch name {
		case "--config":
			value = pointFileAt(t, c, filepath.Join(*samples, filepath.Base(value)))
		case "--kubeconfig":
			value = c.Kubeconfig
		case "--master":
			value = c.URL
		case "--log_file":
			value = file(t, "")
		case "--conntrack-max-per-core":
			value = "0"
		default:
			continue
		}
		args[i] = name + "=" + value
	}
	return args
}

func pointFileAt(t *testing.T, c *cluster.Cluster, path string) string {
	t.Helper()
	config := decode[object](t, readText(t, path))
	lab.Must(t, unstructured.SetNestedField(config, int64(0), "conntrack", "maxPerCore"))
	if kubeconfig, _, _ := unstructured.NestedString(config, "clientConnection", "kubeconfig"); kubeconfig != "" {
		lab.Must(t, unstructured.SetNestedField(config, c.Kubeconfig, "clientConnection", "kubeconfig"))
	}
	text, err := yaml.Marshal(config)
	lab.Must(t, err)
	return file(t, string(text))
}

// load reads a command line, after the flags that the lab puts first.
func load(t *testing.T, args []string) *options.Options {
	t.Helper()
	flags, set := options.NewFlags(), pflag.NewFlagSet("sample", pflag.ContinueOnError)
	flags.AddTo(set)
	lab.Must(t, set.Parse(append([]string{"--hostname-override=worker", "--conntrack-max-per-core=0"}, args...)))
	o, err := flags.Load()
	lab.Must(t, err)
	return o
}

// localURL reaches a listener from its own node.
func localURL(listener netip.AddrPort, path string) string {
	if listener.Addr().IsUnspecified() {
		listener = lab.Loopback.At(lab.FamilyOf(listener.Addr()), listener.Port())
	}
	return fmt.Sprint("http://", listener, path)
}
