package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/pkg/config/options"
	"github.com/nftproxy/nftproxy/test/lab"
)

func TestNewClient(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	write := func(content string) string {
		path := filepath.Join(t.TempDir(), "kubeconfig")
		lab.Must(t, os.WriteFile(path, []byte(content), 0o600))
		return path
	}
	const context = "current-context: c\ncontexts: [{name: c, context: {cluster: c}}]\n"
	good := write(context + "clusters: [{name: c, cluster: {server: 'https://api.test/prefix'}}]")

	for _, tc := range []struct {
		options       options.Client
		server, cause string
	}{
		{options: options.Client{Kubeconfig: good}, server: "https://api.test/prefix"},
		{options: options.Client{Kubeconfig: good, Master: "https://other.test"}, server: "https://other.test"},
		{options: options.Client{Master: "http://user:password@other.test:8080"}, server: "http://user:xxxxx@other.test:8080"},
		{options: options.Client{}, cause: "give --kubeconfig, or --from-files"},
		{options: options.Client{Kubeconfig: "/absent"}, cause: "kubeconfig /absent: stat /absent: no such file"},
		{options: options.Client{Kubeconfig: write("")}, cause: "names no server"},
		{options: options.Client{Kubeconfig: write("a: [")}, cause: "line 1"},
		{options: options.Client{Kubeconfig: write(context + "clusters: [{name: c, cluster: {server: 'https://api.test', certificate-authority: /no-ca}}]")}, cause: "/no-ca"},
	} {
		switch c, err := NewClient(tc.options); {
		case err != nil && (tc.cause == "" || !strings.Contains(err.Error(), tc.cause)):
			t.Errorf("%+v: got %v, want %q", tc.options, err, tc.cause)
		case err == nil && c.Server() != tc.server:
			t.Errorf("%+v: server %s, want %q or error %q", tc.options, c.Server(), tc.server, tc.cause)
		}
	}
}
