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

// Azure Linux has IPv6 but no nft_fib_ipv6, and so had WSL: https://github.com/microsoft/WSL/issues/13479.
func TestIPv6IsServedWithoutFIB(t *testing.T) {
	const module = "nft_fib_ipv6"
	removeModule(t, module, "nft_fib_inet")
	r := lab.NewRigOn(t, lab.NewFiles(t))
	s := lab.NewService(1, r.A)
	r.Apply(s)
	r.Start()
	for _, from := range []*lab.Host{r.Client, r.Node.Host, r.Outside} {
		r.WantPod(from, r.Frontends(s), "a")
	}
	r.Command("doctor").Want(0, "lists the host's addresses itself")
	r.WantQuietLog()
}

func TestANodeThatCannotServeAFamilyInUseIsNotReady(t *testing.T) {
	const module = "nft_reject_ipv6"
	removeModule(t, module, "nft_reject_inet")
	r := lab.NewRigOn(t, lab.NewFiles(t))
	r.Node.Restore(lab.IPTablesNFT, "*nat\n:KUBE-SERVICES -\n:KUBE-SVC-1 -\n-A PREROUTING -j KUBE-SERVICES\n-A KUBE-SERVICES -j KUBE-SVC-1\nCOMMIT\n")
	kubeProxys := lab.Ruleset(r.Node.IPTables(lab.IPTablesNFT)).Matching("IPv6 ")
	s := lab.NewService(1, r.A)
	s.ClusterIP = s.ClusterIP.Only(lab.IPv4)
	r.Apply(s)
	r.Proxy = r.Node.StartProxy(lab.NFTProxy, r.Store.Flag())
	r.WantPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "a")
	r.Proxy.AwaitLog("Removed what kube-proxy left")
	r.Command("doctor").Want(0)

	r.Apply(lab.NewService(1, r.B))
	r.AwaitCommand("IPv6 is not served", "status")
	r.AwaitPod(r.Client, s.ClusterIP.Both(lab.ServicePort), "b")
	r.Must(r.Node.WantStatus(lab.HealthURL+"/readyz", http.StatusServiceUnavailable))
	r.Command("doctor").Want(2, module)
	r.Must(lab.Ruleset(r.Node.IPTables(lab.IPTablesNFT)).Matching("IPv6 ").Want(kubeProxys))
}

// removeModule takes a module from the whole guest until the test ends, so the test must not be parallel.
// user is the module that may hold it.
func removeModule(t *testing.T, name, user string) {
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
		return exec.Command("modprobe", "--remove", user, name).Run()
	})
}
