package host

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nftproxy/nftproxy/pkg/proxier/model"
	"github.com/nftproxy/nftproxy/test/lab"
	"github.com/nftproxy/nftproxy/test/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// isolated runs the rest of the test in a new network namespace. Goroutines that
// it starts are not there.
func isolated(t *testing.T) *sandbox.NetNS {
	t.Helper()
	ns, err := sandbox.NewNetNS()
	lab.Must(t, err)
	home, err := os.Open("/proc/thread-self/ns/net")
	lab.Must(t, err)
	runtime.LockOSThread()
	lab.Must(t, unix.Setns(ns.Fd(), unix.CLONE_NEWNET))
	t.Cleanup(func() {
		lab.Must(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
		runtime.UnlockOSThread()
		home.Close()
		ns.Close()
	})
	return ns
}

// run gives a command its input.
func run(t *testing.T, command, input string) {
	t.Helper()
	words := strings.Fields(command)
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stdin = strings.NewReader(input)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func TestCheck(t *testing.T) {
	lab.Must(t, Check())

	runtime.LockOSThread() // capabilities belong to a thread
	defer runtime.UnlockOSThread()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var all [2]unix.CapUserData
	lab.Must(t, unix.Capget(&header, &all[0]))
	fewer := all
	fewer[0].Effective &^= 1 << unix.CAP_NET_ADMIN
	lab.Must(t, unix.Capset(&header, &fewer[0]))
	err := Check()
	lab.Must(t, unix.Capset(&header, &all[0]))
	wantError(t, err, "needs CAP_NET_ADMIN")
}

func TestKernelWithoutSubsystem(t *testing.T) {
	const absent = unix.NFNL_SUBSYS_NONE
	wantError(t, explainNFTables(askNetfilter(absent<<8|unix.NFT_MSG_GETGEN)), "modprobe nf_tables")
}

func TestKernelVersion(t *testing.T) {
	for _, release := range []string{"5.10.0", "5.14.0-427.el9.x86_64", "6.1.0-59-amd64", "6.0-rc1", "10.2"} {
		lab.Must(t, checkRelease(release))
	}
	for _, release := range []string{"5.9.16", "5.4.0-200-generic", "4.18.0-553.el8", "unknown"} {
		wantError(t, checkRelease(release), release)
		wantError(t, checkRelease(release), SkipKernelCheckEnv)
	}
}

func TestOldKernelCanBeVouchedFor(t *testing.T) {
	runtime.LockOSThread() // never unlocked, so the thread ends with the test
	const uname26 = 0x0020000
	if _, _, errno := unix.RawSyscall(unix.SYS_PERSONALITY, uname26, 0, 0); errno != 0 {
		t.Fatal(errno)
	}
	wantError(t, Check(), "kernel 2.6.")
	t.Setenv(SkipKernelCheckEnv, "1")
	lab.Must(t, Check())
}

func TestFamilies(t *testing.T) {
	want := func(got model.PerFamily[bool], v4, v6 bool) {
		t.Helper()
		if got != (model.PerFamily[bool]{v4, v6}) {
			t.Errorf("got %v, want IPv4 %v and IPv6 %v", got, v4, v6)
		}
	}
	const disable = "proc/sys/net/ipv6/conf/all/disable_ipv6"
	want(fakeRoot(t, map[string]string{disable: "0"}).families(), false, true)
	want(fakeRoot(t, map[string]string{"proc/sys/net/ipv4/ip_forward": "0"}).families(), true, false)

	isolated(t)
	want(Families(), true, true)
	lab.Must(t, machine.write(disable, 1))
	want(Families(), true, false)
}
