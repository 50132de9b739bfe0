package sandbox

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { Main(m) }

func TestSealed(t *testing.T) {
	interfaces, err := net.Interfaces()
	if err != nil {
		t.Fatal(err)
	}
	for _, i := range interfaces {
		if up := i.Flags&net.FlagUp != 0; up != (i.Name == "lo") {
			t.Errorf("interface %s: up = %v", i.Name, up)
		}
	}
	if self, err := os.Readlink("/proc/self"); self != "1" {
		t.Errorf("/proc/self = %q, %v; want 1", self, err)
	}
	if entries, err := os.ReadDir("/run"); err != nil || len(entries) > 0 {
		t.Errorf("/run holds %v, %v; want nothing", entries, err)
	}
	var sys unix.Statfs_t
	if err := unix.Statfs("/sys", &sys); err != nil || sys.Flags&unix.ST_RDONLY == 0 {
		t.Errorf("/sys has flags %#x, %v; want read-only", sys.Flags, err)
	}
}

func TestNetNS(t *testing.T) {
	ns, err := NewNetNS()
	if err != nil {
		t.Fatal(err)
	}
	defer ns.Close()
	home, _ := os.Readlink(threadNetNS)
	var inside string
	if err := ns.Do(func() (err error) { inside, err = os.Readlink(threadNetNS); return }); err != nil || inside == home {
		t.Errorf("Do ran in %s, %v; want another namespace than %s", inside, err, home)
	}
	if after, _ := os.Readlink(threadNetNS); after != home {
		t.Errorf("Do left the thread in %s, want %s", after, home)
	}
	out, err := ns.Command("readlink", "/proc/self/ns/net").Output()
	if got := strings.TrimSpace(string(out)); got != inside {
		t.Errorf("Command ran in %q, %v; want %s", got, err, inside)
	}
}

func TestExitStatus(t *testing.T) {
	here, _ := os.Readlink("/proc/self/ns/net")
	for outside, want := range map[string]int{
		"":   2, // a nested sandbox, in which the unknown flag is refused
		here: 1, // a stray variable must not pass for a sandbox
	} {
		cmd := exec.Command(os.Args[0], "-no-such-flag")
		cmd.Env = append(os.Environ(), outsideEnv+"="+outside)
		out, err := cmd.CombinedOutput()
		if exit := new(exec.ExitError); !errors.As(err, &exit) || exit.ExitCode() != want {
			t.Errorf("%s=%s: %v, want status %d\n%s", outsideEnv, outside, err, want, out)
		}
	}
}
