// Package cluster runs a real etcd and kube-apiserver in the sandbox, where
// every node of every lab can reach them. There is no kubelet and no
// controller manager: tests write Nodes and EndpointSlices themselves.
package cluster

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/nftproxy/nftproxy/test/lab"
)

// Cluster is a control plane, and a [lab.Store].
type Cluster struct {
	Addr   netip.AddrPort
	URL    string
	CAFile string
	// Kubeconfig is for the user system:kube-proxy, with the rights that Kubernetes gives it.
	Kubeconfig      string
	AdminKubeconfig string
	// APIServer is the latest API server process.
	APIServer *lab.Process

	t          lab.TB
	dir        string
	etcdURL    string
	adminToken string
	flags      []string
	client     *rest.RESTClient
}

var lastPort atomic.Uint32

// newPort needs no search, as nothing else listens in the sandbox.
func newPort() uint16 { return uint16(16442 + lastPort.Add(1)) }

// Flags that make kube-apiserver behave as other releases do.
const (
	StreamingLists   = "--feature-gates=WatchList=true"
	NoStreamingLists = "--feature-gates=WatchList=false"
)

// Start starts a control plane that lasts until t ends. The flags, such as
// [NoStreamingLists], are added to kube-apiserver's.
func Start(t lab.TB, flags ...string) *Cluster {
	t.Helper()
	c := New(t, flags...)
	c.StartAPIServer()
	return c
}

// New is Start without StartAPIServer.
func New(t lab.TB, flags ...string) *Cluster {
	t.Helper()
	c := &Cluster{Addr: netip.AddrPortFrom(lab.ControlPlaneIP(t), newPort()), t: t, adminToken: rand.Text(), flags: flags}
	var err error
	c.dir, err = os.MkdirTemp("/run", "cluster") // in memory, so etcd waits for no disk
	lab.Must(c.t, err)
	t.Cleanup(func() { os.RemoveAll(c.dir) })
	c.URL, c.CAFile = "https://"+c.Addr.String(), filepath.Join(c.dir, "apiserver.crt")
	c.writeCredentials()
	c.client, err = newClient(c.RESTConfig())
	lab.Must(c.t, err)
	c.startEtcd()
	return c
}

func (c *Cluster) writeCredentials() {
	c.t.Helper()
	crt, key, err := cert.GenerateSelfSignedCertKey(c.Addr.Addr().String(), []net.IP{lab.ServiceCIDR[lab.IPv4].Addr().Next().AsSlice()}, nil)
	lab.Must(c.t, err)
	c.write("apiserver.crt", string(crt))
	c.write("apiserver.key", string(key))
	key, err = keyutil.MakeEllipticPrivateKeyPEM()
	lab.Must(c.t, err)
	c.write("accounts.key", string(key))

	proxyToken := rand.Text()
	c.write("tokens.csv", c.adminToken+",admin,admin,system:masters\n"+proxyToken+",system:kube-proxy,kube-proxy\n")
	c.Kubeconfig, c.AdminKubeconfig = c.KubeconfigFor(proxyToken), c.KubeconfigFor(c.adminToken)
}

// KubeconfigFor writes a kubeconfig that presents token, and returns its path.
func (c *Cluster) KubeconfigFor(token string) string {
	c.t.Helper()
	return c.write("kubeconfig-"+rand.Text(), fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: lab, user: {token: %q}}]
`, c.URL, c.CAFile, token))
}

func (c *Cluster) startEtcd() {
	c.t.Helper()
	c.etcdURL = fmt.Sprint("http://127.0.0.1:", newPort())
	peerURL := fmt.Sprint("http://127.0.0.1:", newPort())
	etcd := lab.Start(c.t, "etcd", exec.Command(lab.Tool(c.t, "etcd"),
		"--data-dir="+filepath.Join(c.dir, "etcd"),
		"--listen-client-urls="+c.etcdURL, "--advertise-client-urls="+c.etcdURL,
		"--listen-peer-urls="+peerURL, "--initial-advertise-peer-urls="+peerURL, "--initial-cluster=default="+peerURL,
		"--heartbeat-interval=10", "--election-timeout=100", // a lone member need not wait for others
		"--logger=zap", "--log-level=error",
	))
	etcd.Await(lab.Patience, func() error { return c.putAll(nil) })
}

// StartAPIServer starts the API server, or after StopAPIServer starts it again
// at the same address, and waits until it is ready. The flags apply to this run only.
func (c *Cluster) StartAPIServer(flags ...string) {
	c.t.Helper()
	in := func(name string) string { return filepath.Join(c.dir, name) }
	c.APIServer = lab.Start(c.t, "kube-apiserver", exec.Command(lab.Tool(c.t, "kube-apiserver"), slices.Concat([]string{
		"--etcd-servers=" + c.etcdURL,
		"--bind-address=" + c.Addr.Addr().String(),
		"--advertise-address=" + c.Addr.Addr().String(),
		fmt.Sprint("--secure-port=", c.Addr.Port()),
		"--tls-cert-file=" + c.CAFile,
		"--tls-private-key-file=" + in("apiserver.key"),
		"--service-cluster-ip-range=" + lab.ServiceCIDR.String(),
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + in("accounts.key"),
		"--service-account-signing-key-file=" + in("accounts.key"),
		"--token-auth-file=" + in("tokens.csv"),
		"--authorization-mode=RBAC",
		"--allow-privileged",
	}, c.flags, flags)...))
	c.APIServer.Await(4*lab.Patience, func() error {
		ctx := context.Background()
		if err := c.client.Get().AbsPath("/readyz").Do(ctx).Error(); err != nil {
			return err
		}
		return c.client.Get().AbsPath("/api/v1/namespaces/default").Do(ctx).Error()
	})
}

// StopAPIServer kills the API server. Its objects stay in etcd.
func (c *Cluster) StopAPIServer() { c.APIServer.Kill() }

// Flag implements lab.Store.
func (c *Cluster) Flag() string { return "--kubeconfig=" + c.Kubeconfig }

// RESTConfig returns an administrator's client configuration, with no rate limit.
func (c *Cluster) RESTConfig() *rest.Config {
	return &rest.Config{
		Host:            c.URL,
		BearerToken:     c.adminToken,
		TLSClientConfig: rest.TLSClientConfig{CAFile: c.CAFile},
		QPS:             -1,
		WarningHandler:  rest.NoWarnings{},
	}
}

// Kubectl runs kubectl as an administrator and returns its standard output. It must succeed.
func (c *Cluster) Kubectl(args ...string) string {
	c.t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(lab.Tool(c.t, "kubectl"), args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.AdminKubeconfig, "KUBECACHEDIR="+filepath.Join(c.dir, "kubectl"))
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		c.t.Fatalf("kubectl %q: %v\n%s", args, err, &stderr)
	}
	return string(out)
}

func (c *Cluster) write(name, content string) string {
	c.t.Helper()
	path := filepath.Join(c.dir, name)
	lab.Must(c.t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// For returns the same control plane for use in a subtest, which its errors
// then fail. Start and stop the API server only through the original.
func (c *Cluster) For(t lab.TB) *Cluster {
	view := *c
	view.t = t
	return &view
}
