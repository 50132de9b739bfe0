//go:build vm

package vm

import (
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/nftproxy/nftproxy/test/lab"
)

// Some kernels have IPv6 but not all of its nftables modules: https://github.com/microsoft/WSL/issues/13479.
func TestIPv4IsServedWithoutAnIPv6Module(t *testing.T) {
	const module = "nft_fib_ipv6"
	removeModule(t, module)
	r := lab.NewRigOn(t, lab.NewFiles(t))
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	s.ClusterIP = s.ClusterIP.Only(lab.IPv4)
	r.WantPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "a")
	r.WantPod(r.Outside, r.Node.IP.Only(lab.IPv4).Both(s.NodePort()), "a")
	r.Proxy.AwaitLog(module)
	r.Command("doctor").Want(2, module)
	r.Must(r.Health(http.StatusOK, http.StatusOK, http.StatusOK))

	r.Apply(lab.NewService(1, r.B))
	r.AwaitPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "b")
}

// removeModule takes a module from the whole guest until the test ends, so the test must not be parallel.
func removeModule(t *testing.T, name string) {
	commandLine, err := os.ReadFile("/proc/cmdline")
	lab.Must(t, err)
	host, err := os.Hostname()
	lab.Must(t, err)
	if host != "guest" || !strings.Contains(string(commandLine), "panic=-1 mitigations=off") {
		t.Fatal("this test changes the kernel, and runs only in the virtual machine of run.sh")
	}
	const config = "/etc/modprobe.d/nftproxy-test.conf"
	lab.Must(t, os.MkdirAll("/etc/modprobe.d", 0o755))
	lab.Must(t, os.WriteFile(config, []byte("install "+name+" /bin/false\n"), 0o644))
	t.Cleanup(func() { os.Remove(config) })
	// The namespaces of earlier tests take a moment to go.
	lab.Eventually(t, name+" to be unused", func() error {
		return exec.Command("modprobe", "--remove", "nft_fib_inet", name).Run()
	})
}
