package daemon

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/test/lab"
)

const inUserNamespace = "NFTPROXY_TEST_IN_USER_NAMESPACE"

// A user namespace cannot force a socket's buffers past the machine's limit,
// which is 208 KiB on most nodes. That limit is not ours to change, so the
// test runs again in a process that cannot resize them at all.
func TestAUserNamespaceWithDefaultBuffersIsEnough(t *testing.T) {
	if os.Getenv(inUserNamespace) == "" {
		t.Parallel()
		rerunInUserNamespace(t)
		return
	}
	r := lab.NewRig(t)
	s := lab.NewService(1, r.A)
	large := lab.Service{Name: "large", ClusterIP: lab.ClusterIP(2), Ports: lab.ManyPorts(20), Endpoints: lab.AbsentEndpoints(1000)}
	large.AffinitySeconds = 60 // so that each port has an element for each endpoint
	r.Apply(s, large)
	r.Must(fixSocketBuffers())
	r.Start()
	r.WantPod(r.Outside, r.Frontends(s), "a")

	// This change is too large for one transaction.
	large.Endpoints = lab.Endpoints(r.B)
	r.Apply(large)
	r.AwaitPod(r.Client, large.ClusterIP.Both(lab.ServicePort+19), "b")

	// And this edit's notice finds no room.
	r.Frozen(func() {
		kernel := dialKernel(r)
		busy := kernel.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "busy"})
		for i := range 1000 {
			kernel.AddChain(&nftables.Chain{Table: busy, Name: fmt.Sprint("chain-", i)})
			r.Must(kernel.Flush())
		}
		r.Node.NFT("delete table ip nftproxy")
	})
	r.AwaitPod(r.Outside, r.Frontends(s), "a")
	r.AwaitMetric(1, lab.RepairsMetric, `reason="lost_events"`)
	lab.Eventually(t, "the old rules to go", func() error {
		if chains := r.Node.NFT("list chains"); strings.Contains(chains, ".1 {") {
			return fmt.Errorf("there are\n%s", chains)
		}
		return nil
	})
	r.WantQuietLog()
}

func rerunInUserNamespace(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(lab.Tool(t, "unshare"), "--map-root-user", self, "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "NFTPROXY_SANDBOX_") })
	cmd.Env = append(cmd.Env, inUserNamespace+"=1", "NFTPROXY_BIN="+copyOfProxy(t))
	if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
		t.Fatalf("%v\n%s", err, out)
	}
}

// copyOfProxy is needed if the binary is in /run, which the new sandbox hides.
func copyOfProxy(t *testing.T) string {
	path := t.TempDir() + "/nftproxy"
	if out, err := exec.Command("cp", lab.NFTProxy.Path(t), path).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return path
}

// fixSocketBuffers has requests for another buffer size ignored, in this process
// and those that it starts.
func fixSocketBuffers() error {
	const (
		load, equals, verdict = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
		// In struct seccomp_data, on a little-endian machine.
		callAt, levelAt, optionAt = 0, 24, 32
	)
	filter := []unix.SockFilter{
		{Code: load, K: callAt}, {Code: equals, K: unix.SYS_SETSOCKOPT, Jf: 5},
		{Code: load, K: levelAt}, {Code: equals, K: unix.SOL_SOCKET, Jf: 3},
		{Code: load, K: optionAt}, {Code: equals, K: unix.SO_SNDBUF, Jt: 2}, {Code: equals, K: unix.SO_RCVBUF, Jt: 1},
		{Code: verdict, K: unix.SECCOMP_RET_ALLOW},
		{Code: verdict, K: unix.SECCOMP_RET_ERRNO}, // with errno 0: success, as when the kernel caps a size
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return fmt.Errorf("install a seccomp filter: %w", errno)
	}
	return nil
}
